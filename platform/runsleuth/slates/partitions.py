"""Finds the files of a Parquet data set, and reads the columns that its `name=value` folders stand for."""

from itertools import takewhile
from pathlib import Path

import pyarrow as pa

from runsleuth.errors import InputError

Partition = dict[str, str | None]  # by column. None is a null.
NUMBER_COLUMNS = ("probability", "reward")
# Read as text, so that a case called "007" is not taken for case 7.
_FOLDER_COLUMNS = pa.schema(dict.fromkeys(("split", "case", "episode", *NUMBER_COLUMNS), pa.string()))


def _is_partition(name: str) -> bool:
    return "=" in name


def _is_hidden(folder: str) -> bool:
    """Say whether the folder is a writer's scratch space, like Spark's `_temporary`, which holds copies of rows."""
    return folder.startswith(".") or (folder.startswith("_") and not _is_partition(folder))


def parquet_files(folder: Path) -> list[Path]:
    """Return the data files at any depth under the folder, in a fixed order."""
    files = []
    for path in folder.rglob("[!._]*.parquet"):
        folders_between = path.relative_to(folder).parent.parts
        if not path.is_dir() and not any(map(_is_hidden, folders_between)):
            files.append(path)
    return sorted(files)


def _parsed(folders: list[str]) -> Partition:
    """Return the values that these folder names give to the columns that logs use."""
    from pyarrow import dataset  # It imports pandas, and every experiment file is checked with this module loaded.

    hive = dataset.HivePartitioning(_FOLDER_COLUMNS)
    partition: Partition = {}
    for folder in folders:
        for column, value in dataset.get_partition_keys(hive.parse(f"/{folder}/")).items():
            if partition.setdefault(column, value) != value:
                raise InputError(f'its folders give "{column}" two values: "{partition[column]}" and "{value}"')
    return partition


def partition_below(root: Path, file: Path) -> Partition:
    """Return the values that the folders between `root` and the file give to its rows."""
    return _parsed(list(file.parent.relative_to(root).parts))


def partition_of(root: Path) -> Partition:
    """Return the values of all rows under `root`, if it is itself a partition of a larger data set.

    The nearest folder that is not `name=value` is taken for the top of that data set.
    """
    return _parsed(list(takewhile(_is_partition, reversed(root.parts))))


def column_value(column: str, text: str | None) -> pa.Scalar:
    """Return a folder's value with the type that its column would have had."""
    value = pa.scalar(text, pa.string())
    if column not in NUMBER_COLUMNS:
        return value
    if text is not None and text.lower() in ("true", "false"):
        return value.cast(pa.bool_())
    try:
        return value.cast(pa.float64())
    except pa.ArrowInvalid as error:
        raise InputError(f'the column "{column}" must hold numbers, and its folder says "{text}"') from error
