"""A stack of dense layers that is fast on CPUs. Needs torch and nothing else.

torch gives float32 products and tanh to MKL, which takes slow paths on AMD's processors. oneDNN, which torch also
ships, picks its kernels by instruction set, and applies the bias and the activation in the same pass.
"""

import math
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from runsleuth.torch_private import HAS_ONEDNN_LINEAR, activation_adjoint, onednn_linear

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
FEWEST_ROWS = 64  # below this, oneDNN's cost for each call outweighs its speed
NARROWEST = 16  # and so it does for a product with a side shorter than this


def initialized(layer: nn.Linear | nn.Conv2d, gain: float) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def _product(left: Tensor, right: Tensor) -> Tensor:
    return onednn_linear(left, right.T) if min(*left.shape, right.shape[1]) >= NARROWEST else left @ right


class _Stack(torch.autograd.Function):
    """All the layers as one node of the graph. `parameters` are each layer's weight and then its bias."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, activation: str, *parameters: Tensor) -> Tensor:
        weights, biases, layers = parameters[::2], parameters[1::2], [inputs]
        for weight, bias in zip(weights[:-1], biases, strict=False):
            layers.append(onednn_linear(layers[-1], weight, bias, activation))
        ctx.activation = activation
        ctx.save_for_backward(*layers, *weights)
        return _product(layers[-1], weights[-1].T).add_(biases[-1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, adjoint: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        layers, weights = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        gradients: list[Tensor] = []
        for depth in reversed(range(len(weights))):
            gradients[:0] = _product(adjoint.T, layers[depth]), adjoint.sum(dim=0)
            if depth:
                adjoint = activation_adjoint(_product(adjoint, weights[depth]), layers[depth], ctx.activation)
        return _product(adjoint, weights[0]) if ctx.needs_input_grad[0] else None, None, *gradients


class Dense(nn.Sequential):
    """Linear layers of the given widths, with an activation after all but the last."""

    def __init__(self, widths: list[int], activation: str, last_gain: float) -> None:
        layers: list[nn.Module] = []
        for before, after in pairwise(widths[:-1]):
            layers += [initialized(nn.Linear(before, after), math.sqrt(2)), ACTIVATIONS[activation]()]
        super().__init__(*layers, initialized(nn.Linear(widths[-2], widths[-1]), last_gain))
        self.activation = activation
        self._linears = [layer for layer in self if isinstance(layer, nn.Linear)]

    def forward(self, inputs: Tensor) -> Tensor:
        if (
            torch.compiler.is_compiling()
            or not (HAS_ONEDNN_LINEAR and torch.backends.mkldnn.enabled and inputs.is_cpu)
            or (inputs.dtype, inputs.ndim) != (torch.float32, 2)
            or len(inputs) < FEWEST_ROWS
            or torch.is_autocast_enabled("cpu")
        ):
            return cast(Tensor, super().forward(inputs))
        parameters = [parameter for layer in self._linears for parameter in (layer.weight, layer.bias)]
        return cast(Tensor, _Stack.apply(inputs, self.activation, *parameters))
