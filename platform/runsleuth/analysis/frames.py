"""Reads runs into one tidy frame."""

import json
import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd

from runsleuth.errors import InputError
from runsleuth.files import user_path
from runsleuth.runs.folder import RECORD_FILE, RunFolder, flattened

LEADING_COLUMNS = {
    "trial": "string",
    "status": "string",
    "seed": "int64",
    "iteration": "int64",
    "env_steps": "int64",
    "seconds": "float64",
    "episodes": "int64",
    "episode_return": "float64",
    "phase": "string",
}


def _runs_under(path: Path) -> list[Path]:
    if not path.is_dir():
        raise InputError(f"{path} is not a folder")
    records = [path / RECORD_FILE] if (path / RECORD_FILE).exists() else sorted(path.rglob(RECORD_FILE))
    if not records:
        raise InputError(f"{path} holds no run: there is no {RECORD_FILE} in or below it")
    return [record.parent for record in records]


def _rows(run: Path, trial: str) -> list[dict[str, Any]]:
    folder = RunFolder(run)
    record = folder.record()
    # Lists become JSON text, so that every config column can be grouped by.
    config = {
        key: json.dumps(value) if isinstance(value, list) else value
        for key, value in flattened(record["experiment"], ".", prefix="config/").items()
    }
    constant = {"trial": trial, "status": record.get("status"), "seed": config.get("config/seed", 0)}
    results = folder.results()
    if not results and constant["status"] != "running":
        warnings.warn(f"{run} has no rows: it ended ({constant['status']}) before its first iteration", stacklevel=2)
    return [constant | row | config for row in results]


def load(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> pd.DataFrame:
    """One row for each iteration of each run in or below the given folders. A run may still be going.

    `trial` is the run folder's name, or its whole path where two runs share a name.
    """
    runs = list(dict.fromkeys(run for location in (path, *more) for run in _runs_under(user_path(location))))
    names = Counter(run.name for run in runs)
    frame = pd.DataFrame([row for run in runs for row in _rows(run, run.name if names[run.name] == 1 else str(run))])
    rest = sorted(set(frame.columns) - set(LEADING_COLUMNS), key=lambda name: (name.startswith("config/"), name))
    return frame.reindex(columns=[*LEADING_COLUMNS, *rest]).astype(LEADING_COLUMNS)
