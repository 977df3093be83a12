"""Estimates a policy's mean reward from another policy's logs."""

import math
from collections.abc import Iterable

import numpy as np

from runsleuth.slates.rows import Array

Z = 1.96
BUCKETS = (
    1 << 16
)  # groups share these, so that memory is bounded. Pooling independent groups leaves the variance right.


def off_policy_estimates(parts: Iterable[tuple[Array, Array, Array]]) -> dict[str, float]:
    """IPS and its self-normalised form, from stretches of weights, rewards and groups. Empty if there are no rows.

    Each is a ratio of sums, with a 95% interval by the delta method, in which a group's rows count as one draw.
    """
    sums, squares = np.zeros((4, BUCKETS)), 0.0
    for weights, rewards, groups in parts:
        for total, values in zip(sums, (np.ones(len(weights)), weights, weights * rewards, rewards), strict=True):
            total += np.bincount(groups % BUCKETS, values, BUCKETS)
        squares += float(np.square(weights).sum())
    rows, weights, earned, logged = sums[:, sums[0] > 0]
    if not len(rows):
        return {}
    estimates = {"episodes": int(rows.sum()), "logged_reward": float(logged.sum() / rows.sum())}
    for name, divisor in (("ips", rows), ("snips", weights)):
        value, margin = math.nan, math.nan
        if divisor.sum():
            value = float(earned.sum() / divisor.sum())
        if divisor.sum() and len(rows) > 1:
            margin = Z * math.sqrt(len(rows)) * float((earned - value * divisor).std(ddof=1) / divisor.sum())
        estimates |= {name: value, f"{name}_low": value - margin, f"{name}_high": value + margin}
    effective = float(weights.sum() ** 2 / squares) if squares else 0.0
    return estimates | {"effective_sample_size": effective, "episode_return": estimates["snips"]}
