"""Finds the files that an experiment names, and takes fingerprints by which they are known again after a move."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, TypeGuard

from runsleuth.cluster.shipped import localized
from runsleuth.runs.folder import RECORD_FILE, SWEEP_FILE

# Ray unpacks a job's working folder anew for each session, and for each change to its content.
JOB_FOLDER = re.compile(r"^/.*?/_ray_pkg_[0-9a-f]+(?=/|$)")
ANY_JOB_FOLDER = "/_ray_pkg_"
SAMPLES = 16  # of a file that is too large to read whole at each start
SAMPLE_BYTES = 2**18
MOST_ENTRIES = 1000  # of a folder
UNREAD = ("runtime_env",)  # sections of an experiment whose paths get no fingerprint


def split_source(text: str) -> tuple[str, str]:
    """Split "/p/env.py:Env" into "/p/env.py" and ":Env". A plain path has an empty second part."""
    file, _, name = text.rpartition(":")
    return (file, f":{name}") if file.endswith(".py") else (text, "")


def is_path(value: object) -> TypeGuard[str]:
    """Say whether a value in a stored experiment is an absolute path."""
    return isinstance(value, str) and value.startswith("/") and "\0" not in value


def without_job_folder(text: str) -> str:
    """Return the path with a Ray job's working folder, if it is in one, under a name that all jobs share."""
    return JOB_FOLDER.sub(ANY_JOB_FOLDER, text)


def _paths_in(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from _paths_in(list(value.values()))
    elif isinstance(value, list):
        for part in value:
            yield from _paths_in(part)
    elif is_path(value):
        file, _ = split_source(value)
        yield file


def _file_digest(path: Path) -> str:
    """Return a digest of the file's size and content. A large file is sampled at even intervals."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    if size <= SAMPLES * SAMPLE_BYTES:
        starts = list(range(0, size, SAMPLE_BYTES))
    else:
        starts = [(size - SAMPLE_BYTES) * number // (SAMPLES - 1) for number in range(SAMPLES)]
    with path.open("rb") as file:
        for start in starts:
            file.seek(start)
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()


def _entries(folder: Path) -> Iterator[Path]:
    """Yield the folder and all below it in a fixed order, without hidden entries, caches and runs."""
    for parent, folders, files in os.walk(folder):
        if RECORD_FILE in files or SWEEP_FILE in files:  # results, which grow
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        yield Path(parent)
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def _folder_digest(folder: Path) -> str:
    """Return a digest of the names and sizes of the folder's files, and of the content of the first few."""
    files = [entry for entry in islice(_entries(folder), MOST_ENTRIES) if entry.is_file()]
    digest = hashlib.sha256()
    for number, file in enumerate(files):
        mark = _file_digest(file) if number < SAMPLES else str(file.stat().st_size)
        digest.update(os.fsencode(file.relative_to(folder)) + mark.encode())
    return digest.hexdigest()


def fingerprint(path: str) -> str | None:
    """Return a digest of a file or a folder, or None if there is none to read. Large ones are only sampled."""
    try:
        here = localized(Path(path))
        if here.is_dir():
            return _folder_digest(here)
        return _file_digest(here) if here.is_file() else None
    except OSError:
        return None


def fingerprints_of(experiment: Mapping[str, Any]) -> dict[str, str]:
    """Return the fingerprint of each file and folder that the experiment names, by its path."""
    sections = [value for key, value in experiment.items() if key not in UNREAD]
    paths = dict.fromkeys(_paths_in(sections))
    found = {path: fingerprint(path) for path in paths}
    return {path: digest for path, digest in found.items() if digest}
