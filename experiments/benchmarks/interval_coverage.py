"""How often `summarize`'s 95% interval holds the true interquartile mean, in simulation.

python experiments/benchmarks/interval_coverage.py
"""

import numpy as np

from measuring import print_table
from runsleuth.analysis.estimates import bootstrap_interval, interquartile_mean

STUDIES, SEEDS = 4000, (5, 10, 20)
rng = np.random.default_rng(0)
SCORES = {
    "normal": lambda shape: rng.normal(size=shape),
    "log-normal": lambda shape: rng.lognormal(size=shape),
    "one seed in five collapses": lambda shape: rng.normal(1, 0.1, shape) - (rng.random(shape) < 0.2),
}


def coverage(scores: np.ndarray, truth: float) -> float:
    low, high = np.concatenate([bootstrap_interval(part) for part in np.array_split(scores, 40)], axis=1)
    return np.mean((low <= truth) & (truth <= high))


if __name__ == "__main__":
    rows = [
        [name, *(f"{coverage(draw((STUDIES, seeds)), interquartile_mean(draw(2_000_000))):.1%}" for seeds in SEEDS)]
        for name, draw in SCORES.items()
    ]
    print_table(["scores", *(f"{seeds} seeds" for seeds in SEEDS)], rows)
