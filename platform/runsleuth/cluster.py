"""Starts or joins a Ray cluster for the length of a `with` block."""

import json
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError

from runsleuth.errors import InputError, WorkError, one_line
from runsleuth.ray_private import JOB_CONFIG_VARIABLE, loopback_only

CONNECT_SECONDS = 10
TOKEN_ADVICE = "Put the cluster's token in RAY_AUTH_TOKEN, or in the file that RAY_AUTH_TOKEN_PATH names."


def _listens_on_loopback_alone(address: str) -> bool:
    """Ray would swap this address for the machine's outer one, where such a cluster never answers."""
    target = urlsplit(f"//{address}")
    if target.hostname not in ("127.0.0.1", "localhost"):
        return False
    with socket.socket() as other:  # a server on every interface answers at all loopback addresses
        other.settimeout(1)
        return other.connect_ex(("127.0.0.2", target.port)) != 0


def check_reachable(address: str) -> None:
    """Ray would retry a dead address for minutes, and then blame its version."""
    try:
        target = urlsplit(address if "://" in address else f"//{address}")
        if target.scheme.startswith("http") or not (target.hostname and target.port):
            raise ValueError(address)
    except ValueError as error:
        raise InputError(f'"{address}" is not the address of a Ray cluster: give its head\'s host:port') from error
    try:
        socket.create_connection((target.hostname, target.port), timeout=CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f'no Ray cluster at "{address}": {error}') from error


def joins_cluster(address: str | None) -> bool:
    return (address or os.environ.get("RAY_ADDRESS") or "local") != "local"


def is_job() -> bool:
    """Tell whether this process runs in a Ray job."""
    return JOB_CONFIG_VARIABLE in os.environ


def job_runtime_env() -> dict[str, Any]:
    """The runtime_env of the Ray job in which this process runs, if it runs in one."""
    return dict(json.loads(os.environ.get(JOB_CONFIG_VARIABLE, "{}")).get("runtime_env") or {})


def _beside_the_jobs(runtime_env: dict[str, Any]) -> dict[str, Any] | None:
    """Ray refuses to be told again what the job has already said."""
    job = job_runtime_env()
    variables = {
        name: value for name, value in runtime_env.get("env_vars", {}).items() if name not in job.get("env_vars", {})
    }
    own = {key: value for key, value in runtime_env.items() if key not in job} | {"env_vars": variables}
    return {key: value for key, value in own.items() if value} or None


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
            check_reachable(address)
        if address == "local" or _listens_on_loopback_alone(address):
            stack.enter_context(loopback_only())
        try:
            own = _beside_the_jobs(runtime_env or {})
            ray.init(address, runtime_env=own, include_dashboard=False, logging_level=logging.ERROR)
        except AuthenticationError as error:
            raise InputError(
                f'the cluster at "{address}" refused the token, or was given none. {TOKEN_ADVICE}'
            ) from error
        except (ConnectionError, ValueError) as error:
            raise WorkError(f'cannot start or reach Ray at "{address}": {one_line(error)}') from error
        stack.callback(ray.shutdown)
        yield
