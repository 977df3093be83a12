"""How often the 95% intervals hold the true interquartile mean, on one env and over several, in simulation.

python experiments/benchmarks/interval_coverage.py
"""

from collections.abc import Callable

import numpy as np

from measuring import print_table
from runsleuth.analysis.estimates import (
    bootstrap_interval,
    interquartile_mean,
    pooled_interquartile_mean,
    stratified_interval,
)

STUDIES, SEEDS = 4000, (5, 10, 20)
STUDIES_OVER_ENVS = 1000
ENVS = [(0.3, 0.05), (0.5, 0.3), (0.7, 0.1)]
rng = np.random.default_rng(0)
SCORES = {
    "normal": lambda shape: rng.normal(size=shape),
    "log-normal": lambda shape: rng.lognormal(size=shape),
    "one seed in five collapses": lambda shape: rng.normal(1, 0.1, shape) - (rng.random(shape) < 0.2),
}


def coverage(scores: np.ndarray, truth: float) -> float:
    low, high = np.concatenate([bootstrap_interval(part) for part in np.array_split(scores, 40)], axis=1)
    return np.mean((low <= truth) & (truth <= high))


def coverage_over_envs(draw: Callable[[int], np.ndarray], seeds: int) -> float:
    """Each env has the same kind of scores, with a centre and a spread of its own."""

    def scores(count: int) -> list[np.ndarray]:
        return [centre + spread * draw(count) for centre, spread in ENVS]

    truth = pooled_interquartile_mean(scores(500_000))
    intervals = [stratified_interval(pooled_interquartile_mean, scores(seeds)) for _ in range(STUDIES_OVER_ENVS)]
    return np.mean([low <= truth <= high for low, high in intervals])


if __name__ == "__main__":
    rows = [
        [name, *(f"{coverage(draw((STUDIES, seeds)), interquartile_mean(draw(2_000_000))):.1%}" for seeds in SEEDS)]
        for name, draw in SCORES.items()
    ]
    for name, draw in SCORES.items():
        rows.append([f"{name}, over {len(ENVS)} envs", *(f"{coverage_over_envs(draw, seeds):.1%}" for seeds in SEEDS)])
    print_table(["scores", *(f"{seeds} seeds" for seeds in SEEDS)], rows)
