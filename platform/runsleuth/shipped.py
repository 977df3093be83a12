"""Finds a user's file on a node of a cluster, where it has been shipped under its original absolute path."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

PACKAGE = "runsleuth_shipped"


@cache
def _root() -> Path | None:
    spec = find_spec(PACKAGE)
    return Path(spec.origin).parent if spec and spec.origin else None


def shipped_copy(root: Path, path: Path) -> Path:
    return root / "files" / path.relative_to(path.anchor)


def localized(path: Path) -> Path:
    """The shipped copy if this process was given one, else the path itself."""
    root = _root()
    return copy if root and (copy := shipped_copy(root, path)).exists() else path
