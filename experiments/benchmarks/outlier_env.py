"""The debugger env, whose reward is now and then wrong by a huge amount. The errors average to zero."""

from typing import Any

import gymnasium
import numpy as np

from runsleuth.debugger.env.vector import TrainingDebuggerVector

CHANCE, SIZE = 1e-3, 100.0  # for each step; a clean reward is within 1


class Glitching(TrainingDebuggerVector):
    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self._glitches = np.random.default_rng(seed)
        return super().reset(seed=seed, options=options)

    def step(self, actions: np.ndarray) -> Any:
        seen, rewards, terminated, truncated, info = super().step(actions)
        errors = self._glitches.choice([0, SIZE, -SIZE], self.num_envs, p=[1 - CHANCE, CHANCE / 2, CHANCE / 2])
        return seen, rewards + errors, terminated, truncated, info


# Training steps the vector env. Evaluation steps the single one, and so stays clean.
gymnasium.register(
    "GlitchingDebugger-v0", "runsleuth.debugger.env.single:TrainingDebugger", vector_entry_point=Glitching
)
