"""Finds the line of the user's code from which torch was called."""

import functools
import inspect
import os
import sysconfig
from importlib import resources
from pathlib import Path

import torch

PACKAGE_FOLDER = Path(str(resources.files("runsleuth")))
# These folders wrap the user's calls, at whatever depth they lie in the package. The rest of the package counts as the
# user's code, because the bank's training script is part of it.
WRAPPING_FOLDERS = {"probe", "diagnose"}
TORCH_FOLDER = os.path.dirname(torch.__file__)
LIBRARY_FOLDERS = (TORCH_FOLDER, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


@functools.lru_cache(maxsize=1024)
def is_probe_file(file: str) -> bool:
    """Return whether a source file belongs to the probe, or to the code that attaches it to a script."""
    folder = Path(file).parent
    if not folder.is_relative_to(PACKAGE_FOLDER):
        return False
    return not WRAPPING_FOLDERS.isdisjoint(folder.relative_to(PACKAGE_FOLDER).parts)


def calling_line() -> tuple[str, int]:
    """Return the file and line of the innermost frame of the user's own code.

    If the stack holds none, the innermost frame of a library other than torch stands in. Failing that, it is ("", 0).
    """
    library_line = None
    frame = inspect.currentframe()
    while frame is not None:
        file = frame.f_code.co_filename
        is_generated = file.startswith("<")  # such as <string> or <frozen runpy>
        if not is_generated and not is_probe_file(file):
            if not file.startswith(LIBRARY_FOLDERS) and "site-packages" not in file:
                return file, frame.f_lineno
            if library_line is None and not file.startswith(TORCH_FOLDER):
                library_line = (file, frame.f_lineno)
        frame = frame.f_back
    return library_line or ("", 0)
