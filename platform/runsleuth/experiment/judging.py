"""Scores a run's policy on its evaluation env or held-out logs, and at the end beside the baselines."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runsleuth.agents.baselines import baselines_for, make_baseline
from runsleuth.agents.evaluation import Episode, evaluate, evaluation_settings, play, scores_of
from runsleuth.agents.policy import Policy
from runsleuth.experiment.preflight import held_out_split, make_evaluation_env
from runsleuth.experiment.schema import Experiment, SlateExperiment
from runsleuth.runs.episodes import Played, write_episodes
from runsleuth.slates.logs import Logs
from runsleuth.slates.policy import SlatePolicy

Scores = dict[str, float]
AGENT = "agent"
WRONG_REPLAYS = 12  # at most; beside them goes one right episode for each cause


def _outcome(episode: Episode) -> Played:
    facts = {"episode_return": episode.episode_return}
    if not (episode.case and episode.grade):
        return facts
    case = {"case": episode.case["id"], "cause": episode.case["cause"], "difficulty": episode.case["difficulty"]}
    return facts | case | {"diagnosis": episode.grade.diagnosis, "recovered": episode.grade.recovered}


def _replays(episodes: list[Episode]) -> list[Played]:
    wrong = [episode for episode in episodes if episode.grade and not episode.grade.right]
    right = {episode.grade.diagnosis: episode for episode in episodes if episode.grade and episode.grade.right}
    return [_outcome(episode) | episode.replay() for episode in (*wrong[:WRONG_REPLAYS], *right.values())]


class EnvJudge:
    def __init__(self, experiment: Experiment, base: Mapping[str, Any] | None) -> None:
        self._env, self._episodes = make_evaluation_env(experiment, base), experiment.evaluation.episodes
        self.split = evaluation_settings(experiment.env.id, {}, experiment.evaluation.env).get("split")

    def score(self, description: Mapping[str, Any], weights: Mapping[str, Any]) -> Scores:
        return evaluate(Policy(description, weights), self._env, self._episodes)

    def compare(self, description: Mapping[str, Any], weights: Mapping[str, Any], run: Path) -> dict[str, Scores]:
        """The agent's scores and its baselines'. The episodes go into the run folder."""
        baselines = {name: make_baseline(name, self._env) for name in baselines_for(self._env)}
        agents = {AGENT: Policy(description, weights), **baselines}
        played = {name: list(play(agent, self._env, self._episodes)) for name, agent in agents.items()}
        write_episodes(run, {name: list(map(_outcome, own)) for name, own in played.items()}, _replays(played[AGENT]))
        return {name: scores_of(own) for name, own in played.items()}

    def close(self) -> None:
        self._env.close()


class SlateJudge:
    def __init__(self, experiment: SlateExperiment) -> None:
        self._logs, self.split, self._rows = (
            Logs(experiment.logs),
            held_out_split(experiment),
            experiment.evaluation.episodes,
        )

    def score(self, description: Mapping[str, Any], weights: Mapping[str, Any]) -> Scores:
        return SlatePolicy(description, weights).evaluate(self._logs, self.split, self._rows)

    def compare(self, description: Mapping[str, Any], weights: Mapping[str, Any], run: Path) -> dict[str, Scores]:
        return {AGENT: self.score(description, weights)}  # which has the logging policy's reward too

    def close(self) -> None:
        pass


def judge_for(experiment: Experiment, base: Mapping[str, Any] | None) -> EnvJudge | SlateJudge:
    return SlateJudge(experiment) if isinstance(experiment, SlateExperiment) else EnvJudge(experiment, base)
