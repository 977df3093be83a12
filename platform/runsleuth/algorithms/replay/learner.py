"""The base of SAC's and DQN's learners, which takes one gradient step for each batch that it is sent.

Their dense layers are differentiated manually. Only an encoder uses autograd. The losses work on what `as_array`
returns, so on a CPU they run in numpy.
"""

from collections.abc import Callable
from typing import Any, Protocol, cast

import numpy as np
import torch
from ray.rllib.core.learner.learner import DEFAULT_OPTIMIZER
from ray.rllib.core.learner.training_data import TrainingData
from torch import Tensor

from runsleuth.adjoint import clip_unpadded_rows
from runsleuth.algorithms.replay.module import ReplayModule
from runsleuth.arrays import Array, as_array, as_tensor, library_of
from runsleuth.learners.base import ArrayOnlyLearner, Batch
from runsleuth.learners.flat_adamw import FlatAdamW
from runsleuth.models.architecture import has_user_network
from runsleuth.runners.transport import row_count

Metrics = dict[str, Tensor]
Arrays = dict[str, Array]
Update = Callable[[Arrays], Arrays]  # It returns new arrays, from which the metrics are computed.


class ReplayLearnerConfig(Protocol):
    """The settings that both learners read."""

    batch_size: int
    tau: float
    target_network_update_freq: int
    grad_clip: float | None
    num_learners: int


class ReplayLearner(ArrayOnlyLearner):
    """Keeps the metrics of an iteration's many updates on its device, until `end_iteration` reports their means."""

    config: ReplayLearnerConfig  # type: ignore[assignment]

    def build(self) -> None:
        """Build the learner, with no metrics yet."""
        super().build()
        self._pending: list[Metrics] = []  # for each update, the means over those that came with it
        self._prepared: tuple[Update, Callable[[], None]] | None = None

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore a state. That replaces the optimizers' tensors, so the update must be prepared again."""
        super().set_state(state)
        self._prepared = None

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        """Advance the schedules. The next update is prepared again, with the new learning rates."""
        super().after_gradient_based_update(timesteps=timesteps)
        self._prepared = None

    def new_update(self) -> Update:
        """Return a function that takes one update. It is valid until the weights or the optimizers are replaced."""
        raise NotImplementedError

    def means_of(self, recorded: Batch) -> Metrics:
        """Return the scalar metrics of several updates, from what they have returned, each [..., updates]."""
        raise NotImplementedError

    def noise(self, rows: int) -> Batch:
        """Return the random draws for the updates on so many rows, as extra [rows, ...] columns."""
        return {}

    def flat_optimizer(self, optimizer_name: str = DEFAULT_OPTIMIZER) -> FlatAdamW:
        """Allocate the gradient buffers of one optimizer's weights, and return the object that takes its steps."""
        optimizer = cast(torch.optim.AdamW, self.get_optimizer(optimizer_name=optimizer_name))
        return FlatAdamW(optimizer, self.config.grad_clip, self.config.num_learners)

    def clip_adjoint(self, adjoint: Array) -> Array:
        """Apply the adjoint clip to per-sample adjoints, [rows, ...]."""
        return as_array(clip_unpadded_rows(as_tensor(adjoint), self.adjoint_limit, self.adjoint_stats))

    @torch.no_grad()
    def update(  # type: ignore[override]
        self, *, training_data: TrainingData, timesteps: dict[str, Any], updates_before: int, **kwargs: Any
    ) -> dict[str, Any]:
        """Take an update for each `batch_size` rows. `updates_before` is the run's count of them so far."""
        network = cast(ReplayModule, self.network)
        table = self.begin_arrays(training_data, timesteps)
        table = network.unpacked(table) | self.noise(row_count(table))
        if self._prepared is None:
            network.target.eval()
            update = self.new_update()
            if self.cuda_graphs and not has_user_network(network.model_config):  # A user's may branch on data.
                update = self.cuda_graphs.replaying(update)
            self._prepared = (update, network.target_updater(self.config.tau))
        update, update_target = self._prepared
        arrays = [as_array(column.unflatten(0, (-1, self.config.batch_size))) for column in table.values()]
        records = []
        # Small operations cost less in inference mode. An encoder needs autograd, and a CUDA graph gains nothing.
        is_inference = network.encoder is None and self.device.type == "cpu"
        with torch.inference_mode(is_inference), torch.no_grad(), np.errstate(all="ignore"):  # torch warns of no NaN.
            for count, columns in enumerate(zip(*arrays, strict=True), start=updates_before + 1):
                records.append(update(dict(zip(table, columns, strict=True))))
                if count % self.config.target_network_update_freq == 0:
                    update_target()
        stack = library_of(arrays[0]).stack
        recorded = {name: as_tensor(stack([record[name] for record in records], -1)) for name in records[0]}
        self._pending += [self.means_of(recorded)] * len(records)
        return {}

    def end_iteration(self, timesteps: dict[str, Any]) -> dict[str, Any]:
        """Return the results of all the updates since the last call, and advance the schedules."""
        pending, self._pending = self._pending, []
        if not pending:
            self.before_gradient_based_update(timesteps=timesteps)
        means = {name: torch.stack([each[name] for each in pending]).mean() for name in next(iter(pending), ())}
        return self.end_arrays(means, timesteps)
