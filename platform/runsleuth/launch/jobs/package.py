"""Packs this package, the experiment's folder and the paths that the experiment names into a Ray `runtime_env`.

The files keep their absolute paths inside one package, and every process on the cluster moves into the copy of the
user's current folder. So a relative path, and one built from `__file__`, lead to the same file as they do here.
"""

import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import runsleuth
from runsleuth.cluster.shipped import FILES_FOLDER, PACKAGE, SETUP_HOOK, Manifest, forwarded_variables, shipped_copy
from runsleuth.errors import InputError
from runsleuth.experiment.loader import code_ids, data_paths
from runsleuth.launch.jobs.selection import MIB, Selection
from runsleuth.launch.warm_start import weights_to_ship
from runsleuth.schema.experiment import Experiment
from runsleuth.variables import variable_names

Say = Callable[[str], None]
RUNSLEUTH_FOLDER = Path(runsleuth.__file__).parent
HOOK_KEY = "worker_process_setup_hook"
ZIP_ENTRY_BYTES = 76 + 2 * len(f"{PACKAGE}/{FILES_FOLDER}")  # two headers, each of which also holds the file's path
RESERVED_BYTES = 64 * 1024  # room for the manifest and the experiment


@dataclass(frozen=True)
class Limit:
    """The largest package that can be uploaded, by Ray Jobs or by a driver. Ray's zip files are not compressed."""

    name: str
    most_bytes: int

    def check(self, selection: Selection) -> None:
        """Raise `InputError` if the selection does not fit."""
        headers = sum(ZIP_ENTRY_BYTES + 2 * len(os.fsencode(path)) for path in (*selection.sizes, *selection.folders))
        if RESERVED_BYTES + headers + sum(selection.sizes.values()) > self.most_bytes:
            raise InputError(
                f"{selection.count_and_size()} are too much to ship: {self.name} takes {self.most_bytes // MIB} MiB. "
                f"The largest are {selection.largest()}. List what is not needed in .rayignore. Keep large data on "
                "storage that the nodes share, and give its absolute path in a setting that is not among path_settings."
            )


JOB_LIMIT = Limit("Ray Jobs", 100 * MIB)  # the dashboard's largest request
DRIVER_LIMIT = Limit("Ray", 512 * MIB)  # the largest gRPC message


def _is_installed(path: Path) -> bool:
    """Tell whether a module belongs to an installed library, to Python or to runsleuth, and so is not the user's."""
    in_libraries = {"site-packages", "dist-packages"} & set(path.parts)
    return (
        bool(in_libraries) or path.is_relative_to(RUNSLEUTH_FOLDER) or path.is_relative_to(sysconfig.get_path("stdlib"))
    )


def _module_paths(name: str) -> list[Path]:
    """Return the file of an imported module, or the folders of its outermost package, unless it is installed."""
    module = sys.modules.get(name.partition(".")[0])
    paths = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    return [Path(path).absolute() for path in paths if path and not _is_installed(Path(path))]


def _is_local_module(entry: object) -> bool:
    """Tell whether an entry of `py_modules` is a folder or a source file here. A wheel or a URI is left to Ray."""
    return isinstance(entry, str) and os.path.exists(entry) and (os.path.isdir(entry) or entry.endswith(".py"))


def _named_paths(experiments: Sequence[Experiment], manifest: Manifest) -> set[Path]:
    """Return the code and the data that the experiments name, and note in the manifest how a node finds them."""
    sources = {code_id.rpartition(":")[0] for experiment in experiments for code_id in code_ids(experiment)}
    modules = [path for source in sorted(sources) if not source.endswith(".py") for path in _module_paths(source)]
    modules += map(Path, filter(_is_local_module, experiments[0].ray_runtime_env().get("py_modules", [])))
    data = [Path(path) for experiment in experiments for path in data_paths(experiment)]
    real = {path: path.parent.resolve() / path.name for path in (*modules, *data)}
    real |= {Path(source): Path(source).resolve() for source in sources if source.endswith(".py")}
    manifest.links.update({str(path): str(target) for path, target in real.items() if path != target})
    manifest.import_folders.extend(str(real[path].parent) for path in modules)
    return set(real.values())


def _pop_excludes(runtime_env: dict[str, Any]) -> list[str]:
    """Remove `excludes` and return it. Ray would apply it to runsleuth too, where "runs" matches a subpackage."""
    patterns = runtime_env.pop("excludes", [])
    if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f'"runtime_env.excludes" must be a list of patterns, not {patterns!r:.60}')
    return patterns


def _copy(selection: Selection, target: Callable[[Path], Path]) -> None:
    for folder in selection.folders | {path.parent for path in selection.sizes}:
        target(folder).mkdir(parents=True, exist_ok=True)
    for path in selection.sizes:
        shutil.copy(path, target(path))


def _staged_working_dir(folder: Path, excludes: Sequence[str], limit: Limit, say: Say, scratch: Path) -> str:
    selection = Selection(folder, excludes)
    selection.add(folder)
    limit.check(selection)
    say(selection.describe("as the working_dir"))
    _copy(selection, lambda path: scratch / path.relative_to(folder))
    return str(scratch)


def _select_files(
    experiments: Sequence[Experiment], excludes: Sequence[str], manifest: Manifest, say: Say
) -> Selection:
    """Select the files to ship: the experiment's folder, and the paths that the experiments name."""
    folder = experiments[0].origin.folder and experiments[0].origin.folder.resolve()
    selection = Selection(folder or Path.cwd(), excludes)
    if folder and (Path.home().resolve().is_relative_to(folder) or folder == Path(tempfile.gettempdir()).resolve()):
        say(f"{folder} is not a project's own folder, so only the paths that the experiment names are shipped.")
    elif folder:
        selection.add(folder, is_named=False)
    for path in _named_paths(experiments, manifest):
        selection.add(path)
    return selection


def _write_package(root: Path, selection: Selection, texts: Mapping[Path, str], manifest: Manifest) -> None:
    selection.folders |= {Path.cwd(), *(path.parent for path in texts)}
    _copy(selection, lambda path: shipped_copy(root, path))
    for path, text in texts.items():
        shipped_copy(root, path).write_text(text, encoding="utf-8")
    (root / "__init__.py").touch()
    manifest.write(root)


def _pack(
    experiments: Sequence[Experiment], limit: Limit, say: Say, texts: Mapping[Path, str], scratch: Path
) -> dict[str, Any]:
    runtime_env = experiments[0].ray_runtime_env()
    excludes = _pop_excludes(runtime_env)
    working_dir = runtime_env.get("working_dir")
    manifest = Manifest(None if working_dir else str(Path.cwd()), users_hook=runtime_env.get(HOOK_KEY))
    selection = _select_files(experiments, excludes, manifest, say)
    limit.check(selection)
    say(selection.describe("runsleuth and"))
    trials = experiments[1:]
    if trials or limit is JOB_LIMIT:  # A single run under --address reads the weights in its own driver.
        for name, weights in weights_to_ship(trials or experiments, scratch / "init_from").items():
            manifest.links[name] = str(weights)
            selection.add(weights)
            say(f"  the weights of {Path(name).parent}")
        limit.check(selection)
    _write_package(scratch / PACKAGE, selection, texts, manifest)
    runsleuth_copy = scratch / RUNSLEUTH_FOLDER.name
    shutil.copytree(RUNSLEUTH_FOLDER, runsleuth_copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))

    if isinstance(working_dir, str) and os.path.isdir(working_dir):
        runtime_env["working_dir"] = _staged_working_dir(Path(working_dir), excludes, limit, say, scratch / "work")
    names = variable_names(experiments[0].model_dump(exclude={"runtime_env"})) & os.environ.keys()
    if names:
        runtime_env["env_vars"] = runtime_env.get("env_vars", {}) | forwarded_variables(names)
        say(f"  for nodes that lack them, your values of the variables {', '.join(sorted(names))}")
    others = [entry for entry in runtime_env.get("py_modules", []) if not _is_local_module(entry)]
    return runtime_env | {"py_modules": [str(scratch / PACKAGE), str(runsleuth_copy), *others], HOOK_KEY: SETUP_HOOK}


@contextmanager
def packed(
    experiments: Sequence[Experiment], limit: Limit, say: Say, texts: Mapping[Path, str] = {}
) -> Iterator[dict[str, Any]]:
    """Yield the first experiment's `runtime_env`, with the files that all the experiments need added to it.

    It names temporary folders, which are deleted after the block. `texts` holds the contents of further files to ship,
    by the path that each would have on this machine.
    """
    with tempfile.TemporaryDirectory(prefix="runsleuth-") as scratch:
        try:
            runtime_env = _pack(experiments, limit, say, texts, Path(scratch))
        except OSError as error:
            raise InputError(f"cannot ship {error.filename}: {error.strerror}") from error
        yield runtime_env
