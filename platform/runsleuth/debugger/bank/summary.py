"""This module counts what a bank holds."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runsleuth.debugger.bank.banks import Bank, MeasuredRuns, StateBank
from runsleuth.debugger.catalog import SPLITS


def summarize_bank(bank: Bank | StateBank) -> dict[str, Any]:
    """Return the facts about a bank that `runsleuth bank info --json` prints."""
    if isinstance(bank, Bank):
        has_cause = bank.cause[:, None] == np.arange(len(bank.causes))
        of_format = {"format": 1, "difficulties": _count_values(bank, "difficulty")}
    else:
        has_cause = bank.right_diagnoses()
        of_format = {
            "format": 2,
            "workloads": len(set(bank.workload)),
            "faults": {str(count): int(cases) for count, cases in enumerate(np.bincount(bank.fault_count))},
            "tasks": _count_values(bank, "task"),
            "adapted_share": float(np.mean(bank.table["adapted"].to_pylist())),
        }
    cases_with_oddity = sum(_count_values(bank, "oddity").values())
    return {
        "path": str(bank.path),
        "bytes": bank.path.stat().st_size,
        "sha256": bank.sha256,
        "seed": bank.seed,
        "cases": len(bank),
        "splits": _count_splits(bank.split),
        "causes": {cause: _count_splits(bank.split[has_cause[:, index]]) for index, cause in enumerate(bank.causes)},
        "code_bugs": _count_values(bank, "bug"),
        "families": _count_values(bank, "family"),
        "oddity_share": cases_with_oddity / len(bank),
        **of_format,
    }


def _count_splits(splits: NDArray[np.str_]) -> dict[str, int]:
    return {split: int((splits == split).sum()) for split in SPLITS}


def _count_values(bank: MeasuredRuns, column: str) -> dict[str, int]:
    """Count the cases with each value in a column, leaving out those that have none."""
    counts = Counter(str(value) for value in bank.table[column].to_pylist() if value is not None)
    return dict(sorted(counts.items()))
