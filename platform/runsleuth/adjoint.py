"""Row-wise clipping of adjoints, and its statistics. Needs torch and nothing else."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

__all__ = ["AdjointStats", "clip_adjoint", "clip_rows"]

SMALLEST_TRUSTED_NORM = 1e-12


@dataclass(frozen=True)
class Totals:
    """Sums and counts, which unlike means can be pooled over learners."""

    rows: int
    clipped: int
    nonfinite: int
    norm_sum: float
    norm_max: float

    def __add__(self, other: "Totals") -> "Totals":
        counts = self.rows + other.rows, self.clipped + other.clipped, self.nonfinite + other.nonfinite
        return Totals(*counts, self.norm_sum + other.norm_sum, max(self.norm_max, other.norm_max))


NO_ROWS = Totals(0, 0, 0, 0.0, 0.0)


def pooled_metrics(parts: Iterable[Totals]) -> dict[str, float]:
    pooled = sum(parts, NO_ROWS)
    return {
        "action_adjoint_preclip_mean_norm": pooled.norm_sum / max(pooled.rows - pooled.nonfinite, 1),
        "action_adjoint_preclip_max_norm": pooled.norm_max,
        "action_adjoint_clipped_fraction": pooled.clipped / max(pooled.rows, 1),
        "action_adjoint_nonfinite_fraction": pooled.nonfinite / max(pooled.rows, 1),
    }


class AdjointStats:
    """Statistics of the rows that were clipped with it. They stay on `device` until `metrics` reads them."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        # Integers, because a float32 counter stops counting at 2**24.
        self._counts = torch.zeros(3, dtype=torch.int64, device=device)
        wide = torch.float32 if self._counts.device.type == "mps" else torch.float64
        self._norm_sum = torch.zeros((), dtype=wide, device=device)
        self._norm_max = torch.zeros((), dtype=wide, device=device)
        self._on_host = NO_ROWS  # what a learner on a CPU has counted there

    def metrics(self) -> dict[str, float]:
        """The four statistics of all rows so far. Each is 0 before the first row."""
        return pooled_metrics([self.totals()])

    def totals(self) -> Totals:
        rows, clipped, nonfinite = self._counts.tolist()
        return Totals(rows, clipped, nonfinite, self._norm_sum.item(), self._norm_max.item()) + self._on_host

    def record_totals(self, totals: Totals) -> None:
        self._on_host += totals

    def record(self, peak: Tensor, length: Tensor, clipped: Tensor, finite: Tensor, counted: Tensor | None) -> None:
        flags = torch.stack([torch.ones_like(finite), clipped, ~finite])
        self._counts.add_((flags if counted is None else flags & counted).sum(dim=1))
        norms = peak.to(self._norm_sum.dtype) * length
        self._norm_sum.add_(norms.sum())
        self._norm_max.copy_(torch.maximum(self._norm_max, norms.amax()))


def check_limit(max_norm: float) -> None:
    if math.isnan(max_norm) or max_norm < 0:
        raise ValueError(f"max_norm must be 0 (off) or more, not {max_norm}")


def _check(tensor: Tensor, max_norm: float) -> None:
    check_limit(max_norm)
    if tensor.ndim < 2:
        raise ValueError(f"rows are clipped one by one, so the shape must be [rows, ...], not {list(tensor.shape)}")
    if not tensor.is_floating_point():
        raise ValueError(f"only floating-point tensors have adjoints, and this one is {tensor.dtype}")


def _clip_on_cpu(gradient: Tensor, max_norm: float, stats: AdjointStats, per_sample: float) -> Tensor | None:
    """A short cut for ordinary rows on a CPU, where reading a value costs no wait. None if it does not apply."""
    if torch.compiler.is_compiling() or not gradient.is_cpu or gradient.dtype != torch.float32 or not len(gradient):
        return None
    rows, limit = gradient.flatten(1), (max_norm or math.inf) / per_sample
    norms = torch.linalg.vector_norm(rows, dim=1)
    largest = norms.max().item()
    # Squares that overflowed or a NaN fail this, and so do rows so small that their squares underflow.
    if not (SMALLEST_TRUSTED_NORM < largest < math.inf and limit > SMALLEST_TRUSTED_NORM):
        return None
    clipped = int((norms > limit).count_nonzero()) if largest > limit else 0
    stats.record_totals(Totals(len(norms), clipped, 0, norms.sum().item() * per_sample, largest * per_sample))
    return (rows * (limit / norms).clamp_(max=1)[:, None]).view(gradient.shape) if clipped else gradient


def _clip(
    gradient: Tensor,
    max_norm: float,
    stats: AdjointStats | None,
    per_sample: Tensor | float = 1.0,
    counted: Tensor | None = None,
) -> Tensor:
    """Rows are judged at `per_sample` times their size. Rows outside `counted` are padding, left out of `stats`."""
    if not gradient.numel() or (max_norm == 0 and stats is None):
        return gradient
    rows = gradient.flatten(1).to(torch.promote_types(gradient.dtype, torch.float32))
    peak = rows.abs().amax(dim=1)
    finite = peak.isfinite()  # amax passes NaN on
    rows, peak = rows.where(finite[:, None], 0), peak.where(finite, 0)
    # Divide by the largest entry first: squaring 1e30 overflows float32. The norm is peak * length, and is
    # never formed in this dtype.
    direction = rows / peak.where(peak > 0, 1)[:, None]
    length = torch.linalg.vector_norm(direction, dim=1) * per_sample
    # The limit may itself lie beyond the dtype's range, so it is divided in two halves.
    root = math.sqrt(max_norm)
    allowed_peak = max_norm / length if max_norm <= torch.finfo(rows.dtype).max else root / length * root
    clipped = (peak > allowed_peak) & (max_norm > 0)
    if stats is not None:
        stats.record(peak.detach(), length.detach(), clipped, finite, counted)
    if max_norm == 0:
        return gradient
    rows = torch.where(clipped[:, None], direction * allowed_peak[:, None], rows)
    return rows.to(gradient.dtype).view(gradient.shape)


def clip_rows(gradient: Tensor, max_norm: float, stats: AdjointStats | None = None) -> Tensor:
    """Limit the L2 norm of each `gradient[i]` to `max_norm`, keeping its direction.

    Rows within the limit are unchanged, and a row with NaN or infinity becomes zeros. A limit of 0 returns
    `gradient` itself, and `stats` still measures it. Nothing here waits for the device.
    """
    _check(gradient, max_norm)
    return _clip(gradient, max_norm, stats)


class _ClipAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *settings: Any) -> Tensor:
        ctx.settings = settings
        # A copy, since autograd forbids changing a custom function's view in place.
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _clip(gradients[0], *ctx.settings), *(None for _ in ctx.settings)


class _ClipMeanAdjoint(_ClipAdjoint):
    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        quick = _clip_on_cpu(gradients[0], *ctx.settings)
        return _clip(gradients[0], *ctx.settings) if quick is None else quick, None, None, None


def clip_adjoint(tensor: Tensor, max_norm: float, stats: AdjointStats | None = None) -> Tensor:
    """The identity on the way forward, and `clip_rows` on the way back."""
    _check(tensor, max_norm)
    return cast(Tensor, _ClipAdjoint.apply(tensor, max_norm, stats))


def clip_sample_adjoints(tensor: Tensor, max_norm: float, stats: AdjointStats, valid: Tensor | None = None) -> Tensor:
    """`clip_adjoint` under a loss that is a mean over the `valid` rows, with the limit and statistics per sample."""
    _check(tensor, max_norm)
    if valid is None:
        return cast(Tensor, _ClipMeanAdjoint.apply(tensor, max_norm, stats, len(tensor)))
    return cast(Tensor, _ClipAdjoint.apply(tensor, max_norm, stats, valid.sum(), valid))
