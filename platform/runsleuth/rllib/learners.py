"""PPO has two learners: RLlib's own with the clip, and a lean one for the array path.

See Schulman et al. (2017), "Proximal Policy Optimization Algorithms".
"""

import math
from collections.abc import Iterator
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

from runsleuth.nn.distributions import mean_deviation
from runsleuth.nn.memory import Sequences, shuffled_sequences
from runsleuth.nn.objectives import Moments, standardized
from runsleuth.nn.ppo import PPO_LOSS_NAMES, PPOCoefficients, PPOLosses, ppo_losses, ratio_figures
from runsleuth.rllib.array_runner import STARTS
from runsleuth.rllib.learner_base import Batch, module_inputs
from runsleuth.rllib.module_base import SEQUENCES, STATE, PolicyModule, RunningMoments
from runsleuth.rllib.stock_figures import StockFigures

SCHEDULED = ("clip_param", "vf_clip_range", "entropy_coeff", "log_barrier_coeff")  # the settings that may be schedules


class PPOLearnerConfig(Protocol):
    """Lists the settings that these learners read."""

    train_batch_size_per_learner: int
    minibatch_size: int
    num_epochs: int
    num_learners: int
    clip_param: LearningRateOrSchedule
    target_kl: float | None
    standardize_advantages: str
    vf_clip_range: LearningRateOrSchedule | None
    vf_clip_param: float
    vf_loss_coeff: float
    entropy_coeff: LearningRateOrSchedule
    log_barrier_coeff: LearningRateOrSchedule
    grad_clip: float | None
    weight_decay: float
    adam_epsilon: float


class ClippedPPOLearner(StockFigures, PPOTorchLearner):
    """This is RLlib's PPO learner, with the adjoint clip and weight decay."""

    config: PPOLearnerConfig  # type: ignore[assignment]

    @property
    def weight_decay(self) -> float:
        """Return the config's weight decay."""
        return self.config.weight_decay

    @property
    def adam_epsilon(self) -> float:
        """Return the config's epsilon."""
        return self.config.adam_epsilon


class ArrayPPOLearner(ClippedPPOLearner):
    """Runs PPO's epochs on plain arrays, which come with their advantages and value targets."""

    def build(self) -> None:
        """Build the learner and the schedules of its coefficients."""
        super().build()
        # These keep their values on the host. RLlib's own would have to be read back from the device.
        settings = {name: getattr(self.config, name) for name in SCHEDULED}
        self._schedules = {
            name: Scheduler(fixed_value_or_schedule=value) for name, value in settings.items() if value is not None
        }
        self._read_schedules()

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        """Move the schedules on to the present count of env steps."""
        super().after_gradient_based_update(timesteps=timesteps)
        for schedule in self._schedules.values():
            schedule.update(timesteps.get(NUM_ENV_STEPS_SAMPLED_LIFETIME, 0))
        self._read_schedules()

    def _read_schedules(self) -> None:
        present = {name: float(schedule.get_current_value()) for name, schedule in self._schedules.items()}
        self._coefficients = PPOCoefficients(
            ratio_clip=present["clip_param"],
            value_clip=self.config.vf_clip_param,
            value=self.config.vf_loss_coeff,
            entropy=present["entropy_coeff"],
            log_barrier=present["log_barrier_coeff"],
            value_range=present.get("vf_clip_range"),
        )

    def update(  # type: ignore[override]
        self, *, training_data: TrainingData, timesteps: dict[str, Any], moments: dict[str, Moments], **kwargs: Any
    ) -> dict[str, Any]:
        """Train on one batch. `moments` are the whole batch's, by the name of the normaliser that they feed."""
        batch = self.begin_arrays(training_data, timesteps)
        starts = batch.pop(STARTS).cpu() if STARTS in batch else None  # Sequences are laid out on the host.
        epochs = []
        for _ in range(self.config.num_epochs):
            epochs.append(self._epoch(batch, starts))
            if self._has_moved_too_far(epochs[-1]["approx_kl"]):
                break

        # The normalisers move only now. The update must see observations scaled as the policy that sampled them did.
        for name, batch_moments in moments.items():
            normalizer = cast(RunningMoments, self.network.get_submodule(name))
            normalizer.update(batch_moments)
        self.report({"epochs": len(epochs), "clip_param": self._coefficients.ratio_clip})
        means = {name: torch.stack([epoch[name] for epoch in epochs]).mean() for name in epochs[0]}
        return self.end_arrays(means, timesteps)

    def _has_moved_too_far(self, approx_kl: Tensor) -> bool:
        """Compare an epoch's KL with `target_kl`. This waits for the device, and so is asked only once an epoch."""
        if self.config.target_kl is None:
            return False
        if self.config.num_learners > 1:  # All learners must stop together.
            approx_kl = approx_kl / self.config.num_learners
            torch.distributed.all_reduce(approx_kl)
        return approx_kl.item() > self.config.target_kl

    def _epoch(self, batch: Batch, starts: Tensor | None) -> dict[str, Tensor]:
        """Pass over the batch once, and return the epoch's figures, which stay on the device."""
        optimizer = self.get_optimizer()
        parameters = optimizer.param_groups[0]["params"]
        steps: list[PPOLosses] = []
        norms = []
        for minibatch, sequences in self._minibatches(batch, starts):
            optimizer.zero_grad()
            steps.append(self.losses(minibatch, sequences))
            steps[-1].total.backward()
            if self.config.grad_clip:
                norms.append(torch.nn.utils.clip_grad_norm_(parameters, self.config.grad_clip, foreach=True))
            elif not norms:  # Where no clip needs the norm, one minibatch of each epoch stands for the rest.
                norms.append(self.gradient_norm())
            optimizer.step()

        means = torch.stack([step.means for step in steps]).mean(dim=0)
        figures = dict(zip(PPO_LOSS_NAMES, means, strict=True))
        figures |= ratio_figures(torch.cat([step.log_ratios for step in steps]), self._coefficients.ratio_clip)
        figures["grad_norm"] = torch.stack(norms).mean()
        if cast(PolicyModule, self.network).is_gaussian:
            figures["action_std"] = mean_deviation(steps[-1].inputs)
        return figures

    def _minibatches(self, batch: Batch, starts: Tensor | None) -> Iterator[tuple[Batch, Sequences | None]]:
        """Yield shuffled rows. With memory they are shuffled as sequences, each with the state at its first row."""
        # This is counted from the settings and not from the rows, so that all learners take the same number of steps.
        count = math.ceil(self.config.train_batch_size_per_learner / self.config.minibatch_size)
        if starts is None:
            shuffled = torch.randperm(len(batch[Columns.ACTIONS]), device=self.device)
            for rows in shuffled.tensor_split(count):
                yield {name: column.index_select(0, rows) for name, column in batch.items()}, None
            return
        for rows, begins in shuffled_sequences(starts, count):
            all_rows = rows.to(self.device)
            first_rows = rows[begins].to(self.device)
            minibatch = {
                name: column.index_select(0, first_rows if name == STATE else all_rows)
                for name, column in batch.items()
            }
            yield minibatch, Sequences.beginning_at(begins).to(self.device)

    def losses(self, batch: Batch, sequences: Sequences | None = None) -> PPOLosses:
        """Return a minibatch's losses. With memory, its `STATE` has one row for each of the sequences."""
        arguments = module_inputs(batch)
        if sequences is not None:
            arguments |= {Columns.STATE_IN: {STATE: batch[STATE]}, SEQUENCES: sequences}
        if self.config.standardize_advantages == "minibatch" and len(batch[Columns.ADVANTAGES]) > 1:
            batch = batch | {Columns.ADVANTAGES: standardized(batch[Columns.ADVANTAGES])}
        outputs = self.module[DEFAULT_MODULE_ID].forward_train(arguments)
        inputs = self.clip_action_adjoints(outputs[Columns.ACTION_DIST_INPUTS])
        counts = cast(PolicyModule, self.network).counts
        return ppo_losses(inputs, outputs[Columns.VF_PREDS], batch, self._coefficients, counts)
