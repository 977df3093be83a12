"""Finds the runs in and below a folder, and tells the sound ones from the damaged."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from runsleuth.analysis.results import read_results
from runsleuth.errors import InputError
from runsleuth.files import NewerFormatError
from runsleuth.runs.episodes import read_episodes
from runsleuth.runs.folder import RECORD_FILE, RESULTS_FILE, SWEEP_FILE, RunFolder
from runsleuth.runs.sweeps import read_sweep


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    record: dict[str, Any]
    status: str
    rows: pa.Table


@dataclass(frozen=True)
class Damage:
    folder: Path
    error: InputError
    skipped: bool = True  # a sweep's trials can be read without its own record


def _folders_under(root: Path, damage: list[Damage]) -> Iterator[Path]:
    def note_unreadable(error: OSError) -> None:
        damage.append(Damage(Path(error.filename), InputError(f"cannot read {error.filename}: {error.strerror}")))

    for parent, folders, files in os.walk(root, onerror=note_unreadable):
        folder = Path(parent)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if RECORD_FILE in files or (RESULTS_FILE in files and folder != root):
            yield folder
        if RECORD_FILE in files:
            folders.clear()
        if SWEEP_FILE in files:
            try:
                read_sweep(folder)
            except NewerFormatError as error:
                damage.append(Damage(folder, error))
                folders.clear()
            except InputError as error:
                damage.append(Damage(folder, error, skipped=False))


def _checked(run: RunFolder, record: dict[str, Any], rows: pa.Table | InputError, episodes: bool) -> StoredRun:
    if isinstance(rows, InputError):
        raise rows
    if record["status"] == "finished" and not len(rows):
        raise InputError(f"{run.path / RESULTS_FILE} is missing or empty, though the run has finished")
    if episodes:
        read_episodes(run.path)
    return StoredRun(run, record, run.status(record), rows)


def stored_runs(root: Path, episodes: bool) -> tuple[list[StoredRun], list[Damage]]:
    """Return the sound runs, and the damage. It is an error if `root` itself is damaged, or holds nothing sound."""
    damage: list[Damage] = []
    records = {}
    for folder in _folders_under(root, damage):
        try:
            records[folder] = RunFolder(folder).record()
        except InputError as error:
            damage.append(Damage(folder, error))
    runs = [RunFolder(folder) for folder in records]
    sound = []
    for run, rows in zip(runs, read_results(runs), strict=True):
        try:
            sound.append(_checked(run, records[run.path], rows, episodes))
        except InputError as error:
            damage.append(Damage(run.path, error))

    for found in damage:
        if found.folder == root:
            raise found.error
    if damage and not sound:
        raise InputError(f"{root} holds no run that can be read: {damage[0].error}")
    if not sound:
        raise InputError(f"{root} holds no run: there is no {RECORD_FILE} in or below it")
    return sound, damage
