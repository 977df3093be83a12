"""The envs of everything.py. They are in a file of their own, so that an env's process imports nothing heavy."""

import time
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

EPISODE_STEPS = 200
WAIT_SECONDS = 0.005


class Warehouse(gymnasium.Env):
    """Orders three goods against a random demand. Observations are a Dict, and actions a MultiDiscrete."""

    observation_space = spaces.Dict(
        stock=spaces.Box(0, 1, (3,), np.float32), demand=spaces.Box(0, 1, (3,), np.float32), weekday=spaces.Discrete(7)
    )
    action_space = spaces.MultiDiscrete([5, 5, 5])

    def _observation(self) -> dict[str, Any]:
        return {"stock": self._stock, "demand": self._demand, "weekday": self._day % 7}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._day = 0
        self._stock = np.zeros(3, np.float32)
        self._demand = self.np_random.random(3, np.float32)
        return self._observation(), {}

    def step(self, action: np.ndarray) -> Any:
        stock = np.minimum(self._stock + action.astype(np.float32) / 4, 1)
        sold = np.minimum(stock, self._demand)
        self._stock = stock - sold
        self._demand = self.np_random.random(3, np.float32)
        self._day += 1
        return self._observation(), float((sold - self._stock / 2).sum()), False, self._day == EPISODE_STEPS, {}


class Pucks(VectorEnv):
    """A vector env in numpy, whose step costs next to nothing. Each copy pushes a puck to the origin."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    single_action_space = spaces.Box(-1, 1, (3,), np.float32)

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._steps = 0
        self._positions = self.np_random.standard_normal((self.num_envs, 3), np.float32)
        return self._positions, {}

    def step(self, actions: np.ndarray) -> Any:
        self._steps += 1
        self._positions = moved = self._positions + actions / 10
        truncated = np.full(self.num_envs, self._steps == EPISODE_STEPS)
        seen = self.reset()[0] if truncated.all() else moved
        return seen, -np.abs(moved).sum(axis=1), np.zeros_like(truncated), truncated, {"final_obs": moved}


class Waiting(gymnasium.Wrapper):
    """Waits 5 ms in each step, as for a simulator."""

    def step(self, action: Any) -> Any:
        time.sleep(WAIT_SECONDS)
        return super().step(action)
