"""What all our learners share: the clip, a fused optimizer, and a report of the settings in force."""

from typing import Any

import torch
from ray.rllib.core import ALL_MODULES, DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.utils.metrics import NUM_ENV_STEPS_TRAINED_LIFETIME
from torch import Tensor

from runsleuth.rllib.clip_mixin import AdjointClipMixin
from runsleuth.rllib.nonfinite import FINITE_COLUMN

REPORT_KEY = "report"  # under the module's metrics: what goes into a run's results as `learner/<name>`


class OwnLearner(AdjointClipMixin):
    """List it before the RLlib learner that it extends."""

    config: Any

    @property
    def network(self) -> Any:
        return self.module[DEFAULT_MODULE_ID].unwrapped()

    def add_optimizer(self, network: torch.nn.Module, lr: Any, **name: str) -> None:
        parameters: Any = [parameter for parameter in network.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, weight_decay=getattr(self.config, "weight_decay", 0), fused=True)
        self.register_optimizer(
            module_id=DEFAULT_MODULE_ID, optimizer=optimizer, params=parameters, lr_or_lr_schedule=lr, **name
        )

    def configure_optimizers_for_module(self, module_id: Any, config: Any = None) -> None:
        self.add_optimizer(self.network, config.lr)

    def report(self, values: dict[str, float]) -> None:
        self.metrics.log_dict(values, key=(DEFAULT_MODULE_ID, REPORT_KEY), window=1)

    def before_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        super().before_gradient_based_update(timesteps=timesteps)
        self.report({"lr": float(self.get_optimizer().param_groups[0]["lr"]), "adjoint_clip": self.adjoint_limit})

    def compute_losses(self, *, fwd_out: dict[str, Any], batch: dict[str, Any]) -> dict[str, Any]:
        """On the stock path, where the runner has marked the rows to leave out."""
        columns = batch[DEFAULT_MODULE_ID]
        if FINITE_COLUMN in columns:  # a user's own runner marks none
            columns[Columns.LOSS_MASK] = columns[Columns.LOSS_MASK] & columns[FINITE_COLUMN]
        return super().compute_losses(fwd_out=fwd_out, batch=batch)

    def begin_arrays(self, training_data: Any, timesteps: dict[str, Any]) -> dict[str, Tensor]:
        """For a learner that is sent plain arrays: they move to its device here, once."""
        shard = training_data.batch[DEFAULT_MODULE_ID]
        self.metrics.log_value((ALL_MODULES, NUM_ENV_STEPS_TRAINED_LIFETIME), len(shard), reduce="lifetime_sum")
        self.before_gradient_based_update(timesteps=timesteps)
        return {name: torch.tensor(column, device=self.device) for name, column in shard.items()}

    def end_arrays(self, figures: dict[str, Tensor], timesteps: dict[str, Any]) -> Any:
        """The figures are read back here, all at once."""
        self.report(dict(zip(figures, torch.stack(list(figures.values())).tolist(), strict=True)))
        self.after_gradient_based_update(timesteps=timesteps)
        return self.metrics.reduce()
