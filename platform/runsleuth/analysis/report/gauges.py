"""Makes the charts that show why a run is stuck: the learner's statistics, and the env's own metrics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from runsleuth.analysis.report import charts
from runsleuth.analysis.report.charts import Chart
from runsleuth.analysis.report.learning import curves_of_leaders, leaders_note, method
from runsleuth.runs.lock import folder_name

MOST_METRICS = 24  # An env may report hundreds.


@dataclass(frozen=True)
class Gauge:
    """Describes the chart of one column."""

    column: str
    title: str
    reading: str  # how to read it
    log: bool = False
    share: bool = False


LEARNER_GAUGES = (
    Gauge(
        "learner/approx_kl",
        "Approximate KL",
        "How far an update moves the policy. Spikes mean that the steps are too large: lower lr or num_epochs, or "
        "set target_kl. Near 0, the policy has stopped changing.",
    ),
    Gauge(
        "learner/clip_fraction",
        "Share of ratios clipped",
        "The samples whose probability ratio left the range of clip_param. A large share means that the updates "
        "overshoot, and none means that they hardly move the policy.",
        share=True,
    ),
    Gauge(
        "learner/explained_variance",
        "Explained variance",
        "How well the value function predicts the returns. 1 is perfect, and at 0 or below it is no better than a "
        "constant. It means little once the returns hardly vary.",
    ),
    Gauge(
        "learner/grad_norm",
        "Gradient norm",
        "The size of the gradient. Steady growth or spikes point to rewards or observations of a large scale, and a "
        "fall towards 0 to a policy that has stopped learning.",
        log=True,
    ),
    Gauge(
        "learner/action_std",
        "Action deviation",
        "The noise with which continuous actions explore. If it falls before the return rises, exploration ended too "
        "soon. If it keeps growing, entropy_coeff may be too high.",
    ),
    Gauge(
        "learner/q_value",
        "Mean Q-value",
        "What SAC or DQN expects of its stored actions. It should level off near the discounted return. If it grows "
        "past anything that the env can pay, the values are diverging: lower lr, or move the target more slowly.",
    ),
    Gauge(
        "learner/temperature",
        "Temperature",
        "The weight of SAC's entropy bonus. It falls until the policy's entropy meets target_entropy, and then follows "
        "the scale of the Q-values. Growth without end goes with diverging critics.",
        log=True,
    ),
)
EPISODE_LENGTH = Gauge(
    "episode_length",
    "Episode length",
    "The mean steps of a training episode. A flat line at the env's time limit means that episodes are cut off, "
    "and do not end by themselves.",
)
METRIC_READINGS = {
    "eval/metrics/": 'The mean of this entry of info["metrics"] over the episodes of an evaluation, which does not '
    "explore.",
    "metrics/": 'The mean of this entry of info["metrics"] over training episodes, which explore and follow the '
    "curriculum.",
}


def _charts(frame: pd.DataFrame, ranked: Sequence[str], gauges: Sequence[Gauge]) -> Iterator[Chart]:
    """Yield a chart for each gauge that the leading settings have."""
    names: set[str] = set()
    for number, gauge in enumerate(gauges, start=1):
        table = curves_of_leaders(frame, ranked, gauge.column)
        if table.empty:
            continue
        name = folder_name(gauge.column).lower()
        while name in names:  # Two of a user's names may differ only in what a file's name cannot hold.
            name += f"-{number}"
        names.add(name)
        yield Chart(
            name=name,
            title=gauge.title,
            caption=f"{gauge.reading} {leaders_note(ranked)}{method(table['seeds'])}",
            table=table,
            draw=charts.curves(gauge.column, log=gauge.log, share=gauge.share),
        )


def learner_charts(frame: pd.DataFrame, ranked: Sequence[str]) -> list[Chart]:
    """Return the charts of the learner's statistics. `ranked` lists the settings, best first."""
    return list(_charts(frame, ranked, LEARNER_GAUGES))


def episode_charts(frame: pd.DataFrame, ranked: Sequence[str]) -> list[Chart]:
    """Return the charts of the episodes' length, and of each of the env's metrics in evaluation and in training."""
    measured = [str(name) for name in frame.columns if frame[name].notna().any()]
    gauges = [
        Gauge(column, column, reading)
        for prefix, reading in METRIC_READINGS.items()
        for column in measured
        if column.startswith(prefix)
    ]
    gauges.sort(key=lambda gauge: gauge.column.removeprefix("eval/"))
    shown = gauges[:MOST_METRICS]
    if len(gauges) > MOST_METRICS:
        last = shown.pop()
        note = f" {len(gauges) - MOST_METRICS} further metrics are not charted, and runsleuth.analysis.load has them."
        shown.append(Gauge(last.column, last.title, last.reading + note))
    return list(_charts(frame, ranked, [EPISODE_LENGTH, *shown]))
