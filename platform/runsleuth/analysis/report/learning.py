"""The charts that any env's runs have."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from runsleuth.analysis.comparing import Group, groups_of, summarize
from runsleuth.analysis.estimates import FEWEST_SEEDS, bootstrap_interval, interquartile_mean
from runsleuth.analysis.report import charts
from runsleuth.analysis.report.charts import Chart
from runsleuth.analysis.trials import Trial
from runsleuth.runs.claiming import folder_name

POINTS = 80  # of a curve
SHOWN_SETTINGS, SHOWN_ROWS = 6, 20
COMPONENTS = "reward_components/"


def method(seeds: Sequence[int] | pd.Series, interval: str = "Bands") -> str:
    """The sentence that says what a chart's marks are."""
    least, most = min(seeds), max(seeds)
    if most <= 1:
        return "One seed, and so no interval."
    count = f"Interquartile mean over {least if least == most else f'{least} to {most}'} seeds"
    if most < FEWEST_SEEDS:
        return f"{count}, too few for an interval, which needs {FEWEST_SEEDS}."
    proviso = f", given from {FEWEST_SEEDS} seeds" * (least < FEWEST_SEEDS)
    return f"{count}. {interval} are 95% bootstrap intervals{proviso}."


def _smoothed(frame: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Each trial's rows, averaged in stretches, so that a long run's curve is not a sample of its noise."""
    rows = frame.loc[frame[metric].notna(), ["setting", "trial", "seed", "env_steps", metric]]
    place = rows.groupby("trial").cumcount() * POINTS // rows.groupby("trial")["seed"].transform("size")
    return rows.groupby(["setting", "trial", "seed", place]).mean().reset_index(["setting", "trial", "seed"])


def _curve(group: Group, series: str) -> pd.DataFrame:
    first, last = group.reach
    count = min(max(len(curve) for own in group.curves.values() for curve in own), POINTS)
    steps = np.unique(np.linspace(min(first, last), last, count).round().astype(int))
    values = group.at(steps)
    low, high = bootstrap_interval(values)
    columns = {"env_steps": steps, "iqm": interquartile_mean(values), "low": low, "high": high}
    return pd.DataFrame({"series": series, **columns, "seeds": len(group.curves)})


def _curves(frame: pd.DataFrame, series: dict[str, tuple[str, str]]) -> pd.DataFrame:
    """`series` maps a label to a setting and a metric."""
    parts = [
        _curve(group, label)
        for label, (setting, metric) in series.items()
        if metric in frame
        for group in groups_of(_smoothed(frame[frame["setting"] == setting], metric), "setting", metric)
    ]
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def _with_promotions(table: pd.DataFrame, frame: pd.DataFrame) -> pd.DataFrame:
    """Marks the point nearest to each promotion's median step, over the trials that earned it."""
    entries = frame.dropna(subset="phase").drop_duplicates(["trial", "phase"])
    promotions = entries[entries.duplicated("trial")].groupby(["setting", "phase"])["env_steps"].median()
    table = table.assign(promoted_to=pd.Series(dtype="string"))
    for setting, phase, steps in promotions.reset_index().itertuples(index=False):
        if len(own := table.loc[table["series"] == setting, "env_steps"]):
            nearest = (own - steps).abs().idxmin()
            table.loc[nearest, "promoted_to"] = ", ".join([*table.loc[[nearest], "promoted_to"].dropna(), phase])
    return table


def over_time(frame: pd.DataFrame, ranked: Sequence[str], metric: str) -> Iterator[Chart]:
    """`frame` has only the trials that count, and `ranked` their settings, best first."""
    shown, best = ranked[:SHOWN_SETTINGS], ranked[0]
    which = f"The best {len(shown)} of {len(ranked)} settings. " if len(ranked) > len(shown) else ""
    of_best = f"For the best setting, {best}. " if len(ranked) > 1 else ""

    def each(column: str) -> pd.DataFrame:
        return _curves(frame, {setting: (setting, column) for setting in shown})

    for name, title, column in (
        ("evaluation", "Evaluation", metric),
        ("training-return", "Return in training", "episode_return"),
    ):
        if not (table := each(column)).empty and (name, column) != ("evaluation", "episode_return"):
            table = _with_promotions(table, frame)
            marks = " A triangle marks a promotion, at its median step." * bool(table["promoted_to"].notna().any())
            caveat = " Phases may pay differently, so only the evaluation compares across them." * (
                bool(marks) and column != metric
            )
            yield Chart(name, title, which + method(table["seeds"]) + marks + caveat, table, charts.curves(column))

    paid = [name for name in frame.columns if name.startswith(COMPONENTS) and frame[name].notna().any()]
    components = {name.removeprefix(COMPONENTS): (best, name) for name in paid}
    if set(components) - {"unattributed"} and not (table := _curves(frame, components)).empty:
        caption = f"{of_best}The mean of each component for an episode. {method(table['seeds'])}"
        yield Chart("reward-components", "Reward components", caption, table, charts.curves("reward an episode"))
    norms = {kind: (best, f"action_adjoint_preclip_{key}_norm") for kind, key in (("mean", "mean"), ("largest", "max"))}
    if not (table := _curves(frame, norms)).empty:
        caption = f"{of_best}Each sample's norm, before the clip. {method(table['seeds'])}"
        yield Chart("adjoint-norms", "Adjoint norms", caption, table, charts.curves("L2 norm", log=True))
    if not (table := each("action_adjoint_clipped_fraction")).empty:
        drawing = charts.curves("samples clipped", share=True)
        yield Chart("clipped-share", "Share of adjoints clipped", which + method(table["seeds"]), table, drawing)


def throughput(frame: pd.DataFrame, ranked: Sequence[str]) -> Chart:
    last = frame.drop_duplicates("trial", keep="last")
    rates = last.assign(rate=last["env_steps"] / last["seconds"], env_steps=0)
    table = summarize(rates[rates["setting"].isin(ranked[:SHOWN_ROWS])], "setting", "rate").drop(
        columns=["env_steps", "note"]
    )
    caption = f"Over each whole run, evaluation included. {method(table['seeds'], 'Lines')}"
    return Chart("throughput", "Throughput", caption, table, charts.dots("env steps a second", from_zero=True))


def ranking(board: pd.DataFrame, metric: str) -> Chart:
    table = board.head(SHOWN_ROWS).drop(columns="example")
    caption = f"At {table['env_steps'].iloc[0]:,} env steps. {method(table.dropna(subset='iqm')['seeds'], 'Lines')}"
    return Chart("leaderboard", "Scores", caption, table, charts.dots(metric))


def swept(trials: Sequence[Trial], frame: pd.DataFrame, metric: str) -> Iterator[Chart]:
    """Each key in which the trials differ, against the result."""
    scores = summarize(frame, "trial", metric).set_index("trial")["iqm"].dropna()
    counted = [trial for trial in trials if trial.name in scores]
    for key in dict.fromkeys(key for trial in counted for key in trial.values):
        values = {trial.name: trial.values.get(key) for trial in counted}
        if not all(type(value) in (int, float) for value in values.values()):
            values = {name: str(value) for name, value in values.items()}
        if len(set(values.values())) > 1:
            by_value = summarize(frame.assign(value=frame["trial"].map(values)).dropna(subset="value"), "value", metric)
            table = pd.DataFrame({"value": values, "score": scores}).rename_axis("trial").reset_index()
            table = table.merge(by_value.drop(columns="note"), on="value").sort_values("value", kind="stable")
            caption = f"A dot is a trial, and a dash pools the other keys. {method(table['seeds'], 'Lines')}"
            yield Chart(f"swept-{folder_name(key)}", key, caption, table, charts.against(key, metric))
