"""Runs a policy network and a value network as one, forward and backward, without autograd.

The two have the same hidden widths, so each hidden layer of both is one batched product. Outputs are laid out as
[outputs, rows]. A reduction over a few actions then runs along whole vectors of rows, which is several times faster.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runsleuth.nn.dense import Dense, tanh_of_half_
from runsleuth.nn.torch_private import activation_adjoint

NETWORKS = 2  # the policy, and then the value


class Layer(NamedTuple):
    """Holds views of one layer's part of the flat weights, and of the flat gradient."""

    weight: Tensor  # [networks, inputs, outputs] in a hidden layer, and [outputs, inputs] in a head
    bias: Tensor  # [networks, 1, outputs] in a hidden layer, and [outputs, 1] in a head
    weight_gradient: Tensor
    bias_gradient: Tensor


class StackedNetworks:
    """Holds a flat working copy of both networks' weights, with a flat gradient. The modules are never changed.

    `parameters` lists the modules' own tensors, and `split` cuts a flat tensor into views that match them.
    """

    def __init__(self, policy: Dense, value: Dense, log_std: Tensor | None) -> None:
        self.activation = policy.activation
        self.parameters: list[Tensor] = []
        self._shapes: list[tuple[int, ...]] = []
        for of_policy, of_value in zip(policy.linears[:-1], value.linears[:-1], strict=True):
            self.parameters += [of_policy.weight, of_value.weight, of_policy.bias, of_value.bias]
            outputs, inputs = of_policy.weight.shape
            self._shapes += [(NETWORKS, inputs, outputs), (NETWORKS, 1, outputs)]
        for head in (policy.linears[-1], value.linears[-1]):
            self.parameters += [head.weight, head.bias]
            self._shapes += [(head.out_features, head.in_features), (head.out_features, 1)]
        if log_std is not None:
            self.parameters.append(log_std)
            self._shapes.append((len(log_std), 1))

        self.weights = self.parameters[0].new_zeros(sum(parameter.numel() for parameter in self.parameters))
        self.gradient = torch.zeros_like(self.weights)
        weights = _views(self.weights, self._shapes)
        gradients = _views(self.gradient, self._shapes)
        self.log_std = None if log_std is None else weights.pop()
        self.log_std_gradient = None if log_std is None else gradients.pop()
        layers = map(Layer, weights[::2], weights[1::2], gradients[::2], gradients[1::2])
        *self.hidden, self.policy_head, self.value_head = layers
        self._buffers: dict[int, list[tuple[Tensor, Tensor]]] = {}  # by the number of rows
        self._layer_inputs: list[Tensor] = []  # of the latest forward pass

    def split(self, flat: Tensor) -> list[Tensor]:
        """Return views of a flat tensor, in the order and the shapes of `parameters`."""
        parts: list[Tensor] = []
        for view in _views(flat, self._shapes):
            parts += view.mT.unbind() if view.ndim == 3 else [view]
        return [part.view_as(parameter) for part, parameter in zip(parts, self.parameters, strict=True)]

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the policy's outputs as [outputs, rows], and the values as [rows]. `features` is [rows, features]."""
        inputs = features.expand(NETWORKS, -1, -1)
        self._layer_inputs = [inputs]
        for layer, (outputs, _) in zip(self.hidden, self._buffers_for(features.shape[0]), strict=True):
            if self.activation == "tanh":
                inputs = tanh_of_half_(torch.baddbmm(layer.bias, inputs, layer.weight, beta=2, alpha=2, out=outputs))
            else:
                inputs = torch.baddbmm(layer.bias, inputs, layer.weight, out=outputs).relu_()
            self._layer_inputs.append(inputs)
        of_policy, of_value = inputs.mT.unbind()
        policy_outputs = torch.addmm(self.policy_head.bias, self.policy_head.weight, of_policy)
        values = torch.addmm(self.value_head.bias, self.value_head.weight, of_value)
        return policy_outputs, values[0]

    def backward(self, policy_adjoint: Tensor, value_adjoint: Tensor) -> None:
        """Write every layer's gradient, from the adjoints of what `forward` has just returned."""
        buffers = self._buffers_for(value_adjoint.shape[0])
        heads = ((self.policy_head, policy_adjoint), (self.value_head, value_adjoint[None]))
        for network, (head, adjoint) in enumerate(heads):
            torch.mm(adjoint, self._layer_inputs[-1][network], out=head.weight_gradient)
            torch.sum(adjoint, dim=1, keepdim=True, out=head.bias_gradient)
            if buffers:
                torch.mm(adjoint.T, head.weight, out=buffers[-1][1][network])

        for depth in reversed(range(len(self.hidden))):
            layer = self.hidden[depth]
            outputs, adjoint = buffers[depth]
            activation_adjoint(adjoint, outputs, self.activation)
            torch.bmm(self._layer_inputs[depth].mT, adjoint, out=layer.weight_gradient)
            torch.sum(adjoint, dim=1, keepdim=True, out=layer.bias_gradient)
            if depth > 0:
                torch.bmm(adjoint, layer.weight.mT, out=buffers[depth - 1][1])

    def _buffers_for(self, rows: int) -> list[tuple[Tensor, Tensor]]:
        """Return room for each hidden layer's outputs and their adjoint. New memory would cost page faults."""
        if rows not in self._buffers:
            # The minibatches of one update differ by a row at most.
            self._buffers = {size: kept for size, kept in self._buffers.items() if abs(size - rows) == 1}
            shapes = [(NETWORKS, rows, layer.weight.shape[2]) for layer in self.hidden]
            self._buffers[rows] = [(self.weights.new_empty(shape), self.weights.new_empty(shape)) for shape in shapes]
        return self._buffers[rows]


def _views(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
