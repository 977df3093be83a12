"""This module writes and reads a bank, which is one Parquet file with a row for each case.

The raw evidence is the record. Features are stored beside it only so that an env starts fast. If their names are not
those of this release, they are computed again.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from runsleuth.debugger.bank.case import Case
from runsleuth.debugger.catalog import SPLITS, Names
from runsleuth.debugger.evidence.curve_features import restart_features
from runsleuth.debugger.evidence.features import features, gradients_are_normal
from runsleuth.errors import InputError, one_line
from runsleuth.files import check_format, user_path, write_whole

FORMAT_VERSION = 1
BANK_FILE = "cases.parquet"
PREBUILT = Path(__file__).parent / "prebuilt"
METADATA_KEY = b"runsleuth"
JSON_COLUMNS = ("recipe", "evidence", "outcomes")
DERIVED_COLUMNS = ("features", "restart_features", "recovered", "gradients_normal")


@dataclass(frozen=True, eq=False)
class Bank(Names):
    """A bank holds measured cases with their answers, as arrays that an env can index."""

    path: Path
    sha256: str
    seed: int
    table: pa.Table
    # Each of these has an entry for every case.
    split: NDArray[np.str_]
    difficulty: NDArray[np.int64]
    cause: NDArray[np.int64]  # an index into `causes`
    bug: NDArray[np.str_]  # "" where the cause is not a code bug
    features: NDArray[np.float32]  # [cases, features]
    restart_features: NDArray[np.float32]  # [cases, fixes, restart features]
    recovered: NDArray[np.bool_]  # [cases, fixes]
    gradients_normal: NDArray[np.bool_]
    _decoded: dict[int, Case] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.cause)

    def case(self, index: int) -> Case:
        """Return a whole case, with its raw evidence. Callers share the result, so copy it before changing it."""
        if index not in self._decoded:
            self._decoded[index] = _decode(self.table, index)
        return self._decoded[index]

    def select(self, split: str, max_difficulty: int) -> NDArray[np.int64]:
        """Return the indices of a split's cases up to a difficulty, in a fixed order."""
        chosen = np.flatnonzero((self.split == split) & (self.difficulty <= max_difficulty))
        if not chosen.size:
            raise InputError(f'the bank {self.path} has no "{split}" case of difficulty {max_difficulty} or less')
        return chosen


def write_bank(folder: Path, cases: Sequence[Case], causes: Sequence[str], seed: int) -> None:
    """Write the cases as a bank in `folder`. The file appears whole or not at all."""
    # Rounding halves the file. Features are computed from the rounded values, as a reader's would be.
    cases = json.loads(json.dumps(cases), parse_float=_five_digits)
    fixes = list(cases[0]["outcomes"])
    table = pa.Table.from_pylist([_encode(case) for case in cases])
    for name, column in _derive_columns(cases, fixes).items():
        table = table.append_column(name, column)

    header = {"format_version": FORMAT_VERSION, "seed": seed, "causes": list(causes), "fixes": fixes}
    table = table.replace_schema_metadata({METADATA_KEY: json.dumps(header | _feature_names(cases[0]))})
    content = pa.BufferOutputStream()
    pq.write_table(table, content, compression="zstd", compression_level=15, write_page_checksum=True)
    write_whole(folder / BANK_FILE, content.getvalue().to_pybytes())


def load_bank(location: str | os.PathLike[str] | None = None) -> Bank:
    """Open a bank, given its folder or its file. None opens the bank that ships with the package."""
    path = PREBUILT if location is None else user_path(location)
    if path.is_dir():
        path = path / BANK_FILE
    try:
        status = path.stat()
        return _read(path, (status.st_mtime_ns, status.st_size))
    except OSError as error:
        raise InputError(
            f'no bank at {path}: {error.strerror}. "runsleuth bank build" makes or finishes one.'
        ) from error


def _five_digits(number: str) -> float:
    return float(f"{float(number):.5g}")


def _encode(case: Mapping[str, object]) -> dict[str, object]:
    return {name: json.dumps(value) if name in JSON_COLUMNS else value for name, value in case.items()}


def _decode(table: pa.Table, index: int) -> Case:
    [row] = table.select(list(Case.__annotations__)).slice(index, 1).to_pylist()
    for name in JSON_COLUMNS:
        row[name] = json.loads(row[name])
    return cast(Case, row)


def _feature_names(case: Case) -> dict[str, list[str]]:
    """Return this release's feature names, under their keys in the header. Every case gives the same."""
    curves = case["evidence"]["curves"]
    return {"features": list(features(case["evidence"])), "restart_features": list(restart_features(curves, curves))}


def _flat_restart_features(case: Case, fixes: Sequence[str]) -> list[float]:
    """Return the features of a restart with each fix, one fix after another."""
    original = case["evidence"]["curves"]
    unchanged = restart_features(original, original)
    values: list[float] = []
    for fix in fixes:
        curves = case["outcomes"][fix]["curves"]
        restart = restart_features(curves, original) if curves else unchanged
        values.extend(restart.values())
    return values


def _derive_columns(cases: Sequence[Case], fixes: Sequence[str]) -> dict[str, pa.Array]:
    """Compute the `DERIVED_COLUMNS` from the raw evidence and outcomes."""
    floats = pa.list_(pa.float32())
    return {
        "features": pa.array([list(features(case["evidence"]).values()) for case in cases], floats),
        "restart_features": pa.array([_flat_restart_features(case, fixes) for case in cases], floats),
        "recovered": pa.array([[case["outcomes"][fix]["recovered"] for fix in fixes] for case in cases]),
        "gradients_normal": pa.array([gradients_are_normal(case["evidence"]["gradients"]) for case in cases]),
    }


@lru_cache(maxsize=4)
def _read(path: Path, _time_and_size: tuple[int, int]) -> Bank:
    """Read a bank's file. The time and size are only part of the cache's key, so a changed file is read again."""
    content = path.read_bytes()
    try:
        return _parse(path, content)
    except InputError:
        raise
    except (pa.ArrowException, OSError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"the bank {path} is damaged: {one_line(error)}") from error


def _parse(path: Path, content: bytes) -> Bank:
    table = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(use_threads=False)
    if METADATA_KEY not in (table.schema.metadata or {}):
        raise InputError(f"{path} is a Parquet file, but not a runsleuth bank")
    header = json.loads(table.schema.metadata[METADATA_KEY])
    check_format(path, header.get("format_version"), FORMAT_VERSION)
    causes = header["causes"]
    fixes = header["fixes"]

    current_names = _feature_names(_decode(table, 0))
    derived = {name: table[name].combine_chunks() for name in DERIVED_COLUMNS}
    if any(header[key] != names for key, names in current_names.items()):
        derived = _derive_columns([_decode(table, index) for index in range(len(table))], fixes)
    feature_names = tuple(current_names["features"])
    restart_feature_names = tuple(current_names["restart_features"])

    bank = Bank(
        causes=tuple(causes),
        fixes=tuple(fixes),
        feature_names=feature_names,
        restart_feature_names=restart_feature_names,
        path=path,
        sha256=hashlib.sha256(content).hexdigest(),
        seed=header["seed"],
        table=table,
        split=np.array(table["split"].to_pylist()),
        difficulty=table["difficulty"].to_numpy(),
        cause=np.array([causes.index(cause) for cause in table["cause"].to_pylist()]),
        bug=np.array([bug or "" for bug in table["bug"].to_pylist()]),
        features=_as_array(derived["features"], len(feature_names)),
        restart_features=_as_array(derived["restart_features"], len(fixes), len(restart_feature_names)),
        recovered=_as_array(derived["recovered"], len(fixes)),
        gradients_normal=derived["gradients_normal"].to_numpy(zero_copy_only=False),
    )
    if not (np.isfinite(bank.features).all() and np.isfinite(bank.restart_features).all()):
        raise ValueError("a feature is not finite")
    if not np.isin(bank.split, SPLITS).all():
        raise ValueError("a case belongs to no known split")
    return bank


def _as_array(lists: pa.Array, *row_shape: int) -> NDArray[Any]:
    """Turn a column of equally long lists into an array of [cases, *row_shape]."""
    values = lists.flatten().to_numpy(zero_copy_only=False)
    return np.asarray(values.reshape(len(lists), *row_shape))
