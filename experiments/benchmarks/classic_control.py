"""Whether the shipped CartPole and Pendulum experiments learn, over five seeds.

python experiments/benchmarks/classic_control.py
"""

import math
from collections import deque

from measuring import all_cores, print_table, spread
from training import EXPERIMENTS, rows

TARGETS = {"cartpole.yaml": 450, "pendulum.yaml": -250}
SEEDS, EPISODES = range(5), 20


def steps_and_score(file: str, seed: int) -> tuple[float, float]:
    """When the mean of the latest training episodes reached the target, and the final evaluation's return."""
    recent, reached = deque(maxlen=EPISODES), math.inf
    for row in rows(EXPERIMENTS / file, [f"seed={seed}"]):
        recent.extend([row.get("episode_return")] * row["episodes"])
        if len(recent) == EPISODES and sum(recent) / EPISODES >= TARGETS[file]:
            reached = min(reached, row["env_steps"])
    return reached, row["eval/episode_return"]


if __name__ == "__main__":
    with all_cores() as pool:
        jobs = {file: [pool.submit(steps_and_score, file, seed) for seed in SEEDS] for file in TARGETS}
    print_table(
        ["experiment", "target", "env steps to reach it", "final evaluation"],
        [
            [f"`{file}`", TARGETS[file], *map(spread, zip(*(job.result() for job in own), strict=True))]
            for file, own in jobs.items()
        ],
    )
