"""What the command and the script's processes tell each other, through a scratch folder."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "RUNSLEUTH_DIAGNOSIS"
REPORT, PULSE, STOP, DONE, FILES = "report.json", "pulse", "stop", "done", "files"


@dataclass(frozen=True)
class Plan:
    folder: str
    parent: int
    max_steps: int
    seed: int | None
    fix: str | None

    def path(self, name: str) -> Path:
        return Path(self.folder, name)

    def encoded(self) -> str:
        return json.dumps(asdict(self))


def current_plan() -> Plan:
    return Plan(**json.loads(os.environ[VARIABLE]))
