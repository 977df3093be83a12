"""Refuses an experiment that cannot fit in the memory at hand, before anything is allocated."""

import resource
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

import psutil
import torch

from runsleuth.cluster.ray_private import autoscales
from runsleuth.errors import InputError
from runsleuth.experiment.memory_need import BATCH_COPIES, Need, Use, largest
from runsleuth.experiment.schema import Workers

WORKER_BYTES = 150 * 10**6  # a process that has imported torch and RLlib has more than this to itself
LARGEST_MACHINE_BYTES = 32 * 2**40  # stands in for nodes that have yet to join
LEARNER_COPIES = 3  # the weights, and Adam's two moments
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
LIMIT_FILES = {"memory": "memory.limit_in_bytes", "": "memory.max"}  # by controller, which cgroups v2 leaves empty


@dataclass(frozen=True)
class Limit:
    """An amount of memory that cannot be exceeded."""

    size: float  # bytes
    source: str  # reads as a sentence when the size follows it


@dataclass(frozen=True)
class Footprint:
    """The memory that a process holds throughout, and what it adds at its peak."""

    held: list[Use]
    peak: Use

    def uses(self) -> list[Use]:
        """Return all that is in memory at the peak."""
        return [*self.held, self.peak]


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and of those above it, under cgroups v1 and v2."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers not in LIMIT_FILES:
            continue
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            file = CGROUP_ROOT / controllers / folder / LIMIT_FILES[controllers]
            if file.exists() and file.read_text().strip() != "max":
                yield int(file.read_text())


def _machine_limit() -> Limit:
    """Return the memory that this process and its children have between them, swap included."""
    swap = psutil.swap_memory().total
    limits = [Limit(psutil.virtual_memory().total + swap, "this machine has")]
    limits += [Limit(size + swap, "this container or cgroup allows") for size in _cgroup_limits()]
    return min(limits, key=lambda limit: limit.size)


def _process_limits() -> Iterator[Limit]:
    """Yield what `ulimit` leaves to each process. Workers inherit it, and map the same libraries."""
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        yield Limit(max(address_space - psutil.Process().memory_info().vms, 0), "ulimit -v leaves a process")
    data, _ = resource.getrlimit(resource.RLIMIT_DATA)
    if data != resource.RLIM_INFINITY:
        yield Limit(data, "ulimit -d allows a process")


def _amount(size: float) -> str:
    gigabytes = Decimal(size) / 10**9  # a float could overflow
    return f"{gigabytes:,.1f} GB" if gigabytes < 10**9 else f"{gigabytes:.1e} GB"


def _require(uses: Sequence[Use], limit: Limit) -> None:
    """Raise `InputError`, with the keys to lower, if the uses add up to more than the limit."""
    total = sum(use.size for use in uses)
    if total > limit.size:
        most = largest(*uses)
        raise InputError(
            f"this experiment needs at least {_amount(total)} of memory, and {limit.source} {_amount(limit.size)}. "
            f"The largest part is for {most.purpose}. Lower {most.keys}."
        )


def _times(count: int, use: Use) -> Use:
    return replace(use, size=count * use.size)


def _together(*parts: Footprint) -> Footprint:
    """Return the footprint of parts that take turns, as sampling and learning do."""
    held = [use for part in parts for use in part.held]
    return Footprint(held, peak=largest(*(part.peak for part in parts)))


def _in_workers(role: Footprint, count: int, key: str) -> Footprint:
    """Return the footprint of `count` processes that play the role side by side."""
    processes = Use(count * WORKER_BYTES, f"{count:,} processes", key)
    held = [_times(count, use) for use in role.held]
    return Footprint([processes, *held], peak=_times(count, role.peak))


@dataclass(frozen=True)
class MemoryLayout:
    """Where an experiment's memory goes."""

    driver: Footprint
    workers: list[Footprint]  # one process of each remote kind
    all_workers: list[Footprint]  # all the processes of each remote kind
    gpu: list[Use]  # what a learner has on its GPU


def lay_out(need: Need, workers: Workers) -> MemoryLayout:
    """Share the need among processes. The driver plays each role that has no remote worker."""
    runner = Footprint([need.weights, need.envs], peak=need.sampling)
    # The gradients are as large as the weights, and grow while the activations are freed.
    learner = Footprint([_times(LEARNER_COPIES, need.weights)], peak=largest(need.learning, need.weights))
    gpu = []
    if workers.gpus_per_learner:
        gpu = learner.uses()
        learner = Footprint([], peak=need.weights)  # on their way to the runners

    driver = Footprint([], peak=need.batch)
    if workers.env_runners and workers.learners:  # Samples pass the driver by, and each learner joins its own share.
        share = replace(need.batch, size=need.batch.size // (BATCH_COPIES * workers.learners))
        learner = Footprint(learner.held, peak=largest(learner.peak, share))
        driver = Footprint([], peak=need.weights)
    if need.buffer:
        driver = Footprint([need.buffer], peak=need.batch)
    single_workers = []
    all_workers = []
    for role, count, key in (
        (runner, workers.env_runners, "workers.env_runners"),
        (learner, workers.learners, "workers.learners"),
    ):
        if count:
            single_workers.append(role)
            all_workers.append(_in_workers(role, count, key))
        else:
            driver = _together(driver, role)
    return MemoryLayout(driver, workers=single_workers, all_workers=all_workers, gpu=gpu)


def check_this_machine(layout: MemoryLayout) -> None:
    """Raise `InputError` unless the processes could all fit on this machine."""
    _require(_together(layout.driver, *layout.all_workers).uses(), _machine_limit())
    for limit in _process_limits():
        for process in (layout.driver, *layout.workers):
            _require(process.uses(), limit)
    if layout.gpu and torch.cuda.is_available():
        sizes = [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]
        _require(layout.gpu, Limit(max(sizes), "this machine's GPU has"))


def check_cluster(layout: MemoryLayout, node_memory: Sequence[float], *, driver_is_here: bool) -> None:
    """Raise `InputError` unless the processes could all fit on the nodes of a joined cluster."""
    processes = layout.workers
    groups = layout.all_workers
    if driver_is_here:
        check_this_machine(MemoryLayout(layout.driver, workers=[], all_workers=[], gpu=[]))
    else:
        processes = [layout.driver, *processes]
        groups = [layout.driver, *groups]
    if not processes:
        return

    try:
        for process in processes:
            _require(process.uses(), Limit(max(node_memory), "the cluster's largest node has"))
        _require(_together(*groups).uses(), Limit(sum(node_memory), "the cluster has"))
    except InputError:
        if not autoscales():
            raise
        for process in processes:
            _require(process.uses(), Limit(LARGEST_MACHINE_BYTES, "no node that the autoscaler could add has over"))
