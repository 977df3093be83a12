"""PPO's learners: RLlib's own with the clip, and a lean one for the array path."""

import math
from typing import Any

import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.rllib.utils.schedules.scheduler import Scheduler
from torch import Tensor

from runsleuth.agents.spaces import MASK, OBSERVATIONS
from runsleuth.objectives import PPO_LOSS_NAMES, Moments, PPOCoefficients, ppo_losses
from runsleuth.rllib.learner_base import OwnLearner


def module_inputs(batch: dict[str, Tensor]) -> dict[str, Any]:
    return {Columns.OBS: {OBSERVATIONS: batch[Columns.OBS], MASK: batch[MASK]} if MASK in batch else batch[Columns.OBS]}


class ClippedPPOLearner(OwnLearner, PPOTorchLearner):
    pass


class ArrayPPOLearner(ClippedPPOLearner):
    def build(self) -> None:
        super().build()
        # These keep their values on the host. RLlib's own would have to be read back from the device.
        self._entropy = Scheduler(fixed_value_or_schedule=self.config.entropy_coeff)
        self._barrier = Scheduler(fixed_value_or_schedule=self.config.log_barrier_coeff)

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        super().after_gradient_based_update(timesteps=timesteps)
        for schedule in (self._entropy, self._barrier):
            schedule.update(timesteps.get(NUM_ENV_STEPS_SAMPLED_LIFETIME, 0))

    def update(  # type: ignore[override]
        self, *, training_data: Any, timesteps: dict[str, Any], moments: dict[str, Moments], **kwargs: Any
    ) -> Any:
        """`moments` are the whole batch's, by the name of the normaliser that they feed."""
        batch = self.begin_arrays(training_data, timesteps)
        # Counted from the settings and not from the rows, so that all learners take the same number of steps.
        minibatches = math.ceil(self.config.train_batch_size_per_learner / self.config.minibatch_size)
        losses = [
            self._step({name: column.index_select(0, rows) for name, column in batch.items()})
            for _ in range(self.config.num_epochs)
            for rows in torch.randperm(len(batch[Columns.ACTIONS]), device=self.device).tensor_split(minibatches)
        ]
        # Only now: the update must see observations scaled as the policy that sampled them did.
        for name, new in moments.items():
            getattr(self.network, name).update(new)
        return self.end_arrays(dict(zip(PPO_LOSS_NAMES, torch.stack(losses).mean(dim=0), strict=True)), timesteps)

    def losses(self, batch: dict[str, Tensor]) -> Tensor:
        """The means named in `PPO_LOSS_NAMES`."""
        outputs = self.module[DEFAULT_MODULE_ID].forward_train(module_inputs(batch))
        inputs = self.clip_action_adjoints(outputs[Columns.ACTION_DIST_INPUTS])
        values = self.network.compute_values(batch, outputs[Columns.EMBEDDINGS])
        coefficients = PPOCoefficients(
            ratio_clip=self.config.clip_param,
            value_clip=self.config.vf_clip_param,
            value=self.config.vf_loss_coeff,
            entropy=float(self._entropy.get_current_value()),
            log_barrier=float(self._barrier.get_current_value()),
        )
        return ppo_losses(inputs, values, batch, coefficients)

    def _step(self, batch: dict[str, Tensor]) -> Tensor:
        optimizer = self.get_optimizer()
        optimizer.zero_grad()
        losses = self.losses(batch)
        losses[0].backward()
        if self.config.grad_clip:
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], self.config.grad_clip, foreach=True)
        optimizer.step()
        return losses.detach()
