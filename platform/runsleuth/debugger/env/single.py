"""The debugger env as a single Gymnasium env, in its two versions: `TrainingDebugger-v0` and `-v1`.

In each episode the agent debugs one case: a training run that was recorded beforehand, with the outcome of every fix.
A bank is a stored set of cases. The rules are in `sessions.py`, which steps a batch of episodes, called sessions, with
one row (a slot) of every array for each. This env is a batch of one, so `[0]` picks its only row.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import gymnasium
import numpy as np

from runsleuth.debugger.bank.case import Case, State
from runsleuth.debugger.bank.storage import Location, load_bank, load_state_bank
from runsleuth.debugger.catalog import ANSWERS, RESTART
from runsleuth.debugger.env.evaluation import evaluation_offer
from runsleuth.debugger.env.log import Entry, render_log
from runsleuth.debugger.env.repair_evaluation import repair_offer
from runsleuth.debugger.env.repair_sessions import RepairSessions
from runsleuth.debugger.env.sessions import BaseSessions, Sessions
from runsleuth.debugger.env.settings import RepairSettings, Settings, is_whole_number
from runsleuth.envs.critic_only import CRITIC_ONLY
from runsleuth.envs.offer import EvaluationOffer
from runsleuth.errors import InputError

Observation = dict[str, Any]
SessionsT = TypeVar("SessionsT", bound=BaseSessions[Any, Any])
ONLY_SLOT = np.zeros(1, np.int64)  # the indices of a batch of one, for methods that take an array of slots


def _only_row(batch: Observation) -> Observation:
    return {key: _only_row(value) if isinstance(value, dict) else value[0] for key, value in batch.items()}


class DebuggerEnv(gymnasium.Env[Observation, np.int64], ABC, Generic[SessionsT]):
    """What v0 and v1 share: Gymnasium's API around a batch of one episode.

    Attributes:
        sessions: that batch, which holds the episode's state and applies the rules.
        log: the episode's actions so far.
        first_budgets: the numbers of steps, inspections and restarts that the episode began with.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012  (Gymnasium declares it so)
    # The launcher makes these relative to the experiment file, and ships them.
    path_settings: tuple[str, ...] = ("bank",)

    def __init__(self, bank: Location = None, render_mode: str | None = None, **settings: Any) -> None:
        if render_mode not in (None, "ansi"):
            raise InputError(f'render_mode must be "ansi" or None, not {render_mode!r}')
        self.render_mode = render_mode
        self.sessions = self.make_sessions(bank, settings, count=1)
        layout = self.sessions.layout
        self.action_names = list(layout.action_names)
        self.feature_names = list(layout.feature_names)
        self.observation_space = self.sessions.observation_space()
        if settings.get("show_answers"):
            self.metadata = {**self.metadata, CRITIC_ONLY: [ANSWERS]}
        self.action_space = layout.action_space()
        self.log: list[Entry] = []
        self.first_budgets: dict[str, int] = {}
        self._seeded = False
        self._playing = False

    @staticmethod
    @abstractmethod
    def make_sessions(bank: Location, settings: Mapping[str, Any], count: int) -> SessionsT:
        """Load the bank, and return a batch of `count` episodes under the rules of v0 or v1."""

    @abstractmethod
    def offer_evaluation(self) -> EvaluationOffer:
        """Tell the platform how to evaluate an agent: on which cases, by which scores and against which baselines."""

    def provenance(self) -> dict[str, Any]:
        """Return the bank's hash and size, which a run records so that a change of data shows."""
        return {"bank_sha256": self.sessions.bank.sha256, "bank_cases": len(self.sessions.bank)}

    def set_phase(self, **settings: Any) -> None:
        """Change any of the settings, from the next reset on."""
        self.sessions.configure(self.sessions.settings.updated(settings))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Begin an episode. `options={"case": n}` plays the n-th of the cases that the settings allow."""
        for option in options or {}:
            if option != "case":
                raise InputError(f'the only option of reset is "case", and not {option!r}')
        position = (options or {}).get("case")
        pool = self.sessions.pool
        if position is not None and not is_whole_number(position, 0, len(pool) - 1):
            raise InputError(f'"case" must be from 0 to {len(pool) - 1}, not {position!r}')
        super().reset(seed=seed)
        if seed is not None or not self._seeded:
            self.sessions.seed(0, self.np_random)
        self.sessions.reset(ONLY_SLOT, None if position is None else pool[[position]])
        self.log = []
        self.first_budgets = self.budgets_left()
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
        case = int(sessions.case[0])

        step = sessions.step(np.array([action]), np.ones(1, bool))
        next_case = int(sessions.case[0])
        self.log.append(Entry(name, legal, fix, case, repaired_case=None if next_case == case else next_case))
        terminated = bool(step.terminated[0])
        truncated = bool(step.truncated[0])
        info: dict[str, Any] = {"reward_components": {key: float(value[0]) for key, value in step.components.items()}}
        if terminated or truncated:
            self._playing = False
            info["cause"] = sessions.answers[sessions.first_case[0]]
            info["is_success"] = bool(step.success[0])
        return self._observe(), float(step.reward[0]), terminated, truncated, info

    def legal_actions(self) -> list[str]:
        """Return the names of the actions that are legal now. The list is empty once the episode has ended."""
        allowed = self.sessions.mask[0] & self._playing
        return [name for name, is_allowed in zip(self.action_names, allowed, strict=True) if is_allowed]

    def budgets_left(self) -> dict[str, int]:
        """Return how many steps, inspections and restarts are left."""
        return {budget: int(count[0]) for budget, count in self.sessions.left.items()}

    def render(self) -> Any:
        """Return the episode so far as a debugging log, if the render mode is "ansi"."""
        if self.render_mode is None:
            return None
        first_case = int(self.sessions.first_case[0])
        return render_log(self.sessions.bank, first_case, self.log, self.budgets_left(), self.legal_actions())

    def _observe(self) -> Observation:
        """Return what the agent sees now."""
        return _only_row(self.sessions.observe())


class TrainingDebugger(DebuggerEnv[Sessions]):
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

    @staticmethod
    def make_sessions(bank: Location, settings: Mapping[str, Any], count: int) -> Sessions:
        """Load the bank, and return a batch of `count` episodes under the rules of v0."""
        return Sessions(load_bank(bank), Settings().updated(settings), count)

    def case(self) -> Case:
        """Return the case being played, with its true cause and the outcome of every fix. Agents must not read it.

        It is for the grader, which scores a finished episode from 0 to 1, and for the oracle baseline.
        """
        return self.sessions.bank.case(int(self.sessions.case[0]))

    def offer_evaluation(self) -> EvaluationOffer:
        """Evaluate on the noiseless `validation` split, by the grader, against the rule-based agent and the oracle."""
        return evaluation_offer(self)


class TrainingDebuggerV1(DebuggerEnv[RepairSessions]):
    """Find and repair each of up to three faults of a recorded training run, which may hide one another.

    Inspections, fixes, restarts and the reward's components are those of `TrainingDebugger`, with these changes:

    - `mark_diagnosed:<cause>` of a fault that is present repairs it, and begins a new round on the repaired run.
      Its evidence is hidden again. The `noted_*` features keep the latest reading of each inspection.
    - `mark_diagnosed:healthy`, or a cause that is absent, ends the episode. It is a success if no fault was left.
    - Inspections and restarts are budgets for the whole episode, and are drawn at each reset.
    - `diagnosis` is paid for each naming, `investigation` once for each kind, and `convergence` once an episode.

    The last step's `info` adds `is_success`, and `cause`: the first run's causes, joined by "+", or "healthy".

    Args:
        bank: the folder of a bank of format 2, or None for the one that ships with the package.
        render_mode: "ansi" for a debugging log.
        **settings: `split`, `min_faults`, `max_faults`, `inspections`, `restarts`, `max_steps`, `reward_weights`,
            and three aids to training. Besides `evidence_noise`, these two cannot change later. `extra_cases` is True
            for the shipped bank of further training workloads, or the folder of another. `show_answers` makes
            `observations` a dict of `features`, the usual vector, and `answers`, which is for a critic alone.
    """

    path_settings = ("bank", "extra_cases")

    @staticmethod
    def make_sessions(bank: Location, settings: Mapping[str, Any], count: int) -> RepairSessions:
        """Load the bank, and return a batch of `count` episodes under the rules of v1."""
        settings = dict(settings)
        cases = load_state_bank(bank, settings.pop("extra_cases", False))
        show_answers = settings.pop("show_answers", False)
        return RepairSessions(cases, RepairSettings().updated(settings), count, show_answers)

    def case(self) -> State:
        """Return the run as repaired so far, with its true faults. Agents must not read it."""
        return self.sessions.bank.case(int(self.sessions.case[0]))

    def offer_evaluation(self) -> EvaluationOffer:
        """Evaluate as v0 does, but by the share of episodes in which every fault is repaired."""
        return repair_offer(self)
