"""scikit-learn's bundled data sets, and generated ones.

Inputs are [rows, positions, channels], or [rows, positions] of token ids, so any architecture takes any data set.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import datasets

Arrays = tuple[NDArray[Any], NDArray[Any]]
GENERATED_ROWS = 1536
VOCABULARY = 12


@dataclass(frozen=True)
class Dataset:
    load: Callable[[np.random.Generator], Arrays]
    regression: bool = False
    image: bool = False
    tokens: bool = False


@cache
def _read(name: str) -> Arrays:
    inputs, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    return inputs, labels


def _bundled(name: str, positions: int, _: np.random.Generator) -> Arrays:
    inputs, labels = _read(name)
    return inputs.reshape(len(inputs), positions, -1), labels


def _clusters(rng: np.random.Generator) -> Arrays:
    classes, channels = rng.integers(3, 21), rng.integers(4, 9)
    labels = rng.integers(classes, size=GENERATED_ROWS)
    centres = rng.normal(0, rng.uniform(0.7, 1.1), (classes, 6, channels))
    return centres[labels] + rng.normal(size=(GENERATED_ROWS, 6, channels)), labels


def _friedman(rng: np.random.Generator) -> Arrays:
    channels = int(rng.integers(2, 6))
    inputs, labels = datasets.make_friedman1(
        GENERATED_ROWS, 5 * channels, noise=rng.uniform(0.2, 1.5), random_state=int(rng.integers(1 << 31))
    )
    return inputs.reshape(-1, 5, channels), labels


def _waves(rng: np.random.Generator) -> Arrays:
    """Name the frequency of a noisy sine with a jittered phase."""
    labels = rng.integers(rng.integers(3, 7), size=GENERATED_ROWS)
    angles = (0.25 + 0.15 * labels[:, None]) * np.arange(24) + rng.normal(0, 0.8, (GENERATED_ROWS, 1))
    return (np.sin(angles) + rng.normal(0, rng.uniform(0.3, 0.8), angles.shape)).reshape(-1, 6, 4), labels


def _forecast(rng: np.random.Generator) -> Arrays:
    """Predict the next value of a series with two seasons."""
    time = np.arange(GENERATED_ROWS + 24)
    series = sum(np.sin(2 * np.pi * time / period) for period in rng.uniform((5, 20), (12, 60)))
    windows = np.lib.stride_tricks.sliding_window_view(series + rng.normal(0, rng.uniform(0.1, 0.4), len(time)), 25)
    return windows[:, :-1].reshape(-1, 6, 4), windows[:, -1]


def _gratings(rng: np.random.Generator) -> Arrays:
    """Name the direction of the stripes in a noisy image."""
    classes = rng.integers(2, 7)
    labels = rng.integers(classes, size=GENERATED_ROWS)
    angle = (np.pi * labels / classes)[:, None, None]
    y, x = np.mgrid[-3.5:4, -3.5:4]
    stripes = np.cos(1.3 * (x * np.cos(angle) + y * np.sin(angle)) + rng.normal(0, 0.9, angle.shape))
    return stripes + rng.normal(0, rng.uniform(0.7, 1.4), stripes.shape), labels


def _spots(rng: np.random.Generator) -> Arrays:
    """Locate a bright spot along the diagonal of a noisy image."""
    centres = rng.uniform(1, 6, (2, GENERATED_ROWS, 1, 1))
    y, x = np.mgrid[:8, :8]
    images = np.exp(-((y - centres[0]) ** 2 + (x - centres[1]) ** 2) / 4)
    return images + rng.normal(0, rng.uniform(0.1, 0.3), images.shape), centres.sum(axis=0).ravel()


def _topics(rng: np.random.Generator) -> Arrays:
    """Name the topic whose word frequencies made a short text."""
    classes = rng.integers(2, 6)
    labels = rng.integers(classes, size=GENERATED_ROWS)
    cumulative = rng.dirichlet(np.full(VOCABULARY, 1.0), classes).cumsum(axis=1)
    tokens = (rng.random((GENERATED_ROWS, 12, 1)) > cumulative[labels][:, None, :-1]).sum(axis=2)
    return tokens, labels


DATASETS = {
    "digits": Dataset(partial(_bundled, "digits", 8), image=True),
    "breast_cancer": Dataset(partial(_bundled, "breast_cancer", 6)),
    "clusters": Dataset(_clusters),
    "friedman": Dataset(_friedman, regression=True),
    "waves": Dataset(_waves),
    "forecast": Dataset(_forecast, regression=True),
    "gratings": Dataset(_gratings, image=True),
    "topics": Dataset(_topics, tokens=True),
    "spots": Dataset(_spots, regression=True, image=True),
    "diabetes": Dataset(partial(_bundled, "diabetes", 5), regression=True),
}
