"""Measures SAC and DQN: their speed beside Stable-Baselines3 and stock RLlib, and the memory of their buffer.

    python experiments/benchmarks/replay.py [speed] [memory] [recurrent]

Every side has the same networks, batch, round and updates for each step, and one env. DQN's epsilon has its final
value, as in most of a run. The sides take turns, on one thread and on all, and each is judged by its better number.
Stable-Baselines3 has fused Adam, and no logging or checks of arguments.
`recurrent` times PPO with an LSTM beside sb3-contrib in the same way, on 8 envs.
"""

import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from itertools import cycle, product
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from measuring import ROOT, alone, print_table, processor, run_command, spread
from noise_frames import SHAPE

ROUNDS = 5
TURN_SECONDS = 1
THREADS = sorted({1, len(os.sched_getaffinity(0))})
OURS = "runsleuth"
SB3 = "Stable-Baselines3"
STOCK = "stock RLlib"
ENVS = {"sac": "Pendulum-v1", "dqn": "CartPole-v1"}
LEARNING_STARTS = 256
SHORT_ITERATIONS = {"learning_starts": LEARNING_STARTS, "rounds_per_iteration": 8}
TRAINING = {"sac": SHORT_ITERATIONS, "dqn": SHORT_ITERATIONS | {"epsilon": [[0, 0.05], [1, 0.05]]}}
FRAME_STEPS = 40_000
SHIPPED_RECURRENT = ROOT / "experiments" / "memory" / "cartpole_without_velocities.yaml"

Progress = Generator[tuple[int, int], None, None]  # the env steps and the updates so far
Turns = dict[str, dict[int, list[tuple[float, float]]]]  # what `take_turn` returned, by side and number of threads


def write_experiment(folder: str, algorithm: str, **keys: Any) -> Path:
    """The algorithm's defaults, unless `keys` say otherwise."""
    experiment = {
        "algorithm": algorithm,
        "env": {"id": ENVS.get(algorithm, "CartPole-v1"), "vectorization": "sync"},
        "training": TRAINING.get(algorithm, {}),
        "workers": {"env_runners": 0, "envs_per_runner": 1, "gpus_per_learner": 0},
        "stop": {"env_steps": 100_000},
    }
    path = Path(folder, "benchmark.yaml")
    path.write_text(json.dumps(experiment | keys))
    return path


def ours(path: Path) -> Progress:
    from runsleuth.algorithms.run_state import result_row
    from runsleuth.experiment import build_config

    algorithm = build_config(path).build_algo()
    try:
        while True:
            row = result_row(algorithm.train())
            yield row["env_steps"], row.get("learner/updates", 1)
    finally:
        algorithm.stop()


def stable_baselines3(path: Path) -> Progress:
    import torch

    sys.path.append(str(ROOT / "experiments" / "zoo"))
    import sb3_port
    from runsleuth.experiment.loader import load_experiment

    torch.distributions.Distribution.set_default_validate_args(False)
    model = sb3_port.untrained(load_experiment(path))
    for part in model.policy.modules():
        if hasattr(part, "optimizer"):
            part.optimizer.param_groups[0]["fused"] = True
    while True:  # One step stands for a whole batch or round, since it cuts none short.
        model.learn(1, reset_num_timesteps=False)
        yield model.num_timesteps, model._n_updates


def stock_rllib(path: Path) -> Progress:
    from ray.rllib.algorithms.dqn import DQNConfig
    from ray.rllib.algorithms.sac import SACConfig

    from runsleuth.cluster.session import ray_session
    from runsleuth.experiment.loader import load_experiment

    experiment = load_experiment(path)
    training = experiment.training
    config = SACConfig() if experiment.algorithm == "sac" else DQNConfig().training(dueling=False)
    config.environment(experiment.env.id).debugging(log_sys_usage=False)
    config.env_runners(num_env_runners=0, rollout_fragment_length=training.steps_per_round)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
    config.training(
        train_batch_size_per_learner=training.batch_size,
        training_intensity=training.batch_size * training.updates_per_step,
        num_steps_sampled_before_learning_starts=LEARNING_STARTS,
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": training.buffer_size},
    )
    config.rl_module(
        model_config={"fcnet_hiddens": experiment.model.hidden, "fcnet_activation": "relu", "head_fcnet_hiddens": []}
    )
    with ray_session():
        algorithm = config.build_algo()
        try:
            while True:
                result = algorithm.train()
                rows = result.get("learners", {}).get("default_policy", {}).get("num_module_steps_trained_lifetime", 0)
                yield int(result["num_env_steps_sampled_lifetime"]), int(rows) // training.batch_size
        finally:
            algorithm.stop()


SIDES = {OURS: ours, SB3: stable_baselines3, STOCK: stock_rllib}
_trainings: dict[str, tuple[Progress, int, int]] = {}  # in a side's process, with the env steps and updates so far


def start(side: str, path: Path) -> None:
    """Build the side, and train until it has taken its first updates."""
    progress = SIDES[side](path)
    _trainings[side] = progress, *next(counts for counts in progress if counts[1])


def take_turn(side: str, threads: int) -> tuple[float, float]:
    """Return the env steps a second, and the updates for each step."""
    import_module("torch").set_num_threads(threads)
    progress, steps_before, updates_before = _trainings[side]
    started = time.perf_counter()
    steps, updates = next(counts for counts in progress if time.perf_counter() > started + TURN_SECONDS)
    _trainings[side] = progress, steps, updates
    steps -= steps_before
    return steps / (time.perf_counter() - started), (updates - updates_before) / steps


def finish(side: str) -> None:
    _trainings.pop(side)[0].close()


def measure(sides: Sequence[str], rounds: int, algorithm: str, keys: dict[str, Any]) -> Turns:
    """Give each side a process, and a turn on each number of threads in each round."""
    turns: Turns = {side: {threads: [] for threads in THREADS} for side in sides}
    with ExitStack() as stack:
        path = write_experiment(stack.enter_context(tempfile.TemporaryDirectory()), algorithm, **keys)
        spawn = multiprocessing.get_context("spawn")
        processes = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in sides}
        for side in sides:
            stack.callback(processes[side].submit, finish, side)
        for starting in [processes[side].submit(start, side, path) for side in sides]:
            starting.result()
        for _, threads, side in product(range(rounds), THREADS, sides):
            turns[side][threads].append(processes[side].submit(take_turn, side, threads).result())
    return turns


def print_speeds(cases: dict[str, Turns]) -> None:
    rows = []
    for name, turns in cases.items():
        best = {}
        for side, by_threads in turns.items():
            speeds = [[speed for speed, _ in each] for each in by_threads.values()]
            best[side] = max(speeds, key=median)
            ratios = (own / theirs for own, theirs in zip(best[OURS], cycle(best[side])))
            rows.append([name, side, *map(spread, speeds), spread(ratios, ".2f")])
    columns = [f"env steps a second, threads: {threads}" for threads in THREADS]
    print_table(["", "", *columns, "our best over its best"], rows)


def speed() -> None:
    """Stock RLlib has one round, apart from the others, since its Ray cluster would take from their cores."""
    cases = {}
    for algorithm, env_id in ENVS.items():
        turns = measure([OURS, SB3], ROUNDS, algorithm, {}) | measure([STOCK], 1, algorithm, {})
        cases[f"{algorithm.upper()}, {env_id}"] = turns
        print(f"{algorithm}, updates for each step:", {side: round(each[1][0][1], 2) for side, each in turns.items()})
    print_speeds(cases)


def recurrent() -> None:
    from runsleuth.experiment.loader import load_experiment

    shipped = load_experiment(SHIPPED_RECURRENT).model_dump(include={"model", "training"}, exclude_defaults=True)
    cases = {"the defaults": {"model": {"memory": "lstm"}}, SHIPPED_RECURRENT.name: shipped}
    workers = {"workers": {"env_runners": 0, "envs_per_runner": 8, "gpus_per_learner": 0}}
    print_speeds({name: measure([OURS, SB3], ROUNDS, "ppo", keys | workers) for name, keys in cases.items()})


def idle_megabytes(path: Path) -> float:
    """Return the memory of a process that has built the algorithm, and has taken no step."""
    from runsleuth.experiment import build_config

    algorithm = build_config(path).build_algo()
    try:
        return psutil.Process().memory_info().rss / 2**20
    finally:
        algorithm.stop()


def memory_row(folder: str, algorithm: str) -> list[str]:
    """Measure the peak of a run that fills and saves its buffer, and that of its resume."""
    settings = {"continuous": algorithm == "sac"}
    path = write_experiment(
        folder,
        algorithm,
        env={"id": f"{Path(__file__).with_name('noise_frames.py')}:NoiseFrames", "config": settings},
        model={"encoder": "nature_cnn", "hidden": []},
        training={"buffer_size": FRAME_STEPS, "batch_size": 32, "steps_per_round": 128, "updates_per_step": 0.001},
        workers={"env_runners": 0, "envs_per_runner": 16, "gpus_per_learner": 0},
        evaluation={"episodes": 1},
        checkpoint={"every_iterations": 4},
        stop={"env_steps": FRAME_STEPS},
    )
    run = Path(folder, "run")
    idle = alone(idle_megabytes, path)
    trained = run_command("train", path, "--out", run)
    resumed = run_command("train", "--out", run, "--resume", "--set", f"stop.env_steps={FRAME_STEPS + 2000}")
    buffer = FRAME_STEPS * math.prod(SHAPE) / 2**20
    ratios = [f"{(peak - idle) / buffer:.2f}" for peak in (trained, resumed)]
    return [algorithm.upper(), f"{idle:,.0f}", f"{buffer:,.0f}", *ratios]


def memory() -> None:
    rows = []
    for algorithm in ENVS:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(memory_row(folder, algorithm))
    print_table(["", "idle MB", "the buffer's MB", "peak less idle, over the buffer", "on a resume"], rows)


if __name__ == "__main__":
    print(processor())
    for name in sys.argv[1:] or ["speed", "memory", "recurrent"]:
        {"speed": speed, "memory": memory, "recurrent": recurrent}[name]()
