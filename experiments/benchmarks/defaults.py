"""The speed of the default set-up, as a share of the best one's, on an idle machine.

    python experiments/benchmarks/defaults.py [EXPERIMENT ...]

The other set-ups have the same batch and the same number of envs in all. Start-up is not timed.
"""

import os
import sys
import tempfile
import time
from contextlib import ExitStack
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import yaml

from measuring import ROOT, print_table, processor, spread
from runsleuth.cluster.session import ray_session
from runsleuth.experiment import build_config
from runsleuth.runners.base import runner_options

Keys = dict[str, Any]

CORES = torch.get_num_threads()
ROUNDS = 5
SETTLING_SECONDS = 0.3  # at the start of a turn, in which the spin adapts to an idle machine
TURN_SECONDS = 0.4


def shipped(name: str, **training: Any) -> Keys:
    keys = yaml.safe_load((ROOT / "experiments" / name).read_text())
    return keys | {"training": keys["training"] | training}


EXPERIMENTS: dict[str, Keys] = {
    "ppo": {"env": {"id": "CartPole-v1"}},
    "small": shipped("cartpole.yaml"),
    "memory": {"env": {"id": "CartPole-v1"}, "model": {"memory": "lstm"}, "training": {"num_epochs": 2}},
    "dqn": {"algorithm": "dqn", "env": {"id": "CartPole-v1"}, "training": {"rounds_per_iteration": 1}},
    "single-envs": {"env": {"id": "Acrobot-v1"}},
    "agents": {"env": {"id": "mpe2:simple_spread_v4"}, "training": {"train_batch_size_per_learner": 1024}},
    "pong": shipped("pong.yaml", train_batch_size_per_learner=256),
}


def config_of(keys: Keys) -> Any:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump({"stop": {"iterations": 1}} | keys, file)
        file.flush()
        return build_config(file.name)


def set_ups(keys: Keys) -> dict[str, tuple[Any, int | None]]:
    """Return each set-up's config, and the threads that it fixes. The first is the default."""
    default = config_of(keys)
    found = {"the default": (default, None)}
    found |= {f"OMP_NUM_THREADS={count}": (default, count) for count in sorted({1, min(CORES, 4), CORES})}
    envs = default.num_envs_per_env_runner * max(default.num_env_runners, 1)
    chosen = runner_options(default)["vectorization"]
    if chosen != "native" and envs > 1:
        for other in sorted({"sync", "pooled", "async"} - {chosen}):
            found[other] = config_of(keys | {"env": keys["env"] | {"vectorization": other}}), None
        runners = min(CORES, envs)
        workers = {"env_runners": runners, "envs_per_runner": envs // runners}
        found[f"{runners} runners"] = config_of(keys | {"workers": workers}), None
    return found


def steps_a_second(algorithm: Any, seconds: float) -> float:
    before, start = algorithm.env_steps, time.perf_counter()
    while time.perf_counter() < start + seconds:
        algorithm.train()
    return (algorithm.env_steps - before) / (time.perf_counter() - start)


def row(name: str) -> list[str]:
    choices = set_ups(EXPERIMENTS[name])
    rates: dict[str, list[float]] = {label: [] for label in choices}
    with ExitStack() as stack:
        if any(config.num_env_runners for config, _ in choices.values()):
            stack.enter_context(ray_session())
        algorithms = {}
        for label, (config, threads) in choices.items():
            with patch.dict(os.environ, {"OMP_NUM_THREADS": str(threads)} if threads else {}):
                algorithms[label] = config.build_algo()
            stack.callback(algorithms[label].stop)
        for _ in range(ROUNDS):
            for label, (_, threads) in choices.items():
                torch.set_num_threads(threads or CORES)
                steps_a_second(algorithms[label], SETTLING_SECONDS)
                rates[label].append(steps_a_second(algorithms[label], TURN_SECONDS))
    print(name, {label: round(median(each)) for label, each in rates.items()}, file=sys.stderr)
    default = rates.pop("the default")
    best = max(rates, key=lambda label: median(rates[label]))
    shares = [ours / other for ours, other in zip(default, rates[best], strict=True)]
    return [name, spread(default), best, spread(shares, ".2f")]


if __name__ == "__main__":
    rows = [row(name) for name in sys.argv[1:] or EXPERIMENTS]
    print_table([f"{CORES} cores of {processor()}", "default, steps a second", "best other", "default over it"], rows)
