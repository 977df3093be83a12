"""Provides a stack of dense layers that is fast on CPUs. It needs torch and nothing else.

torch gives float32 products and tanh to MKL, which takes slow paths on AMD's processors. oneDNN, which torch also
ships, picks its kernels by instruction set, and applies the bias and the activation in the same pass.
"""

import math
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from runsleuth.nn.torch_private import HAS_ONEDNN_LINEAR, activation_adjoint, onednn_linear

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
HIDDEN_GAIN = math.sqrt(2)
# For a smaller batch, or a product with a shorter side, oneDNN's cost for each call outweighs its speed.
FEWEST_ROWS = 64
SHORTEST_SIDE = 16


def initialized(layer: nn.Linear | nn.Conv2d, gain: float, *, orthogonal: bool = True) -> nn.Module:
    """Give the layer orthogonal weights and a bias of zero, or else leave it torch's uniform ones. Return it.

    Saxe, McClelland and Ganguli (2014), "Exact Solutions to the Nonlinear Dynamics of Learning in Deep Linear
    Neural Networks".
    """
    if not orthogonal:
        return layer
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, from whichever library is faster at that size."""
    if min(*left.shape, right.shape[1]) >= SHORTEST_SIDE:
        return onednn_linear(left, right.T)
    return left @ right


def _suits_onednn(inputs: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and HAS_ONEDNN_LINEAR
        and bool(torch.backends.mkldnn.enabled)
        and inputs.is_cpu
        and inputs.dtype == torch.float32
        and inputs.ndim == 2
        and len(inputs) >= FEWEST_ROWS
        and not torch.is_autocast_enabled("cpu")
    )


class _Stack(torch.autograd.Function):
    """Runs all the layers as one node of the graph. `parameters` are each layer's weight and then its bias."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, activation: str, *parameters: Tensor) -> Tensor:
        weights = parameters[::2]
        biases = parameters[1::2]
        layer_inputs = [inputs]
        for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
            layer_inputs.append(onednn_linear(layer_inputs[-1], weight, bias, activation))
        ctx.activation = activation
        ctx.save_for_backward(*layer_inputs, *weights)
        return _product(layer_inputs[-1], weights[-1].T).add_(biases[-1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, adjoint: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        layer_count = len(saved) // 2
        layer_inputs = saved[:layer_count]
        weights = saved[layer_count:]

        # In each round, `adjoint` is the gradient at that layer's output, before its activation.
        gradients: list[Tensor] = []
        for layer in reversed(range(layer_count)):
            weight_gradient = _product(adjoint.T, layer_inputs[layer])
            bias_gradient = adjoint.sum(dim=0)
            gradients = [weight_gradient, bias_gradient, *gradients]
            if layer > 0:
                adjoint = _product(adjoint, weights[layer])
                adjoint = activation_adjoint(adjoint, layer_inputs[layer], ctx.activation)
        input_gradient = _product(adjoint, weights[0]) if ctx.needs_input_grad[0] else None
        return input_gradient, None, *gradients


class Dense(nn.Sequential):
    """Applies linear layers, with an activation after all but the last.

    `widths` runs from the input's width to the output's. `last_gain` scales the last layer's first weights.
    """

    def __init__(self, widths: list[int], activation: str, last_gain: float, *, orthogonal: bool = True) -> None:
        layers: list[nn.Module] = []
        for width_in, width_out in pairwise(widths[:-1]):
            layers.append(initialized(nn.Linear(width_in, width_out), HIDDEN_GAIN, orthogonal=orthogonal))
            layers.append(ACTIVATIONS[activation]())
        layers.append(initialized(nn.Linear(widths[-2], widths[-1]), last_gain, orthogonal=orthogonal))
        super().__init__(*layers)
        self.activation = activation
        self._linears = [layer for layer in self if isinstance(layer, nn.Linear)]

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the outputs, through oneDNN where that is faster and through torch's own layers elsewhere."""
        if not _suits_onednn(inputs):
            return cast(Tensor, super().forward(inputs))
        parameters = [parameter for layer in self._linears for parameter in (layer.weight, layer.bias)]
        return cast(Tensor, _Stack.apply(inputs, self.activation, *parameters))
