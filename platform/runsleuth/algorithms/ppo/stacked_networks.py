"""Runs a policy network and a value network as one, forward and backward, without autograd.

The two have the same hidden widths, so each hidden layer of both is one batched product. Outputs are laid out as
[outputs, rows]. A reduction over a few actions then runs along whole vectors of rows, which is several times faster.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from runsleuth.models.dense import Dense, tanh_of_half_
from runsleuth.small_ops import scalar
from runsleuth.torch_private import activation_adjoint

NETWORKS = 2  # the policy, and then the value
# Up to this many outputs, the value's head is padded with zeros to the policy's size, and the two are one product.
# Each core then keeps to one network's activations. Beyond it, the padding would cost more than that saves.
MAX_PADDED_OUTPUTS = 16


class Layer(NamedTuple):
    """Views of one layer's part of the flat weights, and of the flat gradient."""

    weight: Tensor  # [networks, inputs, outputs] in a hidden layer, and [networks, outputs, inputs] in a head
    bias: Tensor  # [networks, 1, outputs] in a hidden layer, and [networks, outputs, 1] in a head
    weight_gradient: Tensor
    bias_gradient: Tensor


class _Passes(NamedTuple):
    """The operations for one number of rows, bound to preallocated tensors.

    Allocating those on each pass would cause page faults, and making their views would take as long as a small product.
    """

    features: Tensor  # [rows, features], which `forward` reads
    forward: list[Callable[[], object]]
    outputs: tuple[Tensor, Tensor]  # the policy's, [outputs, rows], and the values, [rows]
    adjoints: tuple[Tensor, Tensor]  # of those, which `backward` reads
    backward: list[Callable[[], object]]


class StackedNetworks:
    """Holds a flat working copy of both networks' weights, with a flat gradient. The modules are never changed.

    `parameters` lists the modules' own tensors, and `split` cuts a flat tensor into views that match them.
    `log_std` is [dimensions] for Gaussian actions, and otherwise None. The policy may read only the leading features,
    and its weights for the others are then held at zero.
    """

    def __init__(self, policy: Dense, value: Dense, log_std: Tensor | None) -> None:
        self.activation = policy.activation
        self.parameters: list[Tensor] = []
        self._shapes: list[tuple[int, ...]] = []
        for policy_layer, value_layer in zip(policy.linears[:-1], value.linears[:-1], strict=True):
            self.parameters += [policy_layer.weight, value_layer.weight, policy_layer.bias, value_layer.bias]
            outputs, inputs = value_layer.weight.shape
            self._shapes += [(NETWORKS, inputs, outputs), (NETWORKS, 1, outputs)]

        policy_layer, value_layer = policy.linears[-1], value.linears[-1]
        self.parameters += [policy_layer.weight, policy_layer.bias, value_layer.weight, value_layer.bias]
        outputs, inputs = policy_layer.out_features, value_layer.in_features
        head_sizes = [(NETWORKS, outputs)] if outputs <= MAX_PADDED_OUTPUTS else [(1, outputs), (1, 1)]
        for networks, size in head_sizes:
            self._shapes += [(networks, size, inputs), (networks, size, 1)]
        if log_std is not None:
            self.parameters.append(log_std)
            self._shapes.append((len(log_std), 1))

        self.weights = self.parameters[0].new_zeros(sum(map(math.prod, self._shapes)))
        self.gradient = torch.zeros_like(self.weights)
        weights = _views(self.weights, self._shapes)
        gradients = _views(self.gradient, self._shapes)
        self.log_std = None if log_std is None else weights.pop()
        self.log_std_gradient = None if log_std is None else gradients.pop()
        layers = list(map(Layer, weights[::2], weights[1::2], gradients[::2], gradients[1::2]))
        depth = len(policy.linears) - 1
        self.hidden = layers[:depth]
        self.heads = layers[depth:]  # one for both networks, or one for each
        hidden_units = NETWORKS * sum(layer.bias.shape[-1] for layer in self.hidden)
        self.bytes_per_row = 2 * hidden_units * self.weights.itemsize  # at most, of the outputs and their adjoints
        self._features = value.linears[0].in_features
        first_gradient = layers[0].weight_gradient[0]
        self._unread_gradient = (first_gradient if self.hidden else first_gradient.T)[policy.linears[0].in_features :]
        self._passes: dict[int, _Passes] = {}  # by the number of rows

    def split(self, flat: Tensor) -> list[Tensor]:
        """Return views of a flat tensor, [all weights], in the order and the shapes of `parameters`."""
        views = _views(flat, self._shapes)
        first_head = 2 * len(self.hidden)
        after_heads = first_head + 2 * len(self.heads)
        heads = views[first_head:after_heads]
        parts = [part for view in views[:first_head] for part in view.mT.unbind()]
        parts += [view[0] for view in heads[:2]]  # the policy's weight and bias
        parts += [view[-1, :1] for view in heads[-2:]]  # the value's
        parts += views[after_heads:]
        parts[0] = parts[0][:, : self.parameters[0].shape[1]]
        return [part.view_as(parameter) for part, parameter in zip(parts, self.parameters, strict=True)]

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the policy's outputs as [outputs, rows], and the values as [rows]. `features` is [rows, features].

        The next pass overwrites both.
        """
        rows = len(features)
        if features.is_cuda:  # Allocation is cheap there, and a CUDA graph must own all the memory that it writes.
            self._passes.clear()
        if rows not in self._passes:
            # The minibatches of one update differ by a row at most.
            self._passes = {size: kept for size, kept in self._passes.items() if abs(size - rows) == 1}
            self._passes[rows] = self._new_passes(rows)
        passes = self._passes[rows]
        passes.features.copy_(features)
        for operation in passes.forward:
            operation()
        return passes.outputs

    def backward(self, policy_adjoint: Tensor, value_adjoint: Tensor) -> None:
        """Write the gradient of the mean loss, from the per-sample adjoints of the latest `forward`'s outputs.

        Args:
            policy_adjoint: [outputs, rows].
            value_adjoint: [rows].
        """
        rows = len(value_adjoint)
        passes = self._passes[rows]
        torch.div(policy_adjoint, scalar(rows), out=passes.adjoints[0])
        torch.div(value_adjoint, scalar(rows), out=passes.adjoints[1])
        for operation in passes.backward:
            operation()

    def _new_passes(self, rows: int) -> _Passes:
        features = self.weights.new_empty(rows, self._features)
        activations = [features.expand(NETWORKS, -1, -1)]  # the inputs of each layer
        forward: list[Callable[[], object]] = []
        scale, activate = (2, tanh_of_half_) if self.activation == "tanh" else (1, torch.relu_)
        for layer in self.hidden:
            inputs, outputs = activations[-1], features.new_empty(NETWORKS, rows, layer.bias.shape[2])
            forward.append(
                partial(torch.baddbmm, layer.bias, inputs, layer.weight, beta=scale, alpha=scale, out=outputs)
            )
            forward.append(partial(activate, outputs))
            activations.append(outputs)

        backward: list[Callable[[], object]] = []
        head_outputs = [features.new_empty(*head.bias.shape[:2], rows) for head in self.heads]
        head_adjoints = [torch.zeros_like(outputs) for outputs in head_outputs]
        adjoint = torch.empty_like(activations[-1])
        for index, head in enumerate(self.heads):
            inputs, input_adjoint = (each.chunk(len(self.heads))[index] for each in (activations[-1], adjoint))
            forward.append(partial(torch.baddbmm, head.bias, head.weight, inputs.mT, out=head_outputs[index]))
            backward.append(partial(torch.bmm, head_adjoints[index], inputs, out=head.weight_gradient))
            backward.append(partial(torch.sum, head_adjoints[index], dim=2, keepdim=True, out=head.bias_gradient))
            if self.hidden:
                backward.append(partial(torch.bmm, head_adjoints[index].mT, head.weight, out=input_adjoint))

        for depth, layer in reversed(list(enumerate(self.hidden))):
            inputs, outputs = activations[depth : depth + 2]
            backward.append(partial(activation_adjoint, adjoint, outputs, self.activation))
            backward.append(partial(torch.bmm, inputs.mT, adjoint, out=layer.weight_gradient))
            backward.append(partial(torch.sum, adjoint, dim=1, keepdim=True, out=layer.bias_gradient))
            if depth > 0:  # The outputs are no longer needed, and are in the cache.
                input_adjoint = outputs if outputs.shape == inputs.shape else torch.empty_like(inputs)
                backward.append(partial(torch.bmm, adjoint, layer.weight.mT, out=input_adjoint))
                adjoint = input_adjoint
        if self._unread_gradient.numel():
            backward.append(self._unread_gradient.zero_)
        return _Passes(features, forward, _policy_and_value(head_outputs), _policy_and_value(head_adjoints), backward)


def _policy_and_value(heads: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return views of [outputs, rows] and [rows], from each head's [networks, outputs, rows]."""
    return heads[0][0], heads[-1][-1, 0]


def _views(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Cut a flat tensor, [all entries], into consecutive views of these shapes."""
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
