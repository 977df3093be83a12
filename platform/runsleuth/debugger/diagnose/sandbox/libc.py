"""Calls into the C library that Python 3.11 does not wrap."""

import ctypes
import os

_LIBRARY = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | str | bytes | None) -> int:
    """Call a function that returns -1 and sets errno when it fails, and raise OSError if it does."""
    result: int = getattr(_LIBRARY, name)(*map(_converted, arguments))
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def _converted(argument: int | str | bytes | None) -> ctypes.c_long | bytes | None:
    if isinstance(argument, int):
        return ctypes.c_long(argument)  # a bare int would leave the upper half of its register undefined
    return os.fsencode(argument) if isinstance(argument, str) else argument
