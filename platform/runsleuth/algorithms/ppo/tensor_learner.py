"""PPO's learner for a tensor env. It samples its own batch, which never leaves its device."""

import math
from functools import partial
from typing import Any, cast

import torch
from ray.rllib.core.columns import Columns
from torch import Tensor

from runsleuth.algorithms.ppo.learner import ArrayPPOLearner
from runsleuth.envs.spaces import MASK
from runsleuth.learners.base import Batch
from runsleuth.learners.tensor_env import TensorEnvLearner
from runsleuth.models.base import STATE, PolicyModule
from runsleuth.runners import nonfinite
from runsleuth.runners.acting import ActionSample, sample_from
from runsleuth.runners.fragments import STARTS, TargetEstimator, Transitions, sequence_order
from runsleuth.runners.teaching import TaughtRunner
from runsleuth.runners.tensor_runner import Observed, TensorRollout


class _SamplingPolicy:
    """Draws actions for one rollout, and keeps the module's outputs. Each list is over time, of [envs, ...]."""

    def __init__(self, module: PolicyModule, state: Tensor | None) -> None:
        self._module = module
        self.state = state  # [envs, state width], after the latest step
        self.samples: list[ActionSample] = []
        self.states: list[Tensor] = []  # before each step, if the module is recurrent

    def __call__(self, observed: Observed) -> Tensor:
        module = self._module
        if self.state is not None:
            assert module.initial_state is not None
            self.state = self.state.where(~observed.is_first[:, None], module.initial_state)
            self.states.append(self.state)
        draw = partial(torch.randn if module.is_gaussian else torch.rand, device=observed.observations.device)
        sample = sample_from(module, module.run(observed.observations, observed.mask, self.state), draw)
        self.samples.append(sample)
        self.state = sample.next_state
        return cast(Tensor, sample.actions)


class TensorPPOLearner(TensorEnvLearner, ArrayPPOLearner):
    """Makes the same update as `ArrayPPOLearner`, on rows that it has sampled itself."""

    def build(self) -> None:
        """Build the learner, and what it carries from one rollout to the next."""
        super().build()
        envs = self.config.num_envs_per_env_runner
        self._estimator = TargetEstimator(self.config, envs, self.device)
        initial_state = cast(PolicyModule, self.network).initial_state
        self._state = None if initial_state is None else initial_state.expand(envs, -1)

    @torch.no_grad()
    def sample(self) -> None:
        """Take enough steps of every env to fill a batch, and compute its targets."""
        module = cast(PolicyModule, self.network).eval()  # with any dropout off and any batch statistics fixed
        policy = _SamplingPolicy(module, self._state)
        steps = math.ceil(self.config.train_batch_size_per_learner / self.config.num_envs_per_env_runner)
        rollout = self.env_runner.collect(policy, steps)
        self._state = policy.state

        sampled = ActionSample.joined(policy.samples)
        transitions = _transitions(module, sampled, rollout)
        columns, finite, return_moments = self._estimator.estimate(module, transitions, sampled.inputs, sampled.actions)
        module.train()
        columns[Columns.OBS] = rollout.observations.flatten(0, 1)
        if rollout.masks is not None:
            columns[MASK] = rollout.masks.flatten(0, 1)
        if isinstance(self.env_runner, TaughtRunner):
            columns |= self.env_runner.teacher_columns(
                columns[Columns.OBS], columns.get(MASK), sampled.inputs, transitions
            )
        kept_rows = nonfinite.report_fates(
            self.env_runner.metrics, rollout.live, finite, rollout.rewards, rollout.nonfinite | rollout.next_nonfinite
        )
        kept = rollout.live & finite
        if policy.states:
            rows, starts = sequence_order(kept.cpu(), rollout.ended.cpu(), module.model_config["max_seq_len"])
            self._batch = _selected(columns | {STATE: torch.cat(policy.states)}, rows.to(self.device))
            self._batch[STARTS] = starts
        else:
            self._batch = _filled(columns, kept.flatten(), kept_rows, self.config.train_batch_size_per_learner)
        self._moments = {} if return_moments is None else {"return_moments": return_moments}

    def learn(self, timesteps: dict[str, Any]) -> dict[str, Any]:
        """Run PPO's epochs on the latest sample."""
        moments = {name: self.pooled(local) for name, local in self._moments.items()}
        return self.train_on(self._batch, timesteps, moments)


def _transitions(module: PolicyModule, sampled: ActionSample, rollout: TensorRollout) -> Transitions:
    """Add the value of each step's observation, and of what it led to. `sampled` is [steps * envs, ...]."""
    values = module.values_in_parts(sampled.value_features).view_as(rollout.live)
    leads_elsewhere = rollout.ended & ~rollout.terminated  # than to the observation of the next row
    leads_elsewhere[-1] = True
    rows = leads_elsewhere.nonzero(as_tuple=True)
    masks = None if rollout.masks is None else rollout.masks[rows]  # No value depends on its mask.
    states = None if sampled.next_state is None else sampled.next_state.unflatten(0, values.shape)[rows]
    next_values = values.roll(-1, dims=0)
    next_values[rows] = module.values_from(module.run(rollout.next_observations[rows], masks, states).value_features)
    return Transitions(
        rewards=rollout.rewards,
        live=rollout.live,
        terminated=rollout.terminated,
        ended=rollout.ended,
        values=values.masked_fill(rollout.nonfinite, math.nan),
        next_values=next_values.masked_fill(rollout.next_nonfinite, math.nan),
    )


def _selected(columns: Batch, rows: Tensor) -> Batch:
    return {name: column.index_select(0, rows) for name, column in columns.items()}


def _filled(columns: Batch, kept: Tensor, kept_rows: int, size: int) -> Batch:
    """Return `size` of the rows that `kept`, [rows], marks. If there are too few, some are taken twice, at random.

    A batch of a fixed size lets every update replay the same CUDA graph.
    """
    if kept_rows == len(kept) == size:
        return columns
    kept_first = torch.rand(len(kept), device=kept.device).masked_fill(~kept, 2).argsort()
    places = torch.arange(size if kept_rows else 0, device=kept.device) % max(kept_rows, 1)
    return _selected(columns, kept_first[places])
