"""Accounts for the rows that NaN or infinity spoiled, whichever runner sampled them."""

from collections import Counter
from typing import Any

from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS

from runsleuth.errors import WorkError

NONFINITE_KEY = "nonfinite_sample_fraction"
ROWS_KEY = "rows_by_fate"  # in a runner's metrics: how many were `KEPT`, and how many each source spoiled
KEPT = "kept"
FINITE_COLUMN = "finite"  # of the stock runner's episodes: false on the rows that the loss must leave out


def report_rows(runner: Any, rows: dict[str, int]) -> None:
    runner.metrics.log_dict(rows, key=ROWS_KEY, reduce="sum")


def check_rows(algorithm: Any) -> None:
    """Log the share of this iteration's rows that was lost, and stop if that is most of them."""
    counts = algorithm.metrics.peek((ENV_RUNNER_RESULTS, ROWS_KEY), default={})
    lost = Counter({source: count for source, count in counts.items() if source != KEPT and count > 0})
    fraction = lost.total() / max(lost.total() + counts.get(KEPT, 0), 1)
    algorithm.metrics.log_value(NONFINITE_KEY, fraction, window=1)
    if fraction > 0.5:
        [(source, _)] = lost.most_common(1)
        raise WorkError(
            f'{fraction:.0%} of a batch from env "{algorithm.config.env}" was lost to NaN or infinite {source}'
        )
