"""Holds a policy network and a value network as one, so that each layer of both is one batched product.

With two threads, each core then keeps to one network's activations.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from runsleuth.arrays import Array, as_array
from runsleuth.models.backprop import Backprop, Layer
from runsleuth.models.dense import Dense

# Up to this many outputs, the value's head is padded with zeros to the policy's size, and the two are stacked too.
MAX_PADDED_OUTPUTS = 16


class _Passes(NamedTuple):
    """The passes for one number of rows, with views of their buffers."""

    backprop: Backprop
    inputs: Array  # [rows, features]
    outputs: tuple[Array, Array]  # the policy's, [outputs, rows], and the values, [rows]
    adjoints: tuple[Array, Array]  # of those


class StackedNetworks:
    """Holds a flat working copy of both networks' weights, with a flat gradient. The modules are never changed.

    `parameters` lists the modules' own tensors, and `split` cuts a flat tensor into views that match them.
    `log_std` is [dimensions] for Gaussian actions, and otherwise None. The policy may read only the leading features,
    and its weights for the others are then held at zero.
    """

    def __init__(self, policy: Dense, value: Dense, log_std: Tensor | None) -> None:
        self._activation = policy.activation
        self._depth = len(policy.linears) - 1
        groups = [list(pair) for pair in zip(policy.linears, value.linears, strict=True)]
        if self._depth and policy.linears[-1].out_features > MAX_PADDED_OUTPUTS:
            groups += [[head] for head in groups.pop()]
        self._stacked: list[list[Tensor]] = []  # the parameters that share each part of the flat weights
        self._shapes: list[tuple[int, ...]] = []
        for layers in groups:
            shape = (2, layers[0].out_features) if len(layers) > 1 else (layers[0].out_features,)
            self._stacked += [[layer.weight for layer in layers], [layer.bias for layer in layers]]
            self._shapes += [(*shape, layers[-1].in_features), shape]
        if log_std is not None:
            self._stacked.append([log_std])
            self._shapes.append(log_std.shape)
        self.parameters = [parameter for stacked in self._stacked for parameter in stacked]

        self.weights = self.parameters[0].new_zeros(sum(map(math.prod, self._shapes)))
        self.gradient = torch.zeros_like(self.weights)
        parts, gradients = self._parts(self.weights), self._parts(self.gradient)
        for part, gradient in zip(parts, gradients, strict=True):
            part.grad = gradient
        self.log_std = None if log_std is None else as_array(parts.pop()[:, None])  # [dimensions, 1]
        self.log_std_gradient = None if log_std is None else as_array(gradients[-1])  # [dimensions]
        self._layers: list[Layer] = list(zip(parts[::2], parts[1::2], strict=True))
        self._unread_gradient = gradients[0][0, :, policy.linears[0].in_features :]
        hidden_units = 2 * sum(layer.out_features for layer in policy.linears[:-1])
        self.bytes_per_row = 2 * hidden_units * self.weights.itemsize  # of the outputs and their adjoints
        self._passes: dict[int, _Passes] = {}  # by the number of rows

    def _parts(self, flat: Tensor) -> list[Tensor]:
        """Cut a flat tensor, [all weights], into each stacked weight and bias, and any log deviations."""
        parts = flat.split([math.prod(shape) for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def split(self, flat: Tensor) -> list[Tensor]:
        """Return views of a flat tensor, [all weights], in the order and the shapes of `parameters`."""
        return [
            padded[tuple(map(slice, parameter.shape))]
            for part, stacked in zip(self._parts(flat), self._stacked, strict=True)
            for padded, parameter in zip(part if len(stacked) > 1 else [part], stacked, strict=True)
        ]

    def forward(self, features: Array) -> tuple[Array, Array]:
        """Return the policy's outputs as [outputs, rows], and the values as [rows]. `features` is [rows, features].

        The next pass overwrites both.
        """
        rows = len(features)
        if self.weights.is_cuda:  # Allocation is cheap there, and a CUDA graph must own all the memory that it writes.
            self._passes.clear()
        if rows not in self._passes:
            # The minibatches of one update differ by a row at most.
            self._passes = {size: kept for size, kept in self._passes.items() if abs(size - rows) == 1}
            self._passes[rows] = self._new_passes(rows)
        passes = self._passes[rows]
        passes.inputs[...] = features
        passes.backprop.forward()
        return passes.outputs

    def backward(self, policy_adjoint: Array, value_adjoint: Array) -> None:
        """Write the gradient of the mean loss, from the per-sample adjoints of the latest `forward`'s outputs.

        Args:
            policy_adjoint: [outputs, rows].
            value_adjoint: [rows].
        """
        rows = len(value_adjoint)
        passes = self._passes[rows]
        passes.adjoints[0][...] = policy_adjoint / rows
        passes.adjoints[1][...] = value_adjoint / rows
        passes.backprop.backward()
        if self._unread_gradient.numel():
            self._unread_gradient.zero_()

    def _new_passes(self, rows: int) -> _Passes:
        passes = Backprop(self._layers[: self._depth], self._layers[self._depth :], self._activation, rows)
        return _Passes(passes, as_array(passes.inputs), *map(_policy_and_value, (passes.outputs, passes.adjoints)))


def _policy_and_value(heads: list[Tensor]) -> tuple[Array, Array]:
    """Return views of [outputs, rows] and [rows], from two heads of [rows, outputs] or one stack of them."""
    policy, value = heads if len(heads) > 1 else heads[0]
    return as_array(policy.T), as_array(value[:, 0])
