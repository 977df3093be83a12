"""Clips adjoints row by row, and keeps statistics of the clip. This module needs torch and nothing else.

The adjoint of a tensor is the loss's gradient with respect to it. Each row g of an adjoint becomes

    g * min(1, max_norm / |g|)

This is the norm clip of Pascanu, Mikolov and Bengio (2013), "On the Difficulty of Training Recurrent Neural
Networks", applied to each sample separately, so that one sample cannot dominate a batch.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

__all__ = ["AdjointStats", "clip_adjoint", "clip_rows"]

TRUSTED_SIZES = (1e-12, 1e12)  # far within those at which float32 squares underflow and overflow


@dataclass(frozen=True)
class AdjointTotals:
    """Sums and counts over a set of rows. Unlike means, these can be pooled over learners."""

    rows: int = 0
    clipped: int = 0
    nonfinite: int = 0
    norm_sum: float = 0.0
    norm_max: float = 0.0

    def __add__(self, other: "AdjointTotals") -> "AdjointTotals":
        return AdjointTotals(
            rows=self.rows + other.rows,
            clipped=self.clipped + other.clipped,
            nonfinite=self.nonfinite + other.nonfinite,
            norm_sum=self.norm_sum + other.norm_sum,
            norm_max=max(self.norm_max, other.norm_max),
        )


def pooled_metrics(parts: Iterable[AdjointTotals]) -> dict[str, float]:
    """Return the four statistics of all the parts' rows together."""
    pooled = sum(parts, AdjointTotals())
    finite_rows = pooled.rows - pooled.nonfinite
    return {
        "action_adjoint_preclip_mean_norm": pooled.norm_sum / max(finite_rows, 1),
        "action_adjoint_preclip_max_norm": pooled.norm_max,
        "action_adjoint_clipped_fraction": pooled.clipped / max(pooled.rows, 1),
        "action_adjoint_nonfinite_fraction": pooled.nonfinite / max(pooled.rows, 1),
    }


class AdjointStats:
    """Accumulates the norms and counts of the rows that are clipped with it.

    They stay on the rows' device until `metrics` reads them. Passing that `device` avoids a transfer at the first row.
    """

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._on_host = AdjointTotals()  # rows counted by the CPU fast path, or on a previous device
        self._start_on(device)

    def _start_on(self, device: torch.device | str) -> None:
        # All rows, clipped rows and non-finite rows. They are integers, as a float32 counter stops counting at 2**24.
        self._counts = torch.zeros(3, dtype=torch.int64, device=device)
        widest_float = torch.float32 if self._counts.device.type == "mps" else torch.float64
        self._norm_sum = torch.zeros((), dtype=widest_float, device=device)
        self._norm_max = torch.zeros((), dtype=widest_float, device=device)

    def metrics(self) -> dict[str, float]:
        """Return the four statistics of all rows so far. Each is 0 before the first row."""
        return pooled_metrics([self.totals()])

    def totals(self) -> AdjointTotals:
        """Return the sums and counts of all rows so far. This waits for the device."""
        rows, clipped, nonfinite = self._counts.tolist()
        on_device = AdjointTotals(
            rows=rows,
            clipped=clipped,
            nonfinite=nonfinite,
            norm_sum=self._norm_sum.item(),
            norm_max=self._norm_max.item(),
        )
        return on_device + self._on_host

    def clear(self) -> None:
        """Reset the statistics. The tensors are zeroed in place, so a CUDA graph that adds to them stays valid."""
        self._on_host = AdjointTotals()
        for total in (self._counts, self._norm_sum, self._norm_max):
            total.zero_()

    def record_totals(self, totals: AdjointTotals) -> None:
        """Add rows that have already been summed on the host."""
        self._on_host += totals

    def record(self, peak: Tensor, length: Tensor, clipped: Tensor, finite: Tensor, counted: Tensor | None) -> None:
        """Add rows without waiting for the device. Each argument has the shape [rows].

        A row's norm is `peak * length`. It comes as two factors, because it may overflow the gradient's own dtype.
        Rows that `counted` does not mark are padding.
        """
        if peak.device != self._counts.device:
            self._on_host = self.totals()
            self._start_on(peak.device)
        flags = torch.stack([torch.ones_like(finite), clipped, ~finite])
        if counted is not None:
            flags = flags & counted
        self._counts.add_(flags.sum(dim=1))
        norms = peak.to(self._norm_sum.dtype) * length
        self._norm_sum.add_(norms.sum())
        self._norm_max.copy_(torch.maximum(self._norm_max, norms.amax()))


def check_limit(max_norm: float) -> None:
    """Raise ValueError if the limit is negative or NaN."""
    if math.isnan(max_norm) or max_norm < 0:
        raise ValueError(f"max_norm must be 0 (off) or more, not {max_norm}")


def _check_arguments(tensor: Tensor, max_norm: float) -> None:
    check_limit(max_norm)
    if tensor.ndim < 2:
        raise ValueError(f"rows are clipped one by one, so the shape must be [rows, ...], not {list(tensor.shape)}")
    if not tensor.is_floating_point():
        raise ValueError(f"only floating-point tensors have adjoints, and this one is {tensor.dtype}")


def _clip(
    gradient: Tensor,
    max_norm: float,
    stats: AdjointStats | None,
    per_sample: Tensor | float = 1.0,
    counted: Tensor | None = None,
) -> Tensor:
    """Clip rows of any size and dtype, without synchronising with the device.

    Args:
        gradient: [rows, ...].
        per_sample: a row's norm is multiplied by this before it is compared with `max_norm`. That undoes a mean loss's
            division by the number of rows.
        counted: [rows], false on padding, which is left out of `stats`.
    """
    if not gradient.numel() or (max_norm == 0 and stats is None):
        return gradient
    rows = gradient.flatten(1).to(torch.promote_types(gradient.dtype, torch.float32))
    peak = rows.abs().amax(dim=1)
    finite = peak.isfinite()  # amax passes NaN on
    rows = rows.where(finite[:, None], 0)
    peak = peak.where(finite, 0)

    # Divide by the largest entry first: squaring 1e30 overflows float32. The norm is peak * length, and is
    # never formed in this dtype.
    direction = rows / peak.where(peak > 0, 1)[:, None]
    length = torch.linalg.vector_norm(direction, dim=1) * per_sample
    if max_norm <= torch.finfo(rows.dtype).max:
        allowed_peak = max_norm / length
    else:
        # The limit itself lies beyond the dtype's range, so it enters as two factors.
        root = math.sqrt(max_norm)
        allowed_peak = root / length * root
    clipped = (peak > allowed_peak) & (max_norm > 0)

    if stats is not None:
        stats.record(peak=peak.detach(), length=length.detach(), clipped=clipped, finite=finite, counted=counted)
    if max_norm == 0:
        return gradient
    rows = torch.where(clipped[:, None], direction * allowed_peak[:, None], rows)
    return rows.to(gradient.dtype).view(gradient.shape)


def _clip_on_cpu(gradient: Tensor, max_norm: float, stats: AdjointStats, per_sample: float) -> Tensor | None:
    """Clip a float32 [rows, ...] gradient by a faster method, or return None if it needs `_clip`.

    This branches on the rows' values. Only on a CPU can they be read without a synchronisation.
    """
    if torch.compiler.is_compiling() or gradient.requires_grad or not gradient.numel():
        return None
    if not gradient.is_cpu or gradient.dtype != torch.float32:
        return None
    rows = gradient.numpy().reshape(len(gradient), -1)  # numpy's calls cost a third of torch's.
    limit = max_norm / per_sample if max_norm else math.inf
    smallest, largest = TRUSTED_SIZES
    if not (smallest < abs(rows).max() < largest and limit > smallest):  # NaN fails this too.
        return None

    norms = (rows * rows).sum(axis=1) ** 0.5
    longest = float(norms.max())
    clipped = int((norms > limit).sum()) if longest > limit else 0
    stats.record_totals(AdjointTotals(len(rows), clipped, 0, float(norms.sum()) * per_sample, longest * per_sample))
    if not clipped:
        return gradient
    return torch.from_numpy((rows * (limit / norms.clip(min=limit))[:, None]).reshape(gradient.shape))


def clip_unpadded_rows(gradient: Tensor, max_norm: float, stats: AdjointStats, per_sample: float = 1.0) -> Tensor:
    """Clip a [rows, ...] gradient with no padding, by the CPU fast path if possible. See `_clip` for `per_sample`."""
    clipped = _clip_on_cpu(gradient, max_norm, stats, per_sample)
    return _clip(gradient, max_norm, stats, per_sample) if clipped is None else clipped


class _ClipAdjoint(torch.autograd.Function):
    """The identity, whose backward pass clips the adjoint. `settings` are `_clip`'s arguments after `gradient`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *settings: object) -> Tensor:
        ctx.settings = settings
        # A copy, since autograd forbids changing a custom function's view in place.
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        setting_gradients = [None] * len(ctx.settings)
        return _clip(gradient, *ctx.settings), *setting_gradients


class _ClipMeanAdjoint(_ClipAdjoint):
    """`_ClipAdjoint` for a batch with no padding, which may take the CPU fast path."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        max_norm, stats, per_sample = ctx.settings
        return clip_unpadded_rows(gradient, max_norm, stats, per_sample), None, None, None


def clip_rows(
    gradient: Tensor, max_norm: float, stats: AdjointStats | None = None, counted: Tensor | None = None
) -> Tensor:
    """Limit the L2 norm of each row of a [rows, ...] gradient to `max_norm`, keeping its direction.

    Rows within the limit are unchanged, and a row with NaN or infinity becomes zeros. A limit of 0 returns
    `gradient` itself, and `stats` still measures it. With `counted`, [rows], it measures only the rows marked there.
    Nothing here waits for the device.
    """
    _check_arguments(gradient, max_norm)
    return _clip(gradient, max_norm, stats, counted=counted)


def clip_adjoint(tensor: Tensor, max_norm: float, stats: AdjointStats | None = None) -> Tensor:
    """Return a copy of a [rows, ...] tensor, whose gradient goes through `clip_rows` in the backward pass."""
    _check_arguments(tensor, max_norm)
    return cast(Tensor, _ClipAdjoint.apply(tensor, max_norm, stats))


def clip_sample_adjoints(tensor: Tensor, max_norm: float, stats: AdjointStats, valid: Tensor | None = None) -> Tensor:
    """Like `clip_adjoint`, for a loss that is a mean over the valid rows.

    The limit and the statistics refer to one sample's loss, so they mean the same at any batch size.

    Args:
        tensor: [rows, ...].
        valid: [rows], true for the rows in the loss. None means all of them.
    """
    _check_arguments(tensor, max_norm)
    if valid is None:
        return cast(Tensor, _ClipMeanAdjoint.apply(tensor, max_norm, stats, len(tensor)))
    per_sample = valid.sum()
    return cast(Tensor, _ClipAdjoint.apply(tensor, max_norm, stats, per_sample, valid))
