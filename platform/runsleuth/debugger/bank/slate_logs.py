"""This module makes logs for Seq2Slate from a bank.

A slate is a few random fixes for a broken case. The logging policy tries them in a uniformly random order, and earns
more the sooner it comes to one that recovers the run.
"""

import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from runsleuth.debugger.bank.banks import Bank
from runsleuth.debugger.catalog import HEALTHY
from runsleuth.errors import InputError
from runsleuth.files import atomic_writer, make_writable_folder
from runsleuth.slates.parquet import CASE, FORMAT_VERSION, SPLIT, VERSION_KEY
from runsleuth.slates.rows import Array

SLATE_SIZE = 4  # fixes in a slate
SLATES_PER_CASE = 32


def log_slates(bank: Bank, out: Path, slates_per_case: int = SLATES_PER_CASE) -> int:
    """Write the logs to a new Parquet file, and return the number of rows. A bank always gives the same logs."""
    if out.exists():
        raise InputError(f"{out} exists, and is never overwritten. Choose another --out.")
    cause_names = np.array(bank.causes)[bank.cause]
    broken_cases = np.flatnonzero(cause_names != HEALTHY)
    if not broken_cases.size:
        raise InputError(f"the bank {bank.path} has no broken case")
    make_writable_folder(out.parent)

    rng = np.random.default_rng(bank.seed)
    first = _draw_slates(bank, broken_cases, rng)
    with atomic_writer(out) as file, pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
        writer.write_table(first)
        for _ in range(slates_per_case - 1):
            writer.write_table(_draw_slates(bank, broken_cases, rng))
    return len(broken_cases) * slates_per_case


def reciprocal_ranks(cures: Array) -> Array:
    """Return 1 / (the rank of the first fix that recovers the run) for each slate, or 0 if none does.

    `cures` is a mask of [..., slate size] in the order tried, and the result is [...].
    """
    first_place = cures.argmax(axis=-1) + 1
    return np.where(cures.any(axis=-1), 1 / first_place, 0.0)


def _draw_slates(bank: Bank, cases: Array, rng: np.random.Generator) -> pa.Table:
    """Draw one slate and its order for each case. Sorting uniform draws gives each row a random permutation."""
    fixes = rng.random((len(cases), len(bank.fixes))).argsort(axis=1)[:, :SLATE_SIZE]
    order = rng.random((len(cases), SLATE_SIZE)).argsort(axis=1)
    fixes_in_order = np.take_along_axis(fixes, order, axis=1)
    columns: dict[str, Array] = {
        "state": bank.features[cases],
        "candidates": np.eye(len(bank.fixes), dtype=np.float32)[fixes],  # one-hot
        "order": order,
        "probability": np.full(len(cases), 1 / math.factorial(SLATE_SIZE)),
        "reward": reciprocal_ranks(bank.recovered[cases[:, None], fixes_in_order]),
        CASE: cases,
        SPLIT: bank.split[cases],
        "fixes": np.array(bank.fixes)[fixes],
    }
    table = pa.table({name: _nested_lists(values) for name, values in columns.items()})
    return table.replace_schema_metadata({VERSION_KEY: str(FORMAT_VERSION)})


def _nested_lists(values: Array) -> pa.Array:
    """Turn an array into a column, with one level of lists for each axis after the first."""
    if values.ndim == 1:
        return pa.array(values)
    offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
    items = values.reshape(-1, *values.shape[2:])
    return pa.ListArray.from_arrays(offsets, _nested_lists(items))
