"""Every use of a private torch name. A test fails when one of them moves."""

from typing import Any, cast

import torch
from torch import Tensor

HAS_ONEDNN_LINEAR = torch.backends.cpu.get_cpu_capability().startswith("AVX") and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    """`linear` and then `tanh` or `relu`, in one kernel that has no gradient. Inductor calls it too."""
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, activation, [], ""))


def activation_adjoint(adjoint: Tensor, outputs: Tensor, activation: str) -> Tensor:
    """The adjoint before an activation, from that after it and from its outputs, in one pass."""
    if activation == "tanh":
        return cast(Tensor, torch.ops.aten.tanh_backward.default(adjoint, outputs))
    return cast(Tensor, torch.ops.aten.threshold_backward.default(adjoint, outputs, 0))


def result_shape(node: Any) -> tuple[int, ...]:
    """Of what an autograd node's operation gave on the way forward."""
    return tuple(node._input_metadata[0].shape)
