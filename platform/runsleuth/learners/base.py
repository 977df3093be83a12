"""The base classes of our learners, which add the adjoint clip, a fused AdamW and the metrics of each update."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from ray.rllib.core import ALL_MODULES, DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.learner import DEFAULT_OPTIMIZER
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.utils.metrics import NUM_ENV_STEPS_TRAINED_LIFETIME
from ray.rllib.utils.metrics.stats import MeanStats
from ray.rllib.utils.typing import LearningRateOrSchedule
from torch import Tensor, nn

from runsleuth.envs.spaces import MASK, OBSERVATIONS
from runsleuth.learners.adjoint_clip import AdjointClipMixin
from runsleuth.learners.cuda_graphs import CudaGraphs
from runsleuth.models.statistics import Moments
from runsleuth.runners.nonfinite import FINITE_COLUMN
from runsleuth.runners.transport import Table, concatenated, fetch_tables, row_count
from runsleuth.torch_private import EagerAdamW

REPORT_KEY = "report"  # under the module's metrics: what goes into a run's results as `learner/<name>`

Batch = dict[str, Tensor]


def as_tensor(column: NDArray[Any]) -> Tensor:
    """Return a tensor that shares the array's memory. A read-only array, as from Ray's object store, is copied."""
    return torch.from_numpy(column if column.flags.writeable else column.copy())


def module_inputs(batch: Batch) -> dict[str, Any]:
    """Return the input dict for a module's `forward_train`: observations [rows, ...], with any mask [rows, logits]."""
    if MASK in batch:
        return {Columns.OBS: {OBSERVATIONS: batch[Columns.OBS], MASK: batch[MASK]}}
    return {Columns.OBS: batch[Columns.OBS]}


class _QuickMean(MeanStats):
    """Takes one number as its own mean. RLlib would call `np.nanmean`, which takes 40 µs for each metric."""

    def window_reduce(self, values: Any = None) -> list[Any]:
        """Return the mean of `values`, or of those that were logged, in a list."""
        values = self.values if values is None else values
        is_one_number = len(values) == 1 and isinstance(values[0], int | float)
        return [float(values[0])] if is_one_number else super().window_reduce(values)


class BaseLearner(AdjointClipMixin):
    """Adds what all our learners share. List it before the RLlib learner that it extends.

    A learner that is sent plain arrays overrides `update`, which starts with `begin_arrays` and finishes with
    `end_arrays`. The others use RLlib's `update`.
    """

    def build(self) -> None:
        """Build the learner. The driver's means take their class from the learner's."""
        self.metrics.stats_cls_lookup = {**(self.metrics.stats_cls_lookup or {}), "mean": _QuickMean}
        super().build()

    @property
    def network(self) -> nn.Module:
        """Return the RLModule, without its DistributedDataParallel wrapper."""
        network = self.module[DEFAULT_MODULE_ID].unwrapped()
        assert isinstance(network, nn.Module)
        return network

    @functools.cached_property
    def cuda_graphs(self) -> CudaGraphs | None:
        """Return this learner's CUDA graphs, or None on a CPU or with several learners."""
        return CudaGraphs(self.device) if self.device.type == "cuda" and self.config.num_learners <= 1 else None

    @property
    def weight_decay(self) -> float:
        """Return AdamW's weight decay. At 0, the optimizer is Adam."""
        return 0

    @property
    def adam_epsilon(self) -> float:
        """Return what Adam adds to the root of its second moment."""
        return 1e-8

    @property
    def accumulates_gradients(self) -> bool:
        """Say whether gradients add up over several updates, so that a checkpoint must keep them."""
        return False

    def add_optimizer(self, network: nn.Module, lr: LearningRateOrSchedule, name: str = DEFAULT_OPTIMIZER) -> None:
        """Register an AdamW for the trainable parameters of `network`.

        See Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization".
        """
        parameters: Any = [parameter for parameter in network.parameters() if parameter.requires_grad]
        adamw = torch.optim.AdamW if self.config.torch_compile_learner else EagerAdamW
        self.register_optimizer(
            module_id=DEFAULT_MODULE_ID,
            optimizer_name=name,
            optimizer=adamw(parameters, eps=self.adam_epsilon, weight_decay=self.weight_decay, fused=True),
            params=parameters,
            lr_or_lr_schedule=lr,
        )

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """Give the whole module one optimizer."""
        self.add_optimizer(self.network, config.lr)

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore a state that `get_state` returned, which may have been read from a file."""
        super().set_state(state)
        self.match_optimizer_strides()

    def match_optimizer_strides(self) -> None:
        """Give restored moments and gradients their weights' strides, which a file does not keep.

        The fused Adam pairs entries by their order in memory, and a user's weight may be channels-last.
        """
        for _, optimizer in self.get_optimizers_for_module(DEFAULT_MODULE_ID):
            for weight, slots in optimizer.state.items():
                for tensor in (weight.grad, *slots.values()):
                    if tensor is not None and tensor.shape == weight.shape:
                        tensor.data = torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor)

    def report(self, values: dict[str, float]) -> None:
        """Log values that are to appear in a run's results as `learner/<name>`."""
        self.metrics.log_dict(values, key=(DEFAULT_MODULE_ID, REPORT_KEY), window=1)

    def gradient_norm(self) -> Tensor:
        """Return the global L2 norm of the current gradients, as a scalar."""
        parameters = self.get_optimizer().param_groups[0]["params"]
        return nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])

    def before_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        """Report the learning rate and the clip's limit that are in force."""
        super().before_gradient_based_update(timesteps=timesteps)
        lr = float(self.get_optimizer().param_groups[0]["lr"])
        self.report({"lr": lr, "adjoint_clip": self.adjoint_limit})

    def compute_losses(self, *, fwd_out: dict[str, Any], batch: dict[str, Any]) -> dict[str, Any]:
        """Compute the losses of RLlib's update, without the rows that the stock runner has marked as non-finite."""
        columns = batch[DEFAULT_MODULE_ID]
        if FINITE_COLUMN in columns:  # A user's own runner marks none.
            columns[Columns.LOSS_MASK] = columns[Columns.LOSS_MASK] & columns[FINITE_COLUMN]
        return super().compute_losses(fwd_out=fwd_out, batch=batch)

    def begin_arrays(self, training_data: TrainingData, timesteps: dict[str, Any]) -> Batch:
        """Start an update from plain arrays. Return this learner's shard as [rows, ...] columns on its device."""
        batch = self.on_device(concatenated(fetch_tables(training_data)))
        self.begin_tensors(row_count(batch), timesteps)
        return batch

    def on_device(self, table: Table) -> Batch:
        """Return [rows, ...] columns as tensors on this learner's device."""
        return {name: as_tensor(column).to(self.device) for name, column in table.items()}

    def begin_tensors(self, rows: int, timesteps: dict[str, Any]) -> None:
        """Start an update on so many rows, which are on the device already."""
        self.metrics.log_value((ALL_MODULES, NUM_ENV_STEPS_TRAINED_LIFETIME), rows, reduce="lifetime_sum")
        self.before_gradient_based_update(timesteps=timesteps)

    def all_have(self, batch: Batch, min_rows: int) -> bool:
        """Say whether every learner's shard has `min_rows` rows. If not, as when a runner has died, none may update."""
        return min(self.from_all_learners(row_count(batch))) >= min_rows

    def pooled(self, local: Moments) -> Moments:
        """Merge this learner's moments with all the others'. Every learner must call this."""
        if self.config.num_learners <= 1:
            return local
        return functools.reduce(Moments.merged, self.from_all_learners(local.to("cpu"))).to(self.device)

    def end_arrays(self, metrics: Mapping[str, Tensor], timesteps: dict[str, Any]) -> dict[str, Any]:
        """Finish an update from plain arrays, and return its results. The scalar `metrics` are read in one transfer."""
        values = torch.stack(list(metrics.values())).tolist() if metrics else []
        self.report(dict(zip(metrics, values, strict=True)))
        self.after_gradient_based_update(timesteps=timesteps)
        results: dict[str, Any] = self.metrics.reduce()
        return results


class ArrayOnlyLearner(BaseLearner, TorchLearner):
    """The base of a learner that computes its loss in `update`, and extends no RLlib algorithm's learner."""

    def compute_loss_for_module(self, **kwargs: Any) -> Any:
        """Raise TypeError. Only RLlib's own `update` calls this."""
        raise TypeError("this learner is given arrays, through `update`")
