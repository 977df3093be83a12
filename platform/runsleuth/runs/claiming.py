"""Chooses the folder for a run or a sweep, and makes sure that it is this process's to write."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from runsleuth.errors import InputError
from runsleuth.files import make_writable_folder
from runsleuth.runs import folder as names
from runsleuth.runs.location import Location, Mirror, mirrored

LOCK_FILE = ".lock"
LOCK_SECONDS = 15  # the trials of a sweep whose driver was killed take a few seconds to follow it
COMMANDS = {"run": "runsleuth train", "sweep": "runsleuth sweep FILE"}
KINDS = {"run": names.RECORD_FILE, "sweep": names.SWEEP_FILE}


def folder_name(name: str) -> str:
    return "".join(letter if letter.isalnum() or letter in "-_" else "-" for letter in name)[:80].strip("-") or "run"


def default_folder(parent: Path, name: str, resume: bool) -> Path:
    """The first of `name`, `name-2` and so on that is free, or to resume, the last that is taken."""
    stem = folder_name(name)

    def numbered(number: int) -> Path:
        return parent / (stem if number == 1 else f"{stem}-{number}")

    taken = len(list(takewhile(os.path.exists, map(numbered, count(1)))))
    return numbered(max(taken, 1) if resume else taken + 1)


def _check_free(folder: Path, kind: str, resume: bool) -> None:
    for held, record in KINDS.items():
        if (folder / record).exists():
            if resume and held == kind:
                return
            advice = (
                "Add --resume to go on with it, or choose"
                if held == kind
                else f"{COMMANDS[held]} --resume goes on with it. Or choose"
            )
            raise InputError(f"{folder} already holds a {held}, which is never overwritten. {advice} another --out.")
    for name in (names.EXPERIMENT_FILE, names.RESULTS_FILE, names.ERROR_FILE, names.CHECKPOINTS_FOLDER, "best.yaml"):
        if (folder / name).exists():
            raise InputError(f"{folder} already holds {name}, which a {kind} would overwrite. Choose another --out.")


@contextmanager
def claimed(
    location: Location, kind: str, resume: bool, wanted: Callable[[str], bool] = lambda _: True
) -> Iterator[Mirror]:
    """If nothing goes into a folder that was made here, it is removed again."""
    with mirrored(location, wanted) as mirror:
        folder, existed = mirror.path, os.path.exists(mirror.path)
        make_writable_folder(folder)
        _check_free(folder, kind, resume)
        try:
            lock = FileLock(folder / LOCK_FILE, thread_local=False).acquire(LOCK_SECONDS if resume else 0)
        except Timeout as error:
            raise InputError(f"another process is writing to {folder}") from error
        try:
            with lock:
                _check_free(folder, kind, resume)
                yield mirror
        finally:
            if not existed and {path.name for path in folder.iterdir()} <= {LOCK_FILE}:
                (folder / LOCK_FILE).unlink(missing_ok=True)
                folder.rmdir()
