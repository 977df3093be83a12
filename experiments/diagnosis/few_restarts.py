"""Registers the debugger env as a script meets it: mostly with no restart, and otherwise with one to three."""

from typing import Any

import gymnasium
import numpy as np

from runsleuth.debugger.env.vector import TrainingDebuggerVector

UNMEASURED = "fixes"  # among a case's missing evidence, it says that no fix was tried, so the case gets no restart
RESTARTS = (0, 0, 0, 1, 2, 3)  # each episode draws its budget from these


class FewRestarts(TrainingDebuggerVector):
    """This env draws each episode's budget of restarts as the episode begins."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        sessions = self.sessions
        original_reset = sessions.reset
        rng = np.random.default_rng(0)
        is_measured = np.array([UNMEASURED not in missing for missing in sessions.bank.table["missing"].to_pylist()])

        def reset_with_few_restarts(slots: np.ndarray) -> None:
            original_reset(slots)
            budgets = rng.choice(RESTARTS, len(slots))
            sessions.left["restarts"][slots] = np.where(is_measured[sessions.case[slots]], budgets, 0)

        sessions.reset = reset_with_few_restarts


gymnasium.register("FewRestarts-v0", "runsleuth.debugger.env.single:TrainingDebugger", vector_entry_point=FewRestarts)
