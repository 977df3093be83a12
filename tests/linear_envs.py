"""A differentiable env whose gradients and best policy are known."""

import math

import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

DYNAMICS = torch.tensor([[1.0, 0.3], [0.0, 1.0]])
CONTROL = torch.tensor([[0.05], [0.3]])
EFFORT = 0.5


def advance(states, actions, dynamics=DYNAMICS, control=CONTROL):
    """Return the next states and the rewards of a mass that is pushed along a line."""
    cost = states.square().sum(dim=-1) + EFFORT * actions.square().sum(dim=-1)
    return states @ dynamics.T.to(states) + actions @ control.T.to(states), -cost


def fixed_starts(count):
    return torch.stack([torch.linspace(-1, 1, count), torch.linspace(0.5, 1, count)], dim=1)


def least_cost(starts, steps):
    """Return the best policy's mean cost from these states, by Riccati's recursion."""
    cost = torch.zeros(2, 2)
    for _ in range(steps):
        gain = CONTROL.T @ cost @ DYNAMICS / (EFFORT + CONTROL.T @ cost @ CONTROL)
        cost = torch.eye(2) + DYNAMICS.T @ cost @ (DYNAMICS - CONTROL @ gain)
    return ((starts @ cost) * starts).sum(dim=1).mean().item()


class Regulator(VectorEnv):
    """A linear system with a quadratic cost, times `scale`. Its episodes last `length` steps.

    `spoils` is what goes NaN in copy 0 at its third step, if there are 4 copies: its "state", "reward" or "gradient".
    `constants` are added to each reward in turn. With `only_on`, it ignores `device`.
    """

    single_observation_space = spaces.Box(-math.inf, math.inf, (2,))

    def __init__(self, num_envs, device, length=20, mode="SameStep", terminates=False, **options):
        self.num_envs, self.length, self.terminates = num_envs, length, terminates
        self.constants, device = options.get("constants", []), options.get("only_on", device)
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        bound = options.get("bound", math.inf)
        self.single_action_space = spaces.Box(-bound, bound, (1,))
        self.scale, self.spoils = options.get("scale", 1), options.get("spoils") if num_envs == 4 else None
        self.matrices = DYNAMICS.to(device), CONTROL.to(device)
        self.starts = fixed_starts(num_envs).to(device)
        self.pays_late = options.get("pays_late", False)  # only on an episode's last step
        self.is_random = options.get("random", False)
        self.is_copy_0 = torch.arange(num_envs, device=device) == 0

    def reset(self, *, seed=None, options=None):
        self.steps, self.states = 0, 2 * torch.rand_like(self.starts) - 1 if self.is_random else self.starts
        return self.states, {}

    def _spoilt(self, values, what):
        if self.spoils != what or self.steps != 3:
            return values
        if what == "gradient":  # The root of 0 adds nothing, and has an infinite slope.
            return values + (values - values.detach() + ~self.is_copy_0).sqrt() * self.is_copy_0
        return (values.t() * torch.where(self.is_copy_0, math.nan, 1)).t()

    def step(self, actions):
        never = torch.zeros_like(self.is_copy_0)
        if self.steps == self.length:
            return self.reset()[0], never.float(), never, never, {}
        self.steps += 1
        states, rewards = advance(self.states, actions, *self.matrices)
        self.states = final = self._spoilt(states, "state")
        rewards = self._spoilt(self._spoilt(sum(self.constants, self.scale * rewards), "reward"), "gradient")
        ended = ~never if self.steps == self.length else never
        if self.steps == self.length and self.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP:
            self.reset()
        flags = (ended, never) if self.terminates else (never, ended)
        if self.pays_late and self.steps:
            rewards = torch.zeros_like(rewards)
        return self.states, rewards, *flags, {"final_obs": final}

    def detach_state(self):
        self.states = self.states.detach()
        return self.states
