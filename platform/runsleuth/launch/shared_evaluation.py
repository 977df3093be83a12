"""Sets up one evaluation for several agents, so that all play the same episodes of the same env."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from runsleuth.agents.baselines import baselines_of, untrained_agent
from runsleuth.agents.evaluation import AgentEpisodes, play_all
from runsleuth.agents.exported import ranks_slates
from runsleuth.agents.trained import open_stored
from runsleuth.envs.offer import Agent, offer_of
from runsleuth.envs.resolver import Env
from runsleuth.envs.wrappers import blaming_layer
from runsleuth.errors import InputError, WorkError
from runsleuth.experiment.env_evaluator import evaluation_wrappers, make_evaluation_env
from runsleuth.launch.evaluation import (
    choose_split,
    episode_limit,
    evaluation_experiment,
    refuse_two_splits,
)
from runsleuth.launch.stored_module import AgentBuilder
from runsleuth.runs.shared_wrappers import SHARED_POSITIONS, Stack, scored_positions, shared_positions
from runsleuth.schema.experiment import Experiment


def _scored_wrappers(experiment: Experiment) -> Stack:
    stack = evaluation_wrappers(experiment)
    return [stack[index] for index in scored_positions(stack, experiment.env.config)]


def _differing_settings(experiments: Collection[Experiment]) -> list[str]:
    """Return the names of the env's settings in which the experiments' evaluations differ."""
    settings = [experiment.env.config | experiment.evaluation.env for experiment in experiments]
    names = {name for each in settings for name in each} - {SHARED_POSITIONS}
    return sorted(name for name in names if any(each.get(name) != settings[0].get(name) for each in settings))


class SharedEvaluation:
    """Plays several agents on one env: that of the first trained agent, or else `default_env`.

    Each trained agent keeps its own wrappers, since its network needs their observations. Only the wrappers that all
    agents share may change the rewards or end an episode.

    Attributes:
        experiment: holds the shared env.
        split: the split by name, or nothing if the env has none.
        episodes: how many each agent plays. None stands for every fixed case, or the default number.
    """

    def __init__(
        self,
        names: Sequence[str],
        split: str | None,
        episodes: int | None,
        seed: int,
        overrides: Sequence[str],
        *,
        default_env: str,
        reserved_names: Collection[str],
        checkpoint: str | None = None,
    ) -> None:
        refuse_two_splits(split, overrides)
        self.seed = seed
        self._asked_split = split
        self._trained = open_stored(names, reserved_names, checkpoint)
        self._experiments = {}
        for name, trained in self._trained.items():
            if ranks_slates(trained.description):
                raise InputError(f"{name} ranks logged slates and plays no episodes, so evaluate it by itself")
            self._experiments[name] = evaluation_experiment(name, trained, overrides)
        first = next(iter(self._trained), None)
        if first is None:
            self.experiment = evaluation_experiment("evaluation", None, overrides, default_env)
        else:
            self.experiment = self._experiments[first]
        for name, experiment in self._experiments.items():
            if experiment.env.id != self.experiment.env.id:
                envs = f'{first} plays "{self.experiment.env.id}", and {name} "{experiment.env.id}"'
                raise InputError(f"agents can be compared only on one env, but {envs}. Choose one by --set env.id=ID.")
        if differing := ", ".join(_differing_settings(self._experiments.values())):
            print(
                f"warning: the agents differ in env.config ({differing}). All play on that of {first}.", file=sys.stderr
            )
        with make_evaluation_env(self.experiment) as env:
            self.split = choose_split(env, self.experiment, split)
            self.episodes = episodes or episode_limit(env, self.experiment, self._trained[first] if first else None)
            # The user's agents are made now, so that a broken one is refused before any time is spent on playing.
            baselines = baselines_of(env, seed)
            others = [name for name in names if name not in self._trained and name not in baselines]
            self._users_agents = {name: untrained_agent(name, env) for name in others}

    @property
    def has_unshared_wrappers(self) -> bool:
        """Whether the agents' wrappers differ, so that some of them are left out of the scores."""
        stacks = list(map(_scored_wrappers, self._experiments.values()))
        return any(stack != stacks[0] for stack in stacks)

    @contextmanager
    def open_env(self, name: str | None = None) -> Iterator[Env]:
        """Make the shared env, on its split, with the wrappers of the agent that is named."""
        experiment = self._with_wrappers_of(name)
        with make_evaluation_env(experiment) as env:
            choose_split(env, experiment, self._asked_split)
            yield env

    def play(self, name: str) -> AgentEpisodes:
        """Play one agent through the evaluation."""
        with self.open_env(name) as env:
            agent = self._agent(name, env)
            try:
                with blaming_layer("fails"):
                    return AgentEpisodes(play_all(agent, env, self.episodes, self.seed), offer_of(env).groups)
            except WorkError as error:
                raise WorkError(f"while {name} played, {error}") from error

    def _agent(self, name: str, env: Env) -> Agent:
        if name in self._trained:
            return AgentBuilder(self._trained[name]).agent(env)
        if name in self._users_agents:
            return self._users_agents[name]
        return untrained_agent(name, env, self.seed)  # A baseline looks at the env that it plays.

    def _with_wrappers_of(self, name: str | None) -> Experiment:
        """Return the shared experiment with a trained agent's wrappers and policies. Any other gets the first's."""
        experiment = self._experiments.get(name or "", self.experiment)
        others = list(map(_scored_wrappers, self._experiments.values()))
        scored = scored_positions(evaluation_wrappers(experiment), experiment.env.config)
        positions = [scored[index] for index in shared_positions(_scored_wrappers(experiment), others)]
        env = experiment.env.model_copy(update={"config": self.experiment.env.config | {SHARED_POSITIONS: positions}})
        evaluation = self.experiment.evaluation.model_copy(update={"wrappers": experiment.evaluation.wrappers})
        return self.experiment.model_copy(
            update={"env": env, "evaluation": evaluation, "policies": experiment.policies}
        )
