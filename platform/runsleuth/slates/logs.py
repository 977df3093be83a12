"""Streams logged slates from Parquet, so that memory does not grow with the logs."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from runsleuth.errors import InputError, one_line, suggest
from runsleuth.files import check_format, user_path
from runsleuth.shipped import localized
from runsleuth.slates import partitions
from runsleuth.slates.rows import COLUMNS, Array, Slates, check_types, decode, joined

FORMAT_VERSION, VERSION_KEY = 1, b"runsleuth_format_version"  # logs that others wrote need not say
SPLIT, CASE = "split", "case"  # optional columns
TRAIN = "train"
HELD_OUT = "validation"
SPLITS = (TRAIN, HELD_OUT, "test", "unseen")
HELD_OUT_ONE_IN = 10
READ_ROWS, SHUFFLE_ROWS = 4096, 32_768


@dataclass(frozen=True)
class Survey:
    rows: dict[str, int]  # by split
    sha256: str  # of the rows, however they are packed
    moments: dict[str, tuple[list[float], list[float]]]  # of the training rows' features: means and deviations
    mean_candidates: float  # of a training row


def _scrambled(numbers: Array) -> Array:
    return (numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(33)


def _groups(batch: pa.RecordBatch, first: int) -> Array:
    if CASE not in batch.schema.names:
        return first + np.arange(len(batch))
    cases = batch[CASE].cast(pa.string()).fill_null("").dictionary_encode()
    numbers = np.array([zlib.crc32(case.encode()) for case in cases.dictionary.to_pylist()])
    return np.asarray(numbers[cases.indices.to_numpy()])


def _splits(batch: pa.RecordBatch, groups: Array, start: int) -> Array:
    if SPLIT not in batch.schema.names:
        return np.where(_scrambled(groups + 1) % HELD_OUT_ONE_IN == 0, HELD_OUT, TRAIN)
    named = batch[SPLIT].cast(pa.string()).fill_null("").dictionary_encode()
    names = np.array(named.dictionary.to_pylist())[named.indices.to_numpy()]
    if (unknown := ~np.isin(names, SPLITS)).any():
        row = int(unknown.argmax())
        raise InputError(
            f'column "{SPLIT}", row {start + row}: unknown split "{names[row]}". {suggest(names[row], SPLITS)}'
        )
    return np.asarray(names)


def _rebatched(parts: Iterable[Slates], size: int) -> Iterator[Slates]:
    """Stretches of exactly `size` rows, but for the last."""
    waiting: list[Slates] = []
    for part in parts:
        waiting.append(part)
        if sum(map(len, waiting)) >= size:
            whole = joined(waiting)
            end = len(whole) - len(whole) % size
            waiting = [whole[np.arange(end, len(whole))]]
            yield from (whole[start : start + size] for start in range(0, end, size))
    if sum(map(len, waiting)):
        yield joined(waiting)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Name the file in any error that reading it raises."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from error
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as Parquet: {one_line(error)}") from error


@dataclass(frozen=True)
class _RowGroup:
    path: Path
    file_number: int
    index: int
    start: int  # its first row's number in the file
    stored: list[str]  # the columns to read from the file
    from_folders: dict[str, pa.Scalar]  # columns that have one value in the whole file

    @property
    def has_split(self) -> bool:
        return SPLIT in self.stored or SPLIT in self.from_folders

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield its rows, with the columns of its folders beside those of the file."""
        with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in filter(len, file.iter_batches(READ_ROWS, [self.index], self.stored, use_threads=False)):
                for column, value in self.from_folders.items():
                    if column not in self.stored:
                        batch = batch.append_column(column, pa.repeat(value, len(batch)))
                    elif column == SPLIT and batch[SPLIT].cast(pa.string()).unique().to_pylist() != [value.as_py()]:
                        raise InputError(f'its folder says that "{SPLIT}" is "{value}", and its own column disagrees')
                yield batch


def _check_splits_agree(row_groups: list[_RowGroup]) -> None:
    with_split = [group.path for group in row_groups if group.has_split]
    without = [group.path for group in row_groups if not group.has_split]
    if with_split and without:
        raise InputError(
            f'{with_split[0]} has a "{SPLIT}", and {without[0]} has none, so it may hold rows that must not be '
            f'trained on. Give every file a "{SPLIT}" column, or a folder such as {SPLIT}={TRAIN}.'
        )


class Logs:
    """A Parquet file, or a folder of them. Folders named `column=value` stand for columns, as in Hive."""

    def __init__(self, location: str) -> None:
        self.path = localized(user_path(location))
        self._root = self.path if self.path.is_dir() else self.path.parent
        self._files = partitions.parquet_files(self.path) if self.path.is_dir() else [self.path]
        if not self.path.exists() or not self._files:
            raise InputError(f"no logs at {self.path}: give a Parquet file, or a folder of them")
        self._widths: tuple[int, int] | None = None

    def _folder_columns(self, path: Path, stored: list[str]) -> dict[str, pa.Scalar]:
        above = partitions.partition_of(self._root)
        if above.get(SPLIT) == TRAIN:
            del above[SPLIT]  # with no other split in sight, some of these rows have to be held out
        values = {column: text for column, text in above.items() if column not in stored}
        values |= partitions.partition_below(self._root, path)
        return {column: partitions.column_value(column, text) for column, text in values.items()}

    def _row_groups_of(self, path: Path, file_number: int) -> list[_RowGroup]:
        with _naming(path), pq.ParquetFile(path) as file:
            schema = file.schema_arrow
            check_format(path, int((schema.metadata or {}).get(VERSION_KEY, 1)), FORMAT_VERSION)
            if not file.metadata.num_rows:
                return []
            stored = [name for name in (*COLUMNS, SPLIT, CASE) if name in schema.names]
            from_folders = self._folder_columns(path, stored)
            added = [pa.field(column, value.type) for column, value in from_folders.items() if column not in stored]
            check_types(pa.schema([*schema, *added]))
            sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
        starts = accumulate(sizes[:-1], initial=0)
        return [_RowGroup(path, file_number, index, start, stored, from_folders) for index, start in enumerate(starts)]

    def _stretches(self, rng: np.random.Generator | None = None) -> Iterator[tuple[Slates, Array]]:
        """Yield rows with their splits: in order, or with `rng` by row groups in a random order."""
        row_groups = [group for number, path in enumerate(self._files) for group in self._row_groups_of(path, number)]
        _check_splits_agree(row_groups)
        if rng is not None:
            row_groups = [row_groups[index] for index in rng.permutation(len(row_groups))]
        for row_group in row_groups:
            start = row_group.start
            with _naming(row_group.path):
                for batch in row_group.batches():
                    groups = _groups(batch, (row_group.file_number << 40) + start)
                    slates = decode(batch, start, groups, self._widths)
                    self._widths = slates.state.shape[1], slates.candidates.shape[2]
                    yield slates, _splits(batch, slates.group, start)
                    start += len(batch)

    def _rows(self, split: str, rng: np.random.Generator | None = None) -> Iterator[Slates]:
        return (slates[splits == split] for slates, splits in self._stretches(rng) if (splits == split).any())

    def in_order(self, split: str, most: int | None = None) -> Iterator[Slates]:
        if split not in SPLITS:
            raise InputError(f'unknown split "{split}". {suggest(split, SPLITS)}')
        left = most or np.iinfo(np.int64).max
        for slates in _rebatched(self._rows(split), READ_ROWS):
            yield slates[:left]
            if (left := left - len(slates)) <= 0:
                return

    def epoch(self, batch_size: int, seed: int, number: int) -> Iterator[Slates]:
        """Every training row once. Row groups come in a random order, and rows are shuffled within a window."""
        rng = np.random.default_rng([seed, number])
        windows = _rebatched(self._rows(TRAIN, rng), SHUFFLE_ROWS)
        return _rebatched((window[rng.permutation(len(window))] for window in windows), batch_size)

    def survey(self) -> Survey:
        """Reads and checks every row."""
        versions = tuple((path, path.stat().st_mtime_ns, path.stat().st_size) for path in self._files)
        return _survey(str(self.path), versions)

    def measure(self) -> Survey:
        rows, digest, sums = dict.fromkeys(SPLITS, 0), hashlib.sha256(), dict[str, Any]()
        for slates, splits in self._stretches():
            rows = {split: count + int((splits == split).sum()) for split, count in rows.items()}
            digest.update(np.column_stack([slates.reward, slates.log_probability, slates.state]).tobytes())
            train = slates[splits == TRAIN]
            present = np.arange(train.order.shape[1]) < train.counts[:, None]
            for name, features in (("state", train.state), ("candidates", train.candidates[present])):
                wide = features.astype(np.float64)
                sums[name] = sums.get(name, 0) + np.array([(wide**power).sum(axis=0) for power in range(3)])
        if not rows[TRAIN]:
            raise InputError(f"{self.path} has no rows to train on")
        moments = {}
        for name, (count, total, squares) in sums.items():
            mean = total / count
            deviation = np.sqrt(np.maximum(squares / count - mean**2, 0))
            moments[name] = mean.tolist(), np.where(deviation > 1e-6 * np.abs(mean), deviation, 1).tolist()
        return Survey(rows, digest.hexdigest(), moments, float(sums["candidates"][0, 0]) / rows[TRAIN])


@lru_cache(maxsize=8)
def _survey(location: str, _versions: object) -> Survey:
    return Logs(location).measure()
