"""This module has the rules of `TrainingDebugger-v1`, in which naming a cause repairs it and the episode goes on."""

import numpy as np
from numpy.typing import NDArray

from runsleuth.debugger.bank.banks import ABSENT, StateBank
from runsleuth.debugger.catalog import HEALTHY
from runsleuth.debugger.env.repair_views import RepairViews
from runsleuth.debugger.env.sessions import BaseSessions, Verdicts
from runsleuth.debugger.env.settings import Range, RepairSettings
from runsleuth.debugger.env.streams import scrambled
from runsleuth.debugger.env.views import Budgets, Effects, Indices

# These keep apart the uses of a case's number as a seed.
ORDER_SALT = 1
BUDGET_SALT = 2


class RepairSessions(BaseSessions[StateBank, RepairSettings]):
    """These sessions move from state to state of a workload, as the agent names their faults."""

    views: RepairViews

    def __init__(self, bank: StateBank, settings: RepairSettings, count: int) -> None:
        self._healthy = bank.causes.index(HEALTHY)
        super().__init__(bank, settings, RepairViews(bank, count), bank.answers)

    def _select_cases(self, settings: RepairSettings) -> tuple[Indices, Indices]:
        cases = self.bank.select(settings.split, settings.min_faults, settings.max_faults)
        # In a mixed order, the first few cases are a fair sample and not one workload's states.
        mixed = cases[np.argsort(scrambled(cases, ORDER_SALT))]
        return mixed, mixed

    def _budgets(self, slots: Indices, chosen_cases: Indices | None) -> Budgets:
        """Draw the budgets. A case that was asked for always gets the same, so that agents can be compared on it."""
        draws = self._next_draws(slots) if chosen_cases is None else scrambled(chosen_cases, BUDGET_SALT)
        return {
            "inspections": _within(self.settings.inspection_range, draws >> np.uint64(32)),
            "restarts": _within(self.settings.restart_range, draws & np.uint64(0xFFFFFFFF)),
            "steps": self.settings.max_steps,
        }

    def _settle_diagnoses(self, effects: Effects) -> Verdicts:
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
        return Verdicts(right=repaired | solved, terminated=effects.diagnosed & ~repaired, success=solved)


def _within(limits: Range, draws: NDArray[np.uint64]) -> Indices:
    """Turn random draws into whole numbers that are spread evenly over a range, both of whose ends count."""
    least, most = limits
    return least + (draws % np.uint64(most - least + 1)).astype(np.int64)
