"""How memory grows with a run's length, and what each added runner costs.

python experiments/benchmarks/scaling.py
"""

import os
import pickle
import tempfile
import time

import psutil

from measuring import alone, print_table, run_command, spread
from runsleuth.debugger.catalog import ENV_ID as DEBUGGER
from sides import BATCH, runsleuth_config

ROUNDS, STEPS, RUNNERS, ITERATIONS = 3, (100_000, 1_000_000), (1, 8), 15


def peak_megabytes(steps: int) -> float:
    """Of the whole `train` command, in one process."""
    settings = [f"stop.env_steps={steps}", "workers.env_runners=0", "training.overlap_sampling=false"]
    with tempfile.TemporaryDirectory() as folder:
        return run_command("train", "--out", folder, *(f"--set={one}" for one in settings))


def runner_costs(runners: int) -> dict[str, float]:
    """The batch stays the same, and the runners share it. The driver's time is its CPU time outside the update."""
    from runsleuth.cluster.session import ray_session

    config = runsleuth_config(DEBUGGER, workers={"env_runners": runners, "envs_per_runner": 64})
    with ray_session():
        algorithm = config.build_algo()
        update, updating = algorithm.learner_group.update, []

        def timed_update(**options: object) -> object:
            start = time.process_time()
            result = update(**options)
            updating.append(time.process_time() - start)
            return result

        algorithm.train()
        algorithm.learner_group.update, start = timed_update, time.process_time()
        for _ in range(ITERATIONS):
            algorithm.train()
        driver = time.process_time() - start - sum(updating)
        memory = algorithm.env_runner_group.foreach_env_runner(
            lambda _: psutil.Process().memory_full_info().uss, local_env_runner=False
        )
        started = time.perf_counter()
        fragment = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: runner.sample(num_timesteps=BATCH), local_env_runner=False, remote_worker_ids=[1]
        )
        costs = {
            "a runner's sampling, microseconds a step": 1e6 * (time.perf_counter() - started) / BATCH,
            "a runner's own memory, MB": sum(memory) / runners / 1e6,
            "weights sent to each runner, kB an iteration": len(pickle.dumps(algorithm.learner_group.get_weights()))
            / 1e3,
            "samples sent back, bytes a step": len(pickle.dumps(fragment)) / BATCH,
            "the driver outside the update, ms an iteration": 1e3 * driver / ITERATIONS,
            "the update, CPU microseconds a step": 1e6 * sum(updating) / ITERATIONS / BATCH,
        }
        algorithm.stop()
    return costs


if __name__ == "__main__":
    peaks = [[peak_megabytes(steps) for steps in STEPS] for _ in range(ROUNDS)]
    cells = [*map(spread, zip(*peaks, strict=True)), spread((long / short for short, long in peaks), ".3f")]
    print_table(["", *(f"{steps:,} steps" for steps in STEPS), "ratio"], [["peak memory, MB", *cells]])

    os.environ["OMP_NUM_THREADS"] = "1"  # threads that wait by spinning would count as the driver's time
    rounds = [{runners: alone(runner_costs, runners) for runners in RUNNERS} for _ in range(ROUNDS)]
    rows = [
        [name, *(spread((costs[runners][name] for costs in rounds), ",.1f") for runners in RUNNERS)]
        for name in rounds[0][RUNNERS[0]]
    ]
    print_table(["", *(f"{runners} remote" for runners in RUNNERS)], rows)
