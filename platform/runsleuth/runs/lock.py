"""Chooses the folder for a run or a sweep, and makes sure that it is this process's to write."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from runsleuth.errors import InputError
from runsleuth.files import make_writable_folder
from runsleuth.runs.folder import CHECKPOINTS_FOLDER, ERROR_FILE, EXPERIMENT_FILE, RECORD_FILE, RESULTS_FILE, SWEEP_FILE
from runsleuth.runs.storage import Location, Mirror, mirrored
from runsleuth.runs.sweeps import WINNER_FILE

LOCK_FILE = ".lock"
LOCK_SECONDS = 15  # the trials of a sweep whose driver was killed take a few seconds to follow it
COMMANDS = {"run": "runsleuth train", "sweep": "runsleuth sweep FILE"}
RECORD_FILES = {"run": RECORD_FILE, "sweep": SWEEP_FILE}
LONGEST_NAME = 80


def folder_name(name: str) -> str:
    """Return a form of the name that is safe as the name of a file or a folder."""
    safe = "".join(letter if letter.isalnum() or letter in "-_" else "-" for letter in name)
    return safe[:LONGEST_NAME].strip("-") or "run"


def default_folder(parent: Path, name: str, resume: bool) -> Path:
    """Return the first of `name`, `name-2` and so on that is free. To resume, return the last that is taken."""
    stem = folder_name(name)

    def numbered(number: int) -> Path:
        return parent / (stem if number == 1 else f"{stem}-{number}")

    first_free = 1
    while os.path.exists(numbered(first_free)):
        first_free += 1
    if resume and first_free > 1:
        return numbered(first_free - 1)
    return numbered(first_free)


def _check_free(folder: Path, kind: str, resume: bool) -> None:
    """Refuse a folder in which a new run or sweep would overwrite anything."""
    for held_kind, record_file in RECORD_FILES.items():
        if not (folder / record_file).exists():
            continue
        if held_kind != kind:
            advice = f"{COMMANDS[held_kind]} --resume goes on with it. Or choose another --out."
        elif resume:
            return
        else:
            advice = "Add --resume to go on with it, or choose another --out."
        raise InputError(f"{folder} already holds a {held_kind}, which is never overwritten. {advice}")
    for name in (EXPERIMENT_FILE, RESULTS_FILE, ERROR_FILE, CHECKPOINTS_FOLDER, WINNER_FILE):
        if resume and (folder / name).exists():
            raise InputError(f"cannot resume {folder}: it holds {name}, and has no {RECORD_FILES[kind]}")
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
    """Hold the folder's lock, after waiting up to `seconds` for it. Refused work leaves no new lock file."""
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
    """Hold the location for one writer. If the work is refused, nothing that was made here is left behind.

    `kind` is "run" or "sweep". `wanted` chooses, by relative path, the files to download from a remote location.
    """
    with mirrored(location, wanted) as mirror, _made(mirror.path):
        _check_free(mirror.path, kind, resume)
        with _locked(mirror.path, LOCK_SECONDS if resume else 0):
            _check_free(mirror.path, kind, resume)  # another process may have written before the lock was ours
            yield mirror
