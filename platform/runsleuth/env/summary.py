"""Counts of what a bank holds."""

from collections import Counter
from typing import Any

from runsleuth.catalog import SPLITS
from runsleuth.env.bank import Bank


def summarize_bank(bank: Bank) -> dict[str, Any]:
    def counts(column: str) -> dict[str, int]:
        counted = Counter(str(value) for value in bank.table[column].to_pylist() if value is not None)
        return dict(sorted(counted.items()))

    return {
        "path": str(bank.path),
        "bytes": bank.path.stat().st_size,
        "sha256": bank.sha256,
        "seed": bank.seed,
        "cases": len(bank),
        "splits": {split: int((bank.split == split).sum()) for split in SPLITS},
        "causes": {
            cause: {split: int(((bank.cause == index) & (bank.split == split)).sum()) for split in SPLITS}
            for index, cause in enumerate(bank.causes)
        },
        "code_bugs": counts("bug"),
        "families": counts("family"),
        "difficulties": counts("difficulty"),
        "oddity_share": sum(counts("oddity").values()) / len(bank),
    }
