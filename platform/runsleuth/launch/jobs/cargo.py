"""Measures, describes and copies the files that go to a cluster as one of Ray's packages."""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runsleuth.cluster.shipped import FILES_FOLDER, PACKAGE
from runsleuth.errors import InputError
from runsleuth.launch.jobs.selection import Reason, Selection

MIB = 1024**2
MOST_SHOWN = 5
ZIP_ENTRY_BYTES = 76 + 2 * len(f"{PACKAGE}/{FILES_FOLDER}")  # two headers, each of which also holds the file's path
RESERVED_BYTES = 64 * 1024  # room for the manifest and the experiment


@dataclass(frozen=True)
class Limit:
    """The largest package that a way into the cluster takes. Ray zips a package without compressing it."""

    name: str
    most_bytes: int

    def __str__(self) -> str:
        return f"{self.name} takes {self.most_bytes // MIB} MiB"

    def room_beside(self, selection: Selection) -> int:
        """Return how many bytes are left in a package that holds the selection. Too large a one leaves less than 0."""
        paths = [*selection.sizes, *selection.empty_folders]
        headers = sum(ZIP_ENTRY_BYTES + 2 * len(os.fsencode(path)) for path in paths)
        return self.most_bytes - RESERVED_BYTES - headers - sum(selection.sizes.values())

    def check(self, selection: Selection) -> None:
        """Raise `InputError` if the selection does not fit."""
        if self.room_beside(selection) < 0:
            raise InputError(
                f"{amount(selection.sizes)} are too much to ship: {self}. The largest are {largest(selection.sizes)}. "
                "List what is not needed in .rayignore. Keep large data on storage that the nodes share, and give "
                "the env its absolute path in a setting that is not among its path_settings, or use `ray job submit`."
            )


JOB_LIMIT = Limit("Ray Jobs", 100 * MIB)  # the dashboard's largest request
DRIVER_LIMIT = Limit("Ray", 512 * MIB)  # the largest gRPC message


def _size(count: int) -> str:
    if count < 1024:
        return f"{count} B"
    return f"{count / MIB:.1f} MiB" if count >= MIB else f"{count / 1024:.1f} KiB"


def amount(sizes: Mapping[Path, int]) -> str:
    """Return the files' count and size, as in "3 files (1.2 MiB)"."""
    noun = "file" if len(sizes) == 1 else "files"
    return f"{len(sizes):,} {noun} ({_size(sum(sizes.values()))})"


def shown(path: Path) -> str:
    """Name a path as the user would, from the current folder if it lies there."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def listing(names: Sequence[str]) -> str:
    """Join the first few names, and count the rest."""
    first = ", ".join(names[:MOST_SHOWN])
    hidden = len(names) - MOST_SHOWN
    return f"{first} and {hidden:,} more" if hidden > 0 else first


def largest(sizes: Mapping[Path, int]) -> str:
    """List the largest files, each with its size."""
    return listing([f"{shown(path)} ({_size(size)})" for path, size in Counter(sizes).most_common()])


def describe(selection: Selection, folders: Sequence[Path]) -> list[str]:
    """Say what goes from each folder by its main entries, what goes from elsewhere, and what is left out."""
    entries: dict[Path | None, Counter[str]] = defaultdict(Counter)
    for path, size in selection.sizes.items():
        folder = next((folder for folder in sorted(folders) if path.is_relative_to(folder)), None)
        if folder is None:
            entries[None][shown(path)] += size
        else:
            first, *deeper = path.relative_to(folder).parts
            entries[folder][f"{first}/" if deeper else first] += size
    lines = [f"Shipping runsleuth and {amount(selection.sizes)}."]
    for folder, sizes in entries.items():
        names = [f"{name} ({_size(size)})" for name, size in sizes.most_common()]
        lines.append(f"  from {folder or 'elsewhere'}: {listing(names)}")

    partly_shipped = {folder for path in selection.sizes for folder in path.parents}
    for reason in Reason:
        paths = [path for path, why in selection.left_out.items() if why is reason and path not in selection.sizes]
        names = [f"the rest of {shown(path)}" if path in partly_shipped else shown(path) for path in paths]
        if names:
            lines.append(f"  left out, {reason}: {listing(names)}")
    return lines


def copy(selection: Selection, target: Callable[[Path], Path]) -> None:
    """Copy each chosen file and empty folder to its target."""
    try:
        for folder in selection.empty_folders:
            target(folder).mkdir(parents=True, exist_ok=True)
        for path in selection.sizes:
            target(path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target(path))
    except OSError as error:
        raise InputError(f"cannot ship {error.filename}: {error.strerror}") from error
