"""PPO's two learners: RLlib's own with the adjoint clip, and a faster one that trains on plain arrays.

See Schulman et al. (2017), "Proximal Policy Optimization Algorithms".
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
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

from runsleuth.algorithms.ppo.fused_update import FusedPPO, StepSettings
from runsleuth.algorithms.ppo.loss import (
    EpochRecord,
    PPOCoefficients,
    PPOLosses,
    ppo_losses,
    ratio_metrics,
    update_metrics,
)
from runsleuth.algorithms.ppo.stock_metrics import StockMetricsLearner
from runsleuth.learners.base import Batch, module_inputs
from runsleuth.models.actor_critic import ActorCritic
from runsleuth.models.base import SEQUENCES, STATE, PolicyModule, RunningMoments
from runsleuth.models.distributions import mean_deviation
from runsleuth.models.recurrent import Sequences, shuffled_sequences
from runsleuth.models.statistics import Moments, standardized
from runsleuth.runners.fragments import STARTS
from runsleuth.runners.transport import Table, concatenated, fetch_tables

SCHEDULED = ("clip_param", "vf_clip_range", "entropy_coeff", "log_barrier_coeff")  # the settings that may be schedules
# A subclass that overrides one of these methods is trained by autograd, since the fused update would never call it.
METHODS_BYPASSED_BY_FUSION = ("losses", "clip_action_adjoints", "configure_optimizers_for_module", "add_optimizer")


class PPOLearnerConfig(Protocol):
    """The settings that these learners read."""

    train_batch_size_per_learner: int
    minibatch_size: int
    num_epochs: int
    num_learners: int
    num_envs_per_env_runner: int
    gamma: float
    lambda_: float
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


class StockPPOLearner(StockMetricsLearner, PPOTorchLearner):
    """RLlib's PPO learner, with the adjoint clip and weight decay."""

    config: PPOLearnerConfig  # type: ignore[assignment]

    @property
    def weight_decay(self) -> float:
        """Return the config's weight decay."""
        return self.config.weight_decay

    @property
    def adam_epsilon(self) -> float:
        """Return the config's epsilon."""
        return self.config.adam_epsilon


class ArrayPPOLearner(StockPPOLearner):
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
        self._fused = self._new_fused_update()

    def _new_fused_update(self) -> FusedPPO | None:
        """Return the fused update, or None unless the networks, the loss and the optimizer are the built-in ones."""
        network = self.network
        if type(network) is not ActorCritic or not network.is_dense:
            return None
        if any(getattr(type(self), name) is not getattr(ArrayPPOLearner, name) for name in METHODS_BYPASSED_BY_FUSION):
            return None
        optimizer = cast(torch.optim.AdamW, self.get_optimizer())
        return FusedPPO(network.policy, network.value, network.log_std, network.counts, optimizer, self.cuda_graphs)

    @property
    def is_fused(self) -> bool:
        """Say whether the next update is the fused one. It trains every weight, so none may have been frozen."""
        return self._fused is not None and all(weight.requires_grad for weight in self._fused.networks.parameters)

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        """Advance the schedules to the current number of env steps."""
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
        """Train on one batch. `moments` are the statistics that the runners measured, keyed by normaliser."""
        table = concatenated([_mark_first_row_as_start(piece) for piece in fetch_tables(training_data)])
        return self.train_on(self.on_device(table), timesteps, moments)

    def train_on(self, batch: Batch, timesteps: dict[str, Any], moments: dict[str, Moments]) -> dict[str, Any]:
        """Train on this learner's [rows, ...] columns, and then add `moments` to the normalisers that they name."""
        if not self.all_have(batch, min_rows=self._minibatch_count):
            return {}
        self.begin_tensors(len(batch[Columns.OBS]), timesteps)
        if cast(PolicyModule, self.network).observation_moments is not None:
            moments = moments | {"observation_moments": self.pooled(Moments.of(batch[Columns.OBS])).flattened()}
        batch, explained_variance = self._prepared(batch)
        epochs = []
        with self._fused_epochs(batch) if self.is_fused else self._autograd_epochs(batch) as run_epoch:
            for _ in range(self.config.num_epochs):
                epochs.append(run_epoch())
                if self._exceeds_target_kl(epochs[-1]):
                    break

        # Update the normalisers last. The epochs must see observations scaled as they were during sampling.
        for name, batch_moments in moments.items():
            normalizer = cast(RunningMoments, self.network.get_submodule(name))
            normalizer.update(batch_moments)
        self.report({"epochs": len(epochs), "clip_param": self._coefficients.ratio_clip})
        metrics = update_metrics(epochs, self._coefficients.ratio_clip)
        return self.end_arrays(metrics | {"explained_variance": explained_variance}, timesteps)

    def _prepared(self, batch: Batch) -> tuple[Batch, Tensor]:
        """Return the columns that the loss reads, and the explained variance of the value estimates, a scalar."""
        advantages = self.pooled(Moments.of(batch[Columns.ADVANTAGES]))  # Each is a value target minus an estimate.
        spread = self.pooled(Moments.of(batch[Columns.VALUE_TARGETS])).variance
        changed = {}
        if self.config.vf_clip_range is not None:
            changed[Columns.VF_PREDS] = batch[Columns.VALUE_TARGETS] - batch[Columns.ADVANTAGES]
        if self.config.standardize_advantages == "batch":
            changed[Columns.ADVANTAGES] = advantages.standardize(batch[Columns.ADVANTAGES])
        return batch | changed, (1 - advantages.variance / spread).where(spread > 0, math.nan)

    def _exceeds_target_kl(self, epoch: EpochRecord) -> bool:
        """Say whether an epoch's KL exceeds `target_kl`.

        This synchronises with the device, so it runs once an epoch.
        """
        if self.config.target_kl is None:
            return False
        approx_kl = ratio_metrics(epoch.log_ratios, self._coefficients.ratio_clip)["approx_kl"]
        if self.config.num_learners > 1:  # All learners must stop together.
            approx_kl = approx_kl / self.config.num_learners
            torch.distributed.all_reduce(approx_kl)
        return approx_kl.item() > self.config.target_kl

    @property
    def _minibatch_count(self) -> int:
        # This is counted from the settings and not from the rows, so that all learners take the same number of steps.
        return math.ceil(self.config.train_batch_size_per_learner / self.config.minibatch_size)

    @contextmanager
    def _fused_epochs(self, batch: Batch) -> Iterator[Callable[[], EpochRecord]]:
        """Yield a function that runs one epoch with the fused update."""
        assert self._fused is not None
        settings = StepSettings(
            coefficients=self._coefficients,
            adjoint_limit=self.adjoint_limit,
            adjoint_stats=self.adjoint_stats,
            standardizes=self.config.standardize_advantages == "minibatch",
            grad_clip=self.config.grad_clip,
            learners=self.config.num_learners,
        )
        features = cast(ActorCritic, self.network).encode(batch.pop(Columns.OBS))
        with self._fused.updating():
            yield partial(self._fused.epoch, features, batch, self._minibatch_count, settings)

    @contextmanager
    def _autograd_epochs(self, batch: Batch) -> Iterator[Callable[[], EpochRecord]]:
        """Yield a function that runs one epoch with autograd, for any network."""
        starts = batch.pop(STARTS).cpu() if STARTS in batch else None  # Sequences are laid out on the host.
        yield partial(self._autograd_epoch, batch, starts)

    def _autograd_epoch(self, batch: Batch, starts: Tensor | None) -> EpochRecord:
        """Run one epoch. `batch` has [rows, ...] columns, and `starts`, [rows], marks where sequences begin."""
        optimizer = self.get_optimizer()
        parameters = optimizer.param_groups[0]["params"]
        steps: list[PPOLosses] = []
        norms = []
        for minibatch, sequences in self._minibatches(batch, starts):
            optimizer.zero_grad()
            steps.append(self.losses(minibatch, sequences))
            steps[-1].total.backward()
            if self.config.grad_clip:
                norms.append(torch.nn.utils.clip_grad_norm_(parameters, self.config.grad_clip))
            elif not norms:  # Without gradient clipping, only the first minibatch's norm is measured.
                norms.append(self.gradient_norm())
            optimizer.step()

        return EpochRecord(
            means=torch.stack([step.means for step in steps]).mean(dim=0),
            log_ratios=torch.cat([step.log_ratios for step in steps]),
            gradient_norms=torch.stack(norms),
            action_std=mean_deviation(steps[-1].inputs) if cast(PolicyModule, self.network).is_gaussian else None,
        )

    def _minibatches(self, batch: Batch, starts: Tensor | None) -> Iterator[tuple[Batch, Sequences | None]]:
        """Yield shuffled minibatches of the [rows, ...] columns.

        For a recurrent module, `starts`, [rows], marks where sequences begin. Whole sequences are then shuffled, and
        each comes with the state at its first row.
        """
        count = self._minibatch_count
        if starts is None:
            shuffled = torch.randperm(len(batch[Columns.ACTIONS]), device=self.device)
            for rows in shuffled.tensor_split(count):
                yield {name: column.index_select(0, rows) for name, column in batch.items()}, None
            return
        for rows, begins in shuffled_sequences(starts, count):
            all_rows = rows.to(self.device, non_blocking=True)  # A plain copy would wait for the device.
            first_rows = rows[begins].to(self.device, non_blocking=True)
            minibatch = {
                name: column.index_select(0, first_rows if name == STATE else all_rows)
                for name, column in batch.items()
            }
            yield minibatch, Sequences.beginning_at(begins).to(self.device)

    def losses(self, batch: Batch, sequences: Sequences | None = None) -> PPOLosses:
        """Return a minibatch's losses. Its columns are [rows, ...], except `STATE`: [sequences, state width]."""
        arguments = module_inputs(batch)
        if sequences is not None:
            arguments |= {Columns.STATE_IN: {STATE: batch[STATE]}, SEQUENCES: sequences}
        if self.config.standardize_advantages == "minibatch" and len(batch[Columns.ADVANTAGES]) > 1:
            batch = batch | {Columns.ADVANTAGES: standardized(batch[Columns.ADVANTAGES])}
        outputs = self.module[DEFAULT_MODULE_ID].forward_train(arguments)
        inputs = self.clip_action_adjoints(outputs[Columns.ACTION_DIST_INPUTS])
        counts = cast(PolicyModule, self.network).counts
        return ppo_losses(inputs, outputs[Columns.VF_PREDS], batch, self._coefficients, counts)


def _mark_first_row_as_start(piece: Table) -> Table:
    """Mark a piece's first row as the start of a sequence, since a runner's rows may have been cut anywhere."""
    if STARTS not in piece:
        return piece
    starts = piece[STARTS].copy()
    starts[:1] = True
    return piece | {STARTS: starts}
