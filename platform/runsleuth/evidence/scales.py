"""Maps measurements onto the small range that a network reads well."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

LIMIT = 2.0  # every feature lies within plus or minus this
BLOWN_UP = 1e12  # stands for NaN and infinity, which in training mean that a value grew too large


def finite(values: Sequence[float]) -> NDArray[np.float64]:
    return np.nan_to_num(np.asarray(values, dtype=np.float64), nan=BLOWN_UP).clip(-BLOWN_UP, BLOWN_UP)


def bounded(value: float) -> float:
    return LIMIT if math.isnan(value) else max(-LIMIT, min(LIMIT, float(value)))


def decades(value: float, per_unit: float = 1.0, centre: float = 1.0) -> float:
    """How many powers of ten `value` lies above `centre`, with `per_unit` of them to one unit."""
    return -LIMIT if value <= 0 else bounded(math.log10(value / centre) / per_unit)


def ratio(numerator: float, denominator: float) -> float:
    """A quotient of sizes, in which nothing over nothing is 1."""
    if denominator == 0:
        return BLOWN_UP if numerator else 1.0
    return float(numerator) / float(denominator)


def stretches(values: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Means over `count` equal stretches of a series of any length."""
    edges = np.linspace(0, len(values), count + 1)
    cells = np.arange(len(values))
    weights = np.clip(np.minimum(edges[1:, None], cells + 1) - np.maximum(edges[:-1, None], cells), 0, None)
    return np.asarray(weights @ values / weights.sum(axis=1))
