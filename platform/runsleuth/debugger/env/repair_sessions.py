"""The rules of `TrainingDebugger-v1`, in which naming a cause repairs it and the episode continues."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from runsleuth.debugger.bank.banks import ABSENT, StateBank
from runsleuth.debugger.catalog import ANSWERS, FEATURES, HEALTHY, MAX_FAULTS
from runsleuth.debugger.env.random_streams import hashed
from runsleuth.debugger.env.repair_views import RepairViews
from runsleuth.debugger.env.sessions import BaseSessions, DiagnosisResults
from runsleuth.debugger.env.settings import Range, RepairSettings
from runsleuth.debugger.env.views import Budgets, Effects, Indices
from runsleuth.envs.spaces import OBSERVATIONS
from runsleuth.errors import InputError

# A case's index is hashed for two purposes, and each has its own salt.
ORDER_SALT = 1
BUDGET_SALT = 2


class RepairSessions(BaseSessions[StateBank, RepairSettings]):
    """Sessions of v1. Naming a fault moves a session to the case that has the same workload without that fault."""

    views: RepairViews

    def __init__(self, bank: StateBank, settings: RepairSettings, count: int, show_answers: bool = False) -> None:
        if not isinstance(show_answers, bool):
            raise InputError(f'"show_answers" must be true or false, not {show_answers!r}')
        self._right = bank.right_diagnoses() if show_answers else None
        self._healthy = bank.causes.index(HEALTHY)
        super().__init__(bank, settings, RepairViews(bank, count), bank.answers)

    def observation_space(self) -> spaces.Dict:
        """Return the space of one slot's observation, with the answers beside the features if they are shown."""
        space = super().observation_space()
        if self._right is not None:
            answers = spaces.Box(0, MAX_FAULTS, (len(self.bank.causes) + 2,), np.float32)
            space[OBSERVATIONS] = spaces.Dict({ANSWERS: answers, FEATURES: space[OBSERVATIONS]})
        return space

    def observe(self) -> dict[str, Any]:
        """Return every slot's observation. Its answers are the right causes, the number of faults, and `recovered`."""
        seen = super().observe()
        if self._right is not None:
            answers = np.column_stack([self._right[self.case], self.bank.fault_count[self.case], self.recovered])
            seen[OBSERVATIONS] = {ANSWERS: answers.astype(np.float32), FEATURES: seen[OBSERVATIONS]}
        return seen

    def _select_cases(self, settings: RepairSettings) -> tuple[Indices, Indices]:
        cases = self.bank.select(settings.split, settings.min_faults, settings.max_faults)
        # Shuffled, so that the first few cases are a fair sample and not all of one workload.
        mixed = cases[np.argsort(hashed(cases, ORDER_SALT))]
        return mixed, mixed

    def _budgets(self, slots: Indices, chosen_cases: Indices | None) -> Budgets:
        """Draw the budgets. An explicitly chosen case always gets the same ones, so agents can be compared on it."""
        draws = self._next_draws(slots) if chosen_cases is None else hashed(chosen_cases, BUDGET_SALT)
        return {
            "inspections": _within(self.settings.inspection_range, draws >> np.uint64(32)),
            "restarts": _within(self.settings.restart_range, draws & np.uint64(0xFFFFFFFF)),
            "steps": self.settings.max_steps,
        }

    def _judge_diagnoses(self, effects: Effects) -> DiagnosisResults:
        slots = np.flatnonzero(effects.diagnosed)
        named = effects.argument[slots]
        cases = self.case[slots]
        next_cases = self.bank.repairs[cases, named]
        is_repair = next_cases != ABSENT

        solved = np.zeros_like(effects.diagnosed)
        solved[slots] = (named == self._healthy) & (self.bank.fault_count[cases] == 0)
        repaired = np.zeros_like(effects.diagnosed)
        repaired[slots] = is_repair

        repairing = slots[is_repair]
        self.case[repairing] = next_cases[is_repair]
        self.views.show_repair(repairing, named[is_repair], self._evidence_of(repairing))
        return DiagnosisResults(right=repaired | solved, terminated=effects.diagnosed & ~repaired, success=solved)


def _within(limits: Range, draws: NDArray[np.uint64]) -> Indices:
    """Map random draws, [slots], to integers that are uniform over an inclusive range."""
    least, most = limits
    return least + (draws % np.uint64(most - least + 1)).astype(np.int64)
