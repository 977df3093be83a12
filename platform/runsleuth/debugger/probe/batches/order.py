"""Detects whether the training data is shuffled, from the order in which its rows arrive."""

from collections import Counter
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

MAX_BATCHES = 2000
MAX_ROWS = 5000
MIN_ROWS = 4  # a smaller batch can repeat by chance
MIN_GAP = 3  # backward passes between repeats. A batch that is reused at once, as for a second loss, does not count
MIN_REPEATS = 3
MIN_NEW_NEIGHBOURS = 8
MIN_DISTINCT_VALUES = 100  # in a batch. Narrow rows with fewer are taken to be categorical, and can be equal by chance
MIN_COLUMNS = 12
COMMON_CLASS = 0.7


class BatchOrder:
    """This counts batches that repeat unchanged, and rows that return with a different neighbour."""

    def __init__(self) -> None:
        self.rows_are_distinctive = False  # two different samples are unlikely to be equal
        self._first_seen: dict[int, int] = {}  # the number of the backward pass, by the batch's hash
        self._repeats = 0
        self._next_rows: dict[int, int] = {}  # maps a row's hash to that of the row which first followed it
        self._new_neighbours = 0
        self._old_neighbours = 0
        self._classes: Counter[int] = Counter()
        self._last_class = -1
        self._is_one_class: list[bool] = []  # for each batch

    def add_classes(self, labels: NDArray[np.float32]) -> None:
        """Record the classes of a training batch, as [rows, columns]."""
        if labels.shape[1] == 1 and len(labels) >= 2 * MIN_ROWS and len(self._is_one_class) < MAX_BATCHES:
            self._classes.update(labels[:, 0].astype(int).tolist())
            self._is_one_class.append(bool((labels == self._last_class).all()))
            self._last_class = labels[-1, 0]

    def one_class_batches(self) -> float:
        """Return the share of the batches that only continue the last one's class, or 0 if one class is very common."""
        is_varied = max(self._classes.values(), default=0) < COMMON_CLASS * self._classes.total()
        return float(np.mean(self._is_one_class)) if is_varied else 0.0

    def add(self, row_hashes: list[int], rows: NDArray[np.float32], backward_pass: int) -> None:
        """Record a training batch. `rows` is [rows, columns], and `row_hashes` has one hash for each row."""
        if not self._first_seen:
            is_wide = rows.shape[1] >= MIN_COLUMNS
            self.rows_are_distinctive = is_wide or len(np.unique(rows)) >= min(MIN_DISTINCT_VALUES, 0.8 * rows.size)
        batch_hash = hash(tuple(row_hashes))
        gap = backward_pass - self._first_seen.get(batch_hash, backward_pass)
        if len(row_hashes) >= MIN_ROWS and gap >= MIN_GAP:
            self._repeats += 1
        if len(self._first_seen) < MAX_BATCHES:
            self._first_seen.setdefault(batch_hash, backward_pass)
        if self._new_neighbours + self._old_neighbours < MAX_ROWS and len(row_hashes) > 1:
            self._compare_neighbours(row=row_hashes[0], following=row_hashes[1])
            for row, following in pairwise(row_hashes):
                if len(self._next_rows) >= MAX_ROWS:
                    break
                self._next_rows.setdefault(row, following)

    def _compare_neighbours(self, row: int, following: int) -> None:
        if self._next_rows.get(row, following) != following:
            self._new_neighbours += 1
        elif row in self._next_rows:
            self._old_neighbours += 1

    def is_never_shuffled(self, backward_passes: int) -> bool:
        """Return whether a third of the batches were repeats. Training on one full batch needs no shuffling."""
        return len(self._first_seen) > 1 and self._repeats >= max(MIN_REPEATS, backward_passes / 3)

    def rows_are_samples(self) -> bool:
        """Return whether rows are shuffled, and so are separate samples and not the positions of one sequence."""
        is_shuffled = self._new_neighbours >= max(MIN_NEW_NEIGHBOURS, self._old_neighbours)
        return is_shuffled and self.rows_are_distinctive
