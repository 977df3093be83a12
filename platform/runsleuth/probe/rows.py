"""Fingerprints and samples of the rows that pass through a model."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Caps that keep the probe's memory flat on a run of any length.
MAX_COLUMNS = 256
MAX_HASHED_COLUMNS = 4096
MAX_SAMPLE_ROWS = 320
MAX_KNOWN_ROWS = 200_000


def as_rows(tensor: Tensor, count: int, columns: int = MAX_HASHED_COLUMNS) -> NDArray[np.float32]:
    """A float32 copy of shape [count, at most `columns`], the columns evenly spaced."""
    flat = tensor.detach().reshape(count, -1)
    if flat.shape[1] > columns:
        flat = flat[:, :: -(-flat.shape[1] // columns)]
    return flat.to("cpu", torch.float32, copy=True).numpy()


@lru_cache(maxsize=16)
def _multipliers(columns: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(1 << 63, size=columns, dtype=np.uint64) * np.uint64(2) + np.uint64(1)


def fingerprints(rows: NDArray[np.float32]) -> list[int]:
    """One hash for each row. Integer arithmetic, as a float sum would vary with the batch's size."""
    hashes: list[int] = (rows.view(np.uint32) @ _multipliers(rows.shape[1])).tolist()
    return hashes


class RowSample:
    """The first distinct rows of a stream, with their labels where a loss showed them."""

    def __init__(self) -> None:
        self._inputs: dict[int, NDArray[np.float32]] = {}
        self._labels: dict[int, NDArray[np.float32]] = {}

    def add(self, hashes: list[int], inputs: NDArray[np.float32], labels: NDArray[np.float32] | None) -> None:
        if len(self._inputs) >= MAX_SAMPLE_ROWS:
            return
        stride = -(-inputs.shape[1] // MAX_COLUMNS)
        for row, key in enumerate(hashes):
            if key not in self._inputs and len(self._inputs) < MAX_SAMPLE_ROWS:
                self._inputs[key] = inputs[row, ::stride].copy()
                if labels is not None:
                    self._labels[key] = labels[row].copy()

    def inputs(self) -> NDArray[np.float64] | None:
        return _stack(list(self._inputs.values()))

    def labelled(self) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
        inputs = _stack([self._inputs[key] for key in self._labels])
        labels = _stack(list(self._labels.values()))
        return None if inputs is None or labels is None else (inputs, labels)


def _stack(rows: list[NDArray[np.float32]]) -> NDArray[np.float64] | None:
    """Rows cut to the shortest, since sequences may differ in length from batch to batch."""
    if not rows:
        return None
    width = min(map(len, rows))
    return np.array([row[:width] for row in rows], dtype=np.float64)


class TrainingRows:
    """Which rows were trained on, and whether a row kept its label when it came round again."""

    def __init__(self) -> None:
        self.sample = RowSample()
        self.seen = 0
        self.repeats = 0
        self.conflicts = 0
        self.known: dict[int, int | None] = {}

    def add(self, hashes: list[int], inputs: NDArray[np.float32], labels: NDArray[np.float32] | None) -> None:
        self.sample.add(hashes, inputs, labels)
        self.seen += len(hashes)
        label_hashes = [None] * len(hashes) if labels is None else fingerprints(labels)
        for key, label in zip(hashes, label_hashes, strict=True):
            if key not in self.known:
                if len(self.known) < MAX_KNOWN_ROWS:
                    self.known[key] = label
            elif label is not None:
                self.repeats += 1
                self.conflicts += self.known[key] != label

    def overlap(self, hashes: list[int]) -> float:
        return sum(key in self.known for key in hashes) / max(len(hashes), 1)
