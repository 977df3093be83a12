"""Writes that are whole or absent, and folders that are checked before work starts."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from runsleuth.errors import InputError, one_line


class NewerFormatError(InputError):
    """A later release stored this. It is not damaged, so nothing may be put in its place."""


class DamageWarning(UserWarning):
    """Something stored is damaged, and the work goes on without it."""


def warn_of_damage(text: str) -> None:
    warnings.warn(text, DamageWarning, stacklevel=2)


def user_path(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path):  # an unset shell variable, which would otherwise mean the current folder
        raise InputError('a path is empty. Write "." for the current folder.')
    return Path(os.path.abspath(os.path.expanduser(path)))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` in one step once it is written, so that a crash leaves the old one or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def sync_folder(folder: Path) -> None:
    """Make a rename in it outlast a power cut."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_writable_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileExistsError as error:
        raise InputError(f"cannot write to {folder}: it is a file, not a folder") from error
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error


def check_format(path: Path, found: object, supported: int) -> None:
    """Refuse a stored format that this release does not know."""
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path} is damaged: it has no format version")
    if found > supported:
        raise NewerFormatError(
            f"{path} has format version {found}, and this release reads up to {supported}. Upgrade runsleuth."
        )


def read_json(path: Path, supported_version: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is damaged: {one_line(error)}") from error
    check_format(path, content.get("format_version") if isinstance(content, dict) else None, supported_version)
    return dict(content)
