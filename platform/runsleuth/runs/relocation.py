"""Follows a run's files when the project that holds the run has been moved or copied."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runsleuth.runs.fingerprints import fingerprint, is_path, split_source

FOLDER_KEY = "folder"  # in a run's record: where the run was when it last started


def _moved_roots(old: Path, new: Path) -> tuple[Path, Path]:
    """Return the two places of the highest folder that has moved, by taking off the end that both paths share."""
    while old.name and old.name == new.name:
        old = old.parent
        new = new.parent
    return old, new


def relocated(record: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """Return a run's record, with each path that has moved along with the run in its new place.

    A path is followed if the old file is gone, or if the new one has the content that the run recorded.
    """
    if not is_path(record.get(FOLDER_KEY)):
        return dict(record)
    old_root, new_root = _moved_roots(Path(record[FOLDER_KEY]), run)
    fingerprints = record.get("fingerprints", {})

    def followed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: followed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [followed(item) for item in value]
        if not is_path(value) or old_root == new_root:
            return value
        old, name = split_source(value)
        if old not in fingerprints or not Path(old).is_relative_to(old_root):
            return value
        new = str(new_root / Path(old).relative_to(old_root))
        new_fingerprint = fingerprint(new)
        has_moved = new_fingerprint is not None and fingerprint(old) is None
        return new + name if has_moved or new_fingerprint == fingerprints[old] else value

    return {
        key: followed(value) if key in ("experiment", "evaluation_base") else value for key, value in record.items()
    }
