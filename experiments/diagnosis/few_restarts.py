"""The debugger env as a script meets it: mostly with no restart, and otherwise with one to three."""

from typing import Any

import gymnasium
import numpy as np

from runsleuth.env.vector import TrainingDebuggerVector

UNMEASURED = "fixes"  # among a case's missing evidence: no fix was tried on it, so it gets no restart
RESTARTS = (0, 0, 0, 1, 2, 3)


class FewRestarts(TrainingDebuggerVector):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        sessions, reset, rng = self.sessions, self.sessions.reset, np.random.default_rng(0)
        measured = np.array([UNMEASURED not in own for own in sessions.bank.table["missing"].to_pylist()])

        def reset_with_few(slots: np.ndarray) -> None:
            reset(slots)
            sessions.left["restarts"][slots] = rng.choice(RESTARTS, len(slots)) * measured[sessions.case[slots]]

        sessions.reset = reset_with_few


gymnasium.register("FewRestarts-v0", "runsleuth.env.single:TrainingDebugger", vector_entry_point=FewRestarts)
