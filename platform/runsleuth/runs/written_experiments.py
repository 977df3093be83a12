"""Follows a project's move in the experiment files that we write: a sweep's winners, and a run's own.

Their paths are absolute, so that a copy of such a file works anywhere. The record beside it tells how they have moved.
"""

import re
from pathlib import Path
from typing import Any

from runsleuth.errors import InputError
from runsleuth.files import read_json
from runsleuth.runs.folder import EXPERIMENT_FILE, SWEEP_FILE, RunFolder
from runsleuth.runs.relocation import relocated
from runsleuth.runs.sweeps import FORMAT_VERSION

WINNER_FILES = re.compile(r"best(-\d+)?\.yaml")


def _record_beside(file: Path) -> dict[str, Any]:
    try:
        if file.name == EXPERIMENT_FILE:
            return RunFolder(file.parent).record()
        if WINNER_FILES.fullmatch(file.name):
            return read_json(file.with_name(SWEEP_FILE), FORMAT_VERSION)
    except InputError:
        pass  # The file is the user's own, or must do without its record.
    return {}


def with_moves_followed(experiment: dict[str, Any], file: Path) -> dict[str, Any]:
    """Return the content of an experiment file, with each path that has moved along with the file in its new place."""
    followed: dict[str, Any] = relocated(_record_beside(file) | {"experiment": experiment}, file.parent)["experiment"]
    return followed
