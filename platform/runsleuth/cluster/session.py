"""Starts or joins a Ray cluster for the length of a `with` block."""

import json
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError

from runsleuth.cluster.ray_private import JOB_CONFIG_VARIABLE, loopback_only
from runsleuth.errors import InputError, WorkError, one_line

CONNECT_SECONDS = 10
NEW_CLUSTER = "local"  # the address at which `ray.init` starts a cluster
RUNNING_CLUSTER = "auto"  # the address at which it looks for one on this machine
_connected_by_runsleuth = threading.Event()  # set while the connection to Ray is one that `ray_session` opened


def token_error(address: str) -> InputError:
    """Return the error for a cluster that did not accept the authentication token."""
    return InputError(
        f'the cluster at "{address}" refused the token, or was given none. '
        "Put the cluster's token in RAY_AUTH_TOKEN, or in the file that RAY_AUTH_TOKEN_PATH names."
    )


def check_reachable(address: str) -> None:
    """Raise `InputError` unless something listens at `host:port`.

    Ray would retry a dead address for minutes, and then blame its version.
    """
    malformed = InputError(f'"{address}" is not the address of a Ray cluster: give its head\'s host:port')
    try:
        target = urlsplit(address if "://" in address else f"//{address}")
        port = target.port
    except ValueError as error:
        raise malformed from error
    if target.scheme.startswith("http") or not target.hostname or not port:
        raise malformed
    try:
        socket.create_connection((target.hostname, port), timeout=CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f'no Ray cluster at "{address}": {error}') from error


def _listens_on_loopback_alone(address: str) -> bool:
    """Tell whether the cluster answers only at 127.0.0.1. Ray would replace that with the external address."""
    target = urlsplit(f"//{address}")
    if target.hostname not in ("127.0.0.1", "localhost"):
        return False
    with socket.socket() as probe:  # A server on every interface answers at all loopback addresses.
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.2", target.port)) != 0


def _chosen_address(address: str | None) -> str:
    # Given no address, `ray.init` would join whichever cluster last ran on this machine, even a dead one.
    return address or os.environ.get("RAY_ADDRESS") or NEW_CLUSTER


def user_is_connected() -> bool:
    """Tell whether the user's own code has called `ray.init`. That cluster is used as it is, and left running."""
    return bool(ray.is_initialized()) and not _connected_by_runsleuth.is_set()


def joins_cluster(address: str | None) -> bool:
    """Tell whether an existing cluster is used: the one that the user connected to, `address` or RAY_ADDRESS."""
    return user_is_connected() or _chosen_address(address) != NEW_CLUSTER


def node_is_alive(node_id: str) -> bool:
    """Tell whether the connected cluster still has this node."""
    return any(node["Alive"] and node["NodeID"] == node_id for node in ray.nodes())


def is_job() -> bool:
    """Tell whether this process runs in a Ray job."""
    return JOB_CONFIG_VARIABLE in os.environ


def job_runtime_env() -> dict[str, Any]:
    """Return the `runtime_env` of the Ray job in which this process runs. Outside a job it is empty."""
    job_config = json.loads(os.environ.get(JOB_CONFIG_VARIABLE, "{}"))
    return dict(job_config.get("runtime_env") or {})


def _not_set_by_the_job(runtime_env: dict[str, Any]) -> dict[str, Any] | None:
    """Return the part of a `runtime_env` that the job has not set. Ray refuses to be given a key twice."""
    job = job_runtime_env()
    job_variables = job.get("env_vars", {})
    variables = runtime_env.get("env_vars", {})
    rest = {key: value for key, value in runtime_env.items() if key not in job}
    rest["env_vars"] = {name: value for name, value in variables.items() if name not in job_variables}
    return {key: value for key, value in rest.items() if value} or None


@contextmanager
def _connecting(address: str | None, runtime_env: dict[str, Any] | None) -> Iterator[None]:
    """Connect to Ray. A private cluster's processes that start inside the block stay on loopback."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    address = _chosen_address(address)
    if address not in (NEW_CLUSTER, RUNNING_CLUSTER):
        check_reachable(address)
    with loopback_only() if address == NEW_CLUSTER or _listens_on_loopback_alone(address) else nullcontext():
        try:
            ray.init(
                address,
                runtime_env=_not_set_by_the_job(runtime_env or {}),
                include_dashboard=False,
                logging_level=logging.ERROR,
            )
        except Exception as error:
            ray.shutdown()  # Half connected, Ray would start a cluster on the network at RLlib's next call.
            if isinstance(error, AuthenticationError):
                raise token_error(address) from error
            raise WorkError(f'cannot start or reach Ray at "{address}": {one_line(error)}') from error
        yield


@contextmanager
def ray_session(address: str | None = None, runtime_env: dict[str, Any] | None = None) -> Iterator[None]:
    """Connect to Ray for the block, unless this process is connected already.

    With no address here or in RAY_ADDRESS, a private cluster is started on loopback.
    """
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(_connecting(address, runtime_env))
            _connected_by_runsleuth.set()
            stack.callback(_connected_by_runsleuth.clear)
            stack.callback(ray.shutdown)
        yield


def connect_until_exit() -> None:
    """Connect as `ray_session` does, and stay connected. Left to itself, Ray would start a cluster on the network."""
    if not ray.is_initialized():
        with _connecting(address=None, runtime_env=None):
            pass
