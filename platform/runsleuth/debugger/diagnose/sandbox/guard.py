"""Runs inside the script in the weaker mode, and refuses Python's writes outside the copy.

Behind a fence it names the refused path, and covers modes and times, which Landlock does not. Without a fence it is
all that stands before an absolute path.
"""

import errno
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from runsleuth.debugger.diagnose.sandbox.isolation import Isolation
from runsleuth.debugger.diagnose.sandbox.places import is_within

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
DEVICES = ("/dev", "/proc")


class Changed(NamedTuple):
    """Where an audit event's arguments name a path that the call changes."""

    path: int
    folder_descriptor: int | None = None
    follows_link: bool = False


EVENTS = {
    "open": [Changed(0, follows_link=True)],
    "os.chmod": [Changed(0, 2, follows_link=True)],
    "os.chown": [Changed(0, 3, follows_link=True)],
    "os.link": [Changed(0, 2, follows_link=True), Changed(1, 3)],  # a hard link would be a way to write its source
    "os.mkdir": [Changed(0, 2)],
    "os.remove": [Changed(0, 1)],
    "os.removexattr": [Changed(0, follows_link=True)],
    "os.rename": [Changed(0, 2), Changed(1, 3)],
    "os.rmdir": [Changed(0, 1)],
    "os.setxattr": [Changed(0, follows_link=True)],
    "os.symlink": [Changed(1, 2)],
    "os.truncate": [Changed(0, follows_link=True)],
    "os.utime": [Changed(0, 3, follows_link=True)],
    "shutil.rmtree": [Changed(0, 1)],
    "sqlite3.connect": [Changed(0, follows_link=True)],
}


class Guard:
    """Raises PermissionError for a write outside the writable folders, and tells `record` its path."""

    def __init__(self, isolation: Isolation, record: Callable[[str], None]) -> None:
        self._isolation = isolation
        self._record = record

    def watch_python(self) -> None:
        """Check every file call that Python itself makes."""
        sys.addaudithook(self._audit)

    def watch_torch(self) -> None:
        """Check the commonest ways to save a model, which open their files in native code."""
        import safetensors.torch
        import torch

        scripted = torch.jit.RecursiveScriptModule  # type: ignore[attr-defined]
        owners = (torch, torch.serialization, torch.jit, torch.export, torch.jit.ScriptModule, scripted)
        savers: list[tuple[object, str, str]] = [(owner, "save", "f") for owner in owners]
        for owner, name, keyword in (*savers, (safetensors.torch, "save_file", "filename")):
            setattr(owner, name, self._checking(getattr(owner, name), keyword))

    def _checking(self, save: Callable[..., Any], keyword: str) -> Callable[..., Any]:
        @functools.wraps(save)
        def checked(*args: Any, **kwargs: Any) -> Any:
            self._check(args[1] if len(args) > 1 else kwargs.get(keyword), None, follows_link=True)
            return save(*args, **kwargs)

        return checked

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in EVENTS:
            return
        if event == "open" and not arguments[2] & WRITING_FLAGS:
            return
        if event == "os.mkdir" and os.path.lexists(arguments[0]):
            return  # `exist_ok` needs the error that says so
        if event == "sqlite3.connect" and self._isolation.fence:
            return  # it may only be reading
        for changed in EVENTS[event]:
            descriptor = None if changed.folder_descriptor is None else arguments[changed.folder_descriptor]
            self._check(arguments[changed.path], descriptor, changed.follows_link)

    def _check(self, given: object, folder_descriptor: int | None, follows_link: bool) -> None:
        if not isinstance(given, str | bytes | os.PathLike):
            return  # a file that is open already
        path = os.fsdecode(given)
        if os.path.normpath(path) in ("/dev/stdout", "/dev/stderr"):
            return
        if folder_descriptor is not None and folder_descriptor >= 0:
            path = os.path.join(f"/dev/fd/{folder_descriptor}", path)
        if follows_link:
            path = os.path.realpath(path)
        else:
            folder, name = os.path.split(path.rstrip("/"))
            path = os.path.normpath(os.path.join(os.path.realpath(folder), name))
        if is_within(path, *DEVICES, *self._isolation.writable):
            return
        if "__pycache__" not in path:  # Python goes on without its bytecode
            self._record(path)
        raise PermissionError(errno.EACCES, "runsleuth diagnose refused a write outside its copy of the project", path)
