"""The debugger env, many sessions in one array."""

import os
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from runsleuth.env.bank import load_bank
from runsleuth.env.sessions import Sessions
from runsleuth.env.settings import Settings
from runsleuth.errors import InputError

Array = NDArray[Any]


class TrainingDebuggerVector(VectorEnv[dict[str, Array], Array, Array]):
    """Equal, step for step and seed for seed, to a `SyncVectorEnv` of `TrainingDebugger`s. It does not render."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": [], "seeds_each_env": True}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int = 1,
        bank: str | os.PathLike[str] | None = None,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        if render_mode is not None:
            raise InputError('the native vector env does not render: use vectorization_mode="sync"')
        self.num_envs = num_envs
        self.sessions = Sessions(load_bank(bank), Settings().updated(settings), num_envs)
        layout = self.sessions.layout
        self.action_names, self.feature_names = list(layout.action_names), list(layout.feature_names)
        self.single_observation_space, self.single_action_space = layout.observation_space(), layout.action_space()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._causes = np.array(self.sessions.bank.causes, dtype=object)
        self._playing: NDArray[np.bool_] | None = None

    def set_phase(self, **settings: Any) -> None:
        """Change any of the settings, for each env from its next reset on."""
        self.sessions.configure(self.sessions.settings.updated(settings))

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        if options:
            raise InputError(f"the vector env takes no reset options, and got {sorted(options)}")
        if isinstance(seed, int):
            seed = range(seed, seed + self.num_envs)
        for slot, own in zip(range(self.num_envs), seed or [None] * self.num_envs, strict=True):
            if own is not None or self._playing is None:
                self.sessions.seed(slot, seeding.np_random(own)[0])
        self.sessions.reset(np.arange(self.num_envs))
        self._playing = np.ones(self.num_envs, bool)
        return self.sessions.observe(), {}

    def step(self, actions: Array) -> tuple[dict[str, Array], Array, Array, Array, dict[str, Any]]:
        playing, actions, count = self._playing, np.asarray(actions), len(self.action_names)
        if playing is None:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        if (
            actions.shape != playing.shape
            or actions.dtype.kind not in "iu"
            or actions.min() < 0
            or actions.max() >= count
        ):
            raise ValueError(f"actions must be {self.num_envs} whole numbers from 0 to {count - 1}")
        step = self.sessions.step(actions, playing)
        ended = step.terminated | step.truncated

        info: dict[str, Any] = {}
        if playing.any():
            info["reward_components"] = step.components | {f"_{name}": playing for name in step.components}
            info["_reward_components"] = playing
        if ended.any():
            causes = np.full(self.num_envs, None)
            causes[ended] = self._causes[self.sessions.bank.cause[self.sessions.case[ended]]]
            info |= {"cause": causes, "_cause": ended, "is_success": step.success, "_is_success": ended}
        self.sessions.reset(np.flatnonzero(~playing))
        self._playing = ~ended
        return self.sessions.observe(), step.reward, step.terminated, step.truncated, info
