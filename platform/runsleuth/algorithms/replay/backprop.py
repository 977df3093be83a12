"""Runs dense layers forward and backward without autograd, in preallocated buffers.

An update of SAC or DQN is a few small matrix products. Next to those, autograd's graph, its allocations and its copies
between layouts take a large part of the time. The buffers are [units, rows], since a product with only a few
columns takes up to ten times as long as its transpose. What goes in and comes out is [rows, units].
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from runsleuth.models.dense import Dense, tanh_of_half_
from runsleuth.torch_private import activation_adjoint

Operation = Callable[[], object]


class Affine(NamedTuple):
    """Holds views of one layer's weights and gradients. A leading axis, if any, stacks several networks."""

    weight: Tensor  # [..., inputs, outputs]
    bias: Tensor  # [..., 1, outputs]
    weight_gradient: Tensor | None  # These are None in a layer that is never trained.
    bias_gradient: Tensor | None

    @staticmethod
    def of(weight: Tensor, bias: Tensor) -> "Affine":
        """Return views of parameters in `nn.Linear`'s layout: [..., outputs, inputs] and [..., outputs]."""
        return Affine(
            weight=weight.detach().mT,
            bias=bias.detach().unsqueeze(-2),
            weight_gradient=None if weight.grad is None else weight.grad.mT,
            bias_gradient=None if bias.grad is None else bias.grad.unsqueeze(-2),
        )

    def apply(self, inputs: Tensor) -> Tensor:
        """Return one network's outputs, [rows, outputs], from [rows, inputs]."""
        return torch.addmm(self.bias, inputs, self.weight)


class Backprop:
    """The passes for a fixed number of rows, through hidden layers and through heads that read the last of them.

    The backward pass covers the first `rows`. The forward pass also covers `further_rows`, which get no gradient.
    """

    def __init__(
        self, hidden: Sequence[Affine], heads: Sequence[Affine], activation: str, rows: int, further_rows: int = 0
    ) -> None:
        new = heads[0].weight.new_empty
        stack = heads[0].weight.shape[:-2]
        product, add_product = (torch.bmm, torch.baddbmm) if stack else (torch.mm, torch.addmm)
        self._inputs = new([*hidden, *heads][0].weight.shape[-2], rows + further_rows).mT
        activations = [self._inputs.mT.expand(*stack, -1, -1)]  # the inputs of each layer
        self._forward: list[Operation] = []

        def outputs_of(layer: Affine, scale: int = 1) -> Tensor:
            outputs = new(*stack, layer.weight.shape[-1], rows + further_rows)
            factors = (layer.bias.mT, layer.weight.mT, activations[-1])
            self._forward.append(partial(add_product, *factors, beta=scale, alpha=scale, out=outputs))
            return outputs

        scale, activate = (2, tanh_of_half_) if activation == "tanh" else (1, torch.relu_)
        for layer in hidden:
            activations.append(outputs_of(layer, scale))
            self._forward.append(partial(activate, activations[-1]))
        self._outputs = [outputs_of(head).mT for head in heads]

        self._head_adjoints = [new(*stack, head.weight.shape[-1], rows).mT for head in heads]
        layers = [(head, adjoint.mT) for head, adjoint in zip(heads, self._head_adjoints, strict=True)]
        self._backward: list[tuple[str, Operation]] = []  # each with what it leads to
        for depth in reversed(range(len(activations))):
            inputs = activations[depth][..., :rows]
            below = new(inputs.shape)
            for index, (layer, adjoint) in enumerate(layers):
                if layer.weight_gradient is not None and layer.bias_gradient is not None:
                    self._backward += [
                        ("weights", partial(product, adjoint, inputs.mT, out=layer.weight_gradient.mT)),
                        ("weights", partial(torch.sum, adjoint, dim=-1, keepdim=True, out=layer.bias_gradient.mT)),
                    ]
                add_adjoint = partial(add_product, below, layer.weight, adjoint, beta=min(index, 1), out=below)
                self._backward.append(("hidden" if depth else "inputs", add_adjoint))
            if depth:
                self._backward.append(("hidden", partial(activation_adjoint, below, inputs, activation)))
                layers = [(hidden[depth - 1], below)]
        self._input_adjoints = below.mT.unbind() if stack else [below.mT]

    @staticmethod
    def of(network: Dense, rows: int, further_rows: int = 0, other_heads: Sequence[nn.Linear] = ()) -> "Backprop":
        """Return the passes for a network, whose last layer is the first head."""
        layers = [Affine.of(layer.weight, layer.bias) for layer in (*network.linears, *other_heads)]
        depth = len(network.linears) - 1
        return Backprop(layers[:depth], layers[depth:], network.activation, rows, further_rows)

    def forward(self, inputs: Tensor) -> list[Tensor]:
        """Return each head's outputs, [..., rows, outputs], until the next pass. `inputs` is [rows, features]."""
        self._inputs.copy_(inputs)
        for operation in self._forward:
            operation()
        return self._outputs

    def backward(self, *head_adjoints: Tensor, to_weights: bool = True, to_inputs: bool = False) -> Tensor | None:
        """Backpropagate through the latest forward pass.

        Args:
            head_adjoints: one for each head, [..., rows, outputs].
            to_weights: whether to write every layer's gradients.
            to_inputs: whether to return the adjoint of the inputs, [rows, features].
        """
        for buffer, adjoint in zip(self._head_adjoints, head_adjoints, strict=True):
            buffer.copy_(adjoint)
        is_wanted = {"weights": to_weights, "inputs": to_inputs, "hidden": True}
        for target, operation in self._backward:
            if is_wanted[target]:
                operation()
        return reduce(torch.add, self._input_adjoints) if to_inputs else None
