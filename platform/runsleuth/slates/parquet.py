"""Reads logs from a Parquet file or a folder of them, a few rows at a time. It serves Seq2Slate and `bc`."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from runsleuth.cluster.shipped import path_on_node
from runsleuth.errors import InputError, one_line, suggest
from runsleuth.files import check_format, user_path
from runsleuth.slates import partitions
from runsleuth.slates.rows import Array

FORMAT_VERSION = 1
VERSION_KEY = b"runsleuth_format_version"  # in the file's metadata. Logs that others wrote need not have it.
# These two columns are optional.
SPLIT = "split"
CASE = "case"
TRAIN = "train"
HELD_OUT = "validation"
SPLITS = (TRAIN, HELD_OUT, "test", "unseen")
READ_ROWS = 4096
READ_BUFFER_BYTES = 2**20


def numbered(ids: pa.Array) -> Array:
    """Return a number for each id, [rows], which is the same wherever that id is found."""
    texts = ids.cast(pa.string()).fill_null("").dictionary_encode()
    numbers = np.array([zlib.crc32(text.encode()) for text in texts.dictionary.to_pylist()])
    return np.asarray(numbers[texts.indices.to_numpy()])


def named_splits(batch: pa.RecordBatch, start: int) -> Array:
    """Return the batch's split column, [rows]. `start` is the number in the file of its first row."""
    named = batch[SPLIT].cast(pa.string()).fill_null("").dictionary_encode()
    names = np.array(named.dictionary.to_pylist())[named.indices.to_numpy()]
    unknown = ~np.isin(names, SPLITS)
    if unknown.any():
        row = int(unknown.argmax())
        raise InputError(
            f'column "{SPLIT}", row {start + row}: unknown split "{names[row]}". {suggest(names[row], SPLITS)}'
        )
    return np.asarray(names)


def versions_of(files: Iterable[Path]) -> object:
    """Return a key for a cache, which changes when any of the files does."""
    return tuple((path, path.stat().st_mtime_ns, path.stat().st_size) for path in files)


@contextmanager
def naming_file_in_errors(path: Path) -> Iterator[None]:
    """Name the file in any error that reading it raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as Parquet: {one_line(error)}") from error


@dataclass(frozen=True)
class RowGroup:
    """Says where one row group of a Parquet file is, and which columns to read from it."""

    path: Path
    file_number: int
    index: int
    start: int  # its first row's number in the file
    stored: list[str]  # the columns to read from the file
    from_folders: dict[str, pa.Scalar]  # columns that have one value in the whole file

    @property
    def has_split(self) -> bool:
        """Say whether its file, or a folder above that, gives its rows a split."""
        return SPLIT in self.stored or SPLIT in self.from_folders

    def batches(self, rows: int = READ_ROWS) -> Iterator[pa.RecordBatch]:
        """Yield its rows, with the columns of its folders beside those of the file."""
        with pq.ParquetFile(self.path, buffer_size=READ_BUFFER_BYTES, pre_buffer=False) as file:
            batches = file.iter_batches(rows, row_groups=[self.index], columns=self.stored, use_threads=False)
            for batch in filter(len, batches):
                for column, value in self.from_folders.items():
                    if column not in self.stored:
                        batch = batch.append_column(column, pa.repeat(value, len(batch)))
                    elif column == SPLIT and batch[SPLIT].cast(pa.string()).unique().to_pylist() != [value.as_py()]:
                        raise InputError(f'its folder says that "{SPLIT}" is "{value}", and its own column disagrees')
                yield batch


def _check_splits_agree(row_groups: list[RowGroup]) -> None:
    with_split = [group.path for group in row_groups if group.has_split]
    without = [group.path for group in row_groups if not group.has_split]
    if with_split and without:
        raise InputError(
            f'{with_split[0]} has a "{SPLIT}", and {without[0]} has none, so it may hold rows that must not be '
            f'trained on. Give every file a "{SPLIT}" column, or a folder such as {SPLIT}={TRAIN}.'
        )


class ParquetLogs:
    """A Parquet file, or a folder of them. Folders named `column=value` stand for columns, as in Hive."""

    def __init__(self, location: str) -> None:
        self.path = path_on_node(user_path(location))
        self._root = self.path if self.path.is_dir() else self.path.parent
        self.files = partitions.parquet_files(self.path) if self.path.is_dir() else [self.path]
        if not self.path.exists() or not self.files:
            remedy = "" if self.path.exists() else ". If an experiment's logs have moved, add --set logs=PATH"
            raise InputError(f"no logs at {self.path}: give a Parquet file, or a folder of them{remedy}")

    def columns_to_read(self, schema: pa.Schema) -> list[str]:
        """Check a file's columns, with those that its folders give, and return the names to read if it has them."""
        raise NotImplementedError

    def _folder_columns(self, path: Path, stored: list[str]) -> dict[str, pa.Scalar]:
        """Return the columns that a file gets from its folders. `stored` are those that it has itself."""
        above = partitions.partition_of(self._root)
        if above.get(SPLIT) == TRAIN:
            del above[SPLIT]  # With no other split to evaluate on, some of these rows must be held out.
        values = {column: text for column, text in above.items() if column not in stored}
        values |= partitions.partition_below(self._root, path)
        return {column: partitions.column_value(column, text) for column, text in values.items()}

    def _row_groups_of(self, path: Path, file_number: int) -> list[RowGroup]:
        """Check a file's format and its columns' types, and return its row groups."""
        with naming_file_in_errors(path), pq.ParquetFile(path) as file:
            schema = file.schema_arrow
            version = int((schema.metadata or {}).get(VERSION_KEY, 1))
            sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
        check_format(path, version, FORMAT_VERSION)  # its errors name the file already
        if not any(sizes):
            return []

        with naming_file_in_errors(path):
            from_folders = self._folder_columns(path, schema.names)
            added = [pa.field(name, value.type) for name, value in from_folders.items() if name not in schema.names]
            stored = [name for name in self.columns_to_read(pa.schema([*schema, *added])) if name in schema.names]
        return [
            RowGroup(
                path=path, file_number=file_number, index=index, start=start, stored=stored, from_folders=from_folders
            )
            for index, start in enumerate(accumulate(sizes[:-1], initial=0))
        ]

    def row_groups(self) -> list[RowGroup]:
        """Check each file's format and columns, and return all the row groups in order."""
        row_groups = [group for number, path in enumerate(self.files) for group in self._row_groups_of(path, number)]
        _check_splits_agree(row_groups)
        return row_groups
