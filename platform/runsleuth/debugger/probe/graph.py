"""Reads what the autograd graph of a loss says about the code that built it."""

import math
from collections import Counter
from dataclasses import dataclass, field

from torch.autograd.graph import Node

from runsleuth.nn.torch_private import result_shape

ACTIVATIONS = {"Sigmoid", "Tanh", "Relu", "LeakyRelu", "Gelu", "Elu", "Silu", "PreluKernel", "Softplus", "Mish"}
RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Transpose", "Permute", "Clone", "ToCopy"}
# Each key is a step of a loss that expects logits. Its value is the operation that must not come just before it.
REDUNDANT_BEFORE = {"LogSoftmax": "Softmax", "Logsumexp": "Softmax", "BinaryCrossEntropyWithLogits": "Sigmoid"}


@dataclass
class Graph:
    """This is what a walk through an autograd graph found."""

    reached: set[int] = field(default_factory=set)  # ids of the leaf tensors that will get a gradient
    activations: Counter[str] = field(default_factory=Counter)
    squashed_twice: bool = False  # a softmax or sigmoid feeds a loss that applies its own
    broadcast: bool = False  # a hand-written loss takes the difference of [n, 1] and [n]


def read_graph(root: Node | None) -> Graph:
    """Walk the graph back from a tensor's `grad_fn`."""
    graph = Graph()
    pending = [root] if root is not None else []
    visited = set(pending)
    while pending:
        node = pending.pop()
        operation = _operation(node)
        if hasattr(node, "variable"):  # torch gives only a leaf's node this attribute
            graph.reached.add(id(node.variable))
        elif operation in ACTIVATIONS:
            graph.activations[operation.lower()] += 1
        elif operation == "Sub" and not graph.reached and not graph.activations:
            # The walk has met nothing of the model yet, so this subtraction belongs to the loss.
            graph.broadcast |= _pairs_every_row(node)
        elif operation in REDUNDANT_BEFORE and _preceding_operation(node) == REDUNDANT_BEFORE[operation]:
            graph.squashed_twice = True
        for source, _ in node.next_functions:
            if source is not None and source not in visited:
                visited.add(source)
                pending.append(source)
    return graph


def _operation(node: Node) -> str:
    """Return the name of a node's forward operation, such as "Relu" for "ReluBackward0"."""
    return node.name().partition("Backward")[0]


def _preceding_operation(node: Node) -> str | None:
    """Return the operation that made a node's first input, looking past any reshapes."""
    source = node.next_functions[0][0]
    while source is not None and _operation(source) in RESHAPES:
        source = source.next_functions[0][0]
    return None if source is None else _operation(source)


def _pairs_every_row(node: Node) -> bool:
    """Return whether a subtraction turned n predictions into an [n, n] result."""
    shape = result_shape(node)
    sources = [source for source, _ in node.next_functions if source is not None]
    if len(shape) != 2 or len(sources) != 1:
        return False
    predictions = math.prod(result_shape(sources[0]))
    return predictions > 1 and shape == (predictions, predictions)
