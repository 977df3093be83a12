"""Starts or joins a Ray cluster for the length of a `with` block."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

import ray

from runsleuth.errors import InputError, WorkError, one_line
from runsleuth.ray_private import loopback_only

CONNECT_SECONDS = 10


def _listens_on_loopback_alone(address: str) -> bool:
    """Ray would swap this address for the machine's outer one, where such a cluster never answers."""
    target = urlsplit(f"//{address}")
    if target.hostname not in ("127.0.0.1", "localhost"):
        return False
    with socket.socket() as other:  # a server on every interface answers at all loopback addresses
        other.settimeout(1)
        return other.connect_ex(("127.0.0.2", target.port)) != 0


def _check_reachable(address: str) -> None:
    """Ray would retry a dead address for minutes, and then blame its version."""
    try:
        target = urlsplit(address if "://" in address else f"//{address}")
        if target.scheme.startswith("http") or not (target.hostname and target.port):
            raise ValueError("give the head node's host:port")
        socket.create_connection((target.hostname, target.port), timeout=CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(f'no Ray cluster at "{address}": {error}') from error


@contextmanager
def ray_session(address: str | None = None, runtime_env: dict[str, Any] | None = None) -> Iterator[None]:
    """With no address here or in RAY_ADDRESS, the cluster is a private one on loopback."""
    if ray.is_initialized():
        yield
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # A bare `ray.init()` would join whichever cluster last ran on this machine, even a dead one.
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        if address not in ("local", "auto"):
            _check_reachable(address)
        if address == "local" or _listens_on_loopback_alone(address):
            stack.enter_context(loopback_only())
        try:
            ray.init(address, runtime_env=runtime_env, include_dashboard=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise WorkError(f'cannot start or reach Ray at "{address}": {one_line(error)}') from error
        stack.callback(ray.shutdown)
        yield
