"""The charts and replays of the debugger env, from the episodes that finished runs have stored."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import pandas as pd

from runsleuth.analysis.report import charts
from runsleuth.analysis.report.charts import Chart
from runsleuth.analysis.trials import Trial
from runsleuth.runs.episodes import read_episodes

NO_DIAGNOSIS = "none given"
AGENT, CEILING = "agent", "oracle"  # the oracle is always right, and would add nothing to a chart of accuracy


def stored_diagnoses(trials: Sequence[Trial]) -> tuple[pd.DataFrame, list[dict[str, Any]]]:
    """Every episode of the trials' agents and baselines, and the first trial's replays."""
    stored = {trial.name: own for trial in trials if (own := read_episodes(trial.folder.path))}
    parts = [
        pd.DataFrame(columns).assign(agent=agent, trial=name)
        for name, own in stored.items()
        for agent, columns in own["played"].items()
        if "cause" in columns and agent != CEILING
    ]
    replays = [replay | {"trial": name} for name, own in list(stored.items())[:1] for replay in own["replays"]]
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(), replays


def accuracy_charts(episodes: pd.DataFrame) -> Iterator[Chart]:
    episodes = episodes.fillna({"diagnosis": NO_DIAGNOSIS})
    own = episodes[episodes["agent"] == AGENT]
    seeds, cases = own["trial"].nunique(), own["case"].nunique()
    players = f"each of {seeds} seeds and pooled" if seeds > 1 else "one seed"
    basis = f"{cases:,} evaluation cases, played by {players}. No interval."

    causes = sorted(own["cause"].unique())
    named = [*causes, *sorted(set(own["diagnosis"]) - set(causes))]
    counts = own.value_counts(["cause", "diagnosis"]).reindex(list(product(causes, named)), fill_value=0)
    table = counts.rename("episodes").reset_index()
    table["share"] = table["episodes"] / table.groupby("cause")["episodes"].transform("sum")
    yield Chart("confusion", "Confusion matrix", f"Percent of each cause's episodes. {basis}", table, charts.confusion)

    judged = episodes.assign(right=episodes["cause"] == episodes["diagnosis"])
    for category in ("cause", "difficulty"):
        groups = judged.sort_values(category, kind="stable").groupby([category, "agent"], sort=False)
        table = groups["right"].agg(accuracy="mean", episodes="size").reset_index()
        yield Chart(f"accuracy-by-{category}", f"Accuracy by {category}", basis, table, charts.bars(category))
