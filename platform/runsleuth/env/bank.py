"""The bank's format: one Parquet file, one row for each case.

Raw evidence is the record. Features are stored beside it only so that an env starts fast: where their
names are not this release's, they are computed again.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from runsleuth.catalog import SPLITS
from runsleuth.env.case import Case
from runsleuth.errors import InputError, one_line
from runsleuth.evidence.curve_features import restart_features
from runsleuth.evidence.features import features, gradients_are_normal
from runsleuth.files import check_format, user_path, write_whole

FORMAT_VERSION = 1
BANK_FILE = "cases.parquet"
PREBUILT = Path(__file__).parent / "prebuilt"
METADATA_KEY = b"runsleuth"
JSON_COLUMNS = ("recipe", "evidence", "outcomes")


@dataclass(frozen=True, eq=False)
class Bank:
    path: Path
    sha256: str
    seed: int
    causes: tuple[str, ...]
    fixes: tuple[str, ...]
    feature_names: tuple[str, ...]
    restart_feature_names: tuple[str, ...]
    table: pa.Table
    # One entry for each case:
    split: NDArray[np.str_]
    difficulty: NDArray[np.int64]
    cause: NDArray[np.int64]  # index into causes
    bug: NDArray[np.str_]  # "" where the cause is not a code bug
    features: NDArray[np.float32]  # [cases, features]
    restart_features: NDArray[np.float32]  # [cases, fixes, restart features]
    recovered: NDArray[np.bool_]  # [cases, fixes]
    gradients_normal: NDArray[np.bool_]
    _decoded: dict[int, Case] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.cause)

    def case(self, index: int) -> Case:
        if index not in self._decoded:
            self._decoded[index] = _decode(self.table, index)
        return self._decoded[index]

    def select(self, split: str, max_difficulty: int) -> NDArray[np.int64]:
        """The indices of a split's cases, in a fixed order."""
        chosen = np.flatnonzero((self.split == split) & (self.difficulty <= max_difficulty))
        if not chosen.size:
            raise InputError(f'the bank {self.path} has no "{split}" case of difficulty {max_difficulty} or less')
        return chosen


def _decode(table: pa.Table, index: int) -> Case:
    [row] = table.select(list(Case.__annotations__)).slice(index, 1).to_pylist()
    return cast(Case, {**row, **{name: json.loads(row[name]) for name in JSON_COLUMNS}})


def _feature_names(case: Case) -> dict[str, list[str]]:
    curves = case["evidence"]["curves"]
    return {"features": list(features(case["evidence"])), "restart_features": list(restart_features(curves, curves))}


def _derive(cases: Sequence[Case], fixes: Sequence[str]) -> dict[str, pa.Array]:
    def restarts(case: Case) -> list[float]:
        original = case["evidence"]["curves"]
        unchanged = restart_features(original, original)
        outcomes = [case["outcomes"][fix]["curves"] for fix in fixes]
        rows = [restart_features(curves, original) if curves else unchanged for curves in outcomes]
        return [value for row in rows for value in row.values()]

    floats = pa.list_(pa.float32())
    return {
        "features": pa.array([list(features(case["evidence"]).values()) for case in cases], floats),
        "restart_features": pa.array([restarts(case) for case in cases], floats),
        "recovered": pa.array([[case["outcomes"][fix]["recovered"] for fix in fixes] for case in cases]),
        "gradients_normal": pa.array([gradients_are_normal(case["evidence"]["gradients"]) for case in cases]),
    }


def write_bank(folder: Path, cases: Sequence[Case], causes: Sequence[str], seed: int) -> None:
    # Five significant digits halve the file. Features come from the rounded values, as a reader's would.
    cases = json.loads(json.dumps(cases), parse_float=lambda text: float(f"{float(text):.5g}"))
    fixes = list(cases[0]["outcomes"])
    rows = [{**case, **{name: json.dumps(cast(Any, case)[name]) for name in JSON_COLUMNS}} for case in cases]
    table = pa.Table.from_pylist(rows)
    for name, column in _derive(cases, fixes).items():
        table = table.append_column(name, column)
    header = {"format_version": FORMAT_VERSION, "seed": seed, "causes": list(causes), "fixes": fixes}
    table = table.replace_schema_metadata({METADATA_KEY: json.dumps(header | _feature_names(cases[0]))})
    content = pa.BufferOutputStream()
    pq.write_table(table, content, compression="zstd", compression_level=15, write_page_checksum=True)
    write_whole(folder / BANK_FILE, content.getvalue().to_pybytes())


def _parse(path: Path, content: bytes) -> Bank:
    table = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(use_threads=False)
    if METADATA_KEY not in (table.schema.metadata or {}):
        raise InputError(f"{path} is a Parquet file, but not a runsleuth bank")
    header = json.loads(table.schema.metadata[METADATA_KEY])
    check_format(path, header.get("format_version"), FORMAT_VERSION)
    causes, fixes, count = header["causes"], header["fixes"], len(table)
    names = _feature_names(_decode(table, 0))
    derived = {name: table[name].combine_chunks() for name in (*names, "recovered", "gradients_normal")}
    if any(header[key] != value for key, value in names.items()):
        derived = _derive([_decode(table, index) for index in range(count)], fixes)

    def grid(name: str, *shape: int) -> NDArray[Any]:
        return np.asarray(derived[name].flatten().to_numpy(zero_copy_only=False).reshape(count, *shape))

    bank = Bank(
        path=path,
        sha256=hashlib.sha256(content).hexdigest(),
        seed=header["seed"],
        causes=tuple(causes),
        fixes=tuple(fixes),
        feature_names=tuple(names["features"]),
        restart_feature_names=tuple(names["restart_features"]),
        table=table,
        split=np.array(table["split"].to_pylist()),
        difficulty=table["difficulty"].to_numpy(),
        cause=np.array([causes.index(cause) for cause in table["cause"].to_pylist()]),
        bug=np.array([bug or "" for bug in table["bug"].to_pylist()]),
        features=grid("features", len(names["features"])),
        restart_features=grid("restart_features", len(fixes), len(names["restart_features"])),
        recovered=grid("recovered", len(fixes)),
        gradients_normal=derived["gradients_normal"].to_numpy(zero_copy_only=False),
    )
    if not (np.isfinite(bank.features).all() and np.isfinite(bank.restart_features).all()):
        raise ValueError("a feature is not finite")
    if not np.isin(bank.split, SPLITS).all():
        raise ValueError("a case belongs to no known split")
    return bank


@lru_cache(maxsize=4)
def _read(path: Path, _version: tuple[int, int]) -> Bank:
    content = path.read_bytes()
    try:
        return _parse(path, content)
    except InputError:
        raise
    except (pa.ArrowException, OSError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"the bank {path} is damaged: {one_line(error)}") from error


def load_bank(location: str | os.PathLike[str] | None = None) -> Bank:
    """Open a bank's folder or its file. None is the bank that ships with the package."""
    path = PREBUILT if location is None else user_path(location)
    path = path / BANK_FILE if path.is_dir() else path
    try:
        status = path.stat()
        return _read(path, (status.st_mtime_ns, status.st_size))
    except OSError as error:
        raise InputError(
            f'no bank at {path}: {error.strerror}. "runsleuth bank build" makes or finishes one.'
        ) from error
