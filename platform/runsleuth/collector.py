"""Keeps the garbage collector from walking the half a million objects of torch and Ray, on import and at exit."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import GeneratorType
from typing import Any

FILE_LAYERS = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BytesIO, io.StringIO)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Collect no garbage inside the block. Afterwards its objects count as old, so only full collections visit them."""
    if not gc.isenabled():
        yield
        return
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules and not gc.get_freeze_count():  # What the program has frozen must stay so.
            gc.freeze()
            gc.unfreeze()  # into the oldest generation. A frozen object would not be finalised at exit.
        gc.enable()


def _finalizer_matters(value: Any) -> bool:
    """Say whether the `__del__` of this object may have work to do. A file is judged by its lowest layer."""
    if type(value) is io.FileIO:
        return not value.closed and value.writable() and value.fileno() > 2 and value.name != os.devnull
    if type(value) is GeneratorType:
        return bool(value.gi_suspended)
    return type(value) not in FILE_LAYERS


def _freeze_if_nothing_is_lost() -> None:
    import psutil

    objects = gc.get_objects()
    finalized = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    if any(_finalizer_matters(value) for value in objects if type(value) in finalized):
        return
    # Native code may have a file of its own to finish, such as a video. Only Linux tells the mode.
    if all(file.fd in (1, 2) or getattr(file, "mode", None) == "r" for file in psutil.Process().open_files()):
        gc.freeze()


@cache
def exit_without_collecting() -> None:
    """Skip the interpreter's last collections, which take a second, unless a finalizer or an open file needs them."""
    atexit.register(_freeze_if_nothing_is_lost)
