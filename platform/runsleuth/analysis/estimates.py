"""Estimates over seeds, on plain arrays whose last axis is the seeds."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

Array = NDArray[Any]
CONFIDENCE = 0.95
FEWEST_SEEDS = 5  # with four, even the range from the lowest to the highest holds the centre only 88% of the time
RESAMPLES = 2000


def interquartile_mean(values: Array) -> Any:
    """The mean of what is left when the lowest and the highest quarter, rounded down, are dropped."""
    cut = values.shape[-1] // 4
    return np.sort(values, axis=-1)[..., cut : values.shape[-1] - cut].mean(axis=-1)


def _resampled(values: Array, stream: int = 0) -> Array:
    count = values.shape[-1]
    return np.sort(values, axis=-1)[..., np.random.default_rng(stream).integers(count, size=(RESAMPLES, count))]


def _percentiles(statistics: Array, seeds: int) -> tuple[Any, Any]:
    """Plain percentiles are too narrow for few seeds, so they are widened as Student's t widens a normal interval."""
    tail = special.ndtr(math.sqrt(seeds / (seeds - 1)) * special.stdtrit(seeds - 1, (1 - CONFIDENCE) / 2))
    low, high = np.quantile(statistics, [tail, 1 - tail], axis=-1)
    return low, high


def bootstrap_interval(values: Array) -> tuple[Any, Any]:
    """Of the interquartile mean. NaN for too few seeds. The same values always give the same interval."""
    if values.shape[-1] < FEWEST_SEEDS:
        return np.full(values.shape[:-1], np.nan)[()], np.full(values.shape[:-1], np.nan)[()]
    return _percentiles(interquartile_mean(_resampled(values)), values.shape[-1])


def chance_to_beat(first: Array, second: Array) -> Any:
    """That a seed of the first scores above a seed of the second. A tie counts half."""
    return (np.sign(first[..., :, None] - second[..., None, :]).mean(axis=(-1, -2)) + 1) / 2


def chance_interval(first: Array, second: Array) -> tuple[Any, Any]:
    if (seeds := min(len(first), len(second))) < FEWEST_SEEDS:
        return np.nan, np.nan
    stream = int(sorted(first) > sorted(second))  # so that the pair the other way round has the mirror image
    return _percentiles(chance_to_beat(_resampled(first, stream), _resampled(second, 1 - stream)), seeds)
