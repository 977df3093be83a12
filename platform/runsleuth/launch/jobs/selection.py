"""Chooses the files of a folder that go to a cluster, by the rules that Ray has for a `working_dir` and a few more."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from runsleuth.cluster.ray_private import PathSpec
from runsleuth.runs.folder import (
    CHECKPOINTS_FOLDER,
    EPISODES_FILE,
    EVENTS_FOLDER,
    RECORD_FILE,
    RESULTS_FILE,
    SWEEP_FILE,
)

RAYS_DEFAULT_EXCLUDES = (".git", ".venv", "venv", "__pycache__")
KEEP_GITIGNORED_VARIABLE = "RAY_RUNTIME_ENV_IGNORE_GITIGNORE"
VENV_MARKS = ("pyvenv.cfg", "conda-meta")
RUN_OUTPUTS = (RESULTS_FILE, CHECKPOINTS_FOLDER, EVENTS_FOLDER, EPISODES_FILE)
RECORD_WORDS = (b'"format_version"', b'"experiment"')
MOST_RECORD_BYTES = 10_000_000


class Reason(StrEnum):
    """Why something is left out, in the words that are printed."""

    RUN = "run and sweep folders"
    VENV = "venvs"
    HIDDEN = "dotfiles"
    EXCLUDED = "by .rayignore or runtime_env.excludes"
    IGNORED = "by .gitignore"
    UNREADABLE = "unreadable"


@dataclass
class Selection:
    """The files that are chosen for shipping, and those that are left out."""

    sizes: dict[Path, int] = field(default_factory=dict)  # of the chosen files, in bytes
    empty_folders: set[Path] = field(default_factory=set)
    left_out: dict[Path, Reason] = field(default_factory=dict)
    is_complete: bool = True  # False if the folder has more entries than were looked at

    def add(self, other: "Selection") -> None:
        """Take in all that another selection has chosen and left out."""
        self.sizes |= other.sizes
        self.empty_folders |= other.empty_folders
        self.left_out |= other.left_out

    def add_file(self, path: Path) -> None:
        """Choose one file."""
        self.sizes[path] = path.stat().st_size


def is_run_folder(folder: Path) -> bool:
    """Tell a run's or a sweep's folder by its record, since the user may have a run.json of another kind."""
    if os.path.isfile(folder / RECORD_FILE) and os.path.isfile(folder / RESULTS_FILE):
        return True  # even if the record is damaged
    for record in (folder / RECORD_FILE, folder / SWEEP_FILE):
        if os.path.isfile(record) and os.access(record, os.R_OK):
            with record.open("rb") as file:
                content = file.read(MOST_RECORD_BYTES)
            if all(word in content for word in RECORD_WORDS):
                return True
    return False


def _matches(patterns: PathSpec, path: Path, folder: Path) -> bool:
    """Tell whether patterns in the style of .gitignore, which start from `folder`, list the path."""
    name = path.relative_to(folder).as_posix()
    if patterns.match_file(name):
        return True
    # For "data/" Ray goes into the folder and drops its files one by one, unless a "!" pattern brings one back.
    has_exceptions = any(pattern.include is False for pattern in patterns.patterns)
    return not has_exceptions and os.path.isdir(path) and bool(patterns.match_file(f"{name}/"))


class Rules:
    """Decides which of the files under `root` are shipped.

    `ignore_files` obeys .gitignore and .rayignore, as Ray does. `tidy` leaves out runs, venvs and dotfiles.
    """

    def __init__(self, root: Path, excludes: Sequence[str] = (), *, ignore_files: bool = True, tidy: bool = True):
        self.root = root
        self._excludes = PathSpec.from_lines("gitwildmatch", excludes)
        self._obeys_ignore_files = ignore_files
        self._is_tidy = tidy
        self._patterns: dict[Path, PathSpec] = {}  # by ignore file

    def _is_listed_in(self, name: str, path: Path) -> bool:
        """Tell whether an ignore file of this name lists the path, in any folder from the root down to it."""
        if not self._obeys_ignore_files:
            return False
        depth = len(path.parts) - len(self.root.parts)
        for folder in path.parents[:depth]:
            file = folder / name
            if file not in self._patterns:
                lines = file.read_text(errors="surrogateescape").splitlines() if file.is_file() else []
                self._patterns[file] = PathSpec.from_lines("gitwildmatch", lines)
            if _matches(self._patterns[file], path, folder):
                return True
        return False

    def excludes(self, path: Path) -> bool:
        """Tell whether the user has asked Ray in particular to leave the path out."""
        if not path.is_relative_to(self.root):
            return False
        return _matches(self._excludes, path, self.root) or self._is_listed_in(".rayignore", path)

    def _clutter_reason(self, path: Path) -> Reason | None:
        """Return the reason for leaving out a dotfile, a venv or a run's output, and None for any other path."""
        if path.name.startswith("."):
            return Reason.HIDDEN
        if path.name in RUN_OUTPUTS and is_run_folder(path.parent):  # the root itself is a run's folder
            return Reason.RUN
        if not os.path.isdir(path):
            return None
        if path.name == "venv" or any(os.path.exists(path / mark) for mark in VENV_MARKS):
            return Reason.VENV
        return Reason.RUN if is_run_folder(path) else None

    def _reason_against(self, path: Path) -> Reason | None:
        """Return why the path is left out, or None if it goes."""
        clutter = self._clutter_reason(path) if self._is_tidy else None
        if clutter:
            return clutter
        if self.excludes(path):
            return Reason.EXCLUDED
        if os.environ.get(KEEP_GITIGNORED_VARIABLE) != "1" and self._is_listed_in(".gitignore", path):
            return Reason.IGNORED
        if os.path.isfile(path):
            return None if os.access(path, os.R_OK) else Reason.UNREADABLE
        if not os.path.isdir(path) or not os.access(path, os.R_OK | os.X_OK):  # a broken link, a socket, a pipe
            return Reason.UNREADABLE
        is_loop = path.is_symlink() and any(above.resolve().is_relative_to(path.resolve()) for above in path.parents)
        return Reason.UNREADABLE if is_loop else None

    def select(self, most_entries: int | None = None) -> Selection:
        """Go through the root, following symlinks as Ray does, and give up after `most_entries`."""
        selection = Selection()
        waiting = [self.root]
        seen = 0
        while waiting:
            folder = waiting.pop()
            entries = sorted(path for path in folder.iterdir() if path.name != "__pycache__")
            if not entries:
                selection.empty_folders.add(folder)
            seen += len(entries)
            if most_entries is not None and seen > most_entries:
                selection.is_complete = False
                break
            for path in entries:
                reason = self._reason_against(path)
                if reason:
                    selection.left_out[path] = reason
                elif path.is_dir():
                    waiting.append(path)
                else:
                    selection.add_file(path)
        return selection
