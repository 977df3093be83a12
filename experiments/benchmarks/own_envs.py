"""Training steps a second on envs as researchers write them: runsleuth beside Stable-Baselines3.

    python experiments/benchmarks/own_envs.py

One env has Dict observations and MultiDiscrete actions, and the other waits 5 ms in each step. Both sides have the
same number of envs, network, batch and epochs. runsleuth has `vectorization: auto`. Stable-Baselines3 has its
DummyVecEnv on the first env and its SubprocVecEnv on the second. The set-ups take turns of one iteration, so that
all meet the same load on the machine, and each side is judged by its better number of threads.
"""

import os
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import own_env_classes
import sides
import workload
from measuring import print_table, spread
from runsleuth.cluster.ray_private import loopback_only
from workload import Progress, Setup

CORES = len(os.sched_getaffinity(0))
ENV_COUNTS = {"Warehouse": [16], "SlowCartPole": [8, 16, 32]}  # The last of each is what `auto` takes.
ROUNDS = 5
OURS = "runsleuth"
THEIRS = "Stable-Baselines3"


def runsleuth(setup: Setup, env_name: str) -> Progress:
    return sides.runsleuth(setup, f"{Path(own_env_classes.__file__).resolve()}:{env_name}", seed=0)


def stable_baselines3(setup: Setup, env_name: str) -> Progress:
    from stable_baselines3 import PPO
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    is_slow = env_name == "SlowCartPole"
    makers = [getattr(own_env_classes, env_name)] * setup.envs
    # Any other start method would import torch in each process. It has no bearing on the steps that are timed.
    with closing(SubprocVecEnv(makers, start_method="fork") if is_slow else DummyVecEnv(makers)) as envs:
        model = PPO(
            "MlpPolicy" if is_slow else "MultiInputPolicy",
            envs,
            n_steps=setup.regime.batch // setup.envs,
            batch_size=setup.regime.minibatch,
            n_epochs=setup.regime.epochs,
            learning_rate=workload.LR,
            gamma=workload.GAMMA,
            gae_lambda=workload.LAMBDA,
            clip_range=workload.CLIP,
            vf_coef=workload.VALUE_COEFF,
            ent_coef=workload.ENTROPY_COEFF,
            policy_kwargs={
                "net_arch": {"pi": list(setup.regime.hidden), "vf": list(setup.regime.hidden)},
                "optimizer_kwargs": {"fused": True},
            },
            seed=0,
            device="cpu",
        )
        model.set_logger(Logger(None, []))
        while True:
            yield model.learn(setup.regime.batch, reset_num_timesteps=False).num_timesteps, model.policy


SIDES = {OURS: runsleuth, THEIRS: stable_baselines3}


def steps_a_second(setup: Setup, training: Progress, steps_so_far: dict[Setup, int]) -> float:
    sides.take_the_machine(setup)
    before = steps_so_far.get(setup, 0)
    start = time.perf_counter()
    steps_so_far[setup], _ = next(training)
    return (steps_so_far[setup] - before) / (time.perf_counter() - start)


def report(env_name: str, envs: int) -> None:
    candidates = {side: [Setup(side, envs, threads) for threads in sorted({1, CORES})] for side in SIDES}
    with ExitStack() as stack:
        live = {}
        for side, setups in candidates.items():
            live |= {setup: stack.enter_context(closing(SIDES[side](setup, env_name))) for setup in setups}
        steps: dict[Setup, int] = {}
        rounds = [{setup: steps_a_second(setup, live[setup], steps) for setup in live} for _ in range(1 + ROUNDS)]
    timed = rounds[1:]  # The first includes the start.
    best = {side: max(candidates[side], key=lambda setup: median(rates[setup] for rates in timed)) for side in SIDES}
    rows = [
        [
            side,
            setup,
            spread(rates[setup] for rates in timed),
            spread((rates[best[OURS]] / rates[setup] for rates in timed), ".2f"),
        ]
        for side, setup in best.items()
    ]
    print_table([env_name, "its best set-up", "steps a second", "runsleuth over it"], rows)


if __name__ == "__main__":
    with loopback_only():
        for name, counts in ENV_COUNTS.items():
            for count in counts:
                report(name, count)
