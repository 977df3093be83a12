"""Measures SAC and DQN: their speed beside Stable-Baselines3 and stock RLlib, and the memory of their buffer.

    python experiments/benchmarks/replay.py [speed] [memory] [recurrent]

Every side has the same networks, batch, round and updates for each step, one env, and torch's default threads.
`recurrent` times PPO with an LSTM beside sb3-contrib in the same way, on 8 envs.
"""

import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil

from measuring import ROOT, alone, print_table, processor, run_command, spread
from noise_frames import SHAPE

ROUNDS = 3
WARM_UP_SECONDS = 1.5
SECONDS = 5
OURS = "runsleuth"
SB3 = "Stable-Baselines3"
STOCK = "stock RLlib"
ENVS = {"sac": "Pendulum-v1", "dqn": "CartPole-v1"}
LEARNING_STARTS = 256
FRAME_STEPS = 40_000
SHIPPED_RECURRENT = ROOT / "experiments" / "memory" / "cartpole_without_velocities.yaml"

Progress = Iterator[tuple[int, int]]  # the env steps and the updates so far


def write_experiment(folder: str, algorithm: str, **keys: Any) -> Path:
    """The algorithm's defaults, unless `keys` say otherwise."""
    experiment = {
        "algorithm": algorithm,
        "env": {"id": ENVS.get(algorithm, "CartPole-v1"), "vectorization": "sync"},
        "training": {"learning_starts": LEARNING_STARTS, "rounds_per_iteration": 8},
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
    sys.path.append(str(ROOT / "experiments" / "zoo"))
    import sb3_port
    from runsleuth.experiment.loader import load_experiment

    experiment = load_experiment(path)
    model = sb3_port.untrained(experiment)
    model.learn(LEARNING_STARTS)
    if experiment.algorithm == "dqn":  # Its schedule would start again with each call.
        model.exploration_schedule = lambda _: 1 - 0.95 * min(model.num_timesteps / 10_000, 1)
    while True:
        model.learn(4 * getattr(experiment.training, "steps_per_round", 1), reset_num_timesteps=False)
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


def play_for(progress: Progress, seconds: float) -> tuple[int, int, float]:
    end = time.perf_counter() + seconds
    while True:
        steps, updates = next(progress)
        if updates and time.perf_counter() > end:
            return steps, updates, time.perf_counter()


def rates(side: str, algorithm: str, keys: dict[str, Any]) -> tuple[float, float]:
    """Return the env steps a second, and the updates for each step."""
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(SIDES[side](write_experiment(folder, algorithm, **keys))) as progress,
    ):
        play_for(progress, 0)
        before = play_for(progress, WARM_UP_SECONDS)
        after = play_for(progress, SECONDS)
    steps, updates, seconds = (late - early for early, late in zip(before, after, strict=True))
    return steps / seconds, updates / steps


def speed() -> None:
    rows = []
    for algorithm, env_id in ENVS.items():
        rounds = [{side: alone(rates, side, algorithm, {}) for side in SIDES} for _ in range(ROUNDS)]
        for side in SIDES:
            speeds = [measured[side][0] for measured in rounds]
            ratios = [measured[OURS][0] / measured[side][0] for measured in rounds]
            updates = f"{rounds[0][side][1]:.2f}"
            rows.append([f"{algorithm.upper()}, {env_id}", side, updates, spread(speeds), spread(ratios, ".2f")])
    print_table(["", "", "updates a step", "env steps a second", "ours over it"], rows)


def recurrent() -> None:
    from runsleuth.experiment.loader import load_experiment

    shipped = load_experiment(SHIPPED_RECURRENT).model_dump(include={"model", "training"}, exclude_defaults=True)
    cases = {"the defaults": {"model": {"memory": "lstm"}, "training": {}}, SHIPPED_RECURRENT.name: shipped}
    workers = {"env_runners": 0, "envs_per_runner": 8, "gpus_per_learner": 0}
    rows = []
    for name, keys in cases.items():
        rounds = [
            [alone(rates, side, "ppo", keys | {"workers": workers})[0] for side in (OURS, SB3)] for _ in range(ROUNDS)
        ]
        speeds = map(spread, zip(*rounds, strict=True))
        rows.append([name, *speeds, spread((own / theirs for own, theirs in rounds), ".2f")])
    print_table(["env steps a second", OURS, "sb3-contrib", "ours over it"], rows)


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
