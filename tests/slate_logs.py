"""Small logs whose best order is known: candidates should come by their first feature, largest first."""

import math

import numpy as np
import pandas as pd


def sorting_logs(rows=640, seed=0, counts=(2, 3, 4)):
    rng, records = np.random.default_rng(seed), []
    for _ in range(rows):
        candidates = rng.normal(100, 30, (rng.choice(counts), 2))
        order = rng.permutation(len(candidates))
        records.append(
            {
                "state": rng.normal(size=3).tolist(),
                "candidates": candidates.tolist(),
                "order": order.tolist(),
                "probability": 1 / math.factorial(len(order)),
                "reward": float(order[0] == candidates[:, 0].argmax()),
            }
        )
    return pd.DataFrame(records)
