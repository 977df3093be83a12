"""Training steps a second: runsleuth beside its first release, stock RLlib, Stable-Baselines3 and two bare loops.

    python experiments/benchmarks/throughput.py [cartpole] [debugger] [one-env] [sixteen-envs]

Each side has a process of its own, in which all its candidate set-ups train. They take short turns, so that all meet
the same load on the machine. A side is then judged by the set-up with its best median.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

import ray
import torch

import sides
from measuring import print_table, processor, spread, unpack_commit
from sides import BARE, FIRST_RELEASE, JAX, OURS, SB3, STOCK
from workload import DEBUGGER, LARGE, PUBLISHED, Progress, Regime, Setup

CORES = len(os.sched_getaffinity(0))
ROUNDS = 7
TURN_SECONDS = 0.5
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
    "cartpole": Contest("CartPole-v1", 4, 2, (OURS, FIRST_RELEASE, JAX, BARE, SB3, STOCK)),
    "debugger": Contest(DEBUGGER, 168, 37, (OURS, FIRST_RELEASE, BARE, SB3, STOCK)),
    "one-env": Contest("CartPole-v1", 4, 2, (OURS, FIRST_RELEASE, SB3), PUBLISHED, envs=1),
    "sixteen-envs": Contest("CartPole-v1", 4, 2, (OURS, FIRST_RELEASE, SB3), PUBLISHED, envs=16),
}


def candidates(contest: Contest, side: str) -> list[Setup]:
    if contest.envs:
        forms = [True] if side == FIRST_RELEASE else [True, False]
        return [
            Setup(side, contest.envs, threads, is_native=is_native, regime=contest.regime)
            for threads in {1, CORES}
            for is_native in forms
        ]
    setups = [Setup(side, 256, CORES), Setup(side, 64, CORES)]
    if side != JAX:  # XLA takes all the cores that it finds.
        setups.append(Setup(side, 256, 1))
    if side in (OURS, FIRST_RELEASE):
        setups.append(Setup(side, 256, max(CORES - 1, 1), runners=1))
    if side == STOCK:
        setups.append(Setup(side, 64, CORES, runners=CORES))
    return setups


_trainings: dict[Setup, Progress] = {}  # in a side's process
_steps: dict[Setup, int] = {}


def join_cluster(address: str, source: str | None) -> None:
    """Prepare a side's process. With `source`, it and its Ray workers import runsleuth from there."""
    if source:
        sys.path.insert(0, source)
    ray.init(address, runtime_env={"env_vars": {"PYTHONPATH": source}} if source else None, logging_level="ERROR")


def take_turn(setup: Setup, env_id: str) -> float:
    """Train for a while, and return the steps a second."""
    if setup not in _trainings:
        _trainings[setup] = sides.train(setup, env_id, seed=0)
    sides.take_the_machine(setup)
    training = _trainings[setup]
    overlaps = setup.side != STOCK and setup.runners
    if overlaps:  # Its next batch was sampled outside its turn.
        _steps[setup], _ = next(training)
    before = _steps.get(setup, 0)
    start = time.perf_counter()
    while time.perf_counter() < start + TURN_SECONDS:
        _steps[setup], _ = next(training)
    return (_steps[setup] - before) / (time.perf_counter() - start)


def leave_cluster() -> None:
    for training in _trainings.values():
        training.close()
    ray.shutdown()


def peak_operations_a_second() -> float:
    torch.set_num_threads(CORES)
    left, right, product = torch.randn(3, PEAK_SIDE, PEAK_SIDE)
    start = time.perf_counter()
    for _ in range(3):
        torch.mm(left, right, out=product)
    return 3 * 2 * PEAK_SIDE**3 / (time.perf_counter() - start)


def measure(contest: Contest, address: str, first_release: str) -> tuple[list[dict[Setup, float]], list[float]]:
    """Return each round's steps a second for every set-up, and the processor's peak in each round."""
    setups = [setup for side in contest.sides for setup in candidates(contest, side)]
    rounds = []
    peaks = []
    with ExitStack() as stack:
        processes = {}
        for side in contest.sides:
            start = (address, first_release if side == FIRST_RELEASE else None)
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), join_cluster, start)
            processes[side] = stack.enter_context(pool)
            stack.callback(pool.submit, leave_cluster)
        for _ in range(1 + ROUNDS):
            rounds.append(
                {setup: processes[setup.side].submit(take_turn, setup, contest.env_id).result() for setup in setups}
            )
            peaks.append(peak_operations_a_second())
    return rounds[1:], peaks[1:]  # The first round builds and compiles.


def report(name: str, rounds: list[dict[Setup, float]], peaks: list[float]) -> None:
    contest = CONTESTS[name]
    operations = contest.regime.operations_a_step(contest.features, contest.actions)
    best = {
        side: max(candidates(contest, side), key=lambda setup: median(rates[setup] for rates in rounds))
        for side in contest.sides
    }
    rows = [
        [
            side,
            setup,
            spread(rates[setup] for rates in rounds),
            spread((rates[best[OURS]] / rates[setup] for rates in rounds), ".2f"),
            f"{median(rates[setup] for rates in rounds) * operations / max(peaks):.0%}",
        ]
        for side, setup in best.items()
    ]
    heading = [name, "its best set-up", "steps a second", "runsleuth's speed-up", f"of {max(peaks) / 1e9:.0f} GFLOP/s"]
    print_table(heading, rows)


def main() -> None:
    from runsleuth.cluster.ray_private import loopback_only

    print(f"{CORES} cores of {processor()}")
    with loopback_only(), tempfile.TemporaryDirectory() as folder:
        first_release = unpack_commit(FIRST_RELEASE, folder)
        cluster = ray.init("local", num_cpus=CORES + 2, include_dashboard=False)  # room for all the runners at once
        for name in sys.argv[1:] or CONTESTS:
            report(name, *measure(CONTESTS[name], cluster.address_info["gcs_address"], first_release))


if __name__ == "__main__":
    main()
