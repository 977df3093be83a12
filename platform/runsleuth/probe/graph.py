"""What the autograd graph of a loss says about the code that built it."""

import math
from collections import Counter
from dataclasses import dataclass, field

from torch.autograd.graph import Node

from runsleuth.torch_private import result_shape

ACTIVATIONS = {"Sigmoid", "Tanh", "Relu", "LeakyRelu", "Gelu", "Elu", "Silu", "PreluKernel", "Softplus", "Mish"}
# A loss's own squashing step, and the step that is redundant before it.
SQUASHES = {"LogSoftmax": "Softmax", "Logsumexp": "Softmax", "BinaryCrossEntropyWithLogits": "Sigmoid"}
RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Transpose", "Permute", "Clone", "ToCopy"}


@dataclass
class Graph:
    reached: set[int] = field(default_factory=set)  # ids of the leaf tensors
    activations: Counter[str] = field(default_factory=Counter)
    squashed_twice: bool = False
    broadcast: bool = False  # a difference of [n, 1] and [n], as a hand-written loss may take


def _operation(node: Node) -> str:
    return node.name().partition("Backward")[0]


def _source(node: Node) -> str | None:
    """The operation that made this node's first input, reshapes aside."""
    source = node.next_functions[0][0]
    while source is not None and _operation(source) in RESHAPES:
        source = source.next_functions[0][0]
    return None if source is None else _operation(source)


def _pairs_every_row(node: Node) -> bool:
    shape, sources = result_shape(node), [own for own, _ in node.next_functions if own is not None]
    return len(shape) == 2 and len(sources) == 1 and shape[0] == shape[1] == math.prod(result_shape(sources[0])) > 1


def read_graph(root: Node | None) -> Graph:
    """Walk the graph back from a tensor's `grad_fn`."""
    graph = Graph()
    pending = [root] if root is not None else []
    visited = set(pending)
    while pending:
        node = pending.pop()
        operation = _operation(node)
        if hasattr(node, "variable"):
            graph.reached.add(id(node.variable))
        elif operation in ACTIVATIONS:
            graph.activations[operation.lower()] += 1
        elif operation == "Sub" and not graph.reached and not graph.activations:
            graph.broadcast |= _pairs_every_row(node)
        elif operation in SQUASHES and _source(node) == SQUASHES[operation]:
            graph.squashed_twice = True
        for source, _ in node.next_functions:
            if source is not None and source not in visited:
                visited.add(source)
                pending.append(source)
    return graph
