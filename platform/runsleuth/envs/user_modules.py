"""Keeps the user's modules up to date in a process that trains several times, and keeps two projects' modules apart.

Python imports a name once, even if its file changes or another folder has a module of that name. So modules that we
imported are unloaded when one of the user's files is edited, or when a call uses another project. Modules that the
caller imported are only hidden, during a call that must not see them. Installed libraries are left alone.
"""

import importlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType

import gymnasium

LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
LASTING_NAMES = {"__main__", "__mp_main__", "runsleuth"}


def _is_installed(file: str) -> bool:
    return file.startswith(STANDARD_LIBRARY) or not LIBRARY_FOLDERS.isdisjoint(file.split(os.sep))


def _stamp(file: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_mtime_ns, status.st_size, status.st_ino
    return None


@dataclass(frozen=True)
class _Imported:
    """One of the user's modules, with the state of its file when it was first seen."""

    name: str
    module: ModuleType
    file: Path
    stamp: tuple[int, int, int] | None
    is_ours: bool  # imported on our behalf, and not by the caller

    @property
    def package(self) -> str:
        """The first part of its name."""
        return self.name.partition(".")[0]

    @property
    def root(self) -> Path:
        """The folder from which its name leads to its file."""
        depth = self.name.count(".") + (self.file.stem == "__init__")
        return self.file.parents[min(depth, len(self.file.parents) - 1)]

    @property
    def import_name(self) -> str:
        """The name by which `import` finds its file. A module that was loaded by its path has a different `name`."""
        return ".".join(self.file.relative_to(self.root).with_suffix("").parts).removesuffix(".__init__")

    @property
    def is_loaded(self) -> bool:
        """Whether importing its name returns this module."""
        return sys.modules.get(self.name) is self.module

    def is_shadowed_in(self, folder: Path) -> bool:
        """Say whether another folder has a file of its own for this name."""
        candidate = folder / self.file.relative_to(self.root)
        return (
            self.name == self.import_name and os.path.isfile(candidate) and candidate.resolve() != self.file.resolve()
        )

    def unload(self) -> None:
        """Make the next import read its file.

        Its bytecode is deleted too, since that records times only to the second.
        """
        with suppress(OSError):
            os.unlink(cache_from_source(self.file))
        for spec in gymnasium.registry.values():  # A registration by name finds the new class.
            creator = getattr(spec.entry_point, "__name__", "")
            if creator and spec.entry_point is vars(self.module).get(creator):
                spec.entry_point = f"{self.import_name}:{creator}"
        if self.is_loaded:
            del sys.modules[self.name]
        parent_name, _, attribute = self.name.rpartition(".")
        parent = getattr(sys.modules.get(parent_name), "__dict__", {})
        if not parent.get("__file__"):  # A namespace package stays loaded, and would still return the old module.
            parent.pop(attribute, None)


class _UserModules:
    """Tracks the user's modules. It is also a finder on `sys.meta_path`, which looks first in the latest folder."""

    def __init__(self) -> None:
        self._imported: list[_Imported] = []
        self._seen: dict[str, object] = {}  # `sys.modules` as it was at the last look
        self._project: set[Path] = set()  # its folders
        self._latest: Path | None = None  # of those, in this call
        self._added_paths: set[str] = set()
        self._hidden: dict[str, ModuleType] = {}
        self._is_in_call = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Find a module of the latest folder, unless a library has that name."""
        if path is not None or self._latest is None or name in sys.stdlib_module_names:
            return None
        local = PathFinder.find_spec(name, [str(self._latest)])
        usual = PathFinder.find_spec(name) if local and local.origin else None
        return local if usual and usual.origin and not _is_installed(usual.origin) else None

    def _note_new_modules(self, are_ours: bool) -> None:
        known = {(imported.name, id(imported.module)) for imported in self._imported}
        modules = sys.modules.copy()
        for name, module in modules.items():
            if self._seen.get(name) is module or (name, id(module)) in known or name.partition(".")[0] in LASTING_NAMES:
                continue
            file = str(inspect.getattr_static(module, "__file__", None))  # `getattr` would trigger a lazy import.
            if file.endswith(".py") and os.path.isabs(file) and not _is_installed(file):
                self._imported.append(_Imported(name, module, Path(file), _stamp(Path(file)), are_ours))
        self._seen = dict(modules)

    def _unload(self, is_chosen: Callable[[_Imported], bool]) -> None:
        """Forget the chosen modules, or hide them until the call ends if they are the caller's."""
        for imported in filter(is_chosen, self._imported):
            if imported.is_loaded and not imported.is_ours:
                self._hidden[imported.name] = imported.module
            imported.unload()

    def _forget_ours(self, is_chosen: Callable[[_Imported], bool]) -> None:
        self._unload(lambda imported: imported.is_ours and is_chosen(imported))
        self._imported = [imported for imported in self._imported if not (imported.is_ours and is_chosen(imported))]

    def add_path(self, folder: Path) -> None:
        """Let imports look in a folder, after all others."""
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
            self._added_paths.add(str(folder))

    def enter(self, folder: Path) -> None:
        """Have the imports that follow find this folder's modules, and not another project's of the same name."""
        if self._is_in_call and self._latest is None and folder not in self._project:
            self._forget_ours(lambda imported: imported.root in self._project)
            sys.path[:] = [path for path in sys.path if path not in self._added_paths]
            self._added_paths.clear()
            self._project.clear()
        self.add_path(folder)
        if folder == self._latest:
            return
        self._latest = folder
        self._project.add(folder)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self._note_new_modules(are_ours=self._is_in_call)
        shadowed = {known.package for known in self._imported if known.is_loaded and known.is_shadowed_in(folder)}
        self._unload(lambda imported: imported.package in shadowed)

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Record the modules that a block imports as soon as it ends, since their files may be edited during a run."""
        self._note_new_modules(are_ours=self._is_in_call)
        try:
            yield
        finally:
            self._note_new_modules(are_ours=True)

    def _unload_edited(self) -> None:
        """Unload edited modules, and the modules that may have imported them and so hold their old code."""
        self._imported = [imported for imported in self._imported if imported.is_ours or imported.is_loaded]
        roots = {imported.root for imported in self._imported if _stamp(imported.file) != imported.stamp}
        if roots:
            self._forget_ours(lambda _: True)
            self._unload(lambda imported: imported.root in roots)

    @contextmanager
    def as_on_disk(self) -> Iterator[None]:
        """Run one call on the user's files as they are now."""
        if self._is_in_call:  # A callback has called us.
            yield
            return
        importlib.invalidate_caches()
        self._note_new_modules(are_ours=False)
        self._unload_edited()
        self._latest = None
        self._is_in_call = True
        try:
            yield
        finally:
            self._note_new_modules(are_ours=True)
            self._is_in_call = False
            sys.modules.update(self._hidden)
            self._hidden = {}
            self._latest = None


USER_MODULES = _UserModules()
