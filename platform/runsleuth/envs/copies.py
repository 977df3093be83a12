"""Builds the single envs of a vector env, each wrapped to give the observations that the network reads."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from runsleuth.envs.adapter import SpaceAdapter, describe_spaces
from runsleuth.envs.parts import NamedPart
from runsleuth.envs.policy_groups import Patterns, PolicyGroups, with_one_reward, with_state
from runsleuth.envs.resolver import Env, make_env
from runsleuth.envs.rewards import RewardKeys, set_reward_weights
from runsleuth.envs.spaces import OBSERVATIONS, is_masked
from runsleuth.envs.steps import PlainSteps
from runsleuth.envs.tasks import TASK_KEY, TaskDrawer, TaskMix
from runsleuth.errors import InputError

SHARING_ADVICE = (
    "If two copies cannot be open at once, as with a port, let its constructor take env_index, "
    "or set workers.envs_per_runner to 1"
)
OUTCOMES = "outcomes"  # in a policy's rows: [agents, 3], whose columns are these:
ACTS, REWARD, TERMINATED = range(3)


class NetworkView(PlainSteps):
    """A `PlainSteps` wrapper that also converts observations for the network, and draws each episode's task."""

    def __init__(self, env: Env, adds_mask: bool = False) -> None:
        super().__init__(env, adds_mask)
        self._observations = SpaceAdapter(describe_spaces(self.observation_space, env.action_space)).observations
        self.observation_space = self._observations.space
        self._drawer = TaskDrawer(lambda **settings: env.get_wrapper_attr("set_phase")(**settings))

    def set_task_mix(self, mix: TaskMix) -> None:
        """Draw the task of each later episode from this mix."""
        self._drawer.mix = mix

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env, on a new task if it has a mix of them."""
        self._drawer.draw(seed)
        if self._drawer.reward_weights:
            set_reward_weights(self.env, self._drawer.reward_weights)
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Step the env. An episode's last info names its task."""
        stepped = super().step(action)
        if self._drawer.task is not None and (stepped[2] or stepped[3]):
            stepped[4][TASK_KEY] = self._drawer.task
        return stepped

    def shown(self, observation: Any) -> Any:
        """Return the observation as the network reads it."""
        return self._observations.for_network(observation)


class AgentRows(NetworkView):
    """The view of a PettingZoo env. Its observation has, for each policy, arrays with a row for each possible agent.

    They are the network's observations, any masks, and the `OUTCOMES`: whether the agent acts next, its latest reward,
    and whether it has nothing to bootstrap from.
    """

    env: PolicyGroups

    def __init__(self, env: PolicyGroups) -> None:
        super().__init__(env)
        self._adapters = {name: SpaceAdapter(each).observations for name, each in env.policy_interfaces().items()}
        self._spaces: dict[str, dict[str, Any]] = {}
        for name, adapter in self._adapters.items():
            row: Any = adapter.space if is_masked(adapter.space) else {OBSERVATIONS: adapter.space}
            row = {**row, OUTCOMES: spaces.Box(-np.inf, np.inf, (3,), np.float64)}
            self._spaces[name] = {key: batch_space(part, len(env.groups[name])) for key, part in row.items()}
        self.observation_space = spaces.Dict({name: spaces.Dict(parts) for name, parts in self._spaces.items()})

    def _for_network(self, policy: str, agent: Any, own: Any, state: Any) -> Any:
        space = self.env.view.observation_space[agent]
        try:
            return self._adapters[policy].for_network(own if state is None else with_state(own, state, space))
        except InputError as error:
            raise InputError(f'the observation of "{agent}" does not fit its space: {error}') from error

    def shown(self, observation: Any) -> Any:
        """Return each policy's rows. Those of an agent that is absent are zeros."""
        view = self.env.view
        present = view.final_observations | observation
        state = view.state() if present and view.state_space is not None else None
        shown = {}
        for name, agents in self.env.groups.items():
            rows = shown[name] = {key: np.zeros(part.shape, part.dtype) for key, part in self._spaces[name].items()}
            for row, agent in enumerate(agents):
                rows[OUTCOMES][row] = agent in observation, self.env.rewards.get(agent, 0), agent not in present
                if agent in present:
                    seen = self._for_network(name, agent, present[agent], state)
                    for key, values in seen.items() if isinstance(seen, dict) else [(OBSERVATIONS, seen)]:
                        rows[key][row] = values
        return shown


def network_view(env: Env, adds_mask: bool = False) -> NetworkView:
    """Return the view of an env that `with_one_reward` has returned."""
    return AgentRows(env) if isinstance(env, PolicyGroups) else NetworkView(env, adds_mask)


@dataclass(frozen=True)
class EnvFactory:
    """Says how to make each copy of an env, in this process or in another."""

    env_id: str
    settings: Mapping[str, Any]
    wrappers: Sequence[NamedPart] = ()
    # A runner's own wrapper, which goes outermost. An env's process imports it, so it must not need Ray or torch.
    wrap: Callable[[Env], Env] | None = None
    adds_mask: bool = False  # whether the network takes the mask that the env offers beside its observation
    reward: RewardKeys | None = None
    policies: Patterns | None = None

    def make(self, env_index: int, earlier_copies: int = 0) -> Env:
        """Make one copy. `earlier_copies` are already open, which an error mentions as a likely cause."""
        with ExitStack() as close_on_failure:
            try:
                env = close_on_failure.enter_context(make_env(self.env_id, self.settings, env_index, self.wrappers))
            except InputError as error:
                if not earlier_copies:
                    raise
                raise InputError(f"{error}. That was its copy number {earlier_copies + 1}. {SHARING_ADVICE}") from error
            view = network_view(with_one_reward(env, self.policies, self.reward), self.adds_mask)
            outermost = self.wrap(view) if self.wrap else view
            close_on_failure.pop_all()
        return outermost
