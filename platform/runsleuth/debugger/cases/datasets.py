"""These are the data sets that cases train on. Three come with scikit-learn, and the others are generated.

Inputs are [rows, positions, channels], or [rows, positions] of token ids, so any architecture takes any data set.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from sklearn import datasets

from runsleuth.debugger.cases import texts

InputsAndLabels = tuple[NDArray[Any], NDArray[Any]]

GENERATED_ROWS = 1536
VOCABULARY = 12
SERIES_LENGTH = 24  # is fed to a model as 6 positions of 4 channels


@dataclass(frozen=True)
class Dataset:
    """This says how to load a data set, and what kind it is. The default is classification of tables or series."""

    load: Callable[[Generator], InputsAndLabels]
    regression: bool = False
    image: bool = False
    tokens: bool = False
    language: bool = False  # Its rows are texts to predict token by token, and have no other labels.


@cache
def _read_bundled(name: str) -> InputsAndLabels:
    load = getattr(datasets, f"load_{name}")
    inputs, labels = load(return_X_y=True)
    return inputs, labels


def _bundled(_rng: Generator, name: str, positions: int) -> InputsAndLabels:
    """Load one of scikit-learn's data sets, with its columns folded into positions and channels."""
    inputs, labels = _read_bundled(name)
    return inputs.reshape(len(inputs), positions, -1), labels


def _clusters(rng: Generator) -> InputsAndLabels:
    """The task is to name the Gaussian cluster that a point came from."""
    classes = rng.integers(3, 21)
    channels = rng.integers(4, 9)
    labels = rng.integers(classes, size=GENERATED_ROWS)
    spread = rng.uniform(0.7, 1.1)
    centres = rng.normal(0, spread, (classes, 6, channels))
    return centres[labels] + rng.normal(size=(GENERATED_ROWS, 6, channels)), labels


def _friedman(rng: Generator) -> InputsAndLabels:
    """The task is the regression problem of Friedman (1991), "Multivariate Adaptive Regression Splines"."""
    channels = int(rng.integers(2, 6))
    inputs, labels = datasets.make_friedman1(
        n_samples=GENERATED_ROWS,
        n_features=5 * channels,
        noise=rng.uniform(0.2, 1.5),
        random_state=int(rng.integers(1 << 31)),
    )
    return inputs.reshape(-1, 5, channels), labels


def _waves(rng: Generator) -> InputsAndLabels:
    """The task is to name the frequency of a noisy sine with a jittered phase."""
    classes = rng.integers(3, 7)
    labels = rng.integers(classes, size=GENERATED_ROWS)
    frequencies = 0.25 + 0.15 * labels[:, None]
    phases = rng.normal(0, 0.8, (GENERATED_ROWS, 1))
    waves = np.sin(frequencies * np.arange(SERIES_LENGTH) + phases)
    return _with_noise(rng, waves, least=0.3, most=0.8).reshape(-1, 6, 4), labels


def _forecast(rng: Generator) -> InputsAndLabels:
    """The task is to predict the next value of a series with two seasons."""
    time = np.arange(GENERATED_ROWS + SERIES_LENGTH)
    short_period, long_period = rng.uniform(low=(5, 20), high=(12, 60))
    seasons = np.sin(2 * np.pi * time / short_period) + np.sin(2 * np.pi * time / long_period)
    series = _with_noise(rng, seasons, least=0.1, most=0.4)
    windows = np.lib.stride_tricks.sliding_window_view(series, SERIES_LENGTH + 1)
    return windows[:, :-1].reshape(-1, 6, 4), windows[:, -1]


def _gratings(rng: Generator) -> InputsAndLabels:
    """The task is to name the direction of the stripes in a noisy 8 by 8 image."""
    classes = rng.integers(2, 7)
    labels = rng.integers(classes, size=GENERATED_ROWS)
    angles = (np.pi * labels / classes)[:, None, None]
    y, x = np.mgrid[-3.5:4, -3.5:4]
    distances_across = x * np.cos(angles) + y * np.sin(angles)
    phases = rng.normal(0, 0.9, angles.shape)
    stripes = np.cos(1.3 * distances_across + phases)
    return _with_noise(rng, stripes, least=0.7, most=1.4), labels


def _spots(rng: Generator) -> InputsAndLabels:
    """The task is to locate a bright spot along the diagonal of a noisy 8 by 8 image."""
    centre_y, centre_x = rng.uniform(1, 6, (2, GENERATED_ROWS, 1, 1))
    y, x = np.mgrid[:8, :8]
    images = np.exp(-((y - centre_y) ** 2 + (x - centre_x) ** 2) / 4)
    return _with_noise(rng, images, least=0.1, most=0.3), (centre_y + centre_x).ravel()


def _topics(rng: Generator) -> InputsAndLabels:
    """The task is to name the topic whose word frequencies made a text of 12 words."""
    classes = rng.integers(2, 6)
    labels = rng.integers(classes, size=GENERATED_ROWS)
    frequencies = rng.dirichlet(np.full(VOCABULARY, 1.0), classes)
    # A word's id is the number of cumulative frequencies that lie below a uniform draw.
    thresholds = frequencies.cumsum(axis=1)[labels][:, None, :-1]
    draws = rng.random((GENERATED_ROWS, 12, 1))
    return (draws > thresholds).sum(axis=2), labels


def _language(write: Callable[[Generator], texts.Tokens]) -> Dataset:
    def load(rng: Generator) -> InputsAndLabels:
        rows = write(rng)
        return rows, rows

    return Dataset(load, tokens=True, language=True)


def _with_noise(rng: Generator, values: NDArray[np.float64], least: float, most: float) -> NDArray[np.float64]:
    """Add Gaussian noise, with one standard deviation drawn between `least` and `most`."""
    deviation = rng.uniform(least, most)
    return values + rng.normal(0, deviation, values.shape)


# Add a new one at the end, since a workload's split follows from its data set's position.
DATASETS = {
    "digits": Dataset(partial(_bundled, name="digits", positions=8), image=True),
    "breast_cancer": Dataset(partial(_bundled, name="breast_cancer", positions=6)),
    "clusters": Dataset(_clusters),
    "friedman": Dataset(_friedman, regression=True),
    "waves": Dataset(_waves),
    "forecast": Dataset(_forecast, regression=True),
    "gratings": Dataset(_gratings, image=True),
    "topics": Dataset(_topics, tokens=True),
    "spots": Dataset(_spots, regression=True, image=True),
    "diabetes": Dataset(partial(_bundled, name="diabetes", positions=5), regression=True),
    "chain": _language(texts.chain),
    "lexicon": _language(texts.lexicon),
    "counting": _language(texts.counting),
    "verses": _language(texts.verses),
    "echo": _language(texts.echo),
}
