"""Makes the charts that show why a run is stuck: the learner's statistics, and the env's own metrics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from runsleuth.analysis.report import charts
from runsleuth.analysis.report.charts import Chart
from runsleuth.analysis.report.learning import curves_of_leaders, estimate_note, leaders_note
from runsleuth.runs.lock import folder_name

MOST_METRICS = 24  # An env may report hundreds.


@dataclass(frozen=True)
class ChartSpec:
    """Describes the chart of one column."""

    column: str
    title: str
    explanation: str  # how to read it
    log: bool = False
    share: bool = False


LEARNER_CHARTS = (
    ChartSpec("learner/imitation_loss", "Imitation loss", "How badly the policy fits the logged actions it trains on."),
    ChartSpec(
        "learner/held_out_loss",
        "Held-out loss",
        "The same on episodes that it never trains on. If it rises while the other falls, the logs are being learned "
        "by heart: stop sooner, raise weight_decay, or log more.",
    ),
    ChartSpec(
        "learner/held_out_accuracy",
        "Held-out accuracy",
        "The share of held-out actions that the policy would take too.",
        share=True,
    ),
    ChartSpec(
        "teacher/loss",
        "Imitation of the teacher",
        "How badly the policy predicts the teacher's actions in new states. It stays high if the teacher acts on "
        "something that the policy cannot see.",
    ),
    ChartSpec(
        "learner/entropy",
        "Entropy",
        "How random the policy is. If it falls before the score rises, exploration ended too soon: raise "
        "entropy_coeff. If it never falls, the policy is not committing to anything.",
    ),
    ChartSpec(
        "learner/approx_kl",
        "Approximate KL",
        "How far an update moves the policy. Spikes mean that the steps are too large: lower lr or num_epochs, or "
        "set target_kl. Near 0, the policy has stopped changing.",
    ),
    ChartSpec(
        "learner/clip_fraction",
        "Share of ratios clipped",
        "The samples whose probability ratio left the range of clip_param. A large share means that the updates "
        "overshoot, and none means that they hardly move the policy.",
        share=True,
    ),
    ChartSpec(
        "learner/explained_variance",
        "Explained variance",
        "How well the value function predicts the returns. 1 is perfect, and at 0 or below it is no better than a "
        "constant. It means little once the returns hardly vary.",
    ),
    ChartSpec(
        "learner/grad_norm",
        "Gradient norm",
        "The size of the gradient. Steady growth or spikes point to rewards or observations of a large scale, and a "
        "fall towards 0 to a policy that has stopped learning.",
        log=True,
    ),
    ChartSpec(
        "learner/action_std",
        "Action deviation",
        "The noise with which continuous actions explore. If it falls before the return rises, exploration ended too "
        "soon. If it keeps growing, entropy_coeff may be too high.",
    ),
    ChartSpec(
        "learner/q_value",
        "Mean Q-value",
        "What SAC or DQN expects of its stored actions. It should level off near the discounted return. If it grows "
        "past anything that the env can pay, the values are diverging: lower lr, or move the target more slowly.",
    ),
    ChartSpec(
        "learner/temperature",
        "Temperature",
        "The weight of SAC's entropy bonus. It falls until the policy's entropy meets target_entropy, and then follows "
        "the scale of the Q-values. Growth without end goes with diverging critics.",
        log=True,
    ),
)
EPISODE_LENGTH = ChartSpec(
    "episode_length",
    "Episode length",
    "The mean steps of a training episode. A flat line at the env's time limit means that episodes are cut off, "
    "and do not end by themselves.",
)
METRIC_EXPLANATIONS = {
    "eval/metrics/": 'The mean of this entry of info["metrics"] over the episodes of an evaluation, which does not '
    "explore.",
    "metrics/": 'The mean of this entry of info["metrics"] over training episodes, which explore and follow the '
    "curriculum.",
    "eval/policies/": "The mean over this policy's agents in an evaluation, among the run's other policies.",
    "policies/": "The mean over this policy's agents in training episodes.",
}


def spec_charts(frame: pd.DataFrame, ranked: Sequence[str], specs: Sequence[ChartSpec]) -> Iterator[Chart]:
    """Yield a chart for each spec whose column the leading settings have."""
    names: set[str] = set()
    for number, spec in enumerate(specs, start=1):
        table = curves_of_leaders(frame, ranked, spec.column)
        if table.empty:
            continue
        name = folder_name(spec.column).lower()
        while name in names:  # Two of a user's names may differ only in what a file's name cannot hold.
            name += f"-{number}"
        names.add(name)
        yield Chart(
            name=name,
            title=spec.title,
            caption=f"{spec.explanation} {leaders_note(ranked)}{estimate_note(table['seeds'])}",
            table=table,
            draw=charts.curves(spec.column, log=spec.log, share=spec.share),
        )


def learner_charts(frame: pd.DataFrame, ranked: Sequence[str]) -> list[Chart]:
    """Return the charts of the learner's statistics. `ranked` lists the settings, best first."""
    return list(spec_charts(frame, ranked, LEARNER_CHARTS))


def episode_charts(frame: pd.DataFrame, ranked: Sequence[str]) -> list[Chart]:
    """Return the charts of the episodes' length, and of each of the env's metrics in evaluation and in training."""
    measured = [str(name) for name in frame.columns if frame[name].notna().any()]
    specs = [
        ChartSpec(column, column, explanation)
        for prefix, explanation in METRIC_EXPLANATIONS.items()
        for column in measured
        if column.startswith(prefix)
    ]
    specs.sort(key=lambda spec: spec.column.removeprefix("eval/"))
    shown = specs[:MOST_METRICS]
    if len(specs) > MOST_METRICS:
        last = shown.pop()
        note = f" {len(specs) - MOST_METRICS} further metrics are not charted, and runsleuth.analysis.load has them."
        shown.append(ChartSpec(last.column, last.title, last.explanation + note))
    return list(spec_charts(frame, ranked, [EPISODE_LENGTH, *shown]))
