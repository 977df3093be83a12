"""Limits torch's threads, and chooses how long they wait for one another, which changes no result."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import torch

LOAD_SECONDS = 0.25  # The kernel counts processor time in hundredths of a second.
SPARE_CORES = 0.5  # that other processes may take from torch's threads before the machine counts as busy


@contextmanager
def at_most_threads(limit: int | None) -> Iterator[None]:
    """Limit torch's threads inside the block."""
    threads = torch.get_num_threads()
    if limit is None or limit >= threads:
        yield
        return
    torch.set_num_threads(limit)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _our_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def _seconds_of_others() -> float:
    """Return the processor time that other processes have had on our cores, up to a constant."""
    cores = _our_cores()
    times = psutil.cpu_times(percpu=True)
    own_times = times if len(times) <= max(cores) else [times[core] for core in cores]  # A container may renumber them.
    return sum(used.user + used.nice + used.system for used in own_times) - time.process_time()


def _start_oversized_team() -> None:
    torch.set_num_threads((os.cpu_count() or 1) + 1)
    torch.ones(2**20)  # large enough to be shared among threads


class AdaptiveSpin:
    """Makes torch's waiting threads sleep soon, for as long as other processes need their cores.

    GNU OpenMP's threads spin 300,000 times before they sleep, which is quickest on an idle machine. Where other work
    has taken a core, each small operation then costs a whole time slice. OpenMP spins only 100 times while it has more
    threads than there are cores, so on a busy machine a team of that size is kept asleep.
    """

    def __init__(self) -> None:
        self._keeper: ThreadPoolExecutor | None = None  # Its one thread owns the team, which ends with it.
        self._reading: tuple[float, float] | None = None  # the time, and `_seconds_of_others` then

    def adapt(self, threads: int) -> None:
        """Set the spin for so many threads, by the load since the last reading. The machine counts as busy at first."""
        if threads == 1 or not psutil.LINUX or os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}:
            return
        last = self._reading
        if last and time.monotonic() < last[0] + LOAD_SECONDS:
            return
        now, others = self._reading = time.monotonic(), _seconds_of_others()
        if last and (others - last[1]) / (now - last[0]) < len(_our_cores()) - threads + SPARE_CORES:
            self.release()
        elif self._keeper is None:
            own_threads = torch.get_num_threads()
            self._keeper = ThreadPoolExecutor(1, "runsleuth-spin")
            self._keeper.submit(_start_oversized_team).result()
            torch.set_num_threads(own_threads)  # New threads take the latest number that any thread has set.

    def release(self) -> None:
        """Return to OpenMP's own spin."""
        self._keeper = None  # An executor's thread ends once nothing refers to the executor.
