"""Makes the charts and replays of the debugger env, from the episodes that finished runs have stored."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import pandas as pd

from runsleuth.analysis.report import charts
from runsleuth.analysis.report.charts import Chart
from runsleuth.analysis.trial import Trial
from runsleuth.runs.episodes import read_episodes

NO_DIAGNOSIS = "none given"
TRAINED_AGENT = "agent"
ALWAYS_RIGHT = ("oracle", "tutor")  # They read the answers, and would add nothing to a chart of accuracy
V1_COLUMNS = {"case", "solved", "fault_names", "faults", "inspections", "restarts"}


def stored_diagnoses(trials: Sequence[Trial]) -> tuple[pd.DataFrame, list[dict[str, Any]]]:
    """Return every episode of the trials' agents and baselines, and the replays of the first trial that stored any.

    The table is empty for any env but the debugger's.
    """
    tables = []
    replays_by_trial = []
    for trial in trials:
        stored = read_episodes(trial.folder.path)
        if stored is None:
            continue
        replays_by_trial.append([replay | {"trial": trial.name} for replay in stored["replays"]])
        for agent, columns in stored["played"].items():
            if ("cause" in columns or columns.keys() >= V1_COLUMNS) and agent not in ALWAYS_RIGHT:
                tables.append(pd.DataFrame(columns).assign(agent=agent, trial=trial.name))
    episodes = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    replays = replays_by_trial[0] if replays_by_trial else []
    return episodes, replays


def _confusion_table(episodes: pd.DataFrame) -> pd.DataFrame:
    """Count the episodes of each pair of cause and diagnosis, in an order that puts right answers on the diagonal."""
    causes = sorted(episodes["cause"].unique())
    other_diagnoses = sorted(set(episodes["diagnosis"]) - set(causes))
    pairs = list(product(causes, [*causes, *other_diagnoses]))
    counts = episodes.value_counts(["cause", "diagnosis"]).reindex(pairs, fill_value=0)
    table = counts.rename("episodes").reset_index()
    table["share"] = table["episodes"] / table.groupby("cause")["episodes"].transform("sum")
    return table


def accuracy_charts(episodes: pd.DataFrame) -> Iterator[Chart]:
    """Yield the charts of the version of the env that the episodes were played on."""
    trained = episodes[episodes["agent"] == TRAINED_AGENT]
    seeds = trained["trial"].nunique()
    players = f"each of {seeds} seeds and pooled" if seeds > 1 else "one seed"
    basis = f"{trained['case'].nunique():,} evaluation cases, played by {players}. No interval."
    return _v0_charts(episodes, basis) if "cause" in episodes else _v1_charts(episodes, basis)


def _shares_by(episodes: pd.DataFrame, category: str, share: str) -> pd.DataFrame:
    """Return the mean of the column `share`, and the number of episodes, for each agent in each category."""
    groups = episodes.sort_values(category, kind="stable").groupby([category, "agent"], sort=False)
    return pd.DataFrame({share: groups[share].mean(), "episodes": groups.size()}).reset_index()


def _v1_charts(episodes: pd.DataFrame, basis: str) -> Iterator[Chart]:
    """Yield the share of episodes that each agent solves wholly, by the number of faults and by each budget."""
    for category in ("faults", "inspections", "restarts"):
        yield Chart(
            name=f"solved-by-{category}",
            title=f"Solved, by number of {category}",
            caption=basis,
            table=_shares_by(episodes, category, "solved"),
            draw=charts.bars(category, share="solved", label="solved wholly"),
        )


def _v0_charts(episodes: pd.DataFrame, basis: str) -> Iterator[Chart]:
    """Yield the trained agent's confusion matrix, and every agent's accuracy by cause and by difficulty."""
    episodes = episodes.fillna({"diagnosis": NO_DIAGNOSIS})
    trained = episodes[episodes["agent"] == TRAINED_AGENT]
    yield Chart(
        name="confusion",
        title="Confusion matrix",
        caption=f"Percent of each cause's episodes. {basis}",
        table=_confusion_table(trained),
        draw=charts.confusion,
    )

    judged = episodes.assign(accuracy=episodes["cause"] == episodes["diagnosis"])
    for category in ("cause", "difficulty"):
        yield Chart(
            name=f"accuracy-by-{category}",
            title=f"Accuracy by {category}",
            caption=basis,
            table=_shares_by(judged, category, "accuracy"),
            draw=charts.bars(category, share="accuracy", label="diagnosis accuracy"),
        )
