"""SAC's two Q-networks, stacked so that they run as one."""

import torch
from torch import nn

from runsleuth.models.backprop import Backprop
from runsleuth.models.dense import Dense

TWINS = 2


class TwinCritics(nn.Module):
    """Holds two independent networks with one output each. Each layer of both is one batched product.

    `widths` has the input's width, and then the hidden layers'. A weight is [2, outputs, inputs].
    """

    def __init__(self, widths: list[int], activation: str, *, orthogonal: bool) -> None:
        super().__init__()
        networks = [Dense([*widths, 1], activation, last_gain=1.0, orthogonal=orthogonal) for _ in range(TWINS)]
        pairs = list(zip(*(network.linears for network in networks), strict=True))
        self.weights = nn.ParameterList(torch.stack([layer.weight for layer in pair]) for pair in pairs)
        self.biases = nn.ParameterList(torch.stack([layer.bias for layer in pair]) for pair in pairs)
        self.activation = activation

    def backprop(self, rows: int) -> Backprop:
        """Return a `Backprop` for both networks. Its one head gives [2, rows, 1]."""
        layers = list(zip(self.weights, self.biases, strict=True))
        return Backprop(layers[:-1], layers[-1:], self.activation, rows)
