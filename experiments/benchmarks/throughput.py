"""Training steps a second: runsleuth beside stock RLlib, Stable-Baselines3 and a bare torch loop.

    python experiments/benchmarks/throughput.py

Each side first tries its candidate set-ups. The best of each are then timed in turn, for several rounds.
"""

import os
import time
from contextlib import closing
from statistics import median

from measuring import alone, print_table, spread
from runsleuth.agents.envs import DEBUGGER
from sides import SIDES, Setup

CORES = len(os.sched_getaffinity(0))
ROUNDS, WARM_UP_ITERATIONS, SECONDS = 5, 2, 2.0


def candidates(side: str) -> list[Setup]:
    setups = [Setup(side, envs, threads) for envs in (64, 256) for threads in {1, CORES}]
    if side.startswith("runsleuth"):
        return [*setups, Setup(side, 256, max(CORES - 1, 1), runners=1)]
    if side == "stock RLlib":
        return [*setups, *(Setup(side, envs, CORES, runners=CORES) for envs in (32, 128))]
    return setups


def steps_a_second(setups: list[Setup], env_id: str) -> list[float]:
    rates = []
    for setup in setups:
        with closing(setup.train(env_id, seed=0)) as training:
            first = [next(training)[0] for _ in range(WARM_UP_ITERATIONS)][-1]
            start = time.perf_counter()
            while time.perf_counter() < start + SECONDS:
                steps, _ = next(training)
            rates.append((steps - first) / (time.perf_counter() - start))
    return rates


def best_setup(side: str, env_id: str) -> Setup:
    setups = candidates(side)
    rates = dict(zip(setups, alone(steps_a_second, setups, env_id), strict=True))
    print(f"{side}: " + "; ".join(f"{rate:,.0f} with {setup}" for setup, rate in rates.items()), flush=True)
    return max(rates, key=rates.__getitem__)


def report(env_id: str) -> None:
    print(f"\n{env_id}")
    setups = {side: best_setup(side, env_id) for side in SIDES}
    rounds = [{side: alone(steps_a_second, [setups[side]], env_id)[0] for side in SIDES} for _ in range(ROUNDS)]
    rows = [
        [
            side,
            setups[side],
            spread(rates[side] for rates in rounds),
            spread((rates["runsleuth"] / rates[side] for rates in rounds), ".2f"),
            f"{median(rates[side] / rates['bare torch loop'] for rates in rounds):.2f}",
        ]
        for side in SIDES
    ]
    print_table(["side", "its best set-up", "steps a second", "runsleuth over it", "share of the bare loop"], rows)


if __name__ == "__main__":
    for name in (DEBUGGER, "CartPole-v1"):
        report(name)
