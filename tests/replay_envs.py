"""Small envs and networks for SAC and DQN, whose right answers are known."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces


def named(name):
    return f"{__file__}:{name}"


class Projection(torch.nn.Linear):
    def __init__(self, observation_space):
        super().__init__(observation_space.shape[0], 5)


class Drift(gymnasium.Env):
    """Pays for actions near a point that jumps about. Its bounds are not [-1, 1]. Episodes end in both ways."""

    observation_space = spaces.Box(-1, 1, (3,))

    def __init__(self, highest=4):
        self.action_space = spaces.Box(np.float32([0, -4]), np.float32([2, highest]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._jump(), {}

    def _jump(self):
        self._point = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self._point

    def step(self, action):
        assert self.action_space.contains(action)
        reward = -float(np.abs(action - self._point[:2]).sum())
        terminated, truncated = self.np_random.random(2) < 0.15
        return self._jump(), reward, bool(terminated), bool(truncated), {"reward_components": {"aim": reward}}


class Doors(gymnasium.Env):
    """Two of four doors are open, and the door's number is the pay. A closed door raises."""

    observation_space = spaces.Dict(observations=spaces.Box(-1, 1, (3,)), action_mask=spaces.MultiBinary(4))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._shuffle(), {}

    def _shuffle(self):
        self._open = self.np_random.permutation(np.int8([0, 0, 1, 1]))
        return {"observations": self.np_random.uniform(-1, 1, 3).astype(np.float32), "action_mask": self._open}

    def step(self, action):
        assert self._open[action]
        terminated, truncated = self.np_random.random(2) < 0.15
        return self._shuffle(), float(action), bool(terminated), bool(truncated), {}


class TwoRooms(gymnasium.Env):
    """An episode is one step, from either room. The first pays 1 and leads to the second, which pays 4 and ends.

    So with a discount of a half, the first room is worth 3 if its episode is truncated, and 1 if it terminates.
    """

    observation_space = spaces.Box(0, 1, (2,))
    ROOMS = np.eye(2, dtype=np.float32)

    def __init__(self, ending, continuous):
        self._ending = ending
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._room = self.np_random.integers(2)
        return self.ROOMS[self._room], {}

    def step(self, action):
        if self._room == 1:
            return self.ROOMS[1], 4.0, True, False, {}
        return self.ROOMS[1], 1.0, self._ending == "terminated", self._ending == "truncated", {}


class Counter(gymnasium.Env):
    """Counts its steps in every part of its observation, and pays the count. Some counts are spoiled."""

    observation_space = spaces.Dict(
        count=spaces.Box(0, np.inf, (1,)), image=spaces.Box(0, 255, (9, 9, 1), np.uint8), parity=spaces.Discrete(2)
    )

    def __init__(self, continuous=False, nan_rewards=(), nan_observations=(), pixel_scale=1):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self._nan_rewards = nan_rewards
        self._nan_observations = nan_observations
        self._pixel_scale = pixel_scale

    def reset(self, *, seed=None, options=None):
        self._count = 0
        return self._observe(), {}

    def _observe(self):
        count = np.nan if self._count in self._nan_observations else self._count
        image = np.full((9, 9, 1), self._count, np.uint8) * self._pixel_scale
        return {"count": np.float32([count]), "image": image, "parity": self._count % 2}

    def step(self, action):
        self._count += 1
        reward = np.nan if self._count in self._nan_rewards else float(self._count)
        return self._observe(), reward, False, self._count == 10, {}


class Normalized(torch.nn.Sequential):
    """Has batch statistics, a weight that is channels-last, and one that is never used."""

    def __init__(self, observation_space):
        super().__init__(torch.nn.Conv2d(2, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.Flatten())
        self.to(memory_format=torch.channels_last)
        self.spare = torch.nn.Parameter(torch.ones(1))

    def forward(self, observations):
        return super().forward(observations["image"].permute(0, 3, 1, 2).repeat(1, 2, 1, 1) / 10)
