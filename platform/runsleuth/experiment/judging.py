"""Scores a run's policy on its evaluation env or held-out logs, and at the end beside the baselines."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runsleuth.agents.baselines import baselines_for, make_baseline
from runsleuth.agents.envs import Env
from runsleuth.agents.evaluation import Episode, evaluation_settings, play, scores_of
from runsleuth.agents.hangs import close_broken, watching_env
from runsleuth.agents.policy import Policy
from runsleuth.agents.random_state import keeping_random_state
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
    """Holds the evaluation env, from its first use on, and the episodes of the latest evaluation."""

    def __init__(self, experiment: Experiment, base: Mapping[str, Any] | None, env_index: int) -> None:
        self._experiment = experiment
        self._base = base
        self._env_index = env_index
        self._env: Env | None = None
        self._played: dict[str, list[Episode]] = {}
        self.split = evaluation_settings(experiment.env.id, {}, experiment.evaluation.env).get("split")

    @contextmanager
    def _using_env(self) -> Iterator[Env]:
        env_id = self._experiment.env.id
        with keeping_random_state(env_id), watching_env(env_id, self._experiment.workers.hang_seconds):
            if self._env is None:
                self._env = make_evaluation_env(self._experiment, self._base, self._env_index)
            yield self._env

    def open(self) -> None:
        """Make the env, unless it is open."""
        self.forget()
        with self._using_env():
            pass

    def forget(self) -> None:
        """Drop the episodes of the latest evaluation."""
        self._played = {}

    def play_agent(self, description: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
        """Evaluate a policy. If this is cut off, the episodes that had ended still count."""
        self._played = {AGENT: []}
        with self._using_env() as env:
            for episode in play(Policy(description, weights), env, self._experiment.evaluation.episodes):
                self._played[AGENT].append(episode)

    def play_baselines(self) -> None:
        """Play as many episodes with each baseline as the agent has played."""
        with self._using_env() as env:
            for name in baselines_for(env):
                self._played[name] = list(play(make_baseline(name, env), env, len(self._played[AGENT])))

    def scores(self) -> dict[str, Scores]:
        """Return the scores of the latest evaluation, by agent."""
        return {name: scores_of(episodes) for name, episodes in self._played.items() if episodes}

    def store(self, run: Path) -> None:
        """Write the latest evaluation's episodes into a run folder."""
        if self._played.get(AGENT):
            outcomes = {name: list(map(_outcome, episodes)) for name, episodes in self._played.items()}
            write_episodes(run, outcomes, _replays(self._played[AGENT]))

    def close(self) -> None:
        """Close the env. Its next use opens another."""
        env = self._env
        self._env = None
        if env is not None:
            with keeping_random_state(self._experiment.env.id):
                close_broken(self._experiment.env.id, env.close)


class SlateJudge:
    """Estimates a ranker's reward from held-out logs. The logging policy's reward is among its scores."""

    def __init__(self, experiment: SlateExperiment) -> None:
        self._logs = Logs(experiment.logs)
        self._rows = experiment.evaluation.episodes
        self._scores: dict[str, Scores] = {}
        self.split = held_out_split(experiment)

    def open(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._scores = {}

    def play_agent(self, description: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
        self._scores = {
            AGENT: SlatePolicy.from_weights(description, weights).evaluate(self._logs, self.split, self._rows)
        }

    def play_baselines(self) -> None:
        pass

    def scores(self) -> dict[str, Scores]:
        return self._scores

    def store(self, run: Path) -> None:
        pass

    def close(self) -> None:
        pass


def judge_for(experiment: Experiment, base: Mapping[str, Any] | None, env_index: int) -> EnvJudge | SlateJudge:
    return SlateJudge(experiment) if isinstance(experiment, SlateExperiment) else EnvJudge(experiment, base, env_index)
