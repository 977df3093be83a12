"""Starts or joins a Ray cluster for the length of a `with` block."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from runsleuth.errors import WorkError, one_line
from runsleuth.ray_private import loopback_only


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
        if address == "local":
            stack.enter_context(loopback_only())
        try:
            ray.init(address, runtime_env=runtime_env, include_dashboard=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise WorkError(f'cannot start or reach Ray at "{address}": {one_line(error)}') from error
        stack.callback(ray.shutdown)
        yield
