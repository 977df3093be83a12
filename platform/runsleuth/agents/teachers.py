"""Asks a teacher that is code what it would do in each state of an env that the student steps.

Each wrapper keeps the answers until the runner takes them. It may run in an env's subprocess, and needs no torch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import gymnasium
import numpy as np
from gymnasium.vector import VectorWrapper
from numpy.typing import NDArray

from runsleuth.agents.baselines import RandomAgent, imported_agent, recorder_around, untrained_agent
from runsleuth.agents.batch_evaluation import copies_of
from runsleuth.agents.onnx.policy import GraphPolicy
from runsleuth.envs.arrays import numpy_copy
from runsleuth.envs.layers import vector_layers_of
from runsleuth.envs.masks import MaskedVectorEnv, OfferedMask, mask_size
from runsleuth.envs.numpy_views import observation_of_env
from runsleuth.envs.offer import OFFER_METHOD, Agent, reset_agent
from runsleuth.envs.resolver import Env
from runsleuth.envs.spaces import MASK, OBSERVATIONS, is_masked, with_mask
from runsleuth.envs.vector_contract import CheckedVectorEnv, VectorEnv, resets_on_same_step
from runsleuth.envs.vector_only import NetworkVectorEnv
from runsleuth.errors import WorkError, one_line
from runsleuth.runs.episodes import RANDOM

Array = NDArray[Any]


class TeacherConfig(TypedDict):
    """What a runner knows of its teacher. It is plain data, and holds nothing of the experiment that trained one."""

    agent: str
    weight: list[list[float]]  # the [env steps, weight] points between which it is interpolated
    description: dict[str, Any]  # This and the next two are a trained agent's, and otherwise empty.
    weights: dict[str, Any]
    graph: bytes | None


@contextmanager
def _naming_failures(teacher: TeacherConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        problem = error if isinstance(error, WorkError) else one_line(error)
        raise WorkError(f'the teacher "{teacher["agent"]}" failed: {problem}') from error


def _as_actions(given: Any, *shape: int) -> Array:
    """Return a copy of what a teacher has answered, in this shape."""
    actions = np.array(numpy_copy(given))
    if actions.dtype.kind not in "biuf" or actions.size != np.prod(shape):
        raise WorkError(f"its action must be {list(shape) or 'one'} number{'s' * bool(shape)}, not {given!r:.80}")
    return actions.astype(np.float64).reshape(shape)


class TaughtEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Goes around a `NetworkView`, and shows its own teacher the episodes as an evaluation would."""

    def __init__(self, view: Env, teacher: TeacherConfig) -> None:
        super().__init__(view)
        assert isinstance(view, gymnasium.Wrapper)
        env = view.env
        self._teacher = teacher
        graph = teacher["graph"]
        self._agent = GraphPolicy(teacher["description"], graph) if graph else untrained_agent(teacher["agent"], env)
        self._recorder = recorder_around(env, view)
        adds_mask = getattr(self._agent, "takes_action_mask", False) and not is_masked(env.observation_space)
        self._mask = OfferedMask(env) if adds_mask else None
        self._actions: list[Array] = []

    def reset(self, **options: Any) -> Any:
        """Reset the env, and then the teacher."""
        started = self.env.reset(**options)
        with _naming_failures(self._teacher):
            reset_agent(self._agent)
        return started

    def step(self, action: Any) -> Any:
        """Ask the teacher, and then take the student's action."""
        assert self._recorder
        observation = self._recorder.latest
        if self._mask:
            observation = self._mask.joined(observation, self.env.get_wrapper_attr("whole_info"))
        with _naming_failures(self._teacher):
            self._actions.append(_as_actions(self._agent.act(observation), *self.action_space.shape or ()))
        return self.env.step(action)

    def take_teacher_actions(self) -> Array:
        """Return the teacher's actions since the last call, [steps, *the space's shape]."""
        actions, self._actions = self._actions, []
        return np.reshape(actions, (-1, *(self.action_space.shape or ())))


def _acts_in_batches(agent: object) -> bool:
    """Say whether one agent can serve all the copies. One with a memory needs a `reset` for each."""
    return hasattr(agent, "act_batch") and not hasattr(agent, "reset")


def vector_teacher(name: str, envs: VectorEnv) -> Agent | None:
    """Return the teacher for a native vector env, or None for a baseline that only the single env can give."""
    if ":" in name:
        return imported_agent(name)
    offering = [layer for layer in vector_layers_of(envs) if hasattr(layer, OFFER_METHOD)]
    baseline = getattr(offering[0], OFFER_METHOD)().baselines.get(name) if offering else None
    if baseline is None and name == RANDOM:
        return RandomAgent(_own_layer(envs).single_action_space, seed=0)
    return baseline if _acts_in_batches(baseline) else None  # Its `act` may read the state of the first copy.


def _own_layer(envs: VectorEnv) -> Any:
    """Return the layer that has the env's own spaces."""
    return envs.unwrapped.env if isinstance(envs.unwrapped, CheckedVectorEnv) else envs.unwrapped


class TaughtVectorEnv(VectorWrapper):
    """Goes around a runner's native vector env. The teacher is given numpy arrays, though the env may use tensors."""

    def __init__(self, envs: VectorEnv, teacher: TeacherConfig) -> None:
        super().__init__(envs)
        self._teacher = teacher
        self._actions: list[Array] = []
        self._action_shape = (self.num_envs, *_own_layer(envs).single_action_space.shape)
        self._has_joined_masks = any(isinstance(layer, MaskedVectorEnv) for layer in vector_layers_of(envs))

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the envs, and make the teacher."""
        teacher = self._teacher
        graph = teacher["graph"]
        agent = GraphPolicy(teacher["description"], graph) if graph else vector_teacher(teacher["agent"], self.env)
        assert agent is not None
        self._agents = [agent] if _acts_in_batches(agent) else copies_of(agent, self.num_envs)
        self._begins = np.ones(self.num_envs, bool)
        self._resets_next = ~self._begins
        self._observations, info = self.env.reset(seed=seed, options=options)
        return self._observations, info

    def _seen(self) -> tuple[gymnasium.Space[Any], Any]:
        """Return one env's observation space, and a copy of all their observations, as the teacher takes them."""
        own = _own_layer(self.env)
        space = own.single_observation_space
        observations = self._observations
        if isinstance(self.unwrapped, NetworkVectorEnv):  # It has flattened them.
            unflattened = self.unwrapped.own_observations
            observations = observations | {OBSERVATIONS: unflattened} if self._has_joined_masks else unflattened
        observations = numpy_copy(observations)
        size = mask_size(own.single_action_space)
        if not (size and getattr(self._agents[0], "takes_action_mask", False)) or is_masked(space):
            return space, observations[OBSERVATIONS] if self._has_joined_masks else observations
        if not self._has_joined_masks:
            observations = {MASK: np.ones((self.num_envs, size), bool), OBSERVATIONS: observations}
        return with_mask(space, size), observations

    def _ask(self) -> Array:
        space, observations = self._seen()
        if _acts_in_batches(self._agents[0]):
            return _as_actions(self._agents[0].act_batch(observations), *self._action_shape)  # type: ignore[attr-defined]
        actions = np.zeros(self._action_shape)
        for env in np.flatnonzero(~self._resets_next):
            if self._begins[env]:
                reset_agent(self._agents[env])
            action = self._agents[env].act(observation_of_env(space, observations, env))
            actions[env] = _as_actions(action, *self._action_shape[1:])
        return actions

    def step(self, actions: Any) -> Any:
        """Ask the teacher, and then take the student's actions."""
        with _naming_failures(self._teacher):
            self._actions.append(self._ask())
        self._observations, _, terminated, truncated, _ = stepped = self.env.step(actions)
        ended = numpy_copy(terminated | truncated)
        if resets_on_same_step(self):
            self._begins = ended
        else:
            self._begins, self._resets_next = self._resets_next, ended
        return stepped

    def take_teacher_actions(self) -> Array:
        """Return the teacher's actions since the last call, [steps, envs, *the space's shape]."""
        actions, self._actions = self._actions, []
        return np.array(actions)
