"""Scores a run in progress on its evaluation env, and at the end beside the baselines."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

from runsleuth.agents.baselines import baselines_of, make_baseline
from runsleuth.agents.batch_evaluation import can_play_side_by_side
from runsleuth.agents.evaluation import Episode, Scores, mean_scores, play, scores_inside_wrappers
from runsleuth.agents.policy import Policy
from runsleuth.agents.trained import TrainedAgent
from runsleuth.envs.adapter import Interface
from runsleuth.envs.hangs import CLOSING_SECONDS, try_to_close, watching_env
from runsleuth.envs.held_out import make_held_out_env
from runsleuth.envs.layout import images_in
from runsleuth.envs.metering import metered
from runsleuth.envs.offer import Agent
from runsleuth.envs.parallel_view import is_multi_agent
from runsleuth.envs.parts import NamedPart
from runsleuth.envs.policy_groups import with_one_reward
from runsleuth.envs.random_state import keeping_random_state
from runsleuth.envs.resolver import Env
from runsleuth.envs.rewards import RewardKeys
from runsleuth.models.architecture import has_user_network
from runsleuth.runs.episodes import Played, write_episodes
from runsleuth.runs.shared_wrappers import SHARED_POSITIONS, scored_positions
from runsleuth.schema.data_source import AGENT, EvaluationBase
from runsleuth.schema.experiment import Experiment


def evaluation_wrappers(experiment: Experiment) -> list[NamedPart]:
    """Return the wrappers through which an experiment's agent plays its evaluation."""
    wrappers = experiment.evaluation.wrappers
    return experiment.env.named_wrappers if wrappers is None else [wrapper.named() for wrapper in wrappers]


def make_evaluation_env(experiment: Experiment, base: EvaluationBase = None, env_index: int = 0) -> Env:
    """Make the env on which an experiment is evaluated. In a sweep, `base` takes the place of `env.config`."""
    settings = dict(experiment.env.config if base is None else base)
    stack = evaluation_wrappers(experiment)
    positions = scored_positions(stack, settings)
    settings.pop(SHARED_POSITIONS, None)
    unscored = [wrapper for index, wrapper in enumerate(stack) if index not in positions]
    wrappers = metered([stack[index] for index in positions], unscored)
    env = make_held_out_env(experiment.env.id, settings, experiment.evaluation.env, env_index, wrappers)
    keys = experiment.env.reward_components
    return with_one_reward(env, experiment.policies, RewardKeys(components=keys, weights={}) if keys else None)


def _stored(episode: Episode) -> Played:
    return {"episode_return": episode.scores["episode_return"]} | episode.facts


class EnvEvaluator:
    """The `Evaluator` for an env.

    Each agent plays on an env that is newly made, since the `reset` of a used one may go on with its last game.
    """

    def __init__(self, experiment: Experiment, base: EvaluationBase, env_index: int) -> None:
        self._experiment = experiment
        self._base = base
        self._env_index = env_index
        self._env: Env | None = None
        self._closing_seconds: float = CLOSING_SECONDS
        self._played: dict[str, list[Episode]] = {}
        self._scores: dict[str, Scores] = {}

    @contextmanager
    def _using_env(self) -> Iterator[Env]:
        env_id = self._experiment.env.id
        hang_seconds = self._experiment.workers.hang_seconds
        self._closing_seconds = CLOSING_SECONDS  # If the block fails, the env gets only this long to close.
        with keeping_random_state(env_id), watching_env(env_id, hang_seconds):
            if self._env is None:
                self._env = make_evaluation_env(self._experiment, self._base, self._env_index)
            yield self._env
        self._closing_seconds = hang_seconds  # A healthy env may have much to write, such as a video.

    def open(self) -> None:
        """Forget the latest evaluation, and make the env unless it is open."""
        self._played = {}
        self._scores = {}
        with self._using_env():
            pass

    def play_agent(self, module: Any, interface: Interface) -> None:
        """Evaluate the module. An interrupted evaluation has no score, as it would be biased to short episodes."""
        from runsleuth.agents.live import ModuleAgent  # Checking a file must not wait for torch.

        with self._using_env() as env:
            agent: Agent
            if is_multi_agent(env):
                agent = TrainedAgent(interface, module.get_state(), source={}).agent(env)
            elif can_play_side_by_side(env) or has_user_network(interface) or images_in(interface["observation"]):
                agent = ModuleAgent(module, interface)
            else:  # On one small observation, numpy takes a fraction of torch's time.
                agent = Policy(interface, module.get_state())
            played = list(play(agent, env, self._experiment.evaluation.episodes))
            self._record_scores(AGENT, played, env)
        self.close()

    def play_baselines(self) -> None:
        """Play as many episodes with each baseline as the agent has played."""
        with self._using_env() as env:
            names = list(baselines_of(env))
        for name in names:
            with self._using_env() as env:
                self._record_scores(name, list(play(make_baseline(name, env), env, len(self._played[AGENT]))), env)
            self.close()

    def _record_scores(self, agent: str, played: list[Episode], env: Env) -> None:
        self._scores[agent] = mean_scores(played) | scores_inside_wrappers(env, len(played))
        self._played[agent] = played

    def scores(self) -> dict[str, Scores]:
        """Return the mean scores of each agent that has played all its episodes."""
        return self._scores

    def store(self, run: Path) -> None:
        """Write every agent's episodes, and the trained agent's replays, the worst first."""
        if not self._played.get(AGENT):
            return
        played = {name: list(map(_stored, episodes)) for name, episodes in self._played.items()}
        replays = [_stored(episode) | episode.replay for episode in self._played[AGENT] if episode.replay]
        replays = [replay for replay in replays if math.isfinite(replay["episode_return"])]
        write_episodes(run, played, sorted(replays, key=itemgetter("episode_return")))

    def close(self) -> None:
        """Close the env. Its next use opens another."""
        env = self._env
        self._env = None
        if env is not None:
            with keeping_random_state(self._experiment.env.id):
                try_to_close(self._experiment.env.id, env.close, self._closing_seconds)
