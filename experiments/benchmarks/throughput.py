"""Training steps a second: runsleuth beside stock RLlib, Stable-Baselines3, rsl_rl and two bare loops.

    python experiments/benchmarks/throughput.py [cartpole] [debugger] [one-env] [sixteen-envs] [tensors]

Each side has a process of its own, in which all its candidate set-ups train. They take short turns, so that all meet
the same load on the machine. A few rounds choose each side's best set-up, and further rounds time that. Where there is
a GPU, a second table has each side learn on it.
"""

import multiprocessing
import os
import sys
import time
import timeit
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, product
from statistics import median

import numpy as np
import torch

import sides
from measuring import print_table, processor, spread
from runsleuth.cluster.session import ray_session
from sides import BARE, JAX, OURS, RSL_RL, SB3, STOCK
from workload import DEBUGGER, HEXACOPTER, LARGE, PUBLISHED, Progress, Regime, Setup

CORES = len(os.sched_getaffinity(0))
FEW_CORES = min(CORES, 4)  # Networks of this size may do better without the rest.
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
TRIAL_ROUNDS = 3  # in which each side chooses its set-up, after one that builds and compiles
ROUNDS = 7
TURN_SECONDS = 0.5
LEAD_IN_SECONDS = 0.3  # untimed, since a remote runner has sampled outside the turn
SPIN_SECONDS = 0.2  # after which a library's idle threads have gone to sleep
PEAK_SIDE = 1536  # of the square matrices whose product shows the processor's peak


@dataclass(frozen=True)
class Contest:
    env_id: str
    features: int
    actions: int
    sides: tuple[str, ...]
    regime: Regime = LARGE
    envs: int | None = None  # None lets each side choose


CONTESTS = {
    "cartpole": Contest("CartPole-v1", 4, 2, (OURS, JAX, BARE, SB3, STOCK)),
    "debugger": Contest(DEBUGGER, 168, 37, (OURS, BARE, SB3, STOCK)),
    "one-env": Contest("CartPole-v1", 4, 2, (OURS, SB3), PUBLISHED, envs=1),
    "sixteen-envs": Contest("CartPole-v1", 4, 2, (OURS, SB3), PUBLISHED, envs=16),
}
for envs, width in product((64, 4096), (128, 64)):  # The sizes of an update are those of rsl_rl's usual set-up.
    regime = Regime(batch=24 * envs, minibatch=6 * envs, epochs=5, hidden=(width, width))
    CONTESTS[f"tensors, {envs} envs, 2x{width}"] = Contest(HEXACOPTER, 12, 6, (OURS, RSL_RL), regime, envs)


def candidates(contest: Contest, side: str, device: str) -> list[Setup]:
    setup = partial(Setup, side, regime=contest.regime, device=device)
    if side == BARE and device != "cpu":
        return []
    if side == JAX:  # XLA takes all the cores that it finds.
        return [setup(envs, CORES) for envs in (256, 64)]
    thread_counts = sorted({1, FEW_CORES, CORES} if device == "cpu" and side != STOCK else {1, FEW_CORES})
    if contest.envs:
        forms = [True] if contest.env_id == HEXACOPTER else [True, False]
        return [setup(contest.envs, threads, is_native=form) for threads in thread_counts for form in forms]
    setups = [setup(64, FEW_CORES), *(setup(256, threads) for threads in thread_counts)]
    if side == OURS:
        setups += [setup(256, threads, runners=1) for threads in {max(min(CORES - 1, FEW_CORES), 1), FEW_CORES}]
    if side == STOCK:
        setups.append(setup(64, FEW_CORES, runners=FEW_CORES))
    return setups


_trainings: dict[Setup, Progress] = {}  # in a side's process
_cluster = ExitStack()


def start_side(side: str) -> None:
    if side in (OURS, STOCK):
        _cluster.enter_context(ray_session())


def take_turn(setup: Setup, env_id: str) -> float:
    """Train for a while, and return the steps a second."""
    if setup not in _trainings:
        _trainings[setup] = sides.train(setup, env_id, seed=0)
    sides.take_the_machine(setup)
    training = _trainings[setup]
    start = time.perf_counter()
    while time.perf_counter() < start + LEAD_IN_SECONDS:
        before, _ = next(training)
    start = time.perf_counter()
    while time.perf_counter() < start + TURN_SECONDS:
        steps, _ = next(training)
    return (steps - before) / (time.perf_counter() - start)


def end_side() -> None:
    for training in _trainings.values():
        training.close()
    _cluster.close()


def peak_operations_a_second() -> float:
    """Return the speed of a large product in torch's library or in numpy's, whichever is faster."""
    torch.set_num_threads(CORES)
    tensors = torch.randn(3, PEAK_SIDE, PEAK_SIDE)
    seconds = []
    for multiply, (left, right, out) in ((torch.mm, tensors), (np.matmul, tensors.numpy())):
        seconds += timeit.repeat(partial(multiply, left, right, out=out), number=1, repeat=2)
        time.sleep(SPIN_SECONDS)
    return 2 * PEAK_SIDE**3 / min(seconds)


def measure(contest: Contest) -> tuple[list[dict[Setup, float]], float]:
    """Return each round's steps a second for the best set-up of each side on each device, and the processor's peak."""
    choices = [setups for side in contest.sides for device in DEVICES if (setups := candidates(contest, side, device))]
    peaks = []
    with ExitStack() as stack:
        processes = {}
        for side in contest.sides:
            pool = processes[side] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            pool.submit(start_side, side).result()
            stack.callback(pool.submit, end_side)

        def one_round(setups: Iterable[Setup]) -> dict[Setup, float]:
            peaks.append(peak_operations_a_second())
            return {setup: processes[setup.side].submit(take_turn, setup, contest.env_id).result() for setup in setups}

        trials = [one_round(chain(*choices)) for _ in range(1 + TRIAL_ROUNDS)][1:]
        speeds = {setup: median(rates[setup] for rates in trials) for setup in trials[0]}
        for setup, speed in speeds.items():
            print(f"{setup.side} on {setup.device}, {setup}: {speed:,.0f}", file=sys.stderr)
        best = [max(setups, key=speeds.__getitem__) for setups in choices]
        return [one_round(best) for _ in range(ROUNDS)], max(peaks)


def report(name: str, device: str, rounds: list[dict[Setup, float]], peak: float) -> None:
    contest = CONTESTS[name]
    operations = contest.regime.operations_a_step(contest.features, contest.actions)
    best = {setup.side: setup for setup in rounds[0] if setup.device == device}
    title = name if device == "cpu" else f"{name}, {torch.cuda.get_device_name()}"
    heading = [title, "its best set-up", "steps a second", "runsleuth's speed-up"]
    rows = []
    for side, setup in best.items():
        speeds = [rates[setup] for rates in rounds]
        speed_ups = [rates[best[OURS]] / rates[setup] for rates in rounds]
        share_of_peak = [f"{median(speeds) * operations / peak:.0%}"] if device == "cpu" else []
        rows.append([side, setup, spread(speeds), spread(speed_ups, ".2f"), *share_of_peak])
    print_table([*heading, f"of {peak / 1e9:.0f} GFLOP/s"] if device == "cpu" else heading, rows)


def main() -> None:
    print(f"{CORES} cores of {processor()}")
    for name in [name for start in sys.argv[1:] or [""] for name in CONTESTS if name.startswith(start)]:
        rounds, peak = measure(CONTESTS[name])
        for device in DEVICES:
            report(name, device, rounds, peak)


if __name__ == "__main__":
    main()
