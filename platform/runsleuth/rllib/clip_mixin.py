"""The adjoint clip, for any RLlib torch learner."""

from typing import TYPE_CHECKING, Any

import torch.distributed
from ray.rllib.core import ALL_MODULES
from ray.rllib.core.columns import Columns
from torch import Tensor

from runsleuth.adjoint import AdjointStats, check_limit, clip_sample_adjoints, pooled_metrics

if TYPE_CHECKING:
    from ray.rllib.core.learner.torch.torch_learner import TorchLearner as _Learner
else:
    _Learner = object

LIMIT_KEY = "adjoint_clip"
DEFAULT_LIMIT = 3.0


class AdjointClipMixin(_Learner):
    """Clips the adjoint of the action distribution's inputs, row by row. List it before the learner it extends.

    The limit is `learner_config_dict["adjoint_clip"]`, for one sample's loss; 0 only measures. The loss must be
    a mean over the valid rows, as PPO's and APPO's are. The statistics are logged under `__all_modules__`.
    """

    def build(self) -> None:
        super().build()
        check_limit(self.adjoint_limit)
        self.adjoint_stats = AdjointStats(self.device)

    @property
    def adjoint_limit(self) -> float:
        return float(self.config.learner_config_dict.get(LIMIT_KEY, DEFAULT_LIMIT))

    def clip_action_adjoints(self, inputs: Tensor, valid: Tensor | None = None) -> Tensor:
        rows = inputs.flatten(0, -2)  # a recurrent module's rows are [sequences, steps]
        valid = None if valid is None else valid.flatten().bool()
        return clip_sample_adjoints(rows, self.adjoint_limit, self.adjoint_stats, valid).view_as(inputs)

    def compute_losses(self, *, fwd_out: dict[str, Any], batch: dict[str, Any]) -> dict[str, Any]:
        for module_id, outputs in fwd_out.items():
            valid = batch[module_id].get(Columns.LOSS_MASK)
            outputs[Columns.ACTION_DIST_INPUTS] = self.clip_action_adjoints(outputs[Columns.ACTION_DIST_INPUTS], valid)
        return super().compute_losses(fwd_out=fwd_out, batch=batch)

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        super().after_gradient_based_update(timesteps=timesteps)
        totals = [self.adjoint_stats.totals()] * max(self.config.num_learners, 1)
        self.adjoint_stats = AdjointStats(self.device)
        if len(totals) > 1:
            # Every learner logs the same pooled figures, so RLlib's mean over learners leaves them right.
            torch.distributed.all_gather_object(totals, totals[0])
        self.metrics.log_dict(pooled_metrics(totals), key=ALL_MODULES, window=1)
