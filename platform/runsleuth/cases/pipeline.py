"""Turns a recipe into the tensors that its run trains, validates and is judged on."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runsleuth.cases.datasets import DATASETS
from runsleuth.cases.recipe import Recipe

VALIDATION_ROWS = 96
CLEAN_SHARE = 0.25


@dataclass(frozen=True)
class Rows:
    inputs: Tensor
    labels: Tensor


@dataclass(frozen=True)
class RunData:
    train: Rows
    validation: Rows
    clean: Rows  # never noisy, mismatched or leaked, and never shown to the probe
    outputs: int


@lru_cache(maxsize=2)
def _shuffled(name: str, seed: int) -> tuple[NDArray[Any], NDArray[Any]]:
    rng = np.random.default_rng(seed)
    inputs, labels = DATASETS[name].load(rng)
    order = rng.permutation(len(inputs))
    if DATASETS[name].regression:
        labels = ((labels - labels.mean()) / labels.std()).astype(np.float32)[:, None]
    return inputs[order], labels[order]


def _scaled(inputs: NDArray[Any], pool: slice, recipe: Recipe) -> NDArray[Any]:
    dataset = DATASETS[recipe.dataset]
    if dataset.tokens:
        return inputs
    axis = None if dataset.image else 0
    if recipe.scaling == "unit":
        inputs = (inputs - inputs[pool].min(axis)) / np.ptp(inputs[pool], axis)
    else:
        inputs = (inputs - inputs[pool].mean(axis)) / inputs[pool].std(axis)
    # Pixels share a unit. Columns of a table each have their own.
    exponent = 1.0 if dataset.image else np.random.default_rng([recipe.seed, 1]).uniform(0.3, 1.1, inputs.shape[1:])
    return np.asarray((inputs + recipe.input_offset) * recipe.input_scale**exponent, dtype=np.float32)


def _shuffle_share(labels: NDArray[Any], share: float, seed: list[int]) -> None:
    rng = np.random.default_rng(seed)
    chosen = np.flatnonzero(rng.random(len(labels)) < share)
    labels[chosen] = labels[rng.permutation(chosen)]


def prepare(recipe: Recipe) -> RunData:
    inputs, truth = _shuffled(recipe.dataset, recipe.seed)
    clean = int(len(inputs) * CLEAN_SHARE)
    start = clean + VALIDATION_ROWS
    inputs = _scaled(inputs, slice(start, None), recipe)
    train, validation = np.arange(start, len(inputs))[: recipe.rows], np.arange(clean, start)

    labels = truth.copy()
    _shuffle_share(labels[clean:], recipe.label_noise, [recipe.seed, 2])
    if recipe.mismatch and recipe.mismatch.kind != "each_batch":
        first = clean if recipe.mismatch.kind == "before_split" else start
        _shuffle_share(labels[first:], recipe.mismatch.share, [recipe.seed, 3])
    if recipe.leak:
        leaked = min(round(recipe.leak * VALIDATION_ROWS), len(train))
        fresh = min(round(leaked * (1 - recipe.leak) / recipe.leak), VALIDATION_ROWS)
        validation = np.concatenate([train[:leaked], validation[:fresh]])

    def rows(index: NDArray[Any]) -> Rows:
        return Rows(torch.from_numpy(inputs[index]), torch.from_numpy(labels[index]))

    outputs = 1 if DATASETS[recipe.dataset].regression else int(truth.max()) + 1
    return RunData(rows(train), rows(validation), rows(np.arange(clean)), outputs)
