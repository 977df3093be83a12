"""Whether a path that has changed since a run began still names the same file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runsleuth.runs.sources import fingerprint, is_path, split_source, without_job_folder
from runsleuth.shipped import localized


def _keeps_its_place(old: Path, new: Path, folder: Path) -> bool:
    """Say whether `new` lies, as seen from a folder of the project, where `old` may have lain before a move."""
    tail = new.relative_to(os.path.commonpath([new, folder])).parts
    return old.parts[len(old.parts) - len(tail) :] == tail


@dataclass(frozen=True)
class Moves:
    """What is known of a stored run or sweep, and of where its project is now."""

    project_folders: Sequence[Path]  # that of the experiment file, and the run's own
    fingerprints: Mapping[str, str]  # as recorded, by the old path. Release 0.1.0 recorded none.
    provenance: Mapping[str, Any] = field(default_factory=dict)

    def is_same(self, key: str, old: Any, new: Any) -> bool:
        """Compare two values of a dotted key, and allow for a move in each path that they hold."""
        if isinstance(old, list) and isinstance(new, list):
            return len(old) == len(new) and all(self.is_same(key, *pair) for pair in zip(old, new, strict=True))
        if isinstance(old, dict) and isinstance(new, dict):
            return old.keys() == new.keys() and all(self.is_same(name, old[name], new[name]) for name in old)
        if not (is_path(old) and is_path(new)):
            return bool(old == new)
        if without_job_folder(old) == without_job_folder(new):
            return True
        old_file, old_name = split_source(old)
        new_file, new_name = split_source(new)
        return old_name == new_name and self._is_same_file(key, old_file, new_file)

    def _is_same_file(self, key: str, old: str, new: str) -> bool:
        if os.path.realpath(old) == os.path.realpath(new):
            return True
        here = localized(Path(new))
        is_gone = not os.path.exists(localized(Path(old)))
        known = {self.fingerprints.get(old), fingerprint(old)} - {None}
        same_content = fingerprint(new) in known
        with_project = any(_keeps_its_place(Path(old), Path(new), folder) for folder in self.project_folders)
        if not with_project:  # it moved alone, so only its content can vouch for it
            checked_by_provenance = f"{key.rpartition('.')[2]}_sha256" in self.provenance
            return is_gone and (same_content or checked_by_provenance)
        if not os.path.exists(here):  # a file that the env will write, or text that only looks like a path
            return not known and any(Path(new).is_relative_to(folder) for folder in self.project_folders)
        if same_content or not known:
            return True
        # Code is edited and folders are added to, with or without a move. Other data of the same name is another file.
        return is_gone and (new.endswith(".py") or here.is_dir())
