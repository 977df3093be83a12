"""The weaker mode: a copy of the project for the script to run in.

The copy lies at the project's own path beneath a scratch folder, so `../` stays in scratch. Behind a fence, all that
is not copied is linked to, and can be read. Without a fence no link may lead out, as a write would follow it.
"""

import os
from collections import deque
from contextlib import suppress

from runsleuth.debugger.diagnose.sandbox.caches import DATA_SETS, MODELS, cache_variables, lay_out_caches, shared_caches
from runsleuth.debugger.diagnose.sandbox.fence import raise_fence
from runsleuth.debugger.diagnose.sandbox.isolation import Isolation
from runsleuth.debugger.diagnose.sandbox.places import (
    KERNEL_FOLDERS,
    MOST_COPIED_BYTES,
    MOST_COPIED_ENTRIES,
    SHARED_MEMORY,
    Allowance,
    ancestors,
    copy_attributes,
    copy_file,
    is_tooling,
    is_within,
    project_folders,
)
from runsleuth.errors import InputError


def enter_copy(scratch: str, messages: str, arguments: list[str], reason: str) -> tuple[Isolation, list[str]]:
    """Move this process into a copy of the project. Also return the arguments, with their paths moved to the copy."""
    projects = project_folders(arguments)
    caches = shared_caches((*MODELS, DATA_SETS), projects)  # a data set cannot be read without writing a lock
    root = os.path.join(scratch, "copy")
    temporary = os.path.join(scratch, "tmp")
    os.mkdir(root)
    os.mkdir(temporary)
    writable = [root, temporary, messages, SHARED_MEMORY, *caches.values()]
    fence = raise_fence(writable, outside=scratch)
    _Copy(root, scratch, fenced=fence is not None).fill(projects)

    cache_home = os.path.join(temporary, ".cache")
    lay_out_caches(cache_home, caches, link_others=fence is not None)
    os.environ.update(cache_variables(cache_home, caches, projects, root), TMPDIR=temporary, PWD=root + os.getcwd())
    moved = [_moved(word, root, projects) for word in arguments]
    os.chdir(os.environ["PWD"])
    return Isolation("python", list(caches.values()), copy=root, writable=writable, fence=fence, reason=reason), moved


def _moved(word: str, root: str, projects: list[str]) -> str:
    option, equals, path = word.partition("=") if not os.path.isabs(word) else ("", "", word)
    if os.path.isabs(path) and is_within(os.path.realpath(path), *projects):
        return option + equals + root + os.path.realpath(path)
    return word


class _Copy:
    def __init__(self, root: str, scratch: str, fenced: bool) -> None:
        self._root = root
        self._scratch = scratch
        self._fenced = fenced
        self._allowance = Allowance()
        self._pending: deque[str] = deque()
        self._folders: list[str] = []
        self._files: list[str] = []
        self._left_out: list[str] = []
        self._seen: set[str] = set()

    def fill(self, projects: list[str]) -> None:
        """Copy the nearest folders and the smallest files, for as long as the allowance lasts."""
        for project in projects:
            os.makedirs(self._root + project, exist_ok=True)
            self._seen.add(project)
            self._copy_folder(project, required=True)
        while self._pending:
            path = self._pending.popleft()
            if path not in self._seen:
                self._seen.add(path)
                self._visit(path)
        for path in sorted(self._files, key=os.path.getsize):
            if not copy_file(path, self._root + path, self._allowance):
                self._leave_out(path, too_large=os.access(path, os.R_OK))
        if self._fenced:
            self._link_the_rest(projects)
        for folder in reversed(self._folders):
            copy_attributes(folder, self._root + folder)

    def _visit(self, path: str) -> None:
        os.makedirs(os.path.dirname(self._root + path), exist_ok=True)
        if os.path.islink(path):
            self._copy_link(path)
        elif os.path.isfile(path):
            self._files.append(path)
        elif os.path.isdir(path) and not (path in (self._scratch, *KERNEL_FOLDERS) or is_tooling(path)):
            self._copy_folder(path, required=False)
        else:
            self._leave_out(path, too_large=False)

    def _copy_folder(self, folder: str, required: bool) -> None:
        try:
            paths = [os.path.join(folder, name) for name in os.listdir(folder)]
        except PermissionError:
            self._leave_out(folder, too_large=False)
            return
        if len(self._seen) + len(self._pending) + len(paths) > MOST_COPIED_ENTRIES and not required:
            self._leave_out(folder, too_large=True)
            return
        os.makedirs(self._root + folder, exist_ok=True)
        self._folders.append(folder)
        self._pending.extend(paths)

    def _copy_link(self, link: str) -> None:
        """Point the link at the copy's version of its target."""
        target = os.readlink(link)
        resolved = os.path.realpath(link)
        if is_within(resolved, *KERNEL_FOLDERS) and not is_within(resolved, SHARED_MEMORY):
            target = resolved
        elif not self._fenced:
            target = os.path.relpath(resolved, os.path.dirname(link))
            if os.path.exists(resolved):
                self._pending.append(resolved)
        elif os.path.isabs(target):
            target = self._root + resolved
        os.symlink(target, self._root + link)

    def _leave_out(self, path: str, too_large: bool) -> None:
        if too_large and not self._fenced:
            raise InputError(
                "this system has neither mount namespaces nor Landlock, so the script can only run in a whole copy of "
                f"its folder. At {path} that passes {MOST_COPIED_BYTES >> 30} GiB or {MOST_COPIED_ENTRIES:,} files. "
                "Run it from a smaller folder and name its data by an absolute path, or use runsleuth.watch()."
            )
        self._left_out.append(path)

    def _link_the_rest(self, projects: list[str]) -> None:
        paths = list(self._left_out)
        for folder in {above for project in projects for above in ancestors(project)}:
            with suppress(PermissionError):
                paths += [os.path.join(folder, name) for name in os.listdir(folder)]
        for path in paths:
            if path != self._scratch and not os.path.lexists(self._root + path):
                os.symlink(path, self._root + path)
