"""What the probe knows about torch's loss functions."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

MULTICLASS = ("cross_entropy", "nll_loss")
BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
REGRESSION = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
LOSSES = MULTICLASS + BINARY + REGRESSION


@dataclass(frozen=True)
class LossCall:
    name: str
    prediction: Tensor
    target: Tensor
    value: Tensor
    reduction: str

    def mean(self) -> float:
        """The loss for each target entry, whatever the reduction was."""
        if self.reduction == "sum":
            counted = self.labels().numel() if self.name in REGRESSION else int((self.labels() >= 0).sum())
            return self.value.item() / max(counted, 1)
        return self.value.item() if self.value.ndim == 0 else self.value.detach().mean().item()

    def labels(self) -> Tensor:
        """Class indices for a classifier, soft targets included; else the targets as given."""
        target = self.target.detach()
        if self.name in BINARY:
            return (target > 0.5).long()
        if self.name in MULTICLASS and target.is_floating_point():
            return target.argmax(min(1, target.ndim - 1))
        return target

    def error(self) -> float | None:
        """The share of wrong classes, or None for a regression."""
        if self.name in REGRESSION:
            return None
        prediction, labels = self.prediction.detach(), self.labels()
        if self.name in BINARY:
            guess = prediction > (0.0 if self.name.endswith("logits") else 0.5)
        else:
            guess = prediction.argmax(min(1, prediction.ndim - 1))
        return (guess != labels)[labels >= 0].float().mean().item()  # negative labels are padding

    def broadcasts(self) -> bool:
        """Whether the loss pairs predictions with other rows' targets, as [n, 1] against [n] does."""
        if self.name not in REGRESSION:
            return False
        pairs = np.prod(np.broadcast_shapes(self.prediction.shape, self.target.shape))
        return bool(pairs > max(self.prediction.numel(), self.target.numel()))


def constant_prediction(name: str, labels: NDArray[np.float64]) -> tuple[float, float | None]:
    """The loss and the error rate of the best constant prediction. Labels: [rows, columns]."""
    if name not in REGRESSION:
        counts = np.unique(labels[labels >= 0], return_counts=True)[1]
        shares = counts / max(counts.sum(), 1)
        return float(-(shares * np.log(shares)).sum()), float(1 - shares.max(initial=0))
    if name == "mse_loss":
        return float(labels.var(axis=0).mean()), None
    distance = np.abs(labels - np.median(labels, axis=0))
    if name == "l1_loss":
        return float(distance.mean()), None
    return float(np.where(distance < 1, distance**2 / 2, distance - 0.5).mean()), None
