"""How memory grows with a run's length, and what each added runner costs.

python experiments/benchmarks/scaling.py [memory] [runners] [cluster]
"""

import math
import os
import pickle
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import Any

import psutil
import torch

from measuring import ROOT, alone, print_table, run_command, spread
from runsleuth.debugger.catalog import ENV_ID as DEBUGGER
from runsleuth.experiment.loader import load_experiment
from runsleuth.experiment.preflight import preflight
from runsleuth.experiment.rllib_config import algorithm_config
from runsleuth.experiment.workers import available_resources, resolve_workers
from sides import runsleuth_config
from workload import LARGE

ROUNDS = 3
HEXACOPTER = ROOT / "experiments/differentiable/hexacopter.yaml"
EXPERIMENTS = {  # the steps of the shorter run, and the arguments of `train`
    "the quickstart": (100_000, ["--set=training.overlap_sampling=false"]),
    "PPO on a tensor env": (100_000, [HEXACOPTER, "--set=algorithm=ppo", "--set=training={}"]),
    "SHAC": (20_000, [HEXACOPTER, "--set=training={}"]),
}
RUNNERS = (1, 4, 16)
ITERATIONS = 15
RUNNER_SECONDS = 3.5e-3  # what each runner costs the driver and the learner in an iteration, from `runners`
UPDATE_SECONDS = 51e-3  # of `cluster.yaml` on an H100, from learners.py
BYTES_A_SECOND = 10e9 / 8  # into the learner's node


def peak_megabytes(steps: int, *arguments: object) -> float:
    """Of the whole `train` command, in one process."""
    settings = [f"stop={{env_steps: {steps}}}", "workers.env_runners=0"]
    with tempfile.TemporaryDirectory() as folder:
        return run_command("train", *arguments, "--out", folder, *(f"--set={one}" for one in settings))


def runner_costs(runners: int) -> list[dict[str, float]]:
    """Measure several rounds. The batch stays the same, the runners share it, and the learner is remote."""
    from runsleuth.cluster.session import ray_session

    # The runners cannot import this script, so what they run is defined here, and travels by value.
    rows = LARGE.batch

    def own_memory(_: object) -> int:
        return psutil.Process().memory_full_info().uss

    def time_a_sample(runner: Any) -> tuple[float, int]:
        start = time.process_time()
        fragment = runner.sample(num_timesteps=rows)
        return time.process_time() - start, len(pickle.dumps(fragment))

    config = runsleuth_config(DEBUGGER, workers={"env_runners": runners, "envs_per_runner": 64, "learners": 1})
    with ray_session(), ExitStack() as stack:
        algorithm = config.build_algo()
        stack.callback(algorithm.stop)
        group = algorithm.env_runner_group
        algorithm.train()
        rounds = []
        for _ in range(ROUNDS):
            driver_start = time.process_time()
            learner_start = _learner_seconds(algorithm)
            for _ in range(ITERATIONS):
                algorithm.train()
            driver = time.process_time() - driver_start
            learner = _learner_seconds(algorithm) - learner_start

            [(sampling, size)] = group.foreach_env_runner(time_a_sample, local_env_runner=False, remote_worker_ids=[1])
            memory = group.foreach_env_runner(own_memory, local_env_runner=False)
            weights = pickle.dumps(algorithm.learner_group.get_weights())
            costs = {
                "a runner's own memory, MB": sum(memory) / runners / 1e6,
                "weights sent to each runner, kB an iteration": len(weights) / 1e3,
                "samples sent to the learner, bytes a step": size / LARGE.batch,
                "a runner's sampling, CPU microseconds a step": 1e6 * sampling / LARGE.batch,
                "the driver, CPU ms an iteration": 1e3 * driver / ITERATIONS,
                "the learner, CPU ms an iteration": 1e3 * learner / ITERATIONS,
            }
            rounds.append(costs)
    return rounds


def _learner_seconds(algorithm: Any) -> float:
    [reply] = algorithm.learner_group.foreach_learner(lambda _: time.process_time())
    return reply.get()


def report_memory() -> None:
    rows = []
    for name, (steps, arguments) in EXPERIMENTS.items():
        short, long = (peak_megabytes(length, *arguments) for length in (steps, 10 * steps))
        rows.append([name, f"{steps:,}", f"{short:.0f}", f"{long:.0f}", f"{long / short:.3f}"])
    print_table(["peak memory, MB", "steps", "over those", "over ten times as many", "ratio"], rows)


def report_runners() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # Threads that wait by spinning would count as work.
    measured = [alone(runner_costs, runners) for runners in RUNNERS]
    rows = [
        [name, *(spread((costs[name] for costs in rounds), ",.1f") for rounds in measured)] for name in measured[0][0]
    ]
    print_table(["", *(f"{runners} remote" for runners in RUNNERS)], rows)


def report_cluster() -> None:
    """Time one runner of `cluster.yaml`, and estimate how many such runners keep its learner busy."""
    torch.set_num_threads(1)
    file = ROOT / "experiments/cluster.yaml"
    shipped = load_experiment(file)
    batch = shipped.training.train_batch_size_per_learner
    rows = batch // shipped.workers.env_runners
    alone_on_cpu = ["workers={env_runners: 0, learners: 0, gpus_per_learner: 0}"]
    experiment = load_experiment(file, [*alone_on_cpu, f"training.train_batch_size_per_learner={rows}"])
    facts, resources = preflight(experiment), available_resources()
    algorithm = algorithm_config(resolve_workers(experiment, facts, resources), facts, resources).build_algo()
    seconds = []
    for _ in range(ITERATIONS):
        start = time.process_time()
        fragment = algorithm.env_runner.sample(num_timesteps=rows)
        seconds.append((time.process_time() - start) / rows)
    algorithm.stop()

    learning = UPDATE_SECONDS + batch * len(pickle.dumps(fragment)) / rows / BYTES_A_SECOND
    # The two sides take equally long where batch * step / runners = learning + runners * RUNNER_SECONDS.
    roots = [math.sqrt(learning**2 + 4 * RUNNER_SECONDS * batch * step) for step in seconds]
    runners = spread((root - learning) / (2 * RUNNER_SECONDS) for root in roots)
    heading = ["sampling, CPU microseconds a step", "fetching and learning a batch, ms", "runners that help"]
    print_table(heading, [[spread(1e6 * step for step in seconds), f"{1e3 * learning:.0f}", runners]])


if __name__ == "__main__":
    reports = {"memory": report_memory, "runners": report_runners, "cluster": report_cluster}
    for name in sys.argv[1:] or reports:
        reports[name]()
