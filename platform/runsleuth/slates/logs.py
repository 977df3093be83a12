"""Streams logged slates from Parquet, so that memory does not grow with the logs."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa

from runsleuth.errors import InputError, suggest
from runsleuth.slates.parquet import (
    CASE,
    HELD_OUT,
    READ_ROWS,
    SPLIT,
    SPLITS,
    TRAIN,
    ParquetLogs,
    named_splits,
    naming_file_in_errors,
    numbered,
    versions_of,
)
from runsleuth.slates.rows import COLUMNS, PADDING, Array, Slates, Widths, check_types, decode, joined

HELD_OUT_ONE_IN = 10
SHUFFLE_ROWS = 32_768
GROUPS_PER_FILE = 2**40  # keeps apart the numbers of different files' rows


@dataclass(frozen=True)
class Survey:
    """Summary statistics from one pass over all the logs."""

    rows: dict[str, int]  # by split
    sha256: str  # of the rows, however they are packed
    moments: dict[str, tuple[list[float], list[float]]]  # of the training rows' features: means and deviations
    mean_logits: float  # of a training row: its candidates times the length of its order


def _hashed(numbers: Array) -> Array:
    """Return a multiplicative hash of each number, [rows], so that adjacent numbers are not held out together."""
    return (numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(33)


def _groups(batch: pa.RecordBatch, first: int) -> Array:
    """Return each row's group, [rows]. Rows of one case share a number. Without cases, rows count from `first`."""
    if CASE not in batch.schema.names:
        return first + np.arange(len(batch))
    return numbered(batch[CASE])


def _splits(batch: pa.RecordBatch, groups: Array, start: int) -> Array:
    """Return each row's split, from its group, both [rows]. Without a split column, a tenth of groups is held out."""
    if SPLIT not in batch.schema.names:
        return np.where(_hashed(groups + 1) % HELD_OUT_ONE_IN == 0, HELD_OUT, TRAIN)
    return named_splits(batch, start)


def _rebatched(parts: Iterable[Slates], size: int) -> Iterator[Slates]:
    """Yield the same rows in batches of exactly `size`. Only the last may be smaller."""
    waiting: list[Slates] = []
    for part in parts:
        waiting.append(part)
        if sum(map(len, waiting)) >= size:
            rows = joined(waiting)
            end = len(rows) - len(rows) % size
            waiting = [rows[np.arange(end, len(rows))]]  # a copy, since a slice would keep all of `rows` in memory
            for start in range(0, end, size):
                yield rows[start : start + size]
    if sum(map(len, waiting)):
        yield joined(waiting)


def _power_sums(features: Array) -> Array:
    """Return the count, sum and sum of squares of [rows, features] values, as [3, features] in float64."""
    wide = features.astype(np.float64)
    return np.array([(wide**power).sum(axis=0) for power in range(3)])


def _mean_and_deviation(power_sums: Array) -> tuple[list[float], list[float]]:
    """Return each feature's mean and deviation, from [3, features]. A constant feature gets a deviation of 1."""
    count, total, squares = power_sums
    mean = total / count
    deviation = np.sqrt(np.maximum(squares / count - mean**2, 0))
    varies = deviation > 1e-6 * np.abs(mean)  # and not only by rounding
    return mean.tolist(), np.where(varies, deviation, 1).tolist()


class Logs(ParquetLogs):
    """Reads logged slates."""

    _widths: Widths | None = None  # set by the first rows read, and required of all others

    def columns_to_read(self, schema: pa.Schema) -> list[str]:
        """Check the types of a file's columns, and return those that slates have."""
        check_types(schema)
        return [*COLUMNS, SPLIT, CASE]

    def _batches_with_splits(self, rng: np.random.Generator | None = None) -> Iterator[tuple[Slates, Array]]:
        """Yield rows with their splits: in order, or with `rng` by row groups in a random order."""
        row_groups = self.row_groups()
        if rng is not None:
            row_groups = [row_groups[index] for index in rng.permutation(len(row_groups))]
        for row_group in row_groups:
            start = row_group.start
            with naming_file_in_errors(row_group.path):
                for batch in row_group.batches(READ_ROWS):
                    groups = _groups(batch, first=row_group.file_number * GROUPS_PER_FILE + start)
                    slates = decode(batch, start=start, group=groups, widths=self._widths)
                    self._widths = slates.widths
                    yield slates, _splits(batch, slates.group, start)
                    start += len(batch)

    def _rows(self, split: str, rng: np.random.Generator | None = None) -> Iterator[Slates]:
        for slates, splits in self._batches_with_splits(rng):
            in_split = splits == split
            if in_split.any():
                yield slates[in_split]

    def in_order(self, split: str, most: int | None = None) -> Iterator[Slates]:
        """Yield a split's rows in batches, in the order in which they are stored. `most` limits their number."""
        if split not in SPLITS:
            raise InputError(f'unknown split "{split}". {suggest(split, SPLITS)}')
        rows_left = most or np.iinfo(np.int64).max
        for slates in _rebatched(self._rows(split), READ_ROWS):
            yield slates[:rows_left]
            rows_left -= len(slates)
            if rows_left <= 0:
                return

    def epoch(self, batch_size: int, seed: int, number: int) -> Iterator[Slates]:
        """Yield every training row once, in batches. The seed and the epoch's `number` decide the order.

        Row groups come in a random order, and rows are shuffled within a window.
        """
        rng = np.random.default_rng([seed, number])
        windows = _rebatched(self._rows(TRAIN, rng), SHUFFLE_ROWS)
        shuffled = (window[rng.permutation(len(window))] for window in windows)
        return _rebatched(shuffled, batch_size)

    def survey(self) -> Survey:
        """Read and check every row, unless this process has done so since the files last changed."""
        return _survey(str(self.path), versions_of(self.files))

    def measure(self) -> Survey:
        """Read and check every row, and return what was found. `survey` is the same with a cache."""
        rows = dict.fromkeys(SPLITS, 0)
        digest = hashlib.sha256()
        sums: dict[str, Array] = {}
        logits = 0
        for slates, splits in self._batches_with_splits():
            for split in SPLITS:
                rows[split] += int((splits == split).sum())
            digest.update(np.column_stack([slates.reward, slates.log_probability, slates.state]).tobytes())
            train = slates[splits == TRAIN]
            logits += int(train.counts.repeat(train.counts)[train.order != PADDING].sum())
            for name, features in (("state", train.state), ("candidates", train.candidates)):
                sums[name] = sums.get(name, 0) + _power_sums(features)
        if not rows[TRAIN]:
            raise InputError(f"{self.path} has no rows to train on")
        return Survey(
            rows=rows,
            sha256=digest.hexdigest(),
            moments={name: _mean_and_deviation(power_sums) for name, power_sums in sums.items()},
            mean_logits=logits / rows[TRAIN],
        )


@lru_cache(maxsize=8)
def _survey(location: str, _versions: object) -> Survey:
    """Measure the logs. `_versions` is only a part of the cache's key."""
    return Logs(location).measure()
