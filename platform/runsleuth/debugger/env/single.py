"""The debugger env, one session at a time."""

import os
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from runsleuth.debugger.bank.case import Case
from runsleuth.debugger.bank.storage import load_bank
from runsleuth.debugger.catalog import RESTART
from runsleuth.debugger.env.evaluation import evaluation_offer
from runsleuth.debugger.env.log import Entry, render_log
from runsleuth.debugger.env.sessions import Sessions
from runsleuth.debugger.env.settings import Settings
from runsleuth.environments.offer import EvaluationOffer
from runsleuth.errors import InputError

Observation = dict[str, NDArray[Any]]
SLOT = np.zeros(1, np.int64)


class TrainingDebugger(gymnasium.Env[Observation, np.int64]):
    """Find out why a recorded training run went wrong: inspect, fix, restart, name the cause.

    Each episode is one case of a bank. The observation holds `observations`, in which evidence reads zero
    until it is inspected, and `action_mask`. `action_names` and `feature_names` label both.

    - `inspect_*` reveals one kind of evidence. It is legal as a repeat, or while an inspection is left.
    - A fix becomes the one pending fix, while a restart is left. `fix_code:*` needs `inspect_code` first.
    - `restart_run` shows the curves that were measured with the pending fix on the original run.
    - `mark_diagnosed:*` ends the episode. Otherwise it is truncated after `max_steps`.

    An illegal action changes only the step count. The reward is the sum of `info["reward_components"]`,
    capped to [-1, 1]; `RewardWeights` has the values. The last step's `info` adds `cause` and `is_success`.

    Args:
        bank: a bank's folder, or None for the one that ships with the package.
        render_mode: "ansi" for a debugging log.
        **settings: `split`, `max_difficulty`, `inspections`, `restarts`, `max_steps`, `reward_weights`,
            and two aids to training, `cause_weights` and `evidence_noise`.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012  (Gymnasium declares it so)
    path_settings = ("bank",)  # The launcher makes these relative to the experiment file, and ships them.

    def __init__(
        self, bank: str | os.PathLike[str] | None = None, render_mode: str | None = None, **settings: Any
    ) -> None:
        if render_mode not in (None, "ansi"):
            raise InputError(f'render_mode must be "ansi" or None, not {render_mode!r}')
        self.render_mode = render_mode
        self.sessions = Sessions(load_bank(bank), Settings().updated(settings), count=1)
        layout = self.sessions.layout
        self.action_names = list(layout.action_names)
        self.feature_names = list(layout.feature_names)
        self.observation_space = layout.observation_space()
        self.action_space = layout.action_space()
        self.log: list[Entry] = []
        self._seeded = False
        self._playing = False

    def case(self) -> Case:
        """Return the case being played, with its answers. It is for the grader and the oracle, and not for agents."""
        return self.sessions.bank.case(int(self.sessions.case[0]))

    def provenance(self) -> dict[str, Any]:
        """Return what a run folder records of the data behind this env."""
        return {"bank_sha256": self.sessions.bank.sha256, "bank_cases": len(self.sessions.bank)}

    def offer_evaluation(self) -> EvaluationOffer:
        """Offer the `validation` split without noise, the grader's scores, and the rules and the oracle."""
        return evaluation_offer(self)

    def set_phase(self, **settings: Any) -> None:
        """Change any of the settings, from the next reset on."""
        self.sessions.configure(self.sessions.settings.updated(settings))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Begin an episode. `options={"case": n}` plays the n-th of the cases that the settings allow."""
        super().reset(seed=seed)
        if seed is not None or not self._seeded:
            self.sessions.seed(0, self.np_random)
        position = (options or {}).get("case")
        pool = self.sessions.pool
        if position is not None and position not in range(len(pool)):
            raise InputError(f'"case" must be from 0 to {len(pool) - 1}, not {position!r}')
        self.sessions.reset(SLOT, None if position is None else pool[[position]])
        self.log = []
        self._seeded = True
        self._playing = True
        return self._observe(), {}

    def step(self, action: int | np.integer[Any]) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Take the action with this index in `action_names`."""
        if not self._playing:
            raise gymnasium.error.ResetNeeded("the episode is over or has not begun: call reset()")
        if not self.action_space.contains(action):
            raise ValueError(
                f"the action must be a whole number from 0 to {len(self.action_names) - 1}, not {action!r}"
            )
        sessions = self.sessions
        name = self.action_names[action]
        legal = bool(sessions.mask[0, action])
        fix = sessions.bank.fixes[sessions.pending[0]] if legal and name == RESTART else None
        self.log.append(Entry(name, legal, fix))

        step = sessions.step(np.array([action]), np.ones(1, bool))
        terminated = bool(step.terminated[0])
        truncated = bool(step.truncated[0])
        info: dict[str, Any] = {"reward_components": {key: float(value[0]) for key, value in step.components.items()}}
        if terminated or truncated:
            self._playing = False
            info["cause"] = sessions.bank.causes[sessions.bank.cause[sessions.case[0]]]
            info["is_success"] = bool(step.success[0])
        return self._observe(), float(step.reward[0]), terminated, truncated, info

    def render(self) -> Any:
        """Return the episode so far as a debugging log, if the render mode is "ansi"."""
        if self.render_mode is None:
            return None
        sessions = self.sessions
        legal = [name for name, allowed in zip(self.action_names, sessions.mask[0], strict=True) if allowed]
        left = {budget: int(count[0]) for budget, count in sessions.left.items()}
        return render_log(self.case(), self.log, left, legal if self._playing else [])

    def _observe(self) -> Observation:
        """Return what the agent sees now."""
        return {key: value[0] for key, value in self.sessions.observe().items()}
