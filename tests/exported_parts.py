"""Envs and networks for the tests of exporting, playing and `init_from`."""

from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from own_parts import Plain

INF = np.inf
OBSERVATIONS = {
    "vector": spaces.Box(-5, 5, (4,), np.float64),
    "screen": spaces.Box(0, 255, (36, 40, 2), np.uint8),
    "cockpit": spaces.Dict(
        state=spaces.Box(-9, 9, ()),
        linear=spaces.MultiBinary(2),
        camera=spaces.Box(0, 255, (3, 10, 12), np.uint8),
        flaps=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 3]], start=[[4, -7]])]),
    ),
}
OBSERVATIONS["panel"] = spaces.Dict({key: part for key, part in OBSERVATIONS["cockpit"].items() if key != "camera"})
ACTIONS = {
    "choice": spaces.Discrete(4, start=-2),
    "choices": spaces.MultiDiscrete([[2, 3], [4, 2]], np.int16, start=[[1, -5], [0, 9]]),
    "bounded": spaces.Box(np.float32([0, -3]), np.float32([10, 1])),
    "mixed": spaces.Dict(
        open=spaces.Box(np.float32([[0, -INF, -INF]]), np.float32([[INF, -2, INF]])),
        rest=spaces.Tuple([spaces.Box(1, 5, (2,), np.uint8), spaces.MultiBinary(2), spaces.Box(2, 3, (1,), float)]),
    ),
}


def part(name):
    return f"{Path(__file__)}:{name}"


class Sampled(gymnasium.Env):
    """Gives random observations for 6 steps, and pays the sum of the action's entries."""

    def __init__(self, observations="vector", actions="choice", masked=False):
        self.action_space = ACTIONS[actions]
        self.seen = OBSERVATIONS[observations]
        self.counts = np.ravel(getattr(self.action_space, "nvec", 4)) if masked else []
        mask = spaces.MultiBinary(int(sum(self.counts))) if masked else None
        self.observation_space = spaces.Dict(observations=self.seen, action_mask=mask) if masked else self.seen

    def observe(self):
        self.seen.seed(int(self.np_random.integers(1 << 30)))
        if not len(self.counts):
            return self.seen.sample()
        mask = np.concatenate([self.np_random.permutation(count) < count - 1 for count in self.counts])
        return {"observations": self.seen.sample(), "action_mask": mask.astype(np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        pay = spaces.flatten(self.action_space, action) @ np.arange(spaces.flatdim(self.action_space))
        return self.observe(), float(pay), self.time == 6, False, {}


class Fader(gymnasium.Env):
    """Draws 5 frames of 33 by 21 pixels, whose red is 50 times the step's number."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array", "human"]}  # noqa: RUF012

    def __init__(self, render_mode=None, fps=10, fault=None):
        self.render_mode = render_mode
        self.fault = fault
        self.metadata = self.metadata | {"render_fps": fps}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        if self.render_mode == "human":
            print("drawn in a window")
        return np.float32([self.time]), 0.5, self.time == 4, False, {}

    def render(self):
        if self.fault == "raises":
            raise RuntimeError("no OpenGL")
        height = 21 + self.time if self.fault == "grows" else 21
        return None if self.fault == "none" else np.full((height, 33, 3), (50 * self.time, 0, 200), np.uint8)


class Unexportable(nn.Module):
    def __init__(self, observation_space, fault):
        super().__init__()
        self.fault = fault

    def forward(self, observations):
        if self.fault == "branches":
            return observations if observations.sum() > 0 else -observations
        return observations - observations.mean(dim=0) if self.fault == "mixes rows" else observations


class Counter(Plain):
    """Has a memory that does not start at zero."""

    def get_initial_state(self):
        return {"total": np.full(4, 3.0, np.float32)}

    def features(self, batch):
        return self.trunk(batch["state_in"]["total"][:, None] + batch["obs"].cumsum(dim=1)).tanh()

    def _forward(self, batch, **kwargs):
        total = batch["state_in"]["total"] + torch.sum(batch["obs"], dim=1)
        return super()._forward(batch) | {"state_out": {"total": total}}
