"""A private mount namespace in which the process keeps its user and group."""

import os
from pathlib import Path

from runsleuth.debugger.diagnose.sandbox import libc

CLONE_NEWNS = 0x20000
CLONE_NEWUSER = 0x10000000
MS_REC = 0x4000
MS_PRIVATE = 0x40000


def enter_namespace() -> bool:
    """Move this process, which must have one thread, into the namespace. Return whether it took a user namespace."""
    try:
        libc.call("unshare", CLONE_NEWNS)
        unprivileged = False
    except PermissionError:
        _enter_user_namespace()
        unprivileged = True
    libc.call("mount", None, "/", None, MS_REC | MS_PRIVATE, None)  # or our mounts would spread to the host
    return unprivileged


def _enter_user_namespace() -> None:
    """Have a child write the id maps: only a process that stays outside may map more than one id."""
    process = Path("/proc/self").resolve()
    reading, writing = os.pipe()
    mapper = os.fork()
    if mapper == 0:
        status = 1
        try:
            os.close(writing)
            if os.read(reading, 1):
                _map_ids(process)
            status = 0
        finally:
            os._exit(status)
    try:
        libc.call("unshare", CLONE_NEWUSER | CLONE_NEWNS)
        os.write(writing, b"!")
    finally:
        os.close(reading)
        os.close(writing)
        _, status = os.waitpid(mapper, 0)
    if status:
        raise PermissionError("ids cannot be mapped in a user namespace")


def _map_ids(process: Path) -> None:
    """Map every id to itself where that is allowed, as it is for root. Others may map only their own."""
    for name, own_id in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        ranges = [line.split() for line in Path("/proc/self", name).read_text().splitlines()]
        try:
            (process / name).write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))
        except PermissionError:
            (process / "setgroups").write_text("deny")
            (process / name).write_text(f"{own_id} {own_id} 1\n")
