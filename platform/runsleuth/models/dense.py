"""A multilayer perceptron. This module depends only on torch."""

import math
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from runsleuth.small_ops import scalar

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
HIDDEN_GAIN = math.sqrt(2)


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


def tanh_of_half_(doubled: Tensor) -> Tensor:
    """Overwrite `doubled`, of any shape, with `tanh(doubled / 2) = 2 * sigmoid(doubled) - 1`, and return it.

    On AMD's processors, torch's tanh takes over three times as long as its sigmoid. On Intel's, the two are level.
    """
    return torch.add(scalar(-1), doubled.sigmoid_(), alpha=2, out=doubled)


class Dense(nn.Sequential):
    """Applies linear layers, with an activation after all but the last.

    `widths` runs from the input's width to the output's. `last_gain` scales the last layer's initial weights.
    """

    def __init__(self, widths: list[int], activation: str, last_gain: float, *, orthogonal: bool = True) -> None:
        layers: list[nn.Module] = []
        for width_in, width_out in pairwise(widths[:-1]):
            layers.append(initialized(nn.Linear(width_in, width_out), HIDDEN_GAIN, orthogonal=orthogonal))
            layers.append(ACTIVATIONS[activation]())
        layers.append(initialized(nn.Linear(widths[-2], widths[-1]), last_gain, orthogonal=orthogonal))
        super().__init__(*layers)
        self.activation = activation
        self.linears = [layer for layer in self if isinstance(layer, nn.Linear)]

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [..., inputs] to [..., outputs]. With gradients off, as in sampling, a faster path is taken."""
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or inputs.ndim != 2:
            return cast(Tensor, super().forward(inputs))
        *hidden, last = self.linears
        for layer in hidden:
            if self.activation == "tanh":
                inputs = tanh_of_half_(torch.addmm(layer.bias, inputs, layer.weight.T, beta=2, alpha=2))
            else:
                inputs = linear(inputs, layer.weight, layer.bias).relu_()
        return linear(inputs, last.weight, last.bias)
