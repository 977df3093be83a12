"""Logged slates as a source of data: their checks before launch, and a ranker's evaluation on them."""

from pathlib import Path
from typing import Any

from runsleuth.agents.evaluation import Scores
from runsleuth.envs.adapter import Interface
from runsleuth.errors import InputError
from runsleuth.schema.data_source import AGENT, EnvFacts, EvaluationBase, Source
from runsleuth.schema.experiment import Experiment, LogExperiment
from runsleuth.schema.fields import AUTO
from runsleuth.schema.metric_names import check_metric
from runsleuth.slates.logs import Logs
from runsleuth.slates.parquet import HELD_OUT

SCORE_NAMES = ("episode_return", "ips", "snips")


def logs_path(experiment: Experiment) -> str:
    """Return the `logs` of an experiment that learns from them."""
    assert isinstance(experiment, LogExperiment)
    return experiment.logs


def held_out_split(experiment: Experiment) -> str:
    """Return the split of the logs on which the experiment is evaluated."""
    if experiment.evaluation.wrappers:
        raise InputError(f"evaluation.wrappers does not apply to {experiment.algorithm}, which has no env")
    unknown = experiment.evaluation.env.keys() - {"split"}
    if unknown:
        raise InputError(f'evaluation.env.{min(unknown)} does not apply to {experiment.algorithm}. Only "split" does.')
    return str(experiment.evaluation.env.get("split", HELD_OUT))


def survey_logs(experiment: Experiment, evaluation_base: EvaluationBase, env_index: int) -> EnvFacts:
    """Read and check every row of the logs."""
    for key, metric in experiment.named_metrics():
        check_metric(key, metric, SCORE_NAMES, has_episodes=False)
    workers = experiment.workers
    if workers.env_runners not in (AUTO, 0) or workers.envs_per_runner not in (AUTO, 1) or workers.learners > 1:
        raise InputError(
            f"{experiment.algorithm} reads its logs in the driver: "
            "workers may have no env runner, and one learner at most"
        )
    path = logs_path(experiment)
    survey = Logs(path).survey()
    split = held_out_split(experiment)
    if not survey.rows.get(split):
        raise InputError(f'{path} has no "{split}" rows to evaluate on')
    return EnvFacts(
        subject=path,
        interface={"kind": "slates", "moments": survey.moments},
        provenance={"logs_sha256": survey.sha256, "logs_rows": sum(survey.rows.values())},
        split=split,
    )


class LogEvaluator:
    """The `Evaluator` for logs. It has no baselines to play: the logging policy's reward is among its scores."""

    def __init__(self, experiment: Experiment, evaluation_base: EvaluationBase, env_index: int) -> None:
        self._logs = Logs(logs_path(experiment))
        self._split = held_out_split(experiment)
        self._rows = experiment.evaluation.episodes
        self._scores: dict[str, Scores] = {}

    def open(self) -> None:
        """Forget the latest estimates."""
        self._scores = {}

    def play_agent(self, module: Any, interface: Interface) -> None:
        """Estimate the live ranker's reward from the held-out rows."""
        from runsleuth.slates.policy import SlatePolicy  # Checking a file must not wait for torch.

        self._scores = {AGENT: SlatePolicy(module.ranker).evaluate(self._logs, self._split, self._rows)}

    def play_baselines(self) -> None:
        """Do nothing."""

    def scores(self) -> dict[str, Scores]:
        """Return the latest estimates."""
        return self._scores

    def store(self, run: Path) -> None:
        """Do nothing, since no episode was played."""

    def close(self) -> None:
        """Do nothing, since no file stays open."""


LOGS = Source(survey_logs, LogEvaluator)
