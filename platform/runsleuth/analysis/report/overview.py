"""Makes the section that compares settings over all the envs that they share."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from runsleuth.analysis import estimates
from runsleuth.analysis.estimates import FEWEST_SEEDS
from runsleuth.analysis.report import charts, learning
from runsleuth.analysis.report.charts import Chart
from runsleuth.analysis.shared_settings import SharedSettings

THRESHOLDS = 101  # on a profile's x axis
SCORE = "normalised score"


@dataclass(frozen=True)
class Overview:
    """Holds what the page shows about several envs together."""

    shared: SharedSettings
    board: list[dict[Hashable, Any]]
    charts: list[Chart]


def _board(shared: SharedSettings) -> pd.DataFrame:
    """Return each setting's pooled score, best first. `seeds` is the fewest that it has on an env."""
    rows = []
    for setting, by_env in shared.scores.items():
        iqm = estimates.pooled_interquartile_mean(by_env)
        low, high = estimates.stratified_interval(estimates.pooled_interquartile_mean, by_env)
        rows.append((setting, iqm, low, high, min(map(len, by_env))))
    board = pd.DataFrame(rows, columns=["setting", "iqm", "low", "high", "seeds"])
    return board.sort_values("iqm", ascending=False, kind="stable", ignore_index=True)


def _profiles(shared: SharedSettings, settings: Sequence[str]) -> pd.DataFrame:
    lowest = min(scores.min() for setting in settings for scores in shared.scores[setting])
    thresholds = np.linspace(min(lowest, 0), 1, THRESHOLDS).round(6)
    profile = partial(estimates.performance_profile, thresholds=thresholds)
    tables = []
    for setting in settings:
        by_env = shared.scores[setting]
        low, high = estimates.stratified_interval(profile, by_env)
        columns = {"series": setting, "threshold": thresholds, "share": profile(by_env), "low": low, "high": high}
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def _interval_note(board: pd.DataFrame, marks: str) -> str:
    if board["low"].isna().all():
        return f"An interval needs {FEWEST_SEEDS} seeds on each env."
    return f"{marks} are 95% stratified bootstrap intervals, given from {FEWEST_SEEDS} seeds on each env."


def overview_of(shared: SharedSettings) -> Overview:
    """Return the section's table and charts."""
    board = _board(shared)
    ranked = board["setting"].tolist()
    scores = Chart(
        name="all-envs-scores",
        title="Scores",
        caption=f"Interquartile mean over the seeds of {len(shared.scales)} envs. {_interval_note(board, 'Lines')}",
        table=board.head(learning.SHOWN_ROWS),
        draw=charts.dots(SCORE),
    )
    profile = Chart(
        name="all-envs-profile",
        title="Performance profile",
        caption=f"{learning.leaders_note(ranked)}A higher curve is better. {_interval_note(board, 'Bands')}",
        table=_profiles(shared, ranked[: learning.SHOWN_SETTINGS]),
        draw=charts.profiles(SCORE),
    )
    rows = board.astype(object).where(board.notna(), None).to_dict("records")  # the template tests for None
    return Overview(shared, board=rows, charts=[scores, profile])
