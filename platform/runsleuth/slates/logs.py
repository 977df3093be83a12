"""Streams logged slates from Parquet, so that memory does not grow with the logs."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from runsleuth.catalog import SPLITS
from runsleuth.errors import InputError, one_line, suggest
from runsleuth.files import check_format, user_path
from runsleuth.shipped import localized
from runsleuth.slates.rows import COLUMNS, Array, Slates, check_types, decode, joined

FORMAT_VERSION, VERSION_KEY = 1, b"runsleuth_format_version"  # logs that others wrote need not say
SPLIT, CASE = "split", "case"  # optional columns
TRAIN, HELD_OUT = SPLITS[:2]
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


class Logs:
    """A Parquet file, or a folder of them."""

    def __init__(self, location: str) -> None:
        self.path = localized(user_path(location))
        self._files = sorted(self.path.rglob("[!._]*.parquet")) if self.path.is_dir() else [self.path]
        if not self.path.exists() or not self._files:
            raise InputError(f"no logs at {self.path}: give a Parquet file, or a folder of them")
        self._widths: tuple[int, int] | None = None

    def _stretches(self, rng: np.random.Generator | None = None) -> Iterator[tuple[Slates, Array]]:
        """Rows with their splits: in order, or with `rng` by row groups in a random order."""
        blocks = []
        try:
            for number, path in enumerate(self._files):
                with pq.ParquetFile(path) as file:
                    check_format(path, int((file.schema_arrow.metadata or {}).get(VERSION_KEY, 1)), FORMAT_VERSION)
                    if not file.metadata.num_rows:
                        continue
                    check_types(file.schema_arrow)
                    sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
                blocks += [(path, number, *own) for own in enumerate(np.cumsum([0, *sizes])[:-1].tolist())]
            for index in range(len(blocks)) if rng is None else rng.permutation(len(blocks)):
                path, number, row_group, start = blocks[index]
                with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                    names = [name for name in (*COLUMNS, SPLIT, CASE) if name in file.schema_arrow.names]
                    for batch in filter(len, file.iter_batches(READ_ROWS, [row_group], names, use_threads=False)):
                        slates = decode(batch, start, _groups(batch, (number << 40) + start), self._widths)
                        self._widths = slates.state.shape[1], slates.candidates.shape[2]
                        yield slates, _splits(batch, slates.group, start)
                        start += len(batch)
        except InputError as error:
            raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from error
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"cannot read {path} as Parquet: {one_line(error)}") from error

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
        versions = tuple((path.stat().st_mtime_ns, path.stat().st_size) for path in self._files)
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
