"""Measures how long an env's step takes, and estimates the gain from stepping copies in parallel."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

FAST_SECONDS = 0.0005  # A quicker step is not worth a process of its own.
FAST_ROUND_SECONDS = 0.003  # Nor are shared processes worth it, if one step of every env in turn takes less.
MESSAGE_SECONDS = 0.0001  # what the runner spends on one process's request and answer
PICKLING_SECONDS = 0.00001  # for each env that shares a message
BUSY_SHARE = 0.2
MIN_STEPS = 5
MAX_STEPS = 20
MEASURING_SECONDS = 1  # after the first step, and unless MIN_STEPS take longer


class StepTime(NamedTuple):
    """The wall-clock seconds of a step, and the CPU seconds that the env's process spends in it."""

    wall: float
    cpu: float
    shares_streams: bool = False  # whether the env has drawn from a random stream that its copies share

    @property
    def mostly_waits(self) -> bool:
        """Whether the step leaves its core free for nearly all of its time."""
        return self.wall >= FAST_SECONDS and self.cpu < BUSY_SHARE * self.wall

    def speedup(self, envs: int, cores: float) -> float:
        """Estimate how many times faster `envs` copies step in parallel than in turn. Waiting needs no core."""
        in_parallel = max(self.wall, envs * self.cpu / cores) + envs * MESSAGE_SECONDS
        return envs * self.wall / in_parallel

    def pooled_speedup(self, envs: int, cores: float) -> float:
        """Estimate the same where the copies share one process for each core."""
        processes = min(int(cores), envs)
        in_parallel = math.ceil(envs / processes) * self.wall + processes * MESSAGE_SECONDS + envs * PICKLING_SECONDS
        return envs * self.wall / in_parallel


def time_slow_step(step: Callable[[], StepTime], envs: int = 1) -> StepTime | None:
    """Return the time of the second quickest of a few steps, or None as soon as two are fast for so many envs.

    Compiling and a busy machine only ever add time, so the quick steps are the true ones. One alone may be a fluke.
    """
    times = [step()]
    deadline = time.monotonic() + MEASURING_SECONDS
    while len(times) < MIN_STEPS or (len(times) < MAX_STEPS and time.monotonic() < deadline):
        times.append(step())
        times.sort()
        if times[1].wall < min(FAST_SECONDS, FAST_ROUND_SECONDS / envs):
            return None
    return times[1]
