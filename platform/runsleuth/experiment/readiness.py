"""Joins a cluster, and checks before launch that it can run the experiment. No wait goes unexplained or unbounded."""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import ray
from pyarrow import fs
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from runsleuth.agents.envs import make_env
from runsleuth.cluster import job_runtime_env, ray_session
from runsleuth.errors import InputError, WorkError, one_line
from runsleuth.experiment.cargo import DRIVER_LIMIT
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.shipping import packed
from runsleuth.experiment.workers import Bundle
from runsleuth.ray_private import autoscaler_refuses, autoscales
from runsleuth.runs.location import Location

Say = Callable[[str], None]
QUIET_SECONDS, REMINDER_SECONDS = 20, 60
PATIENCE_SECONDS = 30 * 60  # for an autoscaler to deliver, or for other jobs to make room


def _print(text: str) -> None:
    print(text, flush=True)


@contextmanager
def joined_cluster(address: str | None, experiments: Sequence[Experiment], say: Say = _print) -> Iterator[None]:
    """Join a cluster and ship the experiments' files. A job that brings its own modules has been shipped already."""
    with ExitStack() as stack:
        runtime_env = experiments[0].ray_runtime_env()
        if not {"py_modules", "working_dir"} & job_runtime_env().keys():
            runtime_env = stack.enter_context(packed(experiments, DRIVER_LIMIT, say))
        stack.enter_context(ray_session(address, runtime_env))
        yield


def _amounts(resources: dict[str, float]) -> str:
    return " and ".join(f"{resources.get(kind, 0):g} {kind}" for kind in ("CPU", "GPU"))


@contextmanager
def explaining_wait(what: str, say: Say) -> Iterator[None]:
    over, start = threading.Event(), time.monotonic()

    def remind() -> None:
        pause = QUIET_SECONDS
        while not over.wait(pause):
            free = f" The cluster has {_amounts(ray.available_resources())} free." if ray.is_initialized() else ""
            say(f"{what} ({time.monotonic() - start:.0f} s so far).{free}")
            pause = REMINDER_SECONDS

    reminder = threading.Thread(target=remind, daemon=True)
    reminder.start()
    try:
        yield
    finally:
        over.set()
        reminder.join()


def _fits(bundles: Sequence[Bundle], nodes: list[dict[str, float]]) -> bool:
    """First fit, with the bundles that need a GPU placed first."""
    for bundle in sorted(bundles, key=lambda bundle: -bundle.get("GPU", 0)):
        room = (node for node in nodes if all(node.get(kind, 0) >= amount - 1e-6 for kind, amount in bundle.items()))
        if (node := next(room, None)) is None:
            return False
        node.update({kind: node.get(kind, 0) - amount for kind, amount in bundle.items()})
    return True


def await_resources(bundles: Sequence[Bundle], say: Say) -> None:
    """Return once the cluster has room for all the bundles at once, and refuse if it never can."""
    if not bundles:
        return
    needed = f"the workers need {_amounts(dict(sum(map(Counter, bundles), Counter())))} at once"
    present = f"the cluster has {_amounts(ray.cluster_resources())}"
    fits = _fits(bundles, [dict(node["Resources"]) for node in ray.nodes() if node["Alive"]])
    if not fits and not autoscales():
        raise InputError(f'{needed}, and {present} and does not autoscale. Ask for less under "workers".')
    if not fits:
        say(f"Waiting for the autoscaler to add nodes: {needed}, and {present}.")
    group, deadline = ray.util.placement_group(list(bundles)), time.monotonic() + PATIENCE_SECONDS
    try:
        with explaining_wait(f"Waiting for {'other jobs to make room' if fits else 'new nodes'}: {needed}", say):
            while not group.wait(timeout_seconds=1):
                if not fits and autoscaler_refuses(group):
                    raise InputError(f'{needed}, more than the autoscaler may ever add. Ask for less under "workers".')
                if time.monotonic() > deadline:
                    raise WorkError(
                        f"{needed}, and the cluster has not supplied them in {PATIENCE_SECONDS // 60} minutes"
                    )
    finally:
        ray.util.remove_placement_group(group)


def _problem_here(experiment: Experiment, marker: Location | None) -> str | None:
    try:
        if marker and marker.filesystem().get_file_info(marker.path).type == fs.FileType.NotFound:
            return f"it does not share the folder {marker.text.rpartition('/')[0]}. Give --out a shared one, or s3://"
        if experiment.env:
            make_env(experiment.env.id, experiment.env.config).close()
    except OSError as error:
        return f"it cannot reach the storage: {one_line(error)}"
    except InputError as error:
        return f"{error}. Install what it needs on the nodes, or list that under runtime_env"
    return None


@contextmanager
def _marker(storage: Location | None) -> Iterator[Location | None]:
    if storage is None:
        yield None
        return
    marker, store = storage / f".reachable-{uuid.uuid4().hex}", storage.filesystem()
    try:
        store.open_output_stream(marker.path).close()
    except OSError as error:
        raise InputError(f"cannot write to {storage}: {one_line(error)}") from error
    try:
        yield marker
    finally:
        store.delete_file(marker.path)


def check_nodes(experiment: Experiment, storage: Location | None, say: Say) -> None:
    """Every node that could take a worker must be able to make the env, and to see the storage if that is given."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    check = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_problem_here)
    with _marker(storage) as marker, explaining_wait("Waiting for the nodes to set up the runtime_env", say):
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        answers = [check.options(scheduling_strategy=place).remote(experiment, marker) for place in places]
        for node, answer in zip(nodes, answers, strict=True):
            try:
                problem = ray.get(answer, timeout=PATIENCE_SECONDS)
            except RayError as error:
                if not any(other["Alive"] and other["NodeID"] == node["NodeID"] for other in ray.nodes()):
                    continue  # it has just been taken away, and will run nothing
                problem = f"{type(error).__name__}: {[line for line in str(error).splitlines() if line.strip()][-1]}"
            if problem:
                raise InputError(f"the node {node['NodeManagerAddress']} cannot run this experiment: {problem}")
