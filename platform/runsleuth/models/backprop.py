"""Runs dense layers forward and backward without autograd, in preallocated buffers.

An update of small networks is a few matrix products. Next to those, autograd's graph, its allocations and its copies
between layouts take a large part of the time. The buffers are [units, rows], since a product with only a few
columns takes up to ten times as long as its transpose. What goes in and comes out is [rows, units].
"""

from collections.abc import Sequence
from functools import reduce
from typing import Self, cast

import torch
from torch import Tensor, nn

from runsleuth.models.dense import Dense
from runsleuth.models.kernels import Operations, kernels_for

Layer = tuple[Tensor, Tensor]  # [..., outputs, inputs] and [..., outputs]. A leading axis stacks several networks.
FEW_FEATURES = 32  # Beyond this, transposing the inputs costs more than it saves.


class Forward:
    """The pass for a fixed number of rows, through hidden layers and through heads that read the last of them.

    `inputs` is [rows, features], and `outputs` has [..., rows, outputs] for each head. Stacked networks have stacked
    heads, or else each has a head of its own.
    """

    def __init__(self, hidden: Sequence[Layer], heads: Sequence[Layer], activation: str, rows: int) -> None:
        weights = [weight for weight, _ in (*hidden, *heads)]
        new, (*stack, _, features) = weights[0].new_empty, weights[0].shape
        self._kernels = kernels_for(weights[0].device, rows * max(weight.shape[-2:].numel() for weight in weights))
        self.inputs = new(features, rows).mT if features <= FEW_FEATURES else new(rows, features)
        self._activations = [self.inputs.mT.expand(*stack, -1, -1)]  # the inputs of each layer
        self._forward: Operations = []

        def outputs_of(weight: Tensor, bias: Tensor, inputs: Tensor, activation: str | None = None) -> Tensor:
            outputs = new(*bias.shape, rows)
            self._forward += self._kernels.layer(weight.detach(), bias.detach(), inputs, outputs, activation)
            return outputs

        for layer in hidden:
            self._activations.append(outputs_of(*layer, self._activations[-1], activation))
        last = _for_each(heads, self._activations[-1])
        self.outputs = [outputs_of(*head, inputs).mT for head, inputs in zip(heads, last, strict=True)]

    @classmethod
    def of(cls, network: Dense, rows: int, other_heads: Sequence[nn.Linear] = (), **options: int) -> Self:
        """Return the passes for a network, whose last layer is the first head."""
        layers: list[Layer] = [(layer.weight, layer.bias) for layer in (*network.linears, *other_heads)]
        depth = len(network.linears) - 1
        return cls(layers[:depth], layers[depth:], network.activation, rows, **options)

    def forward(self, inputs: Tensor | None = None) -> list[Tensor]:
        """Return `outputs`, which hold until the next pass. Give `inputs`, or else fill that buffer first."""
        if inputs is not None:
            self.inputs.copy_(inputs)
        self._kernels.run(self._forward)
        return self.outputs


class Backprop(Forward):
    """Adds the backward pass, which covers the first `rows`. The forward pass also covers `further_rows`.

    `adjoints` has [..., rows, outputs] for each head. Gradients go into the `grad` tensors that the layers have when
    this is made.
    """

    def __init__(
        self, hidden: Sequence[Layer], heads: Sequence[Layer], activation: str, rows: int, further_rows: int = 0
    ) -> None:
        super().__init__(hidden, heads, activation, rows + further_rows)
        kernels, new = self._kernels, self.inputs.new_zeros
        self.adjoints = [new(*bias.shape, rows).mT for _, bias in heads]
        layers, adjoints = heads, [adjoint.mT for adjoint in self.adjoints]
        self._backward: list[tuple[str, Operations]] = []  # each with what it leads to
        for depth in reversed(range(len(self._activations))):
            inputs = self._activations[depth][..., :rows]
            below = new(inputs.shape)
            parts = zip(layers, adjoints, _for_each(layers, inputs), _for_each(layers, below), strict=True)
            for index, ((weight, bias), adjoint, own_inputs, own_below) in enumerate(parts):
                if weight.grad is not None:
                    self._backward.append(("weights", kernels.sum_rows(adjoint, cast(Tensor, bias.grad))))
                    self._backward.append(("weights", kernels.product(adjoint, own_inputs.mT, weight.grad)))
                adds = index > 0 and own_below is below
                to_below = kernels.product(weight.detach().mT, adjoint, own_below, adds)
                self._backward.append(("hidden" if depth else "inputs", to_below))
            if depth:
                self._backward.append(("hidden", kernels.activation_adjoint(below, inputs, activation)))
                layers, adjoints = [hidden[depth - 1]], [below]
        self._input_adjoints = below.mT.unbind() if below.ndim > 2 else [below.mT]

    def backward(self, *adjoints: Tensor, to_weights: bool = True, to_inputs: bool = False) -> Tensor | None:
        """Backpropagate through the latest forward pass.

        Args:
            adjoints: one for each head, [..., rows, outputs]. Give them, or else fill those buffers first.
            to_weights: whether to write every layer's gradients.
            to_inputs: whether to return the adjoint of the inputs, [rows, features].
        """
        for buffer, adjoint in zip(self.adjoints, adjoints, strict=bool(adjoints)):
            buffer.copy_(adjoint)
        is_wanted = {"weights": to_weights, "inputs": to_inputs, "hidden": True}
        self._kernels.run([each for target, operations in self._backward if is_wanted[target] for each in operations])
        return reduce(torch.add, self._input_adjoints) if to_inputs else None


def _for_each(layers: Sequence[Layer], activations: Tensor) -> Sequence[Tensor]:
    """Return the part of [..., units, rows] that each layer reads."""
    weight, _ = layers[0]
    return activations.unbind() if weight.ndim < activations.ndim else [activations] * len(layers)
