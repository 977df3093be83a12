"""PPO's runners with a teacher, whose action they add to each row that the student has sampled.

That is the data of Ross, Gordon and Bagnell (2011), "A Reduction of Imitation Learning and Structured Prediction to
No-Regret Online Learning", with no row kept beyond its batch. A trained network labels a whole rollout at once. Any
other teacher is code, which `agents.teachers` asks before each step.
"""

import sys
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from ray.rllib.core.columns import Columns
from torch import Tensor

from runsleuth.agents.stored_module import stored_module
from runsleuth.agents.teachers import TaughtEnv, TaughtVectorEnv, TeacherConfig
from runsleuth.agents.trained import TrainedAgent
from runsleuth.envs.actions import ActionAdapter
from runsleuth.envs.critic_only import CRITIC_ONLY, ObservationSplit
from runsleuth.envs.layers import vector_layers_of
from runsleuth.envs.spaces import MASK, Description, describe
from runsleuth.envs.subprocess_vector import SubprocessVectorEnv
from runsleuth.envs.vector import AdaptedVectorEnv, LoopedEnvs, VectorEnv
from runsleuth.errors import WorkError
from runsleuth.models.base import CACHED_ROWS, PolicyModule, columns_of
from runsleuth.models.imitation import TEACHER_ACTIONS, TEACHER_WEIGHTS, are_legal, imitation_loss
from runsleuth.runners.array_runner import ArrayEnvRunner
from runsleuth.runners.base import BaseRunner, runner_options
from runsleuth.runners.fragments import Transitions
from runsleuth.runners.tensor_runner import TensorEnvRunner

Array = NDArray[Any]
TEACHER_KEY = "teacher"  # in a runner's metrics, and before the names of its columns in a run's results
MOSTLY_ILLEGAL = 0.5


class _TeacherNetwork:
    """A trained network, with its own normaliser and its own memory of each env's episode."""

    def __init__(self, teacher: TeacherConfig, observation: Description, envs: int, device: torch.device) -> None:
        with torch.random.fork_rng(devices=[]):  # Its initial weights must not shift the student's random draws.
            self._module = stored_module(TrainedAgent(teacher["description"], teacher["weights"], {})).to(device)
        hidden = {*teacher["description"].get(CRITIC_ONLY, ())} & {*observation.get("keys", ())}
        self._entries = ObservationSplit.of(observation, hidden).policy_entries
        self._adapter = ActionAdapter(teacher["description"]["action"])
        initial_state = self._module.initial_state
        self._state = None if initial_state is None else initial_state.expand(envs, -1)

    def actions(self, observations: Tensor, masks: Tensor | None, steps: Transitions) -> Array:
        """Return its greedy actions in the env's space. All but `steps` are [steps * envs, ...]."""
        module = self._module
        observations = columns_of(observations.flatten(1), self._entries)
        size = CACHED_ROWS if self._state is None else len(self._state)
        outputs = []
        for step, first in enumerate(range(0, len(observations), size)):
            rows = slice(first, first + size)
            inputs, _, state = module.run(observations[rows], None if masks is None else masks[rows], self._state)
            outputs.append(inputs)
            if state is not None and module.initial_state is not None:
                self._state = state.where((steps.live[step] & ~steps.ended[step])[:, None], module.initial_state)
        return np.asarray(self._adapter.greedy_for_envs(torch.cat(outputs).numpy(force=True)))


class TaughtRunner(BaseRunner):
    """Reads `teacher` in its config. List it before the runner that it extends."""

    module: PolicyModule
    _is_dismissed = False
    _has_warned = False
    _weight = 0.0

    @cached_property
    def _teacher(self) -> TeacherConfig:
        teacher: TeacherConfig = self.config.teacher  # type: ignore[attr-defined]
        return teacher

    @property
    def _asks_code(self) -> bool:
        return not self._is_dismissed and (self._teacher["graph"] is not None or not self._teacher["weights"])

    def reach(self, env_steps: float) -> None:
        """Take the teacher's weight after so many steps of the run. Once that stays at 0, dismiss the teacher."""
        steps, weights = np.transpose(self._teacher["weight"])
        self._weight = float(np.interp(env_steps, steps, weights))
        if not (self._weight or weights[steps > env_steps].any()):
            had_wrappers, self._is_dismissed = self._asks_code, True
            if had_wrappers:
                self.stop()  # The next sample opens envs without them.

    def single_envs(self, wrap: Any = None, list_infos: bool = False) -> VectorEnv:
        """Give each single env its own teacher, if that is code."""
        return super().single_envs(partial(TaughtEnv, teacher=self._teacher) if self._asks_code else wrap, list_infos)

    def make_envs(self) -> VectorEnv:
        """Return new envs, which ask a teacher that is code."""
        envs = super().make_envs()
        self._network: _TeacherNetwork | None = None
        is_native = not isinstance(envs.unwrapped, LoopedEnvs | SubprocessVectorEnv)
        return TaughtVectorEnv(envs, self._teacher) if is_native and self._asks_code else envs

    def _actions_in_env(self, observations: Tensor, masks: Tensor | None, steps: Transitions, live: Array) -> Array:
        """Return the teacher's action for each step that `live`, [steps, envs], marks: [live steps, ...].

        Any earlier answers are those of a rollout that was interrupted.
        """
        if not self._asks_code:
            space = self.module.observation_description
            self._network = self._network or _TeacherNetwork(self._teacher, space, self.num_envs, observations.device)
            return self._network.actions(observations, masks, steps)[live.ravel()]
        for layer in vector_layers_of(self.env):
            if isinstance(layer, TaughtVectorEnv):
                return layer.take_teacher_actions()[-len(live) :][live]
        taken = self.env.unwrapped.call("take_teacher_actions")
        by_env = [actions[len(actions) - count :] for actions, count in zip(taken, live.sum(axis=0), strict=True)]
        _, their_steps = live.T.nonzero()
        return np.concatenate(by_env)[their_steps.argsort(kind="stable")]

    def _labels(self, observations: Tensor, masks: Tensor | None, steps: Transitions) -> Tensor:
        """Return the teacher's actions as the student's network would give them, [steps * envs, ...]."""
        live = steps.live.numpy(force=True)
        given = self._actions_in_env(observations, masks, steps, live)
        space = next(each for each in vector_layers_of(self.env) if isinstance(each, AdaptedVectorEnv)).env
        adapter = ActionAdapter(
            runner_options(self.config)["actions"] or describe(space.single_action_space, actions=True)
        )
        chosen = adapter.for_network(given)
        is_wrong = ~np.isfinite(given) if self.module.is_gaussian else chosen < 0
        if is_wrong.any():
            action = given[is_wrong.nonzero()[0][0]]
            raise WorkError(
                f'the teacher "{self._teacher["agent"]}" chose {action}, which is not in {space.single_action_space}'
            )
        labels = np.zeros((live.size, *chosen.shape[1:]), chosen.dtype)
        labels[live.ravel()] = chosen
        return torch.from_numpy(labels).to(observations.device)

    def teacher_columns(
        self, observations: Tensor, masks: Tensor | None, inputs: Tensor, steps: Transitions
    ) -> dict[str, Tensor]:
        """Return the columns that the imitation loss reads, and report that loss before the update.

        Args:
            observations: [steps * envs, ...].
            masks: [steps * envs, logits].
            inputs: [steps * envs, input width], of the student's action distributions.
        """
        metrics = {"weight": self._weight, "loss": np.nan, "illegal_fraction": np.nan}
        columns = {}
        if not self._is_dismissed:
            actions = self._labels(observations, masks, steps)
            live = steps.live.flatten()
            taught = live if masks is None else live & are_legal(actions, masks, self.module.counts)
            columns = {TEACHER_ACTIONS: actions, TEACHER_WEIGHTS: taught * self._weight}
            metrics["loss"] = imitation_loss(inputs, actions, self.module.counts)[taught].mean().item()
            metrics["illegal_fraction"] = (1 - taught.sum() / live.sum()).item()
        if metrics["illegal_fraction"] > MOSTLY_ILLEGAL and not self._has_warned:
            self._has_warned = True
            share = metrics["illegal_fraction"]
            print(
                f"warning: the mask forbids {share:.0%} of the teacher's actions, which teach nothing", file=sys.stderr
            )
        self.metrics.log_dict(metrics, key=TEACHER_KEY, window=1)
        return columns


class TaughtArrayRunner(TaughtRunner, ArrayEnvRunner):
    """The array runner, with a teacher."""

    def sample_share(self, count: int, env_steps: float = 0) -> object:
        """Return this runner's share of the batch that follows `env_steps` steps of the run."""
        self.reach(env_steps)
        return super().sample_share(count)

    def added_columns(self, columns: dict[str, Array], inputs: Tensor, steps: Transitions) -> dict[str, Array]:
        """Return the teacher's columns."""
        observations, masks = (
            torch.from_numpy(columns[name][: len(inputs)]) if name in columns else None for name in (Columns.OBS, MASK)
        )
        assert observations is not None
        taught = self.teacher_columns(observations, masks, inputs, steps)
        return {name: column.numpy() for name, column in taught.items()}


class TaughtTensorRunner(TaughtRunner, TensorEnvRunner):
    """The tensor runner, with a teacher. Its learner calls `teacher_columns`."""
