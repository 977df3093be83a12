"""The caches of torch, Hugging Face and the compilers, which a script writes to without asking."""

import os
from typing import NamedTuple

from runsleuth.debugger.diagnose.sandbox.places import is_within


class Cache(NamedTuple):
    """A cache of downloads. It lies at ~/.cache/`library`/`name`, unless one of the variables moves it."""

    library: str
    name: str
    home_variable: str
    variable: str = ""

    def folder(self) -> str:
        home = os.environ.get(self.home_variable) or os.path.join(_cache_home(), self.library)
        return _resolved(os.environ.get(self.variable) or os.path.join(home, self.name))


MODELS = (Cache("huggingface", "hub", "HF_HOME", "HF_HUB_CACHE"), Cache("torch", "hub", "TORCH_HOME"))
DATA_SETS = Cache("huggingface", "datasets", "HF_HOME", "HF_DATASETS_CACHE")
LIBRARY_HOMES = {"HF_HOME": "huggingface", "TORCH_HOME": "torch"}
OUTSIDE_CACHE_HOME = ("CUDA_CACHE_PATH", "TRITON_CACHE_DIR")  # whose defaults ignore XDG_CACHE_HOME
OTHER_VARIABLES = (
    "HF_DATASETS_CACHE",
    "HF_HUB_CACHE",
    "HF_MODULES_CACHE",
    "HF_XET_CACHE",
    "NUMBA_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
)
REBUILT = ("huggingface", "torch", "torch_extensions", "matplotlib")  # these fail or complain if they are read-only


def shared_caches(caches: tuple[Cache, ...], projects: list[str]) -> dict[Cache, str]:
    """Return the folders of those caches that stay really writable, so that no rerun downloads a model again.

    One that does not exist yet, or that overlaps the project, is treated as any other folder.
    """
    home = _resolved("~")
    below_home = [project for project in projects if not is_within(home, project)]
    shared = {}
    for cache in caches:
        folder = cache.folder()
        overlaps = is_within(folder, *below_home) or any(is_within(other, folder) for other in (*projects, home))
        if os.path.isdir(folder) and not overlaps:
            shared[cache] = folder
    return shared


def lay_out_caches(stand_in: str, shared: dict[Cache, str], link_others: bool) -> None:
    """Make a stand-in for ~/.cache, with links to the shared caches. Links to the others are for reading."""
    os.mkdir(stand_in)
    for cache, folder in shared.items():
        os.makedirs(os.path.join(stand_in, cache.library), exist_ok=True)
        os.symlink(folder, os.path.join(stand_in, cache.library, cache.name))
    if link_others and os.access(_cache_home(), os.R_OK):
        for name in set(os.listdir(_cache_home())) - set(REBUILT):
            os.symlink(os.path.join(_cache_home(), name), os.path.join(stand_in, name))


def cache_variables(stand_in: str, shared: dict[Cache, str], projects: list[str], copy: str) -> dict[str, str]:
    """Return the variables that send each cache to the stand-in, or to the copy if the project holds it."""
    defaults = {"XDG_CACHE_HOME": stand_in} | {name: os.path.join(stand_in, name) for name in OUTSIDE_CACHE_HOME}
    if not os.path.isdir(_resolved("~/.config/matplotlib")):  # which importing it would try to make
        defaults["MPLCONFIGDIR"] = os.path.join(stand_in, "matplotlib")
    variables = dict(defaults)
    for name in (*defaults, *LIBRARY_HOMES, *OTHER_VARIABLES):
        if not os.environ.get(name):
            continue
        folder = _resolved(os.environ[name])
        if folder in shared.values():
            variables[name] = folder
        elif is_within(folder, *projects):
            variables[name] = copy + folder
        elif name not in defaults:
            variables[name] = os.path.join(stand_in, LIBRARY_HOMES.get(name, name))
    return variables


def _cache_home() -> str:
    return _resolved(os.environ.get("XDG_CACHE_HOME") or "~/.cache")


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))
