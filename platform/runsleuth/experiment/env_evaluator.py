"""Scores a run in progress on its evaluation env, and at the end beside the baselines."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

from runsleuth.agents.baselines import baselines_of
from runsleuth.agents.evaluation import Episode, Scores, mean_scores, play
from runsleuth.environments.adapter import Interface
from runsleuth.environments.hangs import CLOSING_SECONDS, try_to_close, watching_env
from runsleuth.environments.held_out import make_held_out_env
from runsleuth.environments.metering import paying_as_inside
from runsleuth.environments.random_state import keeping_random_state
from runsleuth.environments.resolver import Env
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.source import AGENT, EvaluationBase
from runsleuth.runs.episodes import Played, write_episodes

# In the evaluation base of a sweep over wrappers, this counts those before the first that is swept. Only their
# rewards are judged, or the trial that scales its rewards most would win. No constructor has a setting of this name.
UNSWEPT_WRAPPERS = "runsleuth:unswept_wrappers"


def unswept_wrappers(experiment: Experiment) -> dict[str, int]:
    """Return what an evaluation base must say of a sweep over wrappers, which is nothing for any other sweep."""
    space = experiment.sweep.space if experiment.sweep else {}
    positions = []
    for key, dimension in space.items():
        inner = re.fullmatch(r"env\.wrappers\.(\d+)(\..*)?", key)
        in_blocks = key == "env" and any(isinstance(block, dict) and "wrappers" in block for block in dimension.options)
        if inner:
            positions.append(int(inner[1]))
        elif in_blocks or key == "env.wrappers":
            positions.append(0)
    return {UNSWEPT_WRAPPERS: min(positions)} if positions else {}


def make_evaluation_env(experiment: Experiment, base: EvaluationBase = None, env_index: int = 0) -> Env:
    """Make the env on which an experiment is evaluated. In a sweep, `base` takes the place of `env.config`."""
    settings = dict(experiment.env.config if base is None else base)
    wrappers = experiment.env.named_wrappers
    if UNSWEPT_WRAPPERS in settings:
        wrappers = paying_as_inside(wrappers, kept=settings.pop(UNSWEPT_WRAPPERS))
    return make_held_out_env(experiment.env.id, settings, experiment.evaluation.env, env_index, wrappers)


def _stored(episode: Episode) -> Played:
    return {"episode_return": episode.scores["episode_return"]} | episode.facts


class EnvEvaluator:
    """The `Evaluator` for an env. It keeps the env open from its first use on."""

    def __init__(self, experiment: Experiment, base: EvaluationBase, env_index: int) -> None:
        self._experiment = experiment
        self._base = base
        self._env_index = env_index
        self._env: Env | None = None
        self._closing_seconds: float = CLOSING_SECONDS
        self._played: dict[str, list[Episode]] = {}

    @contextmanager
    def _using_env(self) -> Iterator[Env]:
        env_id = self._experiment.env.id
        hang_seconds = self._experiment.workers.hang_seconds
        self._closing_seconds = CLOSING_SECONDS  # unless this use ends well
        with keeping_random_state(env_id), watching_env(env_id, hang_seconds):
            if self._env is None:
                self._env = make_evaluation_env(self._experiment, self._base, self._env_index)
            yield self._env
        self._closing_seconds = hang_seconds  # A sound env may have much to write, such as a video.

    def open(self) -> None:
        """Forget the latest evaluation, and make the env unless it is open."""
        self.forget()
        with self._using_env():
            pass

    def play_agent(self, module: Any, interface: Interface) -> None:
        """Play the live module. Episodes are kept one by one, in case this is cut off."""
        from runsleuth.rllib.live_agent import ModuleAgent  # Checking a file must not wait for torch.

        self._played = {AGENT: []}
        with self._using_env() as env:
            for episode in play(ModuleAgent(module, interface), env, self._experiment.evaluation.episodes):
                self._played[AGENT].append(episode)

    def play_baselines(self) -> None:
        """Play as many episodes with each baseline as the agent has played."""
        with self._using_env() as env:
            for name, baseline in baselines_of(env).items():
                self._played[name] = list(play(baseline, env, len(self._played[AGENT])))

    def scores(self) -> dict[str, Scores]:
        """Return the mean scores of each agent that has finished an episode."""
        return {name: mean_scores(episodes) for name, episodes in self._played.items() if episodes}

    def forget(self) -> None:
        """Drop the episodes of the latest evaluation."""
        self._played = {}

    def store(self, run: Path) -> None:
        """Write every agent's episodes, and the trained agent's replays, the worst first."""
        if not self._played.get(AGENT):
            return
        played = {name: list(map(_stored, episodes)) for name, episodes in self._played.items()}
        replays = [_stored(episode) | episode.replay for episode in self._played[AGENT] if episode.replay]
        write_episodes(run, played, sorted(replays, key=itemgetter("episode_return")))

    def close(self) -> None:
        """Close the env. Its next use opens another."""
        env = self._env
        self._env = None
        if env is not None:
            with keeping_random_state(self._experiment.env.id):
                try_to_close(self._experiment.env.id, env.close, self._closing_seconds)
