"""Chooses the folder for a run or a sweep, and makes sure that it is this process's to write."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
def _made(folder: Path) -> Iterator[None]:
    """Make the folder and its parents, and remove them again if nothing goes into them."""
    missing = [path for path in (folder, *folder.parents) if not os.path.exists(path)]
    make_writable_folder(folder)
    try:
        yield
    finally:
        with suppress(OSError):  # not empty
            for path in missing:
                path.rmdir()


@contextmanager
def _locked(folder: Path, seconds: float) -> Iterator[None]:
    path = folder / LOCK_FILE
    is_new = not path.exists()
    try:
        lock = FileLock(path, thread_local=False).acquire(seconds)
    except Timeout as error:
        raise InputError(f"another process is writing to {folder}") from error
    with lock:
        try:
            yield
        except InputError:
            if is_new:
                path.unlink(missing_ok=True)
            raise
        finally:
            if list(folder.glob("*")) == [path]:
                path.unlink()


@contextmanager
def claimed(
    location: Location, kind: str, resume: bool, wanted: Callable[[str], bool] = lambda _: True
) -> Iterator[Mirror]:
    """Hold the location for one writer. If the work is refused, nothing that was made here is left behind."""
    with mirrored(location, wanted) as mirror, _made(mirror.path):
        _check_free(mirror.path, kind, resume)
        with _locked(mirror.path, LOCK_SECONDS if resume else 0):
            _check_free(mirror.path, kind, resume)
            yield mirror
