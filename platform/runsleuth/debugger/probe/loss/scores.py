"""Scores a run's predictions, and the best constant prediction under the script's own loss."""

from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runsleuth.debugger.evidence.facts import ClassScores
from runsleuth.debugger.probe.loss.calls import BINARY, MULTICLASS, LossCall

MIN_ROWS_FOR_COLUMNS = 16  # with fewer rows, a constant for each column would just memorise the targets
MAX_LABELS_A_BATCH = 4096


class ConstantBaseline:
    """This computes the loss of the best constant prediction, from running sums of the training targets.

    It applies the loss's weights and skips ignored targets. It supports the cross-entropies and the squared error. The
    other losses need a median, and are left to `best_constant_prediction`.
    """

    def __init__(self) -> None:
        self._loss_name: str | None = None
        # For `MULTICLASS` this is [classes], the weighted class counts. Otherwise it is two sums, [2, columns].
        self._sums: Tensor | None = None
        self._entries = 0.0  # the denominator of the loss's mean
        self._rows = 0

    def add(self, call: LossCall) -> None:
        """Count a training batch. Only the first loss function that a run calls is followed."""
        self._loss_name = self._loss_name or call.name
        if call.name != self._loss_name or call.target.ndim == 0:
            return
        if call.name in MULTICLASS:
            self._add_classes(call)
        elif call.name in (*BINARY, "mse_loss"):
            self._add_columns(call)

    def _add_classes(self, call: LossCall) -> None:
        class_axis = min(1, call.prediction.ndim - 1)
        classes = call.prediction.shape[class_axis]
        is_soft = call.target.is_floating_point()
        if is_soft:
            counts = call.target.detach().movedim(class_axis, 0).reshape(classes, -1).sum(1).float()
        else:
            labels = call.labels().flatten()
            counts = torch.bincount(labels[labels >= 0], minlength=classes).float()
        weight = 1.0 if call.weight is None else call.weight.detach()
        smoothed = (1 - call.label_smoothing) * counts + call.label_smoothing * counts.mean()
        if self._sums is None or len(self._sums) != classes:  # a contrastive loss has a class for each row
            self._sums = torch.zeros_like(counts)
            self._entries = 0.0
        self._sums += weight * smoothed
        divides_by_weights = call.reduction == "mean" and not is_soft
        self._entries += float((weight * counts if divides_by_weights else counts).sum())

    def _add_columns(self, call: LossCall) -> None:
        target = call.target.detach().float()
        if call.name in BINARY:
            weight = 1.0 if call.weight is None else call.weight.detach()
            pos_weight = 1.0 if call.pos_weight is None else call.pos_weight.detach()
            terms = [weight * pos_weight * target, weight * (1 - target)]
        else:
            precise = target if target.is_mps else target.double()  # float32 loses the variance if the mean is large
            terms = [precise, precise.square()]
        sums = torch.stack([term.sum(0).flatten() for term in terms]).to("cpu", torch.float64)
        if self._sums is None:
            self._sums = sums
        elif self._sums.shape == sums.shape:
            self._sums = self._sums + sums
        else:  # the batches differ in shape, so one guess must serve for all columns
            self._sums = self._sums.sum(1, keepdim=True) + sums.sum(1, keepdim=True)
        self._entries += target.numel()
        self._rows += len(target)

    def loss(self) -> float | None:
        """Return the mean loss of the best prediction that ignores the inputs, or None if that is not known."""
        if self._sums is None or not self._entries:
            return None
        sums = self._sums.to("cpu", torch.float64)
        if self._loss_name in MULTICLASS:
            return float(torch.special.entr(sums / sums.sum()).sum() * sums.sum() / self._entries)
        if self._rows < MIN_ROWS_FOR_COLUMNS:
            sums = sums.sum(1, keepdim=True)
        if self._loss_name in BINARY:
            totals = sums.sum(0).clamp(min=1e-12)
            return float((torch.special.entr(sums / totals) * totals).sum() / self._entries)
        means, mean_squares = sums / (self._entries / sums.shape[1])
        return float((mean_squares - means.square()).mean())


class RecentPredictions:
    """This keeps the labels and the predicted classes of the latest batches."""

    def __init__(self, batches: int) -> None:
        self._batches: deque[NDArray[np.int64]] = deque(maxlen=batches)  # each is [2, labels]

    def add(self, call: LossCall) -> None:
        """Keep a batch if each target is a single class. Skip soft binary targets and multi-label targets."""
        if call.name in BINARY:
            target = call.target.detach()
            is_one_column = target.ndim > 0 and target.numel() == len(target)
            if not is_one_column or bool(((target > 0) & (target < 1)).any()):
                return
        elif call.name not in MULTICLASS or call.is_fused:
            return
        pairs = torch.stack([call.labels().flatten().long(), call.predicted_classes().flatten()])
        kept = pairs[:, pairs[0] >= 0]
        stride = kept.shape[1] // MAX_LABELS_A_BATCH + 1
        self._batches.append(kept[:, ::stride].to("cpu", copy=True).numpy())

    def _pairs(self) -> NDArray[np.int64]:
        return np.concatenate([np.zeros((2, 0), np.int64), *self._batches], axis=1)

    def commonest_label(self) -> int | None:
        """Return the class that most of the labels have."""
        labels, _ = self._pairs()
        return int(np.bincount(labels).argmax()) if len(labels) else None

    def scores(self, common_class: int | None) -> ClassScores | None:
        """Score the batches, given the commonest label of the training rows."""
        labels, predicted = self._pairs()
        if not len(labels):
            return None
        of_other_classes = predicted[labels != common_class]
        pairs, counts = np.unique(predicted * (labels.max() + 1) + labels, return_counts=True)
        best = dict(zip(pairs[counts.argsort()] // (labels.max() + 1), np.sort(counts).tolist(), strict=True))
        return {
            "renamed_accuracy": sum(best.values()) / len(labels) if len(labels) >= 8 * len(best) else 0,
            "accuracy": float(np.mean(labels == predicted)),
            "commonest_prediction": float(np.bincount(predicted).max() / len(labels)),
            "commonest_label": float(np.bincount(labels).max() / len(labels)),
            "absorbed": float(np.mean(of_other_classes == common_class)) if len(of_other_classes) else None,
        }
