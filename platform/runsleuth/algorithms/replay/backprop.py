"""Runs dense layers forward and backward without autograd, in preallocated buffers.

An update of SAC or DQN is a few small matrix products. Next to those, autograd's graph, its allocations and its copies
between layouts take a large part of the time. The buffers are [units, rows], since a product with only a few
columns takes up to ten times as long as its transpose. What goes in and comes out is [rows, units].
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor, nn

from runsleuth.models.dense import Dense, tanh_of_half_
from runsleuth.torch_private import activation_adjoint

Layer = tuple[Tensor, Tensor]  # [..., outputs, inputs] and [..., outputs]. A leading axis stacks several networks.
Operation = Callable[[], object]


class Backprop:
    """The passes for a fixed number of rows, through hidden layers and through heads that read the last of them.

    The backward pass covers the first `rows`. The forward pass also covers `further_rows`, which get no gradient.
    Gradients go into the `grad` tensors that the layers have when this is made.
    """

    def __init__(
        self, hidden: Sequence[Layer], heads: Sequence[Layer], activation: str, rows: int, further_rows: int = 0
    ) -> None:
        first_weight, _ = [*hidden, *heads][0]
        new, stack = first_weight.new_empty, first_weight.shape[:-2]
        product, add_product = (torch.bmm, torch.baddbmm) if stack else (torch.mm, torch.addmm)
        self._inputs = new(first_weight.shape[-1], rows + further_rows).mT
        activations = [self._inputs.mT.expand(*stack, -1, -1)]  # the inputs of each layer
        self._forward: list[Operation] = []

        def outputs_of(weight: Tensor, bias: Tensor, scale: int = 1) -> Tensor:
            outputs = new(*bias.shape, rows + further_rows)
            factors = (bias.detach()[..., None], weight.detach(), activations[-1])
            self._forward.append(partial(add_product, *factors, beta=scale, alpha=scale, out=outputs))
            return outputs

        scale, activate = (2, tanh_of_half_) if activation == "tanh" else (1, torch.relu_)
        for layer in hidden:
            activations.append(outputs_of(*layer, scale))
            self._forward.append(partial(activate, activations[-1]))
        self._outputs = [outputs_of(*head).mT for head in heads]

        self._head_adjoints = [new(*bias.shape, rows).mT for _, bias in heads]
        layers = [(*head, adjoint.mT) for head, adjoint in zip(heads, self._head_adjoints, strict=True)]
        self._backward: list[tuple[str, Operation]] = []  # each with what it leads to
        for depth in reversed(range(len(activations))):
            inputs = activations[depth][..., :rows]
            below = new(inputs.shape)
            for index, (weight, bias, adjoint) in enumerate(layers):
                self._backward.append(("weights", partial(product, adjoint, inputs.mT, out=weight.grad)))
                self._backward.append(("weights", partial(torch.sum, adjoint, dim=-1, out=bias.grad)))
                add_adjoint = partial(add_product, below, weight.detach().mT, adjoint, beta=min(index, 1), out=below)
                self._backward.append(("hidden" if depth else "inputs", add_adjoint))
            if depth:
                self._backward.append(("hidden", partial(activation_adjoint, below, inputs, activation)))
                layers = [(*hidden[depth - 1], below)]
        self._input_adjoints = below.mT.unbind() if stack else [below.mT]

    @staticmethod
    def of(network: Dense, rows: int, further_rows: int = 0, other_heads: Sequence[nn.Linear] = ()) -> "Backprop":
        """Return the passes for a network, whose last layer is the first head."""
        layers = [(layer.weight, layer.bias) for layer in (*network.linears, *other_heads)]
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
