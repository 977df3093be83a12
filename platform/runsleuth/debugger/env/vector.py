"""The debugger env as a native vector env, which steps all its envs at once with array operations.

`single.py` describes the env. `sessions.py` holds the rules and the state, with one row (a slot) for each env.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from runsleuth.debugger.bank.storage import Location
from runsleuth.debugger.env.sessions import Step
from runsleuth.debugger.env.single import DebuggerEnv, TrainingDebugger, TrainingDebuggerV1
from runsleuth.debugger.env.tutor import Tutor
from runsleuth.debugger.env.views import Flags
from runsleuth.envs.offer import EvaluationOffer
from runsleuth.errors import InputError

Array = NDArray[Any]


class TrainingDebuggerVector(VectorEnv[dict[str, Array], Array, Array]):
    """Gives the same results as a `SyncVectorEnv` of `TrainingDebugger`s with the same seeds.

    It takes the same settings, and does not render. An env whose episode has ended resets on the next step.
    """

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": [], "seeds_each_env": True}  # noqa: RUF012
    single_env: type[DebuggerEnv[Any]] = TrainingDebugger  # v0 or v1, whose rules it uses

    def __init__(
        self,
        num_envs: int = 1,
        bank: Location = None,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        if render_mode is not None:
            raise InputError('the native vector env does not render: use vectorization_mode="sync"')
        self.num_envs = num_envs
        self.sessions = self.single_env.make_sessions(bank, settings, num_envs)

        layout = self.sessions.layout
        self.action_names = list(layout.action_names)
        self.feature_names = list(layout.feature_names)
        self.single_observation_space = self.sessions.observation_space()
        self.single_action_space = layout.action_space()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

        self._playing: Flags | None = None  # which envs are within an episode; None before the first reset

    def set_phase(self, **settings: Any) -> None:
        """Change any of the settings, for each env from its next reset on."""
        self.sessions.configure(self.sessions.settings.updated(settings))

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        """Start an episode in every env. A single seed gives the envs `seed`, `seed + 1` and so on."""
        if options:
            raise InputError(f"the vector env takes no reset options, and got {sorted(options)}")
        if isinstance(seed, int):
            seed = range(seed, seed + self.num_envs)
        seeds = seed or [None] * self.num_envs
        is_first_reset = self._playing is None
        for slot, slot_seed in zip(range(self.num_envs), seeds, strict=True):
            if slot_seed is not None or is_first_reset:
                rng, _ = seeding.np_random(slot_seed)
                self.sessions.seed(slot, rng)
        self.sessions.reset(np.arange(self.num_envs))
        self._playing = np.ones(self.num_envs, bool)
        return self.sessions.observe(), {}

    def step(self, actions: Array) -> tuple[dict[str, Array], Array, Array, Array, dict[str, Any]]:
        """Take `actions`, [num_envs]. An env whose episode ended on the last step ignores its action, and resets."""
        actions = np.asarray(actions)
        playing = self._playing
        if playing is None:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        self._check_actions(actions)

        step = self.sessions.step(actions, playing)
        ended = step.terminated | step.truncated
        info = self._info(step, playing, ended)
        self.sessions.reset(np.flatnonzero(~playing))
        self._playing = ~ended
        return self.sessions.observe(), step.reward, step.terminated, step.truncated, info

    def _check_actions(self, actions: Array) -> None:
        last = len(self.action_names) - 1
        is_integer_for_each_env = actions.shape == (self.num_envs,) and actions.dtype.kind in "iu"
        if not is_integer_for_each_env or actions.min() < 0 or actions.max() > last:
            raise ValueError(f"actions must be {self.num_envs} whole numbers from 0 to {last}")

    def _info(self, step: Step, playing: Flags, ended: Flags) -> dict[str, Any]:
        """Build the info in Gymnasium's vector form, in which `_key` says which envs have a value under `key`."""
        info: dict[str, Any] = {}
        if playing.any():
            info["reward_components"] = step.components | {f"_{name}": playing for name in step.components}
            info["_reward_components"] = playing
        if ended.any():
            ended_cases = self.sessions.first_case[ended]
            causes = np.full(self.num_envs, None)
            causes[ended] = self.sessions.answers[ended_cases]
            info |= {"cause": causes, "_cause": ended, "is_success": step.success, "_is_success": ended}
        return info


class TrainingDebuggerV1Vector(TrainingDebuggerVector):
    """Gives the same results as a `SyncVectorEnv` of `TrainingDebuggerV1`s with the same seeds."""

    single_env = TrainingDebuggerV1

    def offer_evaluation(self) -> EvaluationOffer:
        """Offer the tutor, so that it can teach all the envs at once."""
        return EvaluationOffer(baselines={"tutor": Tutor(self.sessions)})
