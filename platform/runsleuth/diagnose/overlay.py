"""Sends a script's writes to a scratch folder, where it can read them back. The user's own files stay as they are.

A path is looked up among the written files first, then among the marks of deleted ones, and last where it really is.
Both are kept on disk, so all the script's processes see the same. Only calls made through Python are caught, and
those of the few native writers that `attaching` wraps.
"""

import builtins
import errno
import functools
import hashlib
import io
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from runsleuth.diagnose.plan import FILES, current_plan

CAUGHT = ("open", "stat", "lstat", "access", "listdir", "scandir", "mkdir", "rmdir", "remove", "unlink", "rename")
CAUGHT += ("replace", "chmod", "utime", "truncate", "symlink", "link", "readlink", "chdir")  # type: ignore[assignment]
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
real: Any = SimpleNamespace(file=io.open, **{name: getattr(os, name) for name in CAUGHT})


def _mode(path: str) -> int:
    """0 where there is nothing."""
    try:
        return int(real.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), path)


class Overlay:
    def __init__(self, folder: str, untouched: tuple[str, ...]) -> None:
        self._written, self._deleted = f"{folder}/written", f"{folder}/deleted"
        self._untouched = tuple(f"{path}/" for path in (folder, *untouched))
        self._make_folders(self._deleted)

    def _make_folders(self, path: str) -> None:
        if not _mode(path):
            self._make_folders(os.path.dirname(path))
            try:
                real.mkdir(path)
            except FileExistsError:
                return  # another of the script's processes was quicker

    def _own(self, path: Any) -> str | None:
        """The path made absolute, or None if it is none of our business."""
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return None
        whole = os.path.abspath(os.fsdecode(path))
        whole = whole.removeprefix(self._written) or "/"
        return None if f"{whole}/".startswith(self._untouched) or "/__pycache__" in whole else whole

    def _mark(self, path: str) -> str:
        return f"{self._deleted}/{hashlib.sha1(os.fsencode(path), usedforsecurity=False).hexdigest()}"

    def _is_hidden(self, path: str) -> bool:
        return bool(_mode(self._mark(path))) or (path != "/" and self._is_hidden(os.path.dirname(path)))

    def for_reading(self, path: Any) -> Any:
        if (own := self._own(path)) is None:
            return path
        mode, hidden = _mode(self._written + own), self._is_hidden(own)
        return self._written + own if hidden or (mode and not (stat.S_ISDIR(mode) and _mode(own))) else path

    def for_writing(self, path: Any, keep: bool = False) -> Any:
        if (own := self._own(path)) is None:
            return path
        source, target = self.for_reading(own), self._written + own
        if _mode(source) and not (stat.S_ISREG(mode := _mode(source)) or stat.S_ISLNK(mode) or stat.S_ISDIR(mode)):
            return path  # a pipe, a socket or a device
        if not os.path.isdir(os.path.dirname(own)):
            raise _error(errno.ENOENT, path)
        self._make_folders(os.path.dirname(target))
        if os.path.isdir(source):
            self._make_folders(target)
        elif keep and source != target and os.path.exists(source):
            with real.file(source, "rb") as old, real.file(target, "wb") as new:
                shutil.copyfileobj(old, new)
        return target

    def open_file(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") or not set(mode) & set("wax+"):
            return real.file(file if kwargs.get("opener") else self.for_reading(file), mode, *args, **kwargs)
        return real.file(self.for_writing(file, keep="w" not in mode), mode, *args, **kwargs)

    def open(self, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        target = self.for_writing(path, keep=not flags & os.O_TRUNC) if flags & WRITING else self.for_reading(path)
        return real.open(target, flags, *args, **kwargs)

    def _entries(self, path: Any) -> list[Any]:
        own = self._own(path)
        assert own
        with real.scandir(self.for_reading(path)) as seen:
            entries = {entry.name: entry for entry in seen}
        if not _mode(self._written + own):
            return list(entries.values())
        names = dict.fromkeys([*entries, *real.listdir(self._written + own)])
        return [_Entry(os.path.join(path, name), name) for name in names if _mode(self.for_reading(f"{own}/{name}"))]

    def listdir(self, path: Any = ".") -> Any:
        return [entry.name for entry in self._entries(path)] if self._is_text(path) else real.listdir(path)

    def scandir(self, path: Any = ".") -> Any:
        return _Listing(self._entries(path)) if self._is_text(path) else real.scandir(path)

    def _is_text(self, path: Any) -> bool:
        return bool(self._own(path)) and not isinstance(path, bytes)

    def mkdir(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if _mode(self.for_reading(path)):
            raise _error(errno.EEXIST, path)
        real.mkdir(self.for_writing(path), *args, **kwargs)

    def _delete(self, path: Any, delete: Callable[[Any], None]) -> None:
        if (own := self._own(path)) is None:
            return delete(path)
        if not _mode(self.for_reading(own)):
            raise _error(errno.ENOENT, path)
        if _mode(own):
            self._make_folders(self._written + os.path.dirname(own))  # so that its folder is listed with care
            real.file(self._mark(own), "w").close()
        return delete(self._written + own) if _mode(self._written + own) else None

    def unlink(self, path: Any) -> None:
        if stat.S_ISDIR(_mode(self.for_reading(path))):
            raise _error(errno.EISDIR, path)
        self._delete(path, real.unlink)

    def rmdir(self, path: Any) -> None:
        if self.listdir(path):
            raise _error(errno.ENOTEMPTY, path)
        self._delete(path, real.rmdir)

    def rename(self, source: Any, target: Any) -> None:
        if not (mode := _mode(self.for_reading(source))):
            raise _error(errno.ENOENT, source)
        if os.path.abspath(source) == os.path.abspath(target):
            return
        if stat.S_ISDIR(mode):
            if _mode(self.for_reading(target)):
                self.rmdir(target)
            self.mkdir(target)
            for name in self.listdir(source):
                self.rename(os.path.join(source, name), os.path.join(target, name))
            self.rmdir(source)
            return
        moved, destination = self.for_writing(source, keep=True), self.for_writing(target)
        try:
            real.replace(moved, destination)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.copyfile(moved, destination)
        if _mode(self.for_reading(source)):
            self.unlink(source)

    def symlink(self, source: Any, link: Any, *args: Any, **kwargs: Any) -> None:
        if _mode(self.for_reading(link)):
            raise _error(errno.EEXIST, link)
        pointed = self.for_reading(os.path.join(os.path.dirname(os.path.abspath(link)), source))
        real.symlink(pointed, self.for_writing(link), *args, **kwargs)

    def link(self, source: Any, link: Any, **kwargs: Any) -> None:
        real.link(self.for_writing(source, keep=True), self.for_writing(link), **kwargs)


class _Entry:
    """Stands in for `os.DirEntry`, which cannot be made."""

    def __init__(self, path: str, name: str) -> None:
        self.path, self.name = path, name

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Listing(Iterator[Any]):
    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *_: object) -> None: ...

    def close(self) -> None: ...


def redirected(function: Any, place: int, keyword: str, resolve: Callable[[Any], Any]) -> Any:
    """The function, with one of its arguments passed through `resolve`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > place:
            args = (*args[:place], resolve(args[place]), *args[place + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = resolve(kwargs[keyword])
        return function(*args, **kwargs)

    return call


class _Call:
    """Takes `dir_fd` as the built-in does, and like it does not turn into a method when a class holds it."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self.__name__ = function, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        paths = list(args) or [kwargs.pop(name) for name in ("path", "file", "src", "dst") if name in kwargs]
        for place, name in ((0, "dir_fd"), (0, "src_dir_fd"), (1, "dst_dir_fd")):
            if (descriptor := kwargs.pop(name, None)) is not None:
                paths[place] = os.path.join(real.readlink(f"/proc/self/fd/{descriptor}"), os.fsdecode(paths[place]))
        return self._function(*paths, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__


@functools.cache
def active_overlay() -> Overlay:
    """Caches and Python's own installation are written to as usual, so that a download is not made each time."""
    plan, home = current_plan(), os.path.expanduser("~")
    caches = [os.environ.get(name) for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")]
    untouched = ["/dev", "/proc", "/sys", "/usr/lib", f"{home}/.cache", f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"]
    return Overlay(str(plan.path(FILES)), (plan.folder, *untouched, *filter(None, caches)))


def install() -> None:
    overlay = active_overlay()
    calls = {
        name: getattr(overlay, name)
        for name in ("open", "listdir", "scandir", "mkdir", "rmdir", "unlink", "symlink", "link")
    }
    calls |= {"remove": overlay.unlink, "rename": overlay.rename, "replace": overlay.rename}
    for name in ("stat", "lstat", "access", "readlink", "chdir"):
        calls[name] = redirected(getattr(real, name), 0, "path", overlay.for_reading)
    for name in ("chmod", "utime", "truncate"):
        calls[name] = redirected(getattr(real, name), 0, "path", functools.partial(overlay.for_writing, keep=True))
    for name, function in calls.items():
        setattr(os, name, _Call(function, name))
    builtins.open = io.open = _Call(overlay.open_file, "open")
    vars(shutil)["_use_fd_functions"] = False  # its walk by descriptors would list only one side of a folder
    vars(shutil)["_rmtree_impl"] = vars(shutil).get("_rmtree_unsafe")
    vars(shutil)["_copyxattr"] = lambda *_, **__: None
