"""Training steps a second: runsleuth beside stock RLlib, Stable-Baselines3 and a bare torch loop.

    python experiments/benchmarks/throughput.py

Every candidate set-up of every side trains in this process, and they take short turns, so that all meet the same
load on the machine. Each side is then judged by the set-up with its best median.
"""

import os
import time
from contextlib import ExitStack, closing
from statistics import median

import ray

from measuring import print_table, spread
from runsleuth.cluster.ray_private import loopback_only
from runsleuth.debugger.catalog import ENV_ID as DEBUGGER
from sides import SIDES, Progress, Setup

CORES = len(os.sched_getaffinity(0))
ROUNDS, TURN_SECONDS = 7, 0.5


def candidates(side: str) -> list[Setup]:
    setups = [Setup(side, 256, 1), Setup(side, 256, CORES), Setup(side, 64, CORES)]
    if side == "stock RLlib":
        return [*setups, Setup(side, 64, CORES, runners=CORES)]
    return [*setups, Setup(side, 256, max(CORES - 1, 1), runners=1)] if side == "runsleuth" else setups


def steps_a_second(setup: Setup, training: Progress, steps_so_far: dict[Setup, int]) -> float:
    setup.take_the_machine()
    if setup.side == "runsleuth" and setup.runners:  # its next batch was sampled outside its turn
        steps_so_far[setup], _ = next(training)
    before, start = steps_so_far.get(setup, 0), time.perf_counter()
    while time.perf_counter() < start + TURN_SECONDS:
        steps_so_far[setup], _ = next(training)
    return (steps_so_far[setup] - before) / (time.perf_counter() - start)


def report(env_id: str) -> None:
    with ExitStack() as stack:
        setups = [setup for side in SIDES for setup in candidates(side)]
        live, steps = {setup: stack.enter_context(closing(setup.train(env_id, seed=0))) for setup in setups}, {}
        rounds = [{setup: steps_a_second(setup, live[setup], steps) for setup in setups} for _ in range(1 + ROUNDS)][1:]
    best = {side: max(candidates(side), key=lambda setup: median(rates[setup] for rates in rounds)) for side in SIDES}
    rows = [
        [
            side,
            setup,
            spread(rates[setup] for rates in rounds),
            spread((rates[best["runsleuth"]] / rates[setup] for rates in rounds), ".2f"),
            f"{median(rates[setup] / rates[best['bare torch loop']] for rates in rounds):.2f}",
        ]
        for side, setup in best.items()
    ]
    print_table([env_id, "its best set-up", "steps a second", "runsleuth over it", "share of the bare loop"], rows)


if __name__ == "__main__":
    with loopback_only():
        ray.init("local", num_cpus=CORES + 1, include_dashboard=False)  # room for every set-up's runners at once
        for name in (DEBUGGER, "CartPole-v1"):
            report(name)
