"""PPO on Pong beside Stable-Baselines3, with the same envs, wrappers, network and settings.

python experiments/benchmarks/atari.py
"""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import psutil
import torch

from measuring import alone, print_table, spread
from runsleuth.experiment import build_config
from runsleuth.experiment.loader import load_experiment

PONG = Path(__file__).parents[1] / "pong.yaml"
ROUNDS = 3
ITERATIONS = 3  # after one that warms up


def runsleuth() -> Iterator[int]:
    """Train one iteration for each `next`, and yield the env steps so far."""
    algorithm = build_config(PONG).build_algo()
    try:
        while True:
            yield int(algorithm.train()["num_env_steps_sampled_lifetime"])
    finally:
        algorithm.stop()


def stable_baselines3() -> Iterator[int]:
    """Do the same with `CnnPolicy`, on the vector env that the Zoo uses."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    experiment = load_experiment(PONG)
    training = experiment.training
    envs = experiment.workers.envs_per_runner
    model = PPO(
        "CnnPolicy",
        DummyVecEnv([experiment.env.make] * envs),
        n_steps=training.train_batch_size_per_learner // envs,
        batch_size=training.minibatch_size,
        n_epochs=training.num_epochs,
        learning_rate=training.lr[0][1],
        clip_range=training.clip_param[0][1],
        ent_coef=training.entropy_coeff,
        max_grad_norm=training.grad_clip,
        device="cpu",
    )
    while True:
        yield model.learn(training.train_batch_size_per_learner, reset_num_timesteps=False).num_timesteps


SIDES = {"runsleuth": runsleuth, "Stable-Baselines3": stable_baselines3}


def cpu_seconds() -> float:
    """Return the processor time of this process and of all that it has started."""
    this = psutil.Process()
    times = [process.cpu_times() for process in (this, *this.children(recursive=True))]
    return sum(used.user + used.system for used in times)


def rates(side: str, threads: int) -> tuple[float, float]:
    """Return env steps for each CPU-second, and for each second."""
    torch.set_num_threads(threads)
    progress = SIDES[side]()
    steps_before = next(progress)
    cpu_before = cpu_seconds()
    started = time.perf_counter()
    *_, steps_after = islice(progress, ITERATIONS)
    steps = steps_after - steps_before
    return steps / (cpu_seconds() - cpu_before), steps / (time.perf_counter() - started)


def main() -> None:
    rows = []
    for threads in (1, 2):
        rounds = [{side: alone(rates, side, threads) for side in SIDES} for _ in range(ROUNDS)]
        for place, unit in enumerate(("CPU-second", "second")):
            ours, theirs = ([measured[side][place] for measured in rounds] for side in SIDES)
            ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
            rows.append([threads, unit, spread(ours), spread(theirs), spread(ratios, ".2f")])
    print_table(["threads", "env steps for each", *SIDES, "ratio"], rows)


if __name__ == "__main__":
    main()
