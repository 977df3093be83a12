"""This module writes and reads a bank, which is one Parquet file with a row for each case.

The raw evidence is the record. Features are stored beside it only so that an env starts fast. If their names are not
those of this release, they are computed again.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from runsleuth.debugger.bank.banks import ABSENT, DERIVED_COLUMNS, JSON_COLUMNS, Bank, StateBank, decode
from runsleuth.debugger.bank.case import MeasuredRun
from runsleuth.debugger.catalog import SPLITS
from runsleuth.debugger.evidence.curve_features import restart_features
from runsleuth.debugger.evidence.features import features, gradients_are_normal
from runsleuth.errors import InputError, one_line
from runsleuth.files import check_format, user_path, write_atomically

NEWEST_FORMAT = 2
BANK_FILE = "cases.parquet"
PREBUILT = Path(__file__).parent / "prebuilt"
SHIPPED = {1: PREBUILT, 2: PREBUILT / "v1"}  # by format
SHIPPED_PAIRS = PREBUILT / "v1-pairs"
METADATA_KEY = b"runsleuth"

Location = str | os.PathLike[str] | None  # a bank's folder or its file. None is the bank that ships with the package


def write_bank(
    folder: Path, cases: Sequence[MeasuredRun], causes: Sequence[str], seed: int, bank_format: int = 1
) -> None:
    """Write the cases as a bank in `folder`. The file is written atomically."""
    # Rounding halves the file. Features are computed from the rounded values, as a reader's would be.
    cases = json.loads(json.dumps(cases), parse_float=_five_digits)
    fixes = list(cases[0]["outcomes"])
    table = pa.Table.from_pylist([_encode(case) for case in cases])
    for name, column in _derive_columns(cases, fixes).items():
        table = table.append_column(name, column)

    header = {"format_version": bank_format, "seed": seed, "causes": list(causes), "fixes": fixes}
    table = table.replace_schema_metadata({METADATA_KEY: json.dumps(header | _feature_names(cases[0]))})
    content = pa.BufferOutputStream()
    pq.write_table(table, content, compression="zstd", compression_level=15, write_page_checksum=True)
    write_atomically(folder / BANK_FILE, content.getvalue().to_pybytes())


def load_bank(location: Location = None) -> Bank:
    """Open a bank of format 1, which `TrainingDebugger-v0` plays."""
    bank = open_bank(SHIPPED[1] if location is None else location)
    if not isinstance(bank, Bank):
        raise InputError(f"the bank {bank.path} has format 2, for TrainingDebugger-v1. This needs one of format 1.")
    return bank


def load_state_bank(location: Location = None, extra_cases: bool | Location = False) -> StateBank:
    """Open a bank of format 2, which `TrainingDebugger-v1` plays.

    `extra_cases` is a second bank, whose training cases are added. True is the one that ships with the package.
    """
    bank = open_bank(SHIPPED[2] if location is None else location)
    if not isinstance(bank, StateBank):
        advice = '"runsleuth bank build --format 2" makes one for v1.'
        raise InputError(f"the bank {bank.path} has format 1, for TrainingDebugger-v0. {advice}")
    if extra_cases is None or extra_cases is False:
        return bank
    if extra_cases is True:
        extra_cases = SHIPPED_PAIRS
    if not isinstance(extra_cases, str | os.PathLike):
        raise InputError(f'"extra_cases" must be true, false or the folder of a bank, not {extra_cases!r}')
    return bank.extended(load_state_bank(extra_cases))


def open_bank(location: str | os.PathLike[str]) -> Bank | StateBank:
    """Open a bank of either format, given its folder or its file."""
    path = user_path(location)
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


def _feature_names(case: MeasuredRun) -> dict[str, list[str]]:
    """Return this release's feature names, under their keys in the header. Every case gives the same."""
    curves = case["evidence"]["curves"]
    return {"features": list(features(case["evidence"])), "restart_features": list(restart_features(curves, curves))}


def _flat_restart_features(case: MeasuredRun, fixes: Sequence[str]) -> list[float]:
    """Return the features of a restart with each fix, one fix after another."""
    original = case["evidence"]["curves"]
    unchanged = restart_features(original, original)
    values: list[float] = []
    for fix in fixes:
        curves = case["outcomes"][fix]["curves"]
        restart = restart_features(curves, original) if curves else unchanged
        values.extend(restart.values())
    return values


def _derive_columns(cases: Sequence[MeasuredRun], fixes: Sequence[str]) -> dict[str, pa.Array]:
    """Compute the `DERIVED_COLUMNS` from the raw evidence and outcomes."""
    floats = pa.list_(pa.float32())
    return {
        "features": pa.array([list(features(case["evidence"]).values()) for case in cases], floats),
        "restart_features": pa.array([_flat_restart_features(case, fixes) for case in cases], floats),
        "recovered": pa.array([[case["outcomes"][fix]["recovered"] for fix in fixes] for case in cases]),
        "gradients_normal": pa.array([gradients_are_normal(case["evidence"]["gradients"]) for case in cases]),
    }


@lru_cache(maxsize=4)
def _read(path: Path, _time_and_size: tuple[int, int]) -> Bank | StateBank:
    """Read a bank's file. The time and size are only part of the cache's key, so a changed file is read again."""
    content = path.read_bytes()
    try:
        return _parse(path, content)
    except InputError:
        raise
    except (pa.ArrowException, OSError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"the bank {path} is damaged: {one_line(error)}") from error


def _parse(path: Path, content: bytes) -> Bank | StateBank:
    table = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(use_threads=False)
    if METADATA_KEY not in (table.schema.metadata or {}):
        raise InputError(f"{path} is a Parquet file, but not a runsleuth bank")
    header = json.loads(table.schema.metadata[METADATA_KEY])
    check_format(path, header.get("format_version"), NEWEST_FORMAT)
    causes = header["causes"]
    fixes = header["fixes"]

    current_names = _feature_names(decode(table, 0))
    derived = {name: table[name].combine_chunks() for name in DERIVED_COLUMNS}
    if any(header[key] != names for key, names in current_names.items()):
        derived = _derive_columns([decode(table, index) for index in range(len(table))], fixes)
    feature_names = tuple(current_names["features"])
    restart_feature_names = tuple(current_names["restart_features"])

    shared: dict[str, Any] = {
        "causes": tuple(causes),
        "fixes": tuple(fixes),
        "feature_names": feature_names,
        "restart_feature_names": restart_feature_names,
        "path": path,
        "sha256": hashlib.sha256(content).hexdigest(),
        "seed": header["seed"],
        "table": table,
        "split": np.array(table["split"].to_pylist()),
        "bug": np.array([bug or "" for bug in table["bug"].to_pylist()]),
        "features": _as_array(derived["features"], len(feature_names)),
        "restart_features": _as_array(derived["restart_features"], len(fixes), len(restart_feature_names)),
        "recovered": _as_array(derived["recovered"], len(fixes)),
        "gradients_normal": derived["gradients_normal"].to_numpy(zero_copy_only=False),
    }
    if not (np.isfinite(shared["features"]).all() and np.isfinite(shared["restart_features"]).all()):
        raise ValueError("a feature is not finite")
    if not np.isin(shared["split"], SPLITS).all():
        raise ValueError("a case belongs to no known split")
    if header["format_version"] == 1:
        cause = np.array([causes.index(cause) for cause in table["cause"].to_pylist()])
        return Bank(**shared, difficulty=table["difficulty"].to_numpy(), cause=cause)
    repairs = _read_repairs(table, causes)
    fault_count = (repairs != ABSENT).sum(axis=1)
    return StateBank(**shared, workload=table["workload"].to_numpy(), fault_count=fault_count, repairs=repairs)


def _read_repairs(table: pa.Table, causes: list[str]) -> NDArray[np.int64]:
    """Return the row that each repair leads to, as [cases, causes]. A missing state raises a `KeyError`."""
    row_of_id = {case_id: row for row, case_id in enumerate(table["id"].to_pylist())}
    repairs = np.full((len(table), len(causes)), ABSENT)
    for row, text in enumerate(table["repairs"].to_pylist()):
        for cause, case_id in json.loads(text).items():
            repairs[row, causes.index(cause)] = row_of_id[case_id]
    return repairs


def _as_array(lists: pa.Array, *row_shape: int) -> NDArray[Any]:
    """Turn a column of equally long lists into an array of [cases, *row_shape]."""
    values = lists.flatten().to_numpy(zero_copy_only=False)
    return np.asarray(values.reshape(len(lists), *row_shape))
