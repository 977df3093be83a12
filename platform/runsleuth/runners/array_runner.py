"""An env runner that steps a vector env and returns arrays, with no Python object for each step or episode.

Under next-step autoreset, the step after an episode's end only resets its env. It is not "live": it is never trained
on or counted. Under same-step autoreset every step is live, and truncated episodes leave their last observations apart.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from ray.rllib.core.columns import Columns
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from runsleuth.callbacks.state import runner_state
from runsleuth.callbacks.tally import ArrayTally
from runsleuth.envs.numpy_views import observation_of_env
from runsleuth.envs.spaces import MASK, has_legal_choices
from runsleuth.envs.steps import empty_mask_error
from runsleuth.envs.subprocess_vector import SubprocessVectorEnv
from runsleuth.envs.vector import AdaptedVectorEnv, VectorEnv
from runsleuth.envs.vector_contract import FINAL_OBSERVATIONS, resets_on_same_step
from runsleuth.models.base import STATE, PolicyModule
from runsleuth.models.statistics import Moments
from runsleuth.runners import nonfinite
from runsleuth.runners.acting import ActionSample, ObservationBatch, sample_actions
from runsleuth.runners.base import ACTION_STREAM, TRAINING_ENV_STREAM, BaseRunner, RunnerConfig, runner_options
from runsleuth.runners.fragments import STARTS, TargetEstimator, Transitions, sequence_order
from runsleuth.runners.numpy_actor import NumpyActor
from runsleuth.runners.transport import Table, TableRefs, put_table

Array = NDArray[Any]


class ArrayRunnerConfig(RunnerConfig, Protocol):
    """The settings that the array runner reads, in addition to `RunnerConfig`."""

    gamma: float
    lambda_: float
    num_learners: int

    def get_rollout_fragment_length(self, worker_index: int = 0) -> int:
        """Return the number of steps for each env when `sample` is not given a size."""


@dataclass(frozen=True)
class Fragment:
    """One runner's samples for one update."""

    columns: Table | TableRefs  # the finite rows, flat over steps and envs
    return_moments: Moments | None  # of the discounted returns, if rewards are normalised


def merged_moments(fragments: Sequence[Fragment]) -> dict[str, Moments]:
    """Return what the runners have measured, by the name of the normaliser that is to take it."""
    measured = [fragment.return_moments for fragment in fragments]
    moments = [each for each in measured if each and each.count]  # A policy's agents may all have been absent.
    return {"return_moments": functools.reduce(Moments.merged, moments)} if moments else {}


class Truncations(NamedTuple):
    """The episodes that one step of a same-step env has truncated."""

    step: int
    envs: Array  # [episodes], their indices
    final: ObservationBatch  # [episodes, ...], their last observations
    state: torch.Tensor | None  # [episodes, state width], the recurrent state with which to read those


@dataclass
class Rollout:
    """A rollout as it is collected. Each field is a list over time, whose arrays are [envs, ...]."""

    # These describe the state before each step and after the last, so they are one entry longer than the rest.
    observations: list[Array] = field(default_factory=list)
    masks: list[Array] = field(default_factory=list)  # empty if the env has no action mask
    nonfinite: list[Array] = field(default_factory=list)  # true where a NaN or infinity was replaced by 0
    live: list[Array] = field(default_factory=list)  # false where the coming step only resets the env

    states: list[torch.Tensor] = field(default_factory=list)  # recurrent states before each step, if any
    distribution_inputs: list[Array] = field(default_factory=list)
    value_features: list[Array] = field(default_factory=list)
    actions: list[Array] = field(default_factory=list)
    rewards: list[Array] = field(default_factory=list)
    terminated: list[Array] = field(default_factory=list)
    ended: list[Array] = field(default_factory=list)
    infos: list[dict[str, Any]] = field(default_factory=list)
    truncations: list[Truncations] = field(default_factory=list)  # only for the steps that have any

    def touches_nonfinite(self) -> Array:
        """Say of each step whether the observation before it, or the one that it led to, was not finite."""
        nonfinite = np.array(self.nonfinite)
        led_to = nonfinite[1:].copy()
        for cut in self.truncations:
            led_to[cut.step, cut.envs] = cut.final.nonfinite
        touches: Array = nonfinite[:-1] | led_to  # [steps, envs]
        return touches


class RolloutRecorder:
    """Samples one module's actions for `num_envs` rows a step, records the rollout, and turns it into a fragment."""

    config: ArrayRunnerConfig
    metrics: MetricsLogger
    module: PolicyModule
    num_envs: int

    def _begin(self, rng: np.random.Generator) -> None:
        """Forget any unfinished episodes."""
        self._rng = rng
        self._state: torch.Tensor | None = None  # recurrent, [envs, state width]. None means the initial state.
        self._observation: Any = None  # The first reset is deferred, so that a curriculum can set its phase first.
        self._live = np.ones(self.num_envs, bool)
        self._estimator = TargetEstimator(self.config, self.num_envs)

    def _reset_state(self, where: Array) -> None:
        """Give the initial recurrent state, if there is one, to the envs that `where`, [envs], marks."""
        if self._state is not None and self.module.initial_state is not None:
            self._state = self.module.initial_state.where(torch.from_numpy(where)[:, None], self._state)

    def _record_observation(self, rollout: Rollout) -> None:
        """Append the current observation to `rollout`, with its mask and flags."""
        self._observation_batch = ObservationBatch.of(self._observation)
        if self._observation_batch.mask is not None:
            counts = self.module.counts or [self.module.input_width]
            if not (has_legal_choices(self._observation_batch.mask, counts) | ~self._live).all():
                raise empty_mask_error(self.config.env)
            rollout.masks.append(self._observation_batch.mask)
        rollout.observations.append(self._observation_batch.observations)
        rollout.nonfinite.append(self._observation_batch.nonfinite)
        rollout.live.append(self._live)

    def _act(self, rollout: Rollout) -> Array:
        """Sample actions for the current observation, append them to `rollout`, and return them as [envs, ...]."""
        if self._state is None and self.module.initial_state is not None:
            self._state = self.module.initial_state.expand(self.num_envs, -1)
        sample = self._sample_actions(rollout, self._observation_batch, slice(None))
        self._record_actions(rollout, sample)
        return rollout.actions[-1]

    def _sample_actions(self, rollout: Rollout, batch: ObservationBatch, group: slice) -> ActionSample:
        """Sample actions for a group of the envs, whose observations are `batch`."""
        if not rollout.actions:  # The weights may have changed since the last rollout.
            self._numpy_actor = NumpyActor.of(self.module, self.num_envs)
        if self._numpy_actor is None:
            return sample_actions(self.module, batch, None if self._state is None else self._state[group], self._rng)
        return self._numpy_actor.sample(batch, group, self._rng)

    def _record_actions(self, rollout: Rollout, sample: ActionSample) -> None:
        """Append the actions for the current observation, and advance the recurrent state."""
        rollout.distribution_inputs.append(sample.inputs)
        rollout.value_features.append(sample.value_features)
        rollout.actions.append(sample.actions)
        if sample.next_state is not None:
            assert self._state is not None
            rollout.states.append(self._state)
            self._state = sample.next_state
            # An episode's last observation still needs the episode's state for its value, which resets a step later.
            self._reset_state(~self._live)

    def added_columns(self, columns: dict[str, Array], inputs: torch.Tensor, steps: Transitions) -> dict[str, Array]:
        """Return a subclass's further columns. These and the distributions' `inputs` are [steps * envs, ...]."""
        return {}

    def _fragment(self, rollout: Rollout, rewards: Array, live: Array, wanted: int) -> Fragment:
        """Compute advantages and value targets, and return the first `wanted` live rows, minus any that are not finite.

        `rewards` is [steps, envs] and `live` is [steps + 1, envs].
        """
        spoilt = torch.from_numpy(np.array(rollout.nonfinite))
        last_features = self._observation_batch.forward(self.module, self._state).value_features.numpy()
        values = self.module.values_in_parts(torch.from_numpy(np.concatenate([*rollout.value_features, last_features])))
        values = values.view(live.shape).masked_fill(spoilt, torch.nan)
        next_values = values[1:].clone()
        for cut in rollout.truncations:
            final_values = self.module.values_in_parts(cut.final.forward(self.module, cut.state).value_features)
            next_values[cut.step, cut.envs] = final_values.masked_fill(torch.from_numpy(cut.final.nonfinite), torch.nan)
        steps = Transitions(
            rewards=torch.from_numpy(rewards),
            live=torch.from_numpy(live[:-1]),
            terminated=torch.from_numpy(np.array(rollout.terminated)),
            ended=torch.from_numpy(np.array(rollout.ended)),
            values=values[:-1],
            next_values=next_values,
        )
        inputs = torch.from_numpy(np.concatenate(rollout.distribution_inputs))
        actions = torch.from_numpy(np.concatenate(rollout.actions))
        targets = self._estimator.estimate(self.module, steps, inputs, actions)
        columns = {Columns.OBS: np.concatenate(rollout.observations)}
        columns |= {name: column.numpy() for name, column in targets.columns.items()}
        if rollout.masks:
            columns[MASK] = np.concatenate(rollout.masks)
        columns |= self.added_columns(columns, inputs, steps)

        used = steps.live & (steps.live.flatten().cumsum(dim=0) <= wanted).view_as(steps.live)
        touched = torch.from_numpy(rollout.touches_nonfinite())
        nonfinite.report_fates(self.metrics, used, targets.finite, steps.rewards, touched)
        kept = used & targets.finite
        if not rollout.states:
            rows = np.flatnonzero(kept.numpy())
            return Fragment({name: column[rows] for name, column in columns.items()}, targets.return_moments)
        columns[STATE] = torch.cat(rollout.states).numpy()
        order, starts = sequence_order(kept, steps.ended, self.module.model_config["max_seq_len"])
        sequences = {name: column[order.numpy()] for name, column in columns.items()}
        return Fragment(sequences | {STARTS: starts.numpy()}, targets.return_moments)


class ArrayEnvRunner(RolloutRecorder, BaseRunner):
    """Replaces the stock runner's sampling with array operations. No episode callback fires."""

    config: ArrayRunnerConfig
    module: PolicyModule

    def make_envs(self) -> VectorEnv:
        """Return a new vector env that takes the network's actions."""
        return AdaptedVectorEnv(self.make_unadapted_envs(), runner_options(self.config)["actions"])

    def make_unadapted_envs(self) -> VectorEnv:
        """Return the env's native vector form if it has one, or else single envs that are stepped in turn."""
        return self.native_envs() or self.single_envs()

    def make_env(self) -> None:
        """Open new envs, and discard the unfinished episodes of the old ones."""
        super().make_env()
        self._begin(np.random.default_rng(self.seed_for(ACTION_STREAM)))
        self._tally = ArrayTally(self.num_envs)
        self._same_step = resets_on_same_step(self.env)

    def make_module(self) -> None:
        """Build the module, with any dropout off and any batch statistics fixed."""
        super().make_module()
        self.module.eval()

    @torch.no_grad()
    def sample(self, *, num_timesteps: int | None = None, **kwargs: Any) -> Fragment:  # type: ignore[override]
        """Return a fragment of `num_timesteps` rows, minus any that are not finite."""
        wanted = num_timesteps or self.config.get_rollout_fragment_length(self.worker_index or 0) * self.num_envs
        rollout = self.watched(lambda: self._collect(wanted))
        live, rewards = self._report_rollout(rollout)
        return self._fragment(rollout, rewards=rewards, live=live, wanted=wanted)

    def _report_rollout(self, rollout: Rollout) -> tuple[Array, Array]:
        """Report the rollout's steps and finished episodes.

        Return `live`, [steps + 1, envs], and the rewards, [steps, envs].
        """
        live = np.array(rollout.live)
        rewards = np.array(rollout.rewards, np.float64)
        phase = runner_state(self).phase_index
        totals = self._tally.add(
            rewards, live=live[:-1], ended=np.array(rollout.ended), infos=rollout.infos, phase=phase
        )
        self.report(totals, env_steps=int(live[:-1].sum()))
        return live, rewards

    def sample_share(self, count: int) -> object:
        """Return this runner's share of a batch, which is a `Fragment` of `count` rows."""
        fragment = self.sample(num_timesteps=count)
        return replace(fragment, columns=self.for_learners(cast(Table, fragment.columns)))

    def for_learners(self, table: Table) -> Table | TableRefs:
        """Prepare rows for sending. From a remote runner to remote learners they go through the object store."""
        learners = self.config.num_learners
        return put_table(table, learners) if learners and self.worker_index else table

    def _collect(self, wanted: int) -> Rollout:
        """Step all the envs until at least `wanted` live steps have been taken."""
        if self._observation is None:
            self._observation, _ = self.env.reset(seed=self.seed_for(TRAINING_ENV_STREAM))
        rollout = Rollout()
        self._record_observation(rollout)
        if isinstance(self.env.unwrapped, SubprocessVectorEnv):
            self._step_in_groups(self.env.unwrapped, rollout, wanted)
            return rollout
        while wanted > 0:
            wanted -= int(np.count_nonzero(self._live))
            self._record_step(rollout, self.env.step(self._act(rollout)))
        return rollout

    def _step_in_groups(self, envs: SubprocessVectorEnv, rollout: Rollout, wanted: int) -> None:
        """Take the same steps as a plain loop, but compute one group's actions while the other groups are stepping.

        This is the double buffering of Petrenko et al. (2020), "Sample Factory".
        """
        to_envs = cast(AdaptedVectorEnv, self.env).for_envs
        with envs.exchanging():
            envs.send_actions(slice(None), to_envs(self._act(rollout)))
            while wanted > 0:
                wanted -= int(np.count_nonzero(self._live))
                samples = []
                for group in envs.groups:
                    observations = envs.await_observations(group)
                    if wanted > 0:
                        samples.append(self._sample_actions(rollout, ObservationBatch.of(observations), group))
                        envs.send_actions(group, to_envs(samples[-1].actions))
                self._record_step(rollout, envs.latest_step())
                if samples:
                    self._record_actions(rollout, ActionSample.joined(samples))

    def _record_step(self, rollout: Rollout, stepped: Any) -> None:
        """Append what a vector env's `step` has returned."""
        self._observation, rewards, terminated, truncated, info = stepped
        ended = terminated | truncated
        if self._same_step:
            self._record_truncations(rollout, np.flatnonzero(ended & ~terminated), info.pop(FINAL_OBSERVATIONS))
            self._reset_state(ended)
        else:
            self._live = ~ended
        rollout.ended.append(ended)
        rollout.rewards.append(rewards)
        rollout.terminated.append(terminated)
        rollout.infos.append(info)
        self._record_observation(rollout)

    def _record_truncations(self, rollout: Rollout, envs: Array, final: Any) -> None:
        """Keep the rows of `final`, [all envs, ...], of the envs with these indices."""
        if len(envs):
            batch = ObservationBatch.of(observation_of_env(self.env.single_observation_space, final, envs))
            state = None if self._state is None else self._state[envs]
            rollout.truncations.append(Truncations(len(rollout.rewards), envs, batch, state))
