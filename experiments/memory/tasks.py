"""Two tasks that cannot be solved without memory."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

POSITIONS = [0, 2]  # among CartPole's observations: the cart's place and the pole's angle


class HideVelocities(gymnasium.ObservationWrapper):
    """Shows where CartPole's cart and pole are, and not how they move."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        whole = env.observation_space
        self.observation_space = spaces.Box(whole.low[POSITIONS], whole.high[POSITIONS])

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[POSITIONS]


class Recall(gymnasium.Env):
    """Shows one of four cues, then nothing for up to `longest_wait` steps, and then asks for the cue.

    The right answer pays 1, so an agent without memory earns 0.25.
    """

    CUES = 4
    WAITING = CUES
    ASKING = CUES + 1
    observation_space = spaces.Discrete(CUES + 2)
    action_space = spaces.Discrete(CUES)

    def __init__(self, longest_wait: int = 10) -> None:
        self._longest_wait = longest_wait

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue = int(self.np_random.integers(self.CUES))
        self._steps_to_question = 1 + self.np_random.integers(self._longest_wait + 1)
        return self._cue, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self._steps_to_question == 0:
            is_right = bool(action == self._cue)
            return self.WAITING, float(is_right), True, False, {"is_success": is_right}
        self._steps_to_question -= 1
        return self.WAITING if self._steps_to_question else self.ASKING, 0.0, False, False, {}
