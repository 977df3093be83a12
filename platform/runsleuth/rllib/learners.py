"""PPO has two learners: RLlib's own with the clip, and a lean one for the array path.

See Schulman et al. (2017), "Proximal Policy Optimization Algorithms".
"""

import math
from typing import Any, Protocol, cast

import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.rllib.utils.schedules.scheduler import Scheduler
from ray.rllib.utils.typing import LearningRateOrSchedule
from torch import Tensor

from runsleuth.nn.objectives import PPO_LOSS_NAMES, Moments, PPOCoefficients, ppo_losses
from runsleuth.rllib.learner_base import Batch, OwnLearner, module_inputs
from runsleuth.rllib.module import ActorCritic, RunningMoments


class PPOLearnerConfig(Protocol):
    """Lists the settings that these learners read."""

    train_batch_size_per_learner: int
    minibatch_size: int
    num_epochs: int
    clip_param: float
    vf_clip_param: float
    vf_loss_coeff: float
    entropy_coeff: LearningRateOrSchedule
    log_barrier_coeff: LearningRateOrSchedule
    grad_clip: float | None
    weight_decay: float


class ClippedPPOLearner(OwnLearner, PPOTorchLearner):
    """This is RLlib's PPO learner, with the adjoint clip and weight decay."""

    config: PPOLearnerConfig  # type: ignore[assignment]

    @property
    def weight_decay(self) -> float:
        """Return the config's weight decay."""
        return self.config.weight_decay


class ArrayPPOLearner(ClippedPPOLearner):
    """Runs PPO's epochs on plain arrays, which come with their advantages and value targets."""

    def build(self) -> None:
        """Build the learner and the schedules of its coefficients."""
        super().build()
        # These keep their values on the host. RLlib's own would have to be read back from the device.
        self._entropy_schedule = Scheduler(fixed_value_or_schedule=self.config.entropy_coeff)
        self._barrier_schedule = Scheduler(fixed_value_or_schedule=self.config.log_barrier_coeff)

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        """Move the schedules on to the present count of env steps."""
        super().after_gradient_based_update(timesteps=timesteps)
        env_steps = timesteps.get(NUM_ENV_STEPS_SAMPLED_LIFETIME, 0)
        self._entropy_schedule.update(env_steps)
        self._barrier_schedule.update(env_steps)

    def update(  # type: ignore[override]
        self, *, training_data: TrainingData, timesteps: dict[str, Any], moments: dict[str, Moments], **kwargs: Any
    ) -> dict[str, Any]:
        """Train on one batch. `moments` are the whole batch's, by the name of the normaliser that they feed."""
        batch = self.begin_arrays(training_data, timesteps)
        # This is counted from the settings and not from the rows, so that all learners take the same number of steps.
        minibatches = math.ceil(self.config.train_batch_size_per_learner / self.config.minibatch_size)
        losses = []
        for _ in range(self.config.num_epochs):
            shuffled = torch.randperm(len(batch[Columns.ACTIONS]), device=self.device)
            for rows in shuffled.tensor_split(minibatches):
                minibatch = {name: column.index_select(0, rows) for name, column in batch.items()}
                losses.append(self._step(minibatch))

        # The normalisers move only now. The update must see observations scaled as the policy that sampled them did.
        for name, batch_moments in moments.items():
            normalizer = cast(RunningMoments, self.network.get_submodule(name))
            normalizer.update(batch_moments)
        mean_losses = torch.stack(losses).mean(dim=0)
        return self.end_arrays(dict(zip(PPO_LOSS_NAMES, mean_losses, strict=True)), timesteps)

    def losses(self, batch: Batch) -> Tensor:
        """Return a minibatch's means that `PPO_LOSS_NAMES` names. The first is the total loss."""
        outputs = self.module[DEFAULT_MODULE_ID].forward_train(module_inputs(batch))
        inputs = self.clip_action_adjoints(outputs[Columns.ACTION_DIST_INPUTS])
        values = cast(ActorCritic, self.network).compute_values(batch, outputs[Columns.EMBEDDINGS])
        coefficients = PPOCoefficients(
            ratio_clip=self.config.clip_param,
            value_clip=self.config.vf_clip_param,
            value=self.config.vf_loss_coeff,
            entropy=float(self._entropy_schedule.get_current_value()),
            log_barrier=float(self._barrier_schedule.get_current_value()),
        )
        return ppo_losses(inputs, values, batch, coefficients)

    def _step(self, minibatch: Batch) -> Tensor:
        """Take one optimizer step, and return its losses."""
        optimizer = self.get_optimizer()
        optimizer.zero_grad()
        losses = self.losses(minibatch)
        losses[0].backward()
        if self.config.grad_clip:
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], self.config.grad_clip, foreach=True)
        optimizer.step()
        return losses.detach()
