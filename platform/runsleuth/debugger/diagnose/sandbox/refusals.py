"""Tells a script that the sandbox stopped from one that crashed by itself.

The script's processes note the writes that were refused and the errors that ended them. The command then judges those
notes from outside, where it can see whether the user could really have written there.
"""

import errno
import json
import os
import re
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from runsleuth.debugger.diagnose.sandbox.isolation import Isolation
from runsleuth.debugger.diagnose.sandbox.places import is_within, nearest_existing
from runsleuth.errors import one_line

REFUSING_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EOVERFLOW, errno.EXDEV, errno.EBUSY)
# Native writers, and workers whose errors are passed on, keep no errno. Their text is all that there is.
REFUSING_TEXTS = (
    *map(os.strerror, REFUSING_ERRORS),
    "runsleuth diagnose refused",
    "cannot be opened",  # torch
    "unable to open database file",  # SQLite
    "attempt to write a readonly database",
)
MOST_QUOTED = 200

# A write is "refused" by our own guard in Python, and "denied" by the kernel.
Kind = Literal["refused", "denied", "full", "missing", "program", "assertion", "other"]
KINDS_BY_ERRNO: dict[int, Kind] = {errno.ENOSPC: "full", errno.ENOENT: "missing"}


@dataclass(frozen=True)
class Note:
    """A write that the guard refused, or an error that a process did not catch."""

    kind: Kind
    text: str = ""
    paths: list[str] = field(default_factory=list)


def add_note(notes: Path, note: Note) -> None:
    """Append a note. Many processes may do so at once."""
    with notes.open("a") as file:
        file.write(json.dumps(asdict(note)) + "\n")


def read_notes(notes: Path) -> list[Note]:
    """Return the notes of a run that has ended."""
    lines = notes.read_text().splitlines(keepends=True) if notes.exists() else []
    return [Note(**json.loads(line)) for line in lines if line.endswith("\n")]


def note_uncaught_error(notes: Path) -> None:
    """Note the error that is ending this process, if one is, and each error that led to it."""
    error: BaseException | None = getattr(sys, "last_value", None)
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        add_note(notes, _classify(error))
        error = error.__cause__ or error.__context__


def _classify(error: BaseException) -> Note:
    import subprocess  # not at the top, where every process of the script would pay for it

    text = one_line(error)
    quoted = text if len(text) <= MOST_QUOTED else "..." + text[-MOST_QUOTED:]
    if isinstance(error, OSError) and error.errno:
        names = [name for name in (error.filename, error.filename2) if isinstance(name, str | bytes | os.PathLike)]
        paths = [os.path.realpath(os.fsdecode(name)) for name in names]
        kind = "denied" if error.errno in REFUSING_ERRORS else KINDS_BY_ERRNO.get(error.errno, "other")
        return Note(kind, quoted, paths)
    if isinstance(error, subprocess.CalledProcessError):
        words = re.split(r"[\s'\"<>;=]+", error.cmd) if isinstance(error.cmd, str) else map(str, error.cmd)
        paths = [os.path.realpath(word) for word in words if word and not _is_program(word)]
        return Note("program", quoted, paths)
    if any(sign in text for sign in REFUSING_TEXTS):
        return Note("denied", quoted)
    return Note("assertion" if isinstance(error, AssertionError) else "other", quoted)


def _is_program(word: str) -> bool:
    return word.endswith((".py", ".sh")) or (os.path.isfile(word) and os.access(word, os.X_OK))


def refused_paths(notes: list[Note]) -> list[str]:
    """Return the paths that the guard refused, and that the user could have written."""
    paths = (path for note in notes if note.kind == "refused" for path in note.paths)
    return [path for path in dict.fromkeys(paths) if _user_may_write(path)]


def explain_failure(notes: list[Note], isolation: Isolation) -> str | None:
    """Say how the sandbox made the script fail, or return None if it failed by itself."""
    errors = [note for note in notes if note.kind != "refused"]
    for error in errors:
        explanation = _explain(error, isolation)
        if explanation:
            return explanation
    refused = refused_paths(notes)
    missed = [path for error in errors if error.kind == "missing" for path in error.paths if is_within(path, *refused)]
    if missed:
        return f"it refused a write to {missed[0]}, which the script then looked for"
    if refused and not errors:
        return f"it refused a write to {refused[-1]}, which seems to be why the script gave up"
    return None


def may_hide_refusal(notes: list[Note], isolation: Isolation) -> bool:
    """Return whether a failure gave no reason of its own, in the mode where a refusal may go unseen."""
    return isolation.mode == "python" and all(note.kind in ("refused", "program", "assertion") for note in notes)


def _explain(error: Note, isolation: Isolation) -> str | None:
    paths = [isolation.real_path(path) for path in error.paths]
    if error.kind == "full":
        return "its scratch space is full. Set TMPDIR to a larger disk"
    if not isolation.refuses_writes:
        return None
    if error.kind == "denied" and not paths:
        return f"it seems to have refused a write ({error.text})"
    if error.kind == "denied" and all(map(_user_may_write, paths)):
        return f"it refused a write to {paths[-1]}"
    is_in_the_copy = paths != error.paths  # Only there does the script know a file by another path than its real one.
    if error.kind == "missing" and is_in_the_copy and not isolation.fence and _was_left_out(paths[0], isolation):
        return f"its copy of the project lacks {paths[0]}"
    if error.kind == "program":
        closed = [path for path in error.paths if _is_closed(path, isolation) and _user_may_write(path)]
        return f"it seems to have refused another program's write to {closed[-1]}" if closed else None
    return None


def _was_left_out(path: str, isolation: Isolation) -> bool:
    return not os.path.exists(isolation.copy + nearest_existing(path))


def _is_closed(path: str, isolation: Isolation) -> bool:
    if isolation.mode == "kernel":
        return is_within(path, *isolation.read_only)
    return isolation.fence is not None and not is_within(path, "/dev", *isolation.writable)


def _user_may_write(path: str) -> bool:
    return os.access(nearest_existing(path), os.W_OK)
