"""Packs what a cluster's nodes need and may lack: this package, the user's env code and their data."""

import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import runsleuth
from runsleuth.errors import InputError
from runsleuth.experiment.loading import data_paths
from runsleuth.experiment.schema import Experiment
from runsleuth.shipped import PACKAGE, localized, shipped_copy

MOST_BYTES = 450e6  # Ray takes no package over 512 MB
UNSHIPPED = shutil.ignore_patterns(".*", "__pycache__")


def _env_files(source: Path) -> set[Path]:
    """An env's file, and whatever lies beside it whose name is in that file or, in turn, in another of these."""
    neighbours = [path for path in source.parent.iterdir() if not path.name.startswith((".", "__pycache__"))]
    chosen, unread = {source}, [source]
    while unread:
        path = unread.pop()
        code = b"".join(file.read_bytes() for file in (path.rglob("*.py") if path.is_dir() else [path]))
        for other in set(neighbours) - chosen:
            is_code = other.suffix == ".py" or (other.is_dir() and any(other.glob("*.py")))
            name = other.name.removesuffix(".py").encode(errors="surrogateescape")
            mentions = [b"import " + name, b"from " + name, b", " + name] if is_code else []
            if any(mention in code for mention in (*mentions, b'"' + name, b"'" + name, b"/" + name)):
                chosen.add(other)
                unread += [other] * is_code
    return chosen


def _own_module(env_id: str) -> Path | None:
    """Where the env's module or package lies, unless it is installed, as it then should be on every node."""
    module = sys.modules.get(env_id.rpartition(":")[0].partition(".")[0])
    if module is None or module is runsleuth:
        return None
    path = Path(next(iter(module.__path__)) if hasattr(module, "__path__") else module.__file__ or "/")
    installed = "site-packages" in path.parts or path.is_relative_to(sysconfig.get_path("stdlib"))
    return None if installed else path


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=UNSHIPPED, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, target)


@contextmanager
def packed(experiments: Sequence[Experiment], texts: Mapping[Path, str] = {}) -> Iterator[dict[str, Any]]:
    """The first experiment's `runtime_env`, with the files of all of them added, and `texts` as further files."""
    files = {Path(path) for experiment in experiments for path in data_paths(experiment)}
    modules = {Path(runsleuth.__file__).parent}
    for env_id in {experiment.env.id for experiment in experiments if experiment.env}:
        if (source := env_id.rpartition(":")[0]).endswith(".py"):
            files |= {Path(source).with_name(path.name) for path in _env_files(localized(Path(source)))}
        elif module := _own_module(env_id):
            modules |= {module} if module.is_dir() else {path for path in _env_files(module) if path.suffix == ".py"}
    sizes = {path: _size(localized(path)) for path in files if localized(path).exists()}
    if sum(sizes.values()) > MOST_BYTES:
        raise InputError(
            f"{max(sizes, key=sizes.__getitem__)} is too large to ship: Ray takes {MOST_BYTES / 1e6:.0f} MB. "
            "Run the command on the cluster with `ray job submit`, on files that its nodes share."
        )
    with tempfile.TemporaryDirectory(prefix="runsleuth-") as scratch:
        (root := Path(scratch, PACKAGE)).mkdir()
        (root / "__init__.py").touch()
        for path in sizes:
            _copy(localized(path), shipped_copy(root, path))
        for path, text in texts.items():
            shipped_copy(root, path).parent.mkdir(parents=True, exist_ok=True)
            shipped_copy(root, path).write_text(text, encoding="utf-8")
        for module in modules:  # copied, so that no .gitignore of theirs keeps a file back
            _copy(module, Path(scratch, module.name))
        own = experiments[0].ray_runtime_env()
        yield own | {"py_modules": [*map(str, Path(scratch).iterdir()), *own.get("py_modules", [])]}
