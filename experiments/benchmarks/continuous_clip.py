"""Ablates the row clip on continuous actions, under PPO and SAC. It needs the extra mujoco.

    python experiments/benchmarks/continuous_clip.py runs/clip [--jobs N] [--algorithms ppo sac]

Runs that are in the folder already are resumed, or read if they have finished.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from scipy.stats import ttest_ind

from measuring import print_table, processor
from runsleuth.runs.folder import RunFolder

SEEDS = range(10, 15)  # The zoo's scores come from other seeds.
NO_CLIP = 0
DEFAULT_CLIP = 3
EPISODES = 10
STEPS = {
    "sac": {"Pendulum-v1": 8_000, "Hopper-v5": 30_000, "HalfCheetah-v5": 30_000},
    "ppo": {"Hopper-v5": 200_000, "HalfCheetah-v5": 200_000, "Humanoid-v5": 100_000},
}
SETTINGS: dict[str, dict[str, Any]] = {
    "sac": {
        "training": {"lr": 1e-3, "batch_size": 128, "save_buffer": False},
        "workers": {"env_runners": 0, "envs_per_runner": 1},
    },
    "ppo": {
        "training": {
            "train_batch_size_per_learner": 2048,
            "minibatch_size": 128,
            "num_epochs": 10,
            "grad_clip": 0.5,
            "normalize_observations": True,
            "normalize_rewards": True,
        },
        "workers": {"env_runners": 0, "envs_per_runner": 8},
    },
}


class Job(NamedTuple):
    algorithm: str
    env_id: str
    clip: float
    seed: int


class Outcome(NamedTuple):
    score: float  # the greedy return at the end
    share_clipped: float  # over the whole run


def outcome_of(job: Job, folder: Path) -> Outcome:
    import runsleuth

    run = RunFolder(folder / "-".join(map(str, job)))
    if not (run.exists() and run.record()["status"] == "finished"):
        experiment = SETTINGS[job.algorithm] | {
            "name": "clip",
            "algorithm": job.algorithm,
            "seed": job.seed,
            "env": {"id": job.env_id, "vectorization": "sync"},
            "model": {"hidden": [64, 64]},
            "adjoint_clip": job.clip,
            "evaluation": {"episodes": EPISODES, "every_iterations": 1000},
            "stop": {"env_steps": STEPS[job.algorithm][job.env_id]},
        }
        runsleuth.train(experiment, run.path, resume=True)
    rows = run.results()
    return Outcome(rows[-1]["eval/episode_return"], fmean(row["action_adjoint_clipped_fraction"] for row in rows))


def table_row(algorithm: str, env_id: str, outcomes: dict[Job, Outcome]) -> list[str]:
    unclipped = [outcomes[Job(algorithm, env_id, NO_CLIP, seed)] for seed in SEEDS]
    clipped = [outcomes[Job(algorithm, env_id, DEFAULT_CLIP, seed)] for seed in SEEDS]
    without = [outcome.score for outcome in unclipped]
    with_clip = [outcome.score for outcome in clipped]
    low, high = ttest_ind(with_clip, without, equal_var=False).confidence_interval()
    return [
        f"{algorithm.upper()}, {env_id}, {STEPS[algorithm][env_id]:,} steps",
        f"{fmean(outcome.share_clipped for outcome in clipped):.0%}",
        f"{fmean(without):,.0f}",
        f"{fmean(with_clip):,.0f}",
        f"{fmean(with_clip) - fmean(without):+,.0f} ({low:+,.0f} to {high:+,.0f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--algorithms", nargs="+", choices=list(STEPS), default=list(STEPS))
    options = parser.parse_args()
    pairs = [(algorithm, env_id) for algorithm in options.algorithms for env_id in STEPS[algorithm]]
    jobs = [Job(*pair, clip, seed) for pair in pairs for seed in SEEDS for clip in (NO_CLIP, DEFAULT_CLIP)]
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        outcomes = dict(zip(jobs, pool.map(outcome_of, jobs, [options.folder] * len(jobs)), strict=True))
    print(f"\n{processor()}. Mean greedy returns of {len(SEEDS)} seeds, and Welch's 95% interval of their difference.")
    heading = ["run", "samples clipped", "no clip", f"clip {DEFAULT_CLIP}", "difference"]
    print_table(heading, [table_row(*pair, outcomes) for pair in pairs])


if __name__ == "__main__":
    main()
