"""Behaviour cloning's learner."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, cast

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.training_data import TrainingData
from torch import Tensor

from runsleuth.adjoint import clip_unpadded_rows
from runsleuth.algorithms.ppo.loss import PPOCoefficients
from runsleuth.algorithms.ppo.loss_gradients import categorical_adjoint, gaussian_adjoint
from runsleuth.arrays import Array, as_array, as_tensor
from runsleuth.envs.spaces import MASK
from runsleuth.learners.base import ArrayOnlyLearner, Batch, module_inputs
from runsleuth.learners.flat_adamw import FlatAdamW
from runsleuth.models.actor_critic import ActorCritic
from runsleuth.models.backprop import Backprop
from runsleuth.models.base import PolicyModule, RunningMoments
from runsleuth.models.distributions import logits_per_choice, masked, mean_deviation
from runsleuth.models.imitation import TEACHER_ACTIONS, TEACHER_WEIGHTS, imitation_loss
from runsleuth.models.statistics import Moments
from runsleuth.runners.transport import Table

NO_BONUS = PPOCoefficients(ratio_clip=0, value_clip=0, value=0, entropy=0)


class CloningLearnerConfig(Protocol):
    """The settings that the learner reads."""

    num_learners: int
    updates_per_iteration: int
    weight_decay: float


class CloningLearner(ArrayOnlyLearner):
    """Lowers the imitation loss of logged actions."""

    config: CloningLearnerConfig  # type: ignore[assignment]

    @property
    def weight_decay(self) -> float:
        """Return the config's weight decay."""
        return self.config.weight_decay

    def update(  # type: ignore[override]
        self, *, training_data: TrainingData, timesteps: dict[str, Any], held_out: Table | None, **kwargs: Any
    ) -> dict[str, Any]:
        """Take a step on each equal part of the rows, and then score the `held_out` ones."""
        batch = self.begin_arrays(training_data, timesteps)
        module = cast(PolicyModule, self.network)
        if module.observation_moments is not None:  # Any entries that only a critic sees are left for PPO to measure.
            seen, _ = module.flat(batch[Columns.OBS])
            RunningMoments.update(module.observation_moments, self.pooled(Moments.of(seen)))
        is_dense = type(module) is ActorCritic and module.is_dense
        inputs = self._train_dense(batch) if is_dense else self._train_with_autograd(batch)
        loss = imitation_loss(torch.cat(inputs), batch[Columns.ACTIONS], module.counts).mean()
        metrics = {"imitation_loss": loss, "grad_norm": self.gradient_norm()}
        if module.is_gaussian:
            metrics["action_std"] = mean_deviation(inputs[-1])
        if held_out:
            metrics |= self._held_out_metrics(self.on_device(held_out))
        return self.end_arrays(metrics, timesteps)

    def _minibatches(self, batch: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
        """Cut [rows, ...] columns into one equal part for each update."""
        parts = (rows.reshape(self.config.updates_per_iteration, -1, *rows.shape[1:]) for rows in batch.values())
        return (dict(zip(batch, columns, strict=True)) for columns in zip(*parts, strict=True))

    def _train_with_autograd(self, batch: Batch) -> list[Tensor]:
        """Take the steps. Return the distribution's inputs before each, [its rows, input width]."""
        optimizer, counts = self.get_optimizer(), cast(PolicyModule, self.network).counts
        inputs = []
        for minibatch in self._minibatches(batch):
            outputs = self.module[DEFAULT_MODULE_ID].forward_train(module_inputs(minibatch))[Columns.ACTION_DIST_INPUTS]
            optimizer.zero_grad()
            imitation_loss(self.clip_action_adjoints(outputs), minibatch[Columns.ACTIONS], counts).mean().backward()
            optimizer.step()
            inputs.append(outputs.detach())
        return inputs

    @torch.no_grad()
    @np.errstate(all="ignore")  # The clip deals with rows that overflow.
    def _train_dense(self, batch: Batch) -> list[Tensor]:
        """Do the same for the built-in dense policy, by hand. PPO's loss with a ratio of 0 is its teacher's term."""
        module = cast(ActorCritic, self.network)
        optimizer = FlatAdamW(cast(torch.optim.AdamW, self.get_optimizer()), learners=self.config.num_learners)
        features, actions = module.for_policy(module.encode(batch[Columns.OBS])), batch[Columns.ACTIONS]
        zeros = features.new_zeros(len(features))
        columns = batch | {Columns.OBS: features, Columns.ADVANTAGES: zeros, Columns.ACTION_LOGP: zeros + math.inf}
        columns |= {TEACHER_ACTIONS: actions, TEACHER_WEIGHTS: zeros + 1}
        rows = len(features) // self.config.updates_per_iteration
        passes = Backprop.of(module.policy, rows)
        inputs = []
        for minibatch in self._minibatches({name: as_array(column) for name, column in columns.items()}):
            [outputs] = passes.forward(as_tensor(minibatch[Columns.OBS]))
            if module.log_std is None:
                adjoint, _ = categorical_adjoint(as_array(outputs).T, minibatch, NO_BONUS, module.counts)
                inputs.append(masked(outputs, as_tensor(minibatch[MASK])) if MASK in minibatch else outputs.clone())
            else:
                log_std = as_array(module.log_std.data)[:, None]
                adjoint, _ = gaussian_adjoint(as_array(outputs).T, log_std, minibatch, NO_BONUS)
                inputs.append(torch.cat([outputs, module.log_std.expand_as(outputs)], dim=1))
            adjoints = clip_unpadded_rows(as_tensor(adjoint.T / rows), self.adjoint_limit, self.adjoint_stats, rows)
            if module.log_std is not None:
                adjoints, log_std_adjoints = adjoints.chunk(2, dim=1)
                torch.sum(log_std_adjoints, dim=0, out=module.log_std.grad)
            passes.backward(adjoints)
            optimizer.step()
        return inputs

    @torch.no_grad()
    def _held_out_metrics(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss, and how near the greedy actions are to the logged ones."""
        module = cast(PolicyModule, self.network).eval()
        inputs, actions = module.run(batch[Columns.OBS], batch.get(MASK)).inputs, batch[Columns.ACTIONS]
        module.train()
        metrics = {"held_out_loss": imitation_loss(inputs, actions, module.counts).mean()}
        if module.is_gaussian:
            return metrics | {"held_out_error": (inputs.chunk(2, dim=1)[0] - actions).square().mean().sqrt()}
        logits = logits_per_choice(inputs, module.counts) if module.counts else inputs
        return metrics | {"held_out_accuracy": (logits.argmax(dim=1) == actions.flatten()).float().mean()}
