"""This module turns a recipe into the tensors on which its run trains, validates and is judged.

A shuffled data set is cut into three parts: the clean rows, the validation rows, and the pool of training rows.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runsleuth.debugger.cases.datasets import DATASETS, InputsAndLabels
from runsleuth.debugger.cases.recipe import Recipe

VALIDATION_ROWS = 96
CLEAN_SHARE = 0.25

# Each use of a recipe's seed has its own random stream, so that turning one off does not change the others.
COLUMN_SCALE_STREAM = 1
LABEL_NOISE_STREAM = 2
MISMATCH_STREAM = 3


@dataclass(frozen=True)
class Rows:
    """These are some rows of a data set. Labels are class ids, or floats of [rows, 1] for regression."""

    inputs: Tensor
    labels: Tensor


@dataclass(frozen=True)
class RunData:
    """This is all the data of one run."""

    train: Rows
    validation: Rows
    clean: Rows  # never noisy, mismatched or leaked, and never shown to the probe
    outputs: int  # how many the model needs


def prepare(recipe: Recipe) -> RunData:
    """Split and scale the recipe's data set, and give it the recipe's label noise, mismatch and leak."""
    inputs, true_labels = _load_shuffled(recipe.dataset, recipe.seed)
    validation_start = int(len(inputs) * CLEAN_SHARE)
    pool_start = validation_start + VALIDATION_ROWS
    inputs = _scaled(inputs, inputs[pool_start:], recipe)

    labels = true_labels.copy()
    _shuffle_in_place(labels[validation_start:], recipe.label_noise, seed=[recipe.seed, LABEL_NOISE_STREAM])
    if recipe.mismatch and recipe.mismatch.kind != "each_batch":
        first_row = validation_start if recipe.mismatch.kind == "before_split" else pool_start
        _shuffle_in_place(labels[first_row:], recipe.mismatch.share, seed=[recipe.seed, MISMATCH_STREAM])

    train = np.arange(pool_start, len(inputs))[: recipe.rows]
    validation = np.arange(validation_start, pool_start)
    if recipe.leak:
        validation = _with_leak(validation, train, share=recipe.leak)

    def rows(indices: NDArray[Any]) -> Rows:
        return Rows(torch.from_numpy(inputs[indices]), torch.from_numpy(labels[indices]))

    return RunData(
        train=rows(train),
        validation=rows(validation),
        clean=rows(np.arange(validation_start)),
        outputs=1 if DATASETS[recipe.dataset].regression else int(true_labels.max()) + 1,
    )


@lru_cache(maxsize=2)  # a case trains on the same data many times in a row
def _load_shuffled(name: str, seed: int) -> InputsAndLabels:
    rng = np.random.default_rng(seed)
    inputs, labels = DATASETS[name].load(rng)
    order = rng.permutation(len(inputs))
    if DATASETS[name].regression:
        standardized = (labels - labels.mean()) / labels.std()
        labels = standardized.astype(np.float32)[:, None]
    return inputs[order], labels[order]


def _scaled(inputs: NDArray[Any], pool: NDArray[Any], recipe: Recipe) -> NDArray[Any]:
    """Normalize the inputs by the training pool's statistics, and then apply the recipe's offset and scale."""
    dataset = DATASETS[recipe.dataset]
    if dataset.tokens:
        return inputs
    # An image's pixels share a unit, while each column of a table has its own.
    axis = None if dataset.image else 0
    if recipe.scaling == "unit":
        inputs = (inputs - pool.min(axis)) / np.ptp(pool, axis)
    else:
        inputs = (inputs - pool.mean(axis)) / pool.std(axis)
    rng = np.random.default_rng([recipe.seed, COLUMN_SCALE_STREAM])
    exponent = 1.0 if dataset.image else rng.uniform(0.3, 1.1, inputs.shape[1:])
    return np.asarray((inputs + recipe.input_offset) * recipe.input_scale**exponent, dtype=np.float32)


def _shuffle_in_place(labels: NDArray[Any], share: float, seed: list[int]) -> None:
    """Shuffle a random share of the labels among themselves."""
    rng = np.random.default_rng(seed)
    chosen = np.flatnonzero(rng.random(len(labels)) < share)
    labels[chosen] = labels[rng.permutation(chosen)]


def _with_leak(validation: NDArray[Any], train: NDArray[Any], share: float) -> NDArray[Any]:
    """Return indices of validation rows of which `share` are training rows. A small training set makes them fewer."""
    leaked = min(round(share * VALIDATION_ROWS), len(train))
    fresh = min(round(leaked * (1 - share) / share), VALIDATION_ROWS)
    return np.concatenate([train[:leaked], validation[:fresh]])
