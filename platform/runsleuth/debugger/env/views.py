"""Builds the agent's observations and action masks, and counts its budgets.

It does not know the true causes or the rewards, so it serves a user's run as well as a case of a bank.
It handles a batch of episodes, called sessions. A session's slot is its row in every array.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runsleuth.debugger.catalog import BUDGET_UNITS, CODE_FIX_PREFIX, INSPECTIONS, Names
from runsleuth.debugger.env.layout import Kind, Layout
from runsleuth.debugger.evidence.features import ALWAYS_VISIBLE
from runsleuth.debugger.evidence.scales import LIMIT

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]
Budgets = Mapping[str, int | Indices]  # for each of `BUDGET_UNITS`, one amount for all slots or one for each

NO_FIX = -1
NO_KIND = -1  # stands for the kind of an illegal action
INSPECTED_SECTIONS = list(INSPECTIONS.values())
CODE_SECTION = INSPECTED_SECTIONS.index("code")


@dataclass(frozen=True)
class Effects:
    """What one step's actions did."""

    # These are [slots].
    legal: Flags
    diagnosed: Flags
    argument: Indices  # which inspection, fix or cause the action means
    # These are lists of the slots in which something happened.
    inspecting_slots: Indices  # saw a section for the first time in their episode
    fixing_slots: Indices  # chose a fix
    restarting_slots: Indices
    restarted_fixes: Indices  # the fix that each restarting slot tried


class AgentViews:
    """The agent's view of each of `count` sessions.

    Attributes:
        mask: [slots, actions], the actions that were legal at the last `observe`.
        inspected: [slots, inspections], the sections that have been revealed.
        pending: [slots], the fix that the next restart will try, or `NO_FIX`.
        left: for each budget, [slots], how much of it is left.
    """

    def __init__(self, names: Names, count: int, further_features: Sequence[str] = ()) -> None:
        self.layout = Layout(names, further_features)
        self.mask = np.ones((count, len(self.layout.action_names)), bool)
        self.inspected = np.zeros((count, len(INSPECTED_SECTIONS)), bool)
        self.pending = np.full(count, NO_FIX)
        self.left = {budget: np.zeros(count, np.int64) for budget in BUDGET_UNITS}

        self._slots = np.arange(count)
        self._is_code_fix = np.char.startswith(np.array(names.fixes), CODE_FIX_PREFIX)
        self._evidence = np.zeros((count, len(names.feature_names)), np.float32)  # hidden until it is revealed
        self._observations = np.zeros((count, len(self.layout.feature_names)), np.float32)
        # These share their memory with the observations.
        self._sections = {name: self._observations[:, span] for name, span in self.layout.sections.items()}

    @property
    def tried(self) -> Flags:
        """Return the fixes that have been restarted with, [slots, fixes]."""
        return self._sections["tried"] > 0

    def reset(self, slots: Indices, evidence: NDArray[np.float32], budgets: Budgets) -> None:
        """Start sessions in `slots`, [n], on runs whose features are `evidence`, [n, run features]."""
        for budget, amount in budgets.items():
            self.left[budget][slots] = amount
        self._observations[slots] = 0
        self._begin_round(slots, evidence)

    def observe(self) -> dict[str, NDArray[Any]]:
        """Return copies of the masks, [slots, actions], and the observations, [slots, features].

        Call it after each reset and step, as it updates the mask.
        """
        has_inspection = (self.left["inspections"] > 0)[:, None]
        has_restart = (self.left["restarts"] > 0)[:, None]
        has_read_code = self.inspected[:, CODE_SECTION, None]
        has_pending_fix = (self.pending != NO_FIX)[:, None]

        actions = self.layout.actions
        self.mask[:, actions[Kind.INSPECT]] = self.inspected | has_inspection
        self.mask[:, actions[Kind.FIX]] = has_restart & (has_read_code | ~self._is_code_fix)
        self.mask[:, actions[Kind.RESTART]] = has_pending_fix

        self._sections["can_restart"][:] = has_pending_fix
        for column, (budget, unit) in enumerate(BUDGET_UNITS.items()):
            self._sections["left"][:, column] = np.minimum(self.left[budget] / unit, LIMIT)
        return {"action_mask": self.mask.astype(np.int8), "observations": self._observations.copy()}

    def step(self, actions: Indices, playing: Flags) -> Effects:
        """Take `actions`, [slots], where `playing`, [slots], is true. An illegal action only uses up a step.

        Only the caller knows how a restart turns out, and gives that to `show_restart` afterwards.
        """
        legal = self.mask[self._slots, actions] & playing
        kind = np.where(legal, self.layout.kind[actions], NO_KIND)
        argument = self.layout.argument[actions]
        self.left["steps"] -= playing

        looking = np.flatnonzero(kind == Kind.INSPECT)
        is_repeat = self.inspected[looking, argument[looking]]
        inspecting = looking[~is_repeat]
        first_inspections = self._inspect(inspecting, argument[inspecting])

        fixing = np.flatnonzero(kind == Kind.FIX)
        self._choose_fix(fixing, argument[fixing])

        restarting = np.flatnonzero(kind == Kind.RESTART)
        restarted_fixes = self.pending[restarting]
        self._restart(restarting, restarted_fixes)

        return Effects(
            legal=legal,
            diagnosed=kind == Kind.DIAGNOSE,
            argument=argument,
            inspecting_slots=first_inspections,
            fixing_slots=fixing,
            restarting_slots=restarting,
            restarted_fixes=restarted_fixes,
        )

    def show_restart(self, slots: Indices, restart_features: NDArray[np.float32]) -> None:
        """Show `slots`, [n], the features of the restarts that they have just made, [n, restart features]."""
        self._sections["restart"][slots] = restart_features

    def _begin_round(self, slots: Indices, evidence: NDArray[np.float32]) -> None:
        """Load a run's evidence into each of `slots`, and reveal its free sections. Clear their observations first."""
        self._evidence[slots] = evidence
        self.inspected[slots] = False
        self.pending[slots] = NO_FIX
        for section in ALWAYS_VISIBLE:
            self._reveal(section, slots)

    def _reveal(self, section: str, slots: Indices) -> None:
        self._sections[section][slots] = self._evidence[slots, self.layout.sections[section]]

    def _inspect(self, slots: Indices, inspections: Indices) -> Indices:
        """Reveal a section in each of `slots`, and return those that have not seen it in this episode."""
        self.inspected[slots, inspections] = True
        self._sections["inspected"][slots, inspections] = 1
        self.left["inspections"][slots] -= 1
        for inspection in np.flatnonzero(np.bincount(inspections)):  # each one that occurs
            self._reveal(INSPECTED_SECTIONS[inspection], slots[inspections == inspection])
        return slots

    def _choose_fix(self, slots: Indices, fixes: Indices) -> None:
        self.pending[slots] = fixes
        self._sections["pending"][slots] = 0
        self._sections["pending"][slots, fixes] = 1

    def _restart(self, slots: Indices, fixes: Indices) -> None:
        self._sections["last_restart"][slots] = self._sections["pending"][slots]
        self._sections["tried"][slots, fixes] = 1
        self._sections["pending"][slots] = 0
        self.pending[slots] = NO_FIX
        self.left["restarts"][slots] -= 1
