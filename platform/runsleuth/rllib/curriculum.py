"""When to move on to the next phase. It knows nothing of RLlib."""

from collections.abc import Mapping, Sequence
from typing import Any

from runsleuth.errors import InputError

FIRST_STATE = {"phase": 0, "recent": []}


class Curriculum:
    """Each phase has a `name`, `env` settings for `set_phase`, and all but the last a `promote_at`."""

    def __init__(self, phases: Sequence[Mapping[str, Any]], window: int) -> None:
        if not phases or window < 1:
            raise InputError("a curriculum needs at least one phase, and a window of at least one episode")
        for phase in phases[:-1]:
            if phase.get("promote_at") is None:
                raise InputError(f'phase "{phase["name"]}" has no promote_at, so the next would never be reached')
        self._phases = phases
        self._window = window
        self.phase = 0
        self._recent: list[tuple[float, float]] = []  # episodes and their summed returns, for each iteration

    @property
    def name(self) -> str:
        return str(self._phases[self.phase]["name"])

    def settings(self) -> dict[str, Any]:
        """Settings stay until a later phase changes them, so a new env needs all phases so far."""
        return {key: value for phase in self._phases[: self.phase + 1] for key, value in phase.get("env", {}).items()}

    def observe(self, episodes: float, returns: float) -> bool:
        """Take one iteration's episodes that began in this phase. True if they earn a promotion."""
        if self.phase == len(self._phases) - 1 or not episodes:
            return False
        self._recent.append((episodes, returns))
        while sum(count for count, _ in self._recent[1:]) >= self._window:
            del self._recent[0]
        count, total = map(sum, zip(*self._recent, strict=True))
        if count < self._window or total / count < self._phases[self.phase]["promote_at"]:
            return False
        self.phase, self._recent = self.phase + 1, []
        return True

    def get_state(self) -> dict[str, Any]:
        return {"phase": self.phase, "recent": [list(entry) for entry in self._recent]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if state["phase"] >= len(self._phases):
            raise InputError(
                f"the checkpoint is in phase {state['phase'] + 1}, and this curriculum has only {len(self._phases)}"
            )
        self.phase = state["phase"]
        self._recent = [(episodes, returns) for episodes, returns in state["recent"]]
