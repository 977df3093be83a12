"""Computes estimates over seeds, on plain arrays whose last axis is the seeds.

The interquartile mean, the probability of improvement, the stratified bootstrap and the performance profile are those
recommended by Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Estimate = Array | float  # the input's shape without the seeds' axis, and so a number for a flat input
CONFIDENCE = 0.95
FEWEST_SEEDS = 5  # with four, even the range from the lowest to the highest holds the centre only 88% of the time
RESAMPLES = 2000


def interquartile_mean(values: Array) -> Estimate:
    """Drop the lowest and the highest quarter of the seeds, rounded down, and average: [..., seeds] to [...]."""
    seeds = values.shape[-1]
    mean: Estimate = np.sort(values, axis=-1)[..., seeds // 4 : seeds - seeds // 4].mean(axis=-1)
    return mean


def _resampled(values: Array, stream: int = 0) -> Array:
    """Resample the seeds with replacement: [..., seeds] to [..., RESAMPLES, seeds]. `stream` seeds the draws."""
    seeds = values.shape[-1]
    drawn = np.random.default_rng(stream).integers(seeds, size=(RESAMPLES, seeds))
    return np.sort(values, axis=-1)[..., drawn]


def _expanded_percentiles(statistics: Estimate, seeds: int) -> tuple[Estimate, Estimate]:
    """Return the low and the high end of an interval, each [...], from the resamples' statistics, [..., RESAMPLES].

    Plain percentiles are too narrow for few seeds, so they are widened as Student's t widens a normal interval.
    This is the expanded percentile interval of Hesterberg (2015), "What Teachers Should Know About the Bootstrap".
    """
    from scipy import special  # It is slow to import, and few seeds have no interval.

    t_quantile = special.stdtrit(seeds - 1, (1 - CONFIDENCE) / 2)
    tail = special.ndtr(math.sqrt(seeds / (seeds - 1)) * t_quantile)
    low, high = np.quantile(statistics, [tail, 1 - tail], axis=-1)
    return low, high


def bootstrap_interval(values: Array) -> tuple[Estimate, Estimate]:
    """Return a 95% interval for the interquartile mean, or NaN if there are too few seeds.

    `values` is [..., seeds], and each end is [...]. The same values always give the same interval.
    """
    seeds = values.shape[-1]
    if seeds < FEWEST_SEEDS:
        low, high = np.full((2, *values.shape[:-1]), np.nan)
        return low, high
    return _expanded_percentiles(interquartile_mean(_resampled(values)), seeds)


def improvement_probability(first: Array, second: Array) -> Estimate:
    """Return the probability that a seed of `first` scores above a seed of `second`. A tie counts half.

    This is U over the number of pairs: Mann and Whitney (1947), "On a Test of Whether One of Two Random Variables is
    Stochastically Larger than the Other".

    Args:
        first: [..., seeds].
        second: [..., seeds], where the number of seeds may differ from that of `first`.
    """
    outcomes = np.sign(first[..., :, None] - second[..., None, :])  # for each pair: 1, 0 or -1
    chance: Estimate = (outcomes.mean(axis=(-1, -2)) + 1) / 2
    return chance


def improvement_interval(first: Array, second: Array) -> tuple[Estimate, Estimate]:
    """Return a 95% interval for `improvement_probability` of two [seeds] arrays, or NaN if either has too few."""
    seeds = min(len(first), len(second))
    if seeds < FEWEST_SEEDS:
        return np.nan, np.nan
    # The scores decide which side gets which stream, so that the pair the other way round has the mirror image.
    first_stream = 1 if sorted(first) > sorted(second) else 0
    chances = improvement_probability(_resampled(first, first_stream), _resampled(second, 1 - first_stream))
    return _expanded_percentiles(chances, seeds)


# Over several envs ----------------------------------------------------------------------------------------------------

Pooled = Callable[[Sequence[Array]], Estimate]  # takes each env's scores, [..., seeds]. The seeds may differ in number.


def pooled_interquartile_mean(by_env: Sequence[Array]) -> Estimate:
    """Return the mean of the middle half of all the scores. Each env weighs the same, however many seeds it has.

    A score that lies across the first or the third quartile counts with the part of its weight that is inside.
    Each of `by_env` is [..., seeds], and the result is [...].
    """
    scores = np.concatenate(by_env, axis=-1)
    weights = np.concatenate([np.full(env.shape[-1], 1 / (env.shape[-1] * len(by_env))) for env in by_env])
    order = np.argsort(scores, axis=-1)
    ends = weights[order].cumsum(axis=-1)
    starts = ends - weights[order]
    inside = ends.clip(0.25, 0.75) - starts.clip(0.25, 0.75)
    mean: Estimate = np.average(np.take_along_axis(scores, order, axis=-1), axis=-1, weights=inside)
    return mean


def performance_profile(by_env: Sequence[Array], thresholds: Array) -> Array:
    """Return the share of seeds that reach each threshold, as a mean over the envs.

    Each of `by_env` is [..., seeds], `thresholds` is [thresholds], and the result is [thresholds, ...].
    """
    shares = [np.less_equal.outer(thresholds, env).mean(axis=-1) for env in by_env]
    profile: Array = np.mean(shares, axis=0)
    return profile


def stratified_interval(statistic: Pooled, by_env: Sequence[Array]) -> tuple[Estimate, Estimate]:
    """Return a 95% interval for a statistic of each env's scores, [seeds], or NaN if some env has too few seeds.

    Seeds are drawn again within each env, so the interval holds for these envs and says nothing of others. It is
    widened for the seeds of one env, and not of all, since one env may bring nearly all the variance.
    """
    seeds = min(map(len, by_env))
    if seeds < FEWEST_SEEDS:
        unknown = np.nan * statistic(by_env)
        return unknown, unknown
    resamples = [_resampled(scores, stream) for stream, scores in enumerate(by_env)]
    return _expanded_percentiles(statistic(resamples), seeds)
