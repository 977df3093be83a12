"""PPO on Pong beside Stable-Baselines3, with the same envs, wrappers, network and settings, for each CPU-second.

    python experiments/benchmarks/atari.py [ROUNDS]

Each side has its own process and one thread, and steps its envs in turn, since that takes the least processor time.
"""

import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import torch
import yaml

from measuring import ROOT, print_table, processor, spread
from runsleuth.experiment import build_config
from runsleuth.experiment.loader import load_experiment

PONG = ROOT / "experiments/pong.yaml"
ROUNDS = 7  # of one iteration each, after one that warms up


@cache
def runsleuth() -> Callable[[], object]:
    """Return a function that trains one iteration."""
    keys = yaml.safe_load(PONG.read_text())
    keys["env"]["vectorization"] = "sync"
    keys["workers"] |= {"env_runners": 0, "gpus_per_learner": 0}
    with tempfile.NamedTemporaryFile(suffix=".yaml") as file:
        Path(file.name).write_text(yaml.safe_dump(keys))
        return build_config(file.name).build_algo().train


@cache
def stable_baselines3() -> Callable[[], object]:
    """Do the same with `CnnPolicy`, fused Adam and no argument checks."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    torch.distributions.Distribution.set_default_validate_args(False)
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
        policy_kwargs={"optimizer_kwargs": {"eps": training.adam_epsilon, "fused": True}},
        device="cpu",
    )
    return lambda: model.learn(training.train_batch_size_per_learner, reset_num_timesteps=False)


SIDES = {"runsleuth": runsleuth, "Stable-Baselines3": stable_baselines3}


def cpu_seconds_of_iteration(side: str) -> float:
    torch.set_num_threads(1)
    train = SIDES[side]()
    start = time.process_time()
    train()
    return time.process_time() - start


def main(rounds: int = ROUNDS) -> None:
    steps = load_experiment(PONG).training.train_batch_size_per_learner
    pools = {side: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for side in SIDES}
    _, *rates = [
        [steps / pool.submit(cpu_seconds_of_iteration, side).result() for side, pool in pools.items()]
        for _ in range(1 + rounds)
    ]
    row = [*map(spread, zip(*rates, strict=True)), spread((ours / theirs for ours, theirs in rates), ".2f")]
    print_table([processor(), *SIDES, "speed-up"], [["env steps for each CPU-second", *row]])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
