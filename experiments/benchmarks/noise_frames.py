"""An env whose observations have the size of Atari's stacked frames, and cost next to nothing to make."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

SHAPE = (4, 84, 84)
EPISODE_STEPS = 200


class NoiseFrames(gymnasium.Env):
    observation_space = spaces.Box(0, 255, SHAPE, np.uint8)

    def __init__(self, continuous: bool) -> None:
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._frames = self.np_random.integers(0, 256, SHAPE, np.uint8)
        self._steps = 0
        return self._frames, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        self._frames = self._frames + 1
        return self._frames, 0.0, self._steps == EPISODE_STEPS, False, {}
