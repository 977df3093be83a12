"""Has the kernel refuse writes outside a few folders, where that needs no privilege: on Linux and on macOS."""

import json
import os
import stat
import struct
import sys
from contextlib import suppress

from runsleuth.debugger.diagnose.sandbox import libc

# Landlock's system calls have these numbers on every architecture that torch runs on.
CREATE_RULESET = 444
ADD_RULE = 445
RESTRICT_SELF = 446
ASK_VERSION = 1
PATH_BENEATH = 1
PR_SET_NO_NEW_PRIVS = 38

WRITE_FILE = 1 << 1
REMOVE_OR_MAKE = 0b111111111 << 4  # a right for each kind of entry
MOVE = 1 << 13  # from version 2
TRUNCATE = 1 << 14  # from version 3


def raise_fence(writable: list[str], outside: str) -> str | None:
    """Confine this process and its children, and return the fence's name. None means that there is no fence.

    `outside` is a scratch folder that is not writable, on which the fence is tried.
    """
    name, confine = ("Seatbelt", _seatbelt) if sys.platform == "darwin" else ("Landlock", _landlock)
    try:
        confine(writable)
    except OSError:
        return None
    try:
        os.mkdir(os.path.join(outside, "breach"))
    except PermissionError:
        return name
    return None


def _landlock(writable: list[str]) -> None:
    version = libc.call("syscall", CREATE_RULESET, None, 0, ASK_VERSION)
    overwrite = WRITE_FILE | (TRUNCATE if version >= 3 else 0)
    change = overwrite | REMOVE_OR_MAKE | (MOVE if version >= 2 else 0)
    attributes = struct.pack("=Q", change)
    ruleset = libc.call("syscall", CREATE_RULESET, attributes, len(attributes), 0)

    def allow(descriptor: int, rights: int) -> None:
        libc.call("syscall", ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)

    rules = {"/dev": overwrite, "/proc": overwrite} | dict.fromkeys(writable, change)
    for folder, rights in rules.items():
        with suppress(FileNotFoundError):
            allow(os.open(folder, os.O_PATH), rights)
    for output in (1, 2):
        with suppress(OSError):  # the output is closed, or is a file with no name
            if stat.S_ISREG(os.fstat(output).st_mode):
                allow(output, overwrite)  # for a script that opens /dev/stdout
    libc.call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.call("syscall", RESTRICT_SELF, ruleset, 0)


def _seatbelt(writable: list[str]) -> None:
    allowed = " ".join(f"(subpath {json.dumps(folder, ensure_ascii=False)})" for folder in ("/dev", *writable))
    profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {allowed})"
    error_pointer = bytes(struct.calcsize("P"))
    libc.call("sandbox_init", profile, 0, error_pointer)
