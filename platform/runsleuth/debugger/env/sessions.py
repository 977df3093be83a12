"""Steps a batch of debugging episodes, called sessions, on the cases of a bank.

A case is a recorded training run, with the measured outcome of every fix, and a bank is a stored set of cases.
A session's slot is its row in every array.

This module draws the cases, looks up the results of restarts, and computes the rewards. `AgentViews` builds the
observations and the action masks. The single env and the vector env both wrap this, so they cannot disagree.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from runsleuth.debugger.bank.banks import Bank, MeasuredRuns
from runsleuth.debugger.catalog import CLIP_FIX, CODE_FIX_PREFIX, HEALTHY
from runsleuth.debugger.env.random_streams import INCREMENT, splitmix
from runsleuth.debugger.env.settings import BaseSettings, RewardWeights, Settings
from runsleuth.debugger.env.views import INSPECTED_SECTIONS, AgentViews, Budgets, Effects, Flags, Indices
from runsleuth.debugger.evidence.scales import LIMIT
from runsleuth.errors import InputError, suggest

GRADIENTS_SECTION = INSPECTED_SECTIONS.index("gradients")
WEIGHT_NAMES = [field.name for field in fields(RewardWeights)]

BankT = TypeVar("BankT", bound=MeasuredRuns)
SettingsT = TypeVar("SettingsT", bound=BaseSettings)


@dataclass(frozen=True)
class Step:
    """The result of one step. Every array is [slots]."""

    components: dict[str, NDArray[np.float64]]
    reward: NDArray[np.float64]  # the sum of the components, capped to [-1, 1]
    terminated: Flags
    truncated: Flags
    success: Flags


@dataclass(frozen=True)
class DiagnosisResults:
    """The results of the diagnoses made in one step. Every array is [slots]."""

    right: Flags  # the agent named a correct cause
    terminated: Flags
    success: Flags


class BaseSessions(ABC, Generic[BankT, SettingsT]):
    """A batch of sessions on the cases of a bank, with the rules that the env's v0 and v1 share.

    Attributes:
        views: what the agent sees and may do.
        answers: for each case of the bank, its causes as the last step's `info` gives them.
        pool: the bank's indices of the cases that the settings allow.
        first_case: [slots], the bank's index of the case that each session began with.
        case: [slots], the bank's index of the current case. Only a repair in v1 changes it.
        recovered: [slots], whether a restart has recovered the run.
        streams: [slots], the state of each slot's random stream.
    """

    def __init__(self, bank: BankT, settings: SettingsT, views: AgentViews, answers: Sequence[str]) -> None:
        self.bank = bank
        self.views = views
        self.layout = views.layout
        self.answers = np.array(answers, dtype=object)
        self.configure(settings)

        count = len(views.pending)
        self.first_case = np.zeros(count, np.int64)
        self.streams = np.zeros(count, np.uint64)
        self.case = np.zeros(count, np.int64)
        self.recovered = np.zeros(count, bool)
        # A session keeps the reward weights and the evidence noise that it began with.
        self._weights = np.zeros((len(WEIGHT_NAMES), count))
        self._noise = np.zeros(count, np.float32)

        fixes = np.array(bank.fixes)
        is_code_fix = np.char.startswith(fixes, CODE_FIX_PREFIX)
        right_code_fix = np.char.add(CODE_FIX_PREFIX, bank.bug)
        self._is_wrong_code_fix = is_code_fix & (right_code_fix[:, None] != fixes)  # [cases, fixes]
        self._clip_action = self.layout.action_names.index(CLIP_FIX)

    @property
    def mask(self) -> Flags:
        """Return which actions were legal in each slot at the last `observe`."""
        return self.views.mask

    @property
    def pending(self) -> Indices:
        """Return the fix that each slot's next restart will try."""
        return self.views.pending

    @property
    def left(self) -> dict[str, NDArray[np.int64]]:
        """Return, for each of steps, inspections and restarts, how many each slot has left."""
        return self.views.left

    def configure(self, settings: SettingsT) -> None:
        """Change the settings, for each session from its next reset on."""
        self.pool, self._weighted_pool = self._select_cases(settings)
        self.settings = settings
        self._next_weights = np.fromiter(vars(settings.reward_weights).values(), np.float64)[:, None]

    def seed(self, slot: int, rng: np.random.Generator) -> None:
        """Start a slot's random stream from one draw of `rng`."""
        self.streams[slot] = rng.integers(1 << 64, dtype=np.uint64)

    def reset(self, slots: Indices, cases: Indices | None = None) -> None:
        """Start a new session in each of `slots`, [n], on `cases`, [n] indices into the bank, or on random ones."""
        self.case[slots] = self._draw(slots, self._weighted_pool) if cases is None else cases
        self.first_case[slots] = self.case[slots]
        self._noise[slots] = self.settings.evidence_noise
        self.views.reset(slots, self._evidence_of(slots), self._budgets(slots, cases))
        self.recovered[slots] = False
        self._weights[:, slots] = self._next_weights

    def observation_space(self) -> spaces.Dict:
        """Return the space of one slot's observation."""
        return self.layout.observation_space()

    def observe(self) -> dict[str, Any]:
        """Return a copy of every slot's observation. Call it after each reset and step, as it updates the mask."""
        return self.views.observe()

    def step(self, actions: Indices, playing: Flags) -> Step:
        """Take `actions`, [slots]. A slot that is not `playing`, [slots], ignores its action and earns nothing."""
        saw_normal_gradients = self.views.inspected[:, GRADIENTS_SECTION] & self.bank.gradients_normal[self.case]
        effects = self.views.step(actions, playing)
        newly_recovered = self._apply_restarts(effects.restarting_slots, effects.restarted_fixes)
        diagnoses = self._judge_diagnoses(effects)
        clipped_needlessly = effects.legal & (actions == self._clip_action) & saw_normal_gradients

        weight = dict(zip(WEIGHT_NAMES, self._weights, strict=True))
        diagnosis_weight = np.where(diagnoses.right, weight["diagnosis"], weight["wrong_diagnosis"])
        components = {
            "step": np.where(playing, weight["step"], 0.0),
            "invalid_action": np.where(playing & ~effects.legal, weight["invalid_action"], 0.0),
            "investigation": _reward_in(effects.inspecting_slots, weight["investigation"]),
            "context_gated": np.where(clipped_needlessly, weight["context_gated"], 0.0),
            "wrong_code_fix": _reward_in(self._slots_with_wrong_code_fix(effects), weight["wrong_code_fix"]),
            "diagnosis": np.where(effects.diagnosed, diagnosis_weight, 0.0),
            "convergence": _reward_in(newly_recovered, weight["convergence"]),
        }
        return Step(
            components=components,
            reward=np.array(list(components.values())).sum(axis=0).clip(-1, 1),
            terminated=diagnoses.terminated,
            truncated=playing & ~diagnoses.terminated & (self.views.left["steps"] == 0),
            success=diagnoses.success,
        )

    @abstractmethod
    def _select_cases(self, settings: SettingsT) -> tuple[Indices, Indices]:
        """Return the cases that the settings allow, and the same cases repeated by their sampling weights."""

    @abstractmethod
    def _budgets(self, slots: Indices, chosen_cases: Indices | None) -> Budgets:
        """Return the budgets of new sessions. `chosen_cases` is None where their cases were drawn at random."""

    @abstractmethod
    def _judge_diagnoses(self, effects: Effects) -> DiagnosisResults:
        """Judge the causes that were named in a step."""

    def _next_draws(self, slots: Indices) -> NDArray[np.uint64]:
        """Return the next number of each slot's random stream."""
        self.streams[slots] += INCREMENT
        return splitmix(self.streams[slots])

    def _draw(self, slots: Indices, cases: Indices) -> Indices:
        """Draw one of `cases` for each slot."""
        positions = self._next_draws(slots) % np.uint64(len(cases))
        return np.take(cases, positions.astype(np.int64))

    def _evidence_of(self, slots: Indices) -> NDArray[np.float32]:
        """Return the features of each slot's case, [n, run features], with the session's `evidence_noise` added.

        The noise is a multiple of the difference between two random cases, so it varies as real runs do. Without it an
        agent memorises every training case, and never learns to check a guess with a restart.
        """
        evidence = self.bank.features[self.case[slots]]
        is_noisy = self._noise[slots] > 0
        if is_noisy.any():
            noisy = slots[is_noisy]
            first = self.bank.features[self._draw(noisy, self.pool)]
            second = self.bank.features[self._draw(noisy, self.pool)]
            evidence[is_noisy] = (evidence[is_noisy] + self._noise[noisy, None] * (first - second)).clip(-LIMIT, LIMIT)
        return evidence

    def _apply_restarts(self, slots: Indices, fixes: Indices) -> Indices:
        """Show each restart's measured curves, and return the slots whose run has recovered for the first time."""
        cases = self.case[slots]
        self.views.show_restart(slots, self.bank.restart_features[cases, fixes])
        newly_recovered = slots[self.bank.recovered[cases, fixes] & ~self.recovered[slots]]
        self.recovered[newly_recovered] = True
        return newly_recovered

    def _slots_with_wrong_code_fix(self, effects: Effects) -> Indices:
        slots = effects.fixing_slots
        is_wrong: Flags = self._is_wrong_code_fix[self.case[slots], effects.argument[slots]]
        return slots[is_wrong]


class Sessions(BaseSessions[Bank, Settings]):
    """Sessions of `TrainingDebugger-v0`, which end at their first diagnosis."""

    def __init__(self, bank: Bank, settings: Settings, count: int) -> None:
        self._is_healthy = bank.cause == bank.causes.index(HEALTHY)
        super().__init__(bank, settings, AgentViews(bank, count), answers=[bank.causes[cause] for cause in bank.cause])

    def _select_cases(self, settings: Settings) -> tuple[Indices, Indices]:
        causes = self.bank.causes
        cause_weights = settings.cause_weights or {}
        for cause in cause_weights:
            if cause not in causes:
                raise InputError(f'unknown cause "{cause}" in cause_weights. {suggest(str(cause), causes)}')
        pool = self.bank.select(settings.split, settings.max_difficulty)
        repeats_by_cause = np.array([cause_weights.get(cause, 1) for cause in causes])
        return pool, pool.repeat(repeats_by_cause[self.bank.cause[pool]])

    def _budgets(self, slots: Indices, chosen_cases: Indices | None) -> Budgets:
        return self.settings.budgets

    def _judge_diagnoses(self, effects: Effects) -> DiagnosisResults:
        right = effects.diagnosed & (effects.argument == self.bank.cause[self.case])
        works = self.recovered | self._is_healthy[self.case]
        return DiagnosisResults(right=right, terminated=effects.diagnosed, success=right & works)


def _reward_in(slots: Indices, weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a reward component, [slots], that equals `weights`, [slots], at the indices `slots` and is 0 elsewhere."""
    component = np.zeros(len(weights))
    component[slots] = weights[slots]
    return component
