"""Vector envs that have no single form, with answers that are known beforehand."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
import tree
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from runsleuth import EvaluationOffer
from runsleuth.envs.resolver import make_env


def vector_env(name):
    return f"{__file__}:{name}"


class Clock:
    """Copy `i` shows its time and is cut off after `length + i % spread` steps. It writes into the same buffers.

    A step pays `pay`, and 1 more for an action above 0. It follows the contract without subclassing.
    """

    def __init__(self, num_envs, device, mode="SameStep", tensors=True, discrete=False, length=3, spread=2, fault=None):
        self.num_envs, self.length, self.fault, self.pay = num_envs, length, fault, 0.0
        self.metadata = {"autoreset_mode": mode} if mode else {}
        self.single_observation_space = spaces.Box(0, np.inf, (1,))
        self.single_action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))
        self.tensors = tensors
        self.limits = length + torch.arange(num_envs, device=device) % spread
        self.time, self.final = torch.zeros(2, num_envs, 1, device=device)
        self.reward, self.bonus = torch.zeros(2, num_envs, device=device)
        self.ended, self.never = torch.zeros(2, num_envs, dtype=torch.bool, device=device)

    def given(self, values):
        return values if self.tensors else values.numpy()

    def set_phase(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.time.zero_()
        self.ended.zero_()
        return self.given(self.time), {}

    def step(self, actions):
        assert torch.is_tensor(actions) == self.tensors
        self.bonus.copy_(torch.as_tensor(actions).reshape(-1) > 0)
        self.reward.copy_(self.pay + self.bonus)
        self.time += 1
        same_step = self.metadata["autoreset_mode"] == "SameStep"
        if not same_step:
            self.time.masked_fill_(self.ended[:, None], 0)
        self.ended.copy_(self.time[:, 0] >= self.limits)
        bonus = self.bonus[:, None] if self.fault == "component_shape" else self.bonus
        info = {"reward_components": {"bonus": self.given(bonus)}, "is_success": self.given(self.bonus > 0)}
        if same_step:
            if self.fault != "no_final_obs":
                info["final_obs"] = self.given(self.final.copy_(self.time))
            if self.fault == "nan_final_obs":
                self.final.fill_(torch.nan)
            if self.fault == "only_ended_rows":
                info["final_obs"] = info["final_obs"][self.ended]
            self.time.masked_fill_(self.ended[:, None], 0)
        reward = self.reward[:, None] if self.fault == "reward_shape" else self.reward
        never = self.never.numpy() if self.fault == "mixed" else self.given(self.never)
        return self.given(self.time), self.given(reward), never, self.given(self.ended), info


class OfferingClock(Clock):
    def offer_evaluation(self):
        return EvaluationOffer(held_out={"pay": 2.0}, baselines={"idle": SimpleNamespace(act=lambda _: [0.0])})


class RslRlClock:
    """The clock as an rsl_rl `VecEnv`, with no `reset`."""

    num_actions, max_episode_length, device, cfg = 1, 3, "cpu", None

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        self.shown = torch.zeros(num_envs, 1)

    def get_observations(self):
        return {"policy": self.shown.copy_(self.episode_length_buf[:, None]), "other": torch.ones(self.num_envs, 5)}

    def step(self, actions):
        self.episode_length_buf += 1
        time_outs = self.episode_length_buf >= self.max_episode_length
        self.episode_length_buf[time_outs] = 0
        return self.get_observations(), (actions[:, 0] > 0).float(), time_outs.long(), {"time_outs": time_outs}


class OwnCountRslRlClock(RslRlClock):
    """Keeps its time limit to itself."""

    max_episode_length = 0

    def step(self, actions):
        self.shown += 1
        return self.get_observations(), torch.zeros(self.num_envs), self.shown[:, 0] > 99, {}

    def get_observations(self):
        return {"policy": self.shown}


def copies_of(num_envs, id, mode, **settings):
    """Gymnasium's own vector env, of any single env that an experiment could name."""

    def make():
        env = make_env(id, settings)
        env.metadata = dict(env.metadata)  # SyncVectorEnv writes its mode into this.
        return env

    return SyncVectorEnv([make] * num_envs, autoreset_mode=mode, copy=False)


class AsTensors(VectorWrapper):
    """Gives the observations, the rewards and the flags of a next-step env as tensors, and takes tensors."""

    def reset(self, **options):
        observations, info = self.env.reset(**options)
        return tree.map_structure(torch.tensor, observations), info

    def step(self, actions):
        *stepped, info = self.env.step(tree.map_structure(torch.Tensor.numpy, actions))
        return *tree.map_structure(torch.tensor, stepped), info


def tensor_copies_of(num_envs, id, **settings):
    return AsTensors(copies_of(num_envs, id, "NextStep", **settings))


class Drift:
    """Actions move a point, which starts at random. Whatever it `declares`, it resets in the same step, if at all."""

    single_observation_space, single_action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, declares="SameStep", length=5, terminates=False, traits=()):
        self.num_envs, self.length, self.terminates, self.traits = num_envs, length, terminates, traits
        self.metadata = {"autoreset_mode": declares}

    def start(self):
        return np.zeros((self.num_envs, 1)) if "fixed_start" in self.traits else np.random.rand(self.num_envs, 1)

    def shown(self):
        if "periodic" in self.traits:
            return np.full_like(self.point, self.steps % self.length)
        return np.sign(self.point) if "coarse" in self.traits else self.point * ("constant" not in self.traits)

    def reset(self, *, seed=None, options=None):
        self.steps, self.point = 0, self.start()
        return self.shown(), {}

    def step(self, actions):
        self.steps, self.point = self.steps + 1, self.point + actions
        final, ended = self.shown(), np.full(self.num_envs, self.steps >= self.length)
        if ended[0] and "never_resets" not in self.traits:
            self.steps, self.point = 0, self.point if "continues" in self.traits else self.start()
        info = {"final_obs": self.shown() if "final_after" in self.traits else final}
        if "late_mask" in self.traits and self.steps == 3:
            info["action_mask"] = np.ones((self.num_envs, 2))
        return self.shown(), np.ones(self.num_envs), ended & self.terminates, ended & (not self.terminates), info


def cart_poles(num_envs, inner=None, outer=None, processes=False, frozen=False, mask="absent"):
    """CartPoles, each in the wrapper `inner`, and together in the vector wrapper `outer`."""

    def wrapped(env, module, name):
        env = getattr(module, name)(env, *((0, 0.5) if name == "ClipReward" else ())) if name else env
        env.update_running_mean = not frozen
        return env

    def make():
        env = gymnasium.make("CartPole-v1")
        if mask != "absent":
            env.unwrapped.action_masks = lambda: mask
        env.metadata = dict(env.metadata)
        return gymnasium.Wrapper(wrapped(env, gymnasium.wrappers, inner))

    envs = (AsyncVectorEnv if processes else SyncVectorEnv)([make] * num_envs)
    return VectorWrapper(wrapped(envs, gymnasium.wrappers.vector, outer))


def normalized_cart_pole():
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))


class SingleClock(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 0.0, True, False, {}


class NativeClock(Clock, VectorEnv):
    def __init__(self, num_envs):
        super().__init__(num_envs, "cpu", AutoresetMode.NEXT_STEP)


if "VectorClock-v0" not in gymnasium.registry:
    gymnasium.register("VectorClock-v0", vector_entry_point=Clock, kwargs={"length": 5})
    gymnasium.register("TwoFormClock-v0", SingleClock, vector_entry_point=NativeClock)
