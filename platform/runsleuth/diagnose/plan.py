"""What the command and the script's processes tell each other, through a scratch folder."""

import functools
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from runsleuth.errors import one_line

VARIABLE = "RUNSLEUTH_DIAGNOSIS"

REPORT = "report.json"
PULSE = "pulse"
STOP = "stop"
DONE = "done"
ISOLATION = "isolation.json"
NOTES = "notes.jsonl"
NOT_STARTED = "not-started"
PROBE_FAILURE = "probe-failure"


@dataclass(frozen=True)
class Plan:
    """One run of a script. It travels in an environment variable."""

    scratch: str
    parent: int
    max_steps: int
    seed: int | None
    fix: str | None

    @property
    def folder(self) -> str:
        """The part of the scratch folder that both sides of the sandbox see."""
        return os.path.join(self.scratch, "messages")

    def path(self, name: str) -> Path:
        return Path(self.folder, name)

    def encoded(self) -> str:
        return json.dumps(asdict(self))


@functools.cache
def current_plan() -> Plan:
    """Return the plan that this process was started with, even if the script has since cleared its environment."""
    return Plan(**json.loads(os.environ[VARIABLE]))


def note_probe_failure(error: Exception) -> None:
    """Tell the command of the first error in the probe's own code."""
    path = current_plan().path(PROBE_FAILURE)
    if not path.exists():
        path.write_text(one_line(error), errors="backslashreplace")
