"""Behaviour cloning's learner."""

from typing import Any, Protocol, cast

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.training_data import TrainingData
from torch import Tensor

from runsleuth.envs.spaces import MASK
from runsleuth.learners.base import ArrayOnlyLearner, Batch, module_inputs
from runsleuth.models.base import PolicyModule, RunningMoments
from runsleuth.models.distributions import logits_per_choice, mean_deviation
from runsleuth.models.imitation import imitation_loss
from runsleuth.models.statistics import Moments
from runsleuth.runners.transport import Table


class CloningLearnerConfig(Protocol):
    """The settings that the learner reads."""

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
        optimizer = self.get_optimizer()
        losses = []
        for parts in zip(
            *(rows.tensor_split(self.config.updates_per_iteration) for rows in batch.values()), strict=True
        ):
            minibatch = dict(zip(batch, parts, strict=True))
            outputs = self.module[DEFAULT_MODULE_ID].forward_train(module_inputs(minibatch))
            inputs = self.clip_action_adjoints(outputs[Columns.ACTION_DIST_INPUTS])
            loss = imitation_loss(inputs, minibatch[Columns.ACTIONS], module.counts).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        metrics = {"imitation_loss": torch.stack(losses).mean(), "grad_norm": self.gradient_norm()}
        if module.is_gaussian:
            metrics["action_std"] = mean_deviation(inputs)
        if held_out:
            metrics |= self._held_out_metrics(self.on_device(held_out))
        return self.end_arrays(metrics, timesteps)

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
