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


def _can_adapt(threads: int) -> bool:
    return threads > 1 and psutil.LINUX and not os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}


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
        self._seconds = self._others = 0.0  # of the updates since the last verdict, and of other processes in those

    @contextmanager
    def adapting(self, threads: int) -> Iterator[None]:
        """Wrap an update on so many threads, and set the spin by the load during updates.

        The load between them does not count, since it may be the run's own runners and envs.
        """
        if not _can_adapt(threads):
            self.release()
            yield
            return
        start, others = time.monotonic(), _seconds_of_others()
        yield
        self._seconds += time.monotonic() - start
        self._others += _seconds_of_others() - others
        if self._seconds >= LOAD_SECONDS:
            if self._others / self._seconds < len(_our_cores()) - threads + SPARE_CORES:
                self.release()
            else:
                self.shorten(threads)
            self._seconds = self._others = 0.0

    def shorten(self, threads: int) -> None:
        """Take the machine for a busy one, until the updates show otherwise."""
        if self._keeper is None and _can_adapt(threads):
            own_threads = torch.get_num_threads()
            self._keeper = ThreadPoolExecutor(1, "runsleuth-spin")
            self._keeper.submit(_start_oversized_team).result()
            torch.set_num_threads(own_threads)  # New threads take the latest number that any thread has set.

    def release(self) -> None:
        """Return to OpenMP's own spin."""
        self._keeper = None  # An executor's thread ends once nothing refers to the executor.


SPIN = AdaptiveSpin()  # OpenMP has one spin for the whole process, so all its algorithms share this.
