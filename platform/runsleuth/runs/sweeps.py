"""A sweep folder's record: the experiment, and the trials planned from it. Each trial is a run folder beside it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runsleuth.errors import InputError
from runsleuth.files import read_json, write_whole
from runsleuth.runs.folder import SWEEP_FILE

FORMAT_VERSION = 1
WINNER_FILE = "best.yaml"


@dataclass(frozen=True)
class PlannedTrial:
    name: str
    seed: int
    values: dict[str, Any]  # by dotted key


@dataclass(frozen=True)
class SweepRecord:
    experiment: dict[str, Any]
    trials: list[PlannedTrial]


def write_sweep(folder: Path, record: SweepRecord) -> None:
    write_whole(
        folder / SWEEP_FILE, json.dumps({"format_version": FORMAT_VERSION, **asdict(record)}, indent=2).encode()
    )


def read_sweep(folder: Path) -> SweepRecord | None:
    if not (path := folder / SWEEP_FILE).exists():
        return None
    content = read_json(path, FORMAT_VERSION)
    try:
        return SweepRecord(dict(content["experiment"]), [PlannedTrial(**trial) for trial in content["trials"]])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: it lacks its experiment or its trials") from error
