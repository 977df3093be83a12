"""Logs of which fixes were tried first, made from a bank by a uniformly random policy."""

import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from runsleuth.catalog import HEALTHY
from runsleuth.env.bank import Bank
from runsleuth.errors import InputError
from runsleuth.files import make_writable_folder, replacing
from runsleuth.slates.logs import CASE, FORMAT_VERSION, SPLIT, VERSION_KEY
from runsleuth.slates.rows import Array

SLATE, SLATES_A_CASE = 4, 32


def reciprocal_ranks(cures: Array) -> Array:
    """`cures` says, along its last axis and in the order shown, which fixes recover the run."""
    return np.asarray(cures.any(axis=-1) / (cures.argmax(axis=-1) + 1))


def _lists(values: Array) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values)
    offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
    return pa.ListArray.from_arrays(offsets, _lists(values.reshape(-1, *values.shape[2:])))


def _round(bank: Bank, cases: Array, rng: np.random.Generator) -> pa.Table:
    """One slate for each case."""
    fixes = rng.random((len(cases), len(bank.fixes))).argsort(axis=1)[:, :SLATE]
    order = rng.random((len(cases), SLATE)).argsort(axis=1)
    columns: dict[str, Array] = {
        "state": bank.features[cases],
        "candidates": np.eye(len(bank.fixes), dtype=np.float32)[fixes],
        "order": order,
        "probability": np.full(len(cases), 1 / math.factorial(SLATE)),
        "reward": reciprocal_ranks(bank.recovered[cases[:, None], np.take_along_axis(fixes, order, axis=1)]),
        CASE: cases,
        SPLIT: bank.split[cases],
        "fixes": np.array(bank.fixes)[fixes],
    }
    table = pa.table({name: _lists(values) for name, values in columns.items()})
    return table.replace_schema_metadata({VERSION_KEY: str(FORMAT_VERSION)})


def log_slates(bank: Bank, out: Path, slates_a_case: int = SLATES_A_CASE) -> int:
    """Returns the number of rows. The same bank always gives the same logs."""
    if out.exists():
        raise InputError(f"{out} exists, and is never overwritten. Choose another --out.")
    cases, rng = np.flatnonzero(np.array(bank.causes)[bank.cause] != HEALTHY), np.random.default_rng(bank.seed)
    if not len(cases):
        raise InputError(f"the bank {bank.path} has no broken case")
    make_writable_folder(out.parent)
    first = _round(bank, cases, rng)
    with replacing(out) as file, pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
        writer.write_table(first)
        for _ in range(slates_a_case - 1):
            writer.write_table(_round(bank, cases, rng))
    return len(cases) * slates_a_case
