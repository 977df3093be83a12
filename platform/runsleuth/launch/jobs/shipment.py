"""Packs what a cluster's nodes need and may lack: this package, the experiment's folder, and the env's code and data.

The files keep their absolute paths inside one package, and every process on the cluster moves into the copy of the
user's current folder. So a relative path, and one built from `__file__`, lead to the same file as they do here.
"""

import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import runsleuth
from runsleuth.cluster.shipped import PACKAGE, SETUP_HOOK, Manifest, shipped_copy
from runsleuth.errors import InputError
from runsleuth.experiment.loader import code_ids, data_paths
from runsleuth.experiment.schema import Experiment
from runsleuth.launch.jobs import cargo
from runsleuth.launch.jobs.cargo import Limit, listing, shown
from runsleuth.launch.jobs.rehearsal import rehearse
from runsleuth.launch.jobs.selection import RAYS_DEFAULT_EXCLUDES, Rules, Selection
from runsleuth.launch.warm_start import parcels

Say = Callable[[str], None]
MOST_ENTRIES = 50_000  # of a folder that is shipped unasked
OWN_PACKAGE = Path(runsleuth.__file__).parent
SYSTEM_FOLDERS = ("/dev", "/etc", "/proc", "/run", "/sys", "/usr/lib", "/usr/share")
HOOK_KEY = "worker_process_setup_hook"
ONLY_WHAT_IS_READ = "From there go only the env's code, its path settings, and what it reads as it starts."


def _is_installed(path: Path) -> bool:
    """Tell whether every node should have the path already."""
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return _lies_in_any(path, (OWN_PACKAGE, sysconfig.get_path("stdlib"), *SYSTEM_FOLDERS))


def _is_no_project(folder: Path) -> bool:
    """Tell whether the folder is the user's home, one above it, or the temporary folder."""
    holds_home = Path.home().resolve().is_relative_to(folder)
    return holds_home or folder == Path(tempfile.gettempdir()).resolve()


def _lies_in_any(path: Path, folders: Iterable[str | Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _has_users_code(experiment: Experiment) -> bool:
    """Tell whether the experiment names an env or a part that is not runsleuth's own."""
    return any(not code_id.startswith(f"{runsleuth.__name__}.") for code_id in code_ids(experiment))


def _module_paths(name: str) -> list[Path]:
    """Return the file of an imported module, or the folders of its outermost package, unless it is installed."""
    module = sys.modules.get(name.partition(".")[0])
    paths = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    return [Path(path).absolute() for path in paths if path and not _is_installed(Path(path))]


def _excludes(runtime_env: Mapping[str, Any]) -> list[str]:
    patterns = runtime_env.get("excludes", [])
    if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f'"runtime_env.excludes" must be a list of patterns, not {patterns!r:.60}')
    return patterns


class _Shipment:
    """Chooses the user's files for some experiments. The first experiment's `runtime_env` holds for all.

    The steps are `add_named`, `add_folders` and `add_read`, in that order.
    """

    def __init__(self, experiments: Sequence[Experiment], limit: Limit, say: Say) -> None:
        self._experiments = experiments
        self._limit = limit
        self._say = say
        runtime_env = experiments[0].ray_runtime_env()
        self._excludes = _excludes(runtime_env)
        self._has_working_dir = "working_dir" in runtime_env
        current_folder = None if self._has_working_dir else str(Path.cwd())
        self._manifest = Manifest(current_folder, users_hook=runtime_env.get(HOOK_KEY))
        self._code: set[Path] = set()  # the files and packages of the envs and the parts
        self._whole_folders: list[Path] = []  # those of `folders` that are shipped whole
        self._rules: list[Rules] = []
        self._read: set[Path] = set()  # the data that the envs read as they start
        self.folders: list[Path] = []  # the experiment's folder, and those of the envs' files
        self.selection = Selection()

    def _add_whole(self, path: Path) -> None:
        """Add a file or a folder, whatever the ignore files say."""
        if path.is_dir():
            self.selection.add(Rules(path, ignore_files=False).select())
        elif path.is_file():
            self.selection.add_file(path)

    def _note_link(self, path: Path, real: Path) -> None:
        """Tell the nodes where a path leads, if it goes through a symbolic link."""
        if real != path:
            self._manifest.links[str(path)] = str(real)

    def _add_code(self, source: str) -> None:
        """Note the file or the package of an env or a part. `source` is the part of its id before the colon."""
        if source.endswith(".py"):
            real = Path(source).resolve()
            self._note_link(Path(source), real)
            self._code.add(real)
            return
        for path in _module_paths(source):
            folder = path.parent.resolve()
            self._code.add(folder / path.name)
            self._manifest.import_folders.append(str(folder))

    def add_named(self) -> None:
        """Add the named code and the path settings, wherever they lie. Data that is not here may be on the nodes."""
        sources = {code_id.rpartition(":")[0] for experiment in self._experiments for code_id in code_ids(experiment)}
        for source in sources:
            self._add_code(source)
        named = set(self._code)
        data = {Path(path) for experiment in self._experiments for path in data_paths(experiment)}
        for path in data:
            real = path.parent.resolve() / path.name
            self._note_link(path, real)
            named.add(real)
        for path in named:
            self._add_whole(path)
        self._limit.check(self.selection)

    def _add_neighbours(self, folder: Path) -> None:
        """Add the modules beside an env's file, which it may import at any time."""
        if any(path.parent == folder for path in self._code):
            for path in folder.glob("[!.]*.py"):
                if path.is_file() and not self._is_excluded(path):
                    self.selection.add_file(path)

    def _add_folder(self, folder: Path) -> None:
        """Add a whole folder. If that is too much, refuse, or go on with only the modules beside the env."""
        if _is_no_project(folder):
            self._say(f"{folder} is not a project's own folder, so it is not shipped whole. {ONLY_WHAT_IS_READ}")
            self._add_neighbours(folder)
            return
        found = Rules(folder, self._excludes).select(MOST_ENTRIES)
        together = Selection(self.selection.sizes | found.sizes)
        if found.is_complete and self._limit.room_beside(together) >= 0:
            self.selection.add(found)
            self._whole_folders.append(folder)
            return
        problem = f"{folder} is too large to ship: "
        if found.is_complete:
            problem += f"it has {cargo.amount(found.sizes)}, and {self._limit}. "
            problem += f"The largest are {cargo.largest(found.sizes)}."
        else:
            problem += f"it has more than {MOST_ENTRIES:,} files."
        holds_the_env = any(path.is_relative_to(folder) for path in self._code)
        if holds_the_env and not self._has_working_dir:
            raise InputError(
                f"{problem} List what the env does not need in {folder / '.rayignore'}, or give the experiment a "
                "folder of its own. Large data belongs on storage that the nodes share."
            )
        self._say(f"{problem} {ONLY_WHAT_IS_READ}")
        self._add_neighbours(folder)

    def add_folders(self) -> None:
        """Add the experiment's folder, and the folder of each env's file."""
        folders = {path.parent for path in self._code if path.is_file()}
        experiment_folder = self._experiments[0].origin.folder
        if experiment_folder:
            folders.add(experiment_folder.resolve())
        self.folders = sorted(folders)  # a folder comes before those inside it
        self._rules = [Rules(folder, self._excludes) for folder in (*self.folders, Path.cwd())]
        for folder in self.folders:
            is_left_out = _lies_in_any(folder, self.selection.left_out)
            if is_left_out or not _lies_in_any(folder, self._whole_folders):
                self._add_folder(folder)

    def _needed(self, experiments: Sequence[Experiment], files: set[Path]) -> set[Path]:
        """Return those of the files that the envs look for among the shipped copies.

        The envs start again, on a test package. A file that they still read in its own place is one that they name by
        its absolute path, so a copy would be of no use. A dotfile counts only if its copy was seen to be read.
        """
        candidates = Selection(dict(self.selection.sizes), self.selection.empty_folders)
        room = self._limit.room_beside(candidates)
        for path in sorted(files, key=os.path.getsize):
            room -= os.path.getsize(path)
            if room >= 0 and os.access(path, os.R_OK):
                candidates.add_file(path)
        with tempfile.TemporaryDirectory(prefix="runsleuth-") as scratch:
            root = self.write(Path(scratch).resolve(), candidates)
            users_path = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
            read = rehearse(experiments, [str(root.parent), *users_path]).data
        return {path for path in files - read if shipped_copy(root, path) in read or not self._is_hidden(path)}

    def _is_hidden(self, path: Path) -> bool:
        """Tell whether the path has a dotted part that the project's own path lacks."""
        shared = max(Path(os.path.commonpath([path, folder])) for folder in (*self.folders, Path.cwd()))
        return any(part.startswith(".") for part in path.relative_to(shared).parts)

    def _is_excluded(self, path: Path) -> bool:
        return any(rules.excludes(path) for rules in self._rules)

    def _add_read_file(self, path: Path) -> None:
        """Add a file that an env needs, or refuse if it may not go."""
        is_hidden = self._is_hidden(path)
        is_excluded = self._is_excluded(path)
        if is_hidden and is_excluded:
            return  # such as a .env, which the user has said that the cluster can do without
        if is_hidden:
            raise InputError(
                f"the env reads {shown(path)}, and dotfiles are never shipped unasked. Rename it, or name it in a "
                "path setting. If the env can do without it, list it in .rayignore."
            )
        if is_excluded:
            raise InputError(f"the env reads {shown(path)}, which .rayignore or runtime_env.excludes keeps back")
        self.selection.add_file(path)

    def add_read(self) -> list[Path]:
        """Add what the envs read as they start and would not find on the cluster, and return that."""
        experiments = [experiment for experiment in self._experiments if _has_users_code(experiment)]
        if not experiments:
            return []
        reads = rehearse(experiments, sys.path)
        if reads.problem:
            self._say(f"warning: the env does not start here, so files that it needs may stay behind: {reads.problem}")
        self._read = reads.data
        before = set(self.selection.sizes)
        for path in reads.modules - before:
            is_withheld = self._is_hidden(path) or self._is_excluded(path)
            if not _is_installed(path) and not is_withheld:  # a missing module fails clearly
                self.selection.add_file(path)
        missing = {path for path in reads.data - self.selection.sizes.keys() if not _is_installed(path)}
        if missing:
            for path in sorted(self._needed(experiments, missing)):
                self._add_read_file(path)
        self._limit.check(self.selection)
        return sorted(self.selection.sizes.keys() - before)

    def add_weights(self, scratch: Path) -> None:
        """Add the weights that `init_from` names. A single run under `--address` reads them in its own driver."""
        trials = self._experiments[1:]
        if not trials and self._limit is not cargo.JOB_LIMIT:
            return
        for name, folder in parcels(trials or self._experiments, scratch).items():
            self._manifest.links[name] = str(folder)
            self._add_whole(folder)
            self._say(f"  for init_from, the weights of {shown(Path(name).parent)}")
        self._limit.check(self.selection)

    def write(self, scratch: Path, selection: Selection) -> Path:
        """Write the package of files and runsleuth itself into a folder, and return the root of the first."""
        root = scratch / PACKAGE
        root.mkdir()
        (root / "__init__.py").touch()
        self._manifest.write(root)
        shutil.copytree(OWN_PACKAGE, scratch / OWN_PACKAGE.name, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        for folder in (Path.cwd(), *self.folders):
            shipped_copy(root, folder).mkdir(parents=True, exist_ok=True)
        cargo.copy(selection, partial(shipped_copy, root))
        return root

    def staged(self, entry: object, excludes: Sequence[str], scratch: Path) -> object:
        """Copy a `working_dir` or one of `py_modules` as Ray would choose from it. A file or a URI stays as it is."""
        if not isinstance(entry, str) or not os.path.isdir(entry):
            return entry
        folder = Path(entry)
        selection = Rules(folder, excludes, tidy=False).select()
        self._limit.check(selection)
        self._say(f"Shipping {cargo.amount(selection.sizes)} of {folder}, as runtime_env asks.")
        unsent = self._read - selection.sizes.keys() - self.selection.sizes.keys()
        names = sorted(shown(path) for path in unsent if path.is_relative_to(folder) and not _is_installed(path))
        if names:
            self._say(f"  warning: the env reads {listing(names)}, which Ray's rules leave out of it")
        target = Path(tempfile.mkdtemp(dir=scratch), folder.name)
        target.mkdir()
        cargo.copy(selection, lambda path: target / path.relative_to(folder))
        return str(target)


@contextmanager
def packed(
    experiments: Sequence[Experiment], limit: Limit, say: Say, texts: Mapping[Path, str] = {}
) -> Iterator[dict[str, Any]]:
    """Yield the first experiment's `runtime_env`, with the files of all of them added. It is valid in the block.

    `texts` are further files to ship, by the path that each would have on this machine.
    """
    shipment = _Shipment(experiments, limit, say)
    shipment.add_named()
    shipment.add_folders()
    read = shipment.add_read()
    for line in cargo.describe(shipment.selection, shipment.folders):
        say(line)
    if read:
        say(f"  included because the env reads them: {listing([shown(path) for path in read])}")

    runtime_env = experiments[0].ray_runtime_env()
    # Ray would apply `excludes` to our packages too, where "env" or "runs" would take a part of runsleuth away.
    excludes = runtime_env.pop("excludes", [])
    with tempfile.TemporaryDirectory(prefix="runsleuth-") as name:
        scratch = Path(name)
        shipment.add_weights(scratch / "init_from")
        root = shipment.write(scratch, shipment.selection)
        for path, text in texts.items():
            shipped_copy(root, path).parent.mkdir(parents=True, exist_ok=True)
            shipped_copy(root, path).write_text(text, encoding="utf-8")
        if "working_dir" in runtime_env:
            patterns = [*RAYS_DEFAULT_EXCLUDES, *excludes]
            runtime_env["working_dir"] = shipment.staged(runtime_env["working_dir"], patterns, scratch)
        modules = [shipment.staged(entry, excludes, scratch) for entry in runtime_env.get("py_modules", [])]
        runtime_env["py_modules"] = [str(root), str(scratch / OWN_PACKAGE.name), *modules]
        runtime_env[HOOK_KEY] = SETUP_HOOK
        yield runtime_env
