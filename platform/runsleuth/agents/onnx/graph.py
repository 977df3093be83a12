"""Writes a policy's ONNX graph, which maps the env's raw observations to greedy actions in the env's space.

Around a network's graph, it repeats what `envs.observations` and `envs.actions` do in numpy. That graph takes the flat
entries, [rows, entries], and then any mask and state. It gives the distribution's inputs, and then any next state.
"""

import json
import math
from collections.abc import Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx_ir
from onnx_ir import DataType, Value
from onnx_ir.passes import common as passes

from runsleuth import __version__
from runsleuth.agents.onnx.ports import GRAPH_VERSION, VERSION_KEY, Port, Ports
from runsleuth.agents.policy import layers_of
from runsleuth.envs.actions import BoxActionAdapter
from runsleuth.models.architecture import NORMALIZED_LIMIT, VARIANCE_FLOOR

OPSET = 18  # the oldest that torch's exporter writes without converting
IR_VERSION = 10  # likewise
BATCH_AXIS = "batch"
# The keys of a policy's description that go into the graph's metadata. The others name the user's files.
PUBLISHED_KEYS = ("observation", "action", "masked", "feature_names", "action_names")


def _op(graph: onnx_ir.Graph, kind: str, *operands: Any, **attributes: Any) -> Value:
    """Add an operator to the graph, and return its result. An operand that is no `Value` is a constant."""
    inputs = [
        each if isinstance(each, Value) else _op(graph, "Constant", value=onnx_ir.tensor(np.asarray(each)))
        for each in operands
    ]
    return onnx_ir.node(kind, inputs, attributes, graph=graph).outputs[0]


def _batch(dtype: Any, *shape: int) -> Value:
    return Value(type=onnx_ir.TensorType(DataType.from_numpy(np.dtype(dtype))), shape=onnx_ir.Shape([None, *shape]))


def _entries(graph: onnx_ir.Graph, port: Port, batch: Value) -> Value:
    """Flatten a leaf to [rows, entries], with choices one-hot. NaN, infinity and a choice outside the space give 0."""
    flat = _op(graph, "Reshape", batch, [-1, math.prod(port.shape)])
    if port.description["kind"] == "box":
        flat = _op(graph, "Cast", flat, to=DataType.FLOAT)
        is_finite = _op(graph, "Less", _op(graph, "Abs", flat), np.float32(np.inf))
        return _op(graph, "Where", is_finite, flat, np.float32(0)) if port.dtype.kind == "f" else flat
    counts, starts = np.ravel(port.description["n"]), np.ravel(port.description["start"])
    values = np.concatenate([start + np.arange(count) for start, count in zip(starts, counts, strict=True)])
    columns = np.repeat(np.arange(len(counts)), counts)
    repeated = _op(graph, "Gather", _op(graph, "Cast", flat, to=DataType.INT64), columns, axis=1)
    return _op(graph, "Cast", _op(graph, "Equal", repeated, values), to=DataType.FLOAT)


def _greedy(graph: onnx_ir.Graph, outputs: Value, port: Port, start: int) -> Value:
    """Return a leaf of the action, [rows, *shape], from the columns of [rows, input width] that begin at `start`."""
    if port.description["kind"] == "box":  # It is scaled with the same constants and precision as in the adapter.
        box = BoxActionAdapter(port.description)
        means = _op(graph, "Slice", outputs, [start], [start + box.outputs // 2], [1])
        shifted = _op(graph, "Cast", _op(graph, "Add", means, box.shift), to=DataType.DOUBLE)
        values = _op(graph, "Add", _op(graph, "Mul", shifted, box.radius), box.origin)
        rounded = values if port.dtype.kind == "f" else _op(graph, "Round", values)
        chosen = _op(graph, "Min", _op(graph, "Max", rounded, box.low), box.high)
    else:
        ends = start + np.cumsum([0, *np.ravel(port.description["n"])])
        logits = [_op(graph, "Slice", outputs, [first], [end], [1]) for first, end in pairwise(ends)]
        indices = _op(graph, "Concat", *(_op(graph, "ArgMax", each, axis=1) for each in logits), axis=1)
        chosen = _op(graph, "Add", indices, np.ravel(port.description["start"]))
    action = _op(graph, "Reshape", _op(graph, "Cast", chosen, to=DataType.from_numpy(port.dtype)), [-1, *port.shape])
    like = _batch(port.dtype, *port.shape)
    action.type, action.shape = like.type, like.shape
    return action


def dense_network(interface: Mapping[str, Any], weights: Mapping[str, Any]) -> onnx_ir.Model:
    """Return the graph of a built-in network that has only dense layers. Torch's exporter takes 10 s over any."""
    layers = layers_of(weights, "policy")
    entries, mask = _batch(np.float32, layers[0][0].shape[1]), _batch(np.int8, len(layers[-1][1]))
    graph = onnx_ir.Graph(
        [entries, mask] if interface["masked"] else [entries], [], nodes=[], name="policy", opset_imports={"": OPSET}
    )
    values = entries
    if "observation_moments.mean" in weights:
        deviation = np.sqrt(weights["observation_moments.variance"] + VARIANCE_FLOOR)
        centred = _op(graph, "Sub", values, np.float32(weights["observation_moments.mean"]))
        limit = np.float32(NORMALIZED_LIMIT)
        values = _op(graph, "Clip", _op(graph, "Div", centred, np.float32(deviation)), -limit, limit)
    for weight, bias in layers[:-1]:
        values = _op(graph, interface["activation"].title(), _op(graph, "Gemm", values, weight, bias, transB=1))
    values = _op(graph, "Gemm", values, *layers[-1], transB=1)
    if interface["masked"]:
        values = _op(graph, "Where", _op(graph, "Cast", mask, to=DataType.BOOL), values, np.float32(-np.inf))
    graph.outputs.append(_op(graph, "Tanh", values) if interface.get("squashed") else values)
    return onnx_ir.Model(graph, ir_version=IR_VERSION)


def _label(model: onnx_ir.Model, ports: Ports, interface: Mapping[str, Any]) -> None:
    """Name the inputs and outputs, and put our metadata in place of the exporter's, which has stack traces."""
    passes.ClearMetadataAndDocStringPass()(model)
    values = [*model.graph.inputs, *model.graph.outputs]
    for value, name in zip(values, [*ports.input_names, *ports.output_names], strict=True):
        assert value.shape is not None
        value.name = name
        value.shape = onnx_ir.Shape([BATCH_AXIS, *value.shape.dims[1:]])
        value.metadata_props.clear()
    passes.NameFixPass()(model)  # An inner value may have the name of an observation's key.
    model.producer_name = "runsleuth"
    model.producer_version = __version__
    model.metadata_props.clear()
    model.metadata_props[VERSION_KEY] = str(GRAPH_VERSION)
    model.metadata_props["description"] = json.dumps({key: interface[key] for key in PUBLISHED_KEYS})


def policy_graph(network: onnx_ir.Model, ports: Ports, interface: Mapping[str, Any]) -> bytes:
    """Give a network's graph the inputs and outputs that `ports` lists, and return the bytes of its file."""
    graph = network.graph
    leaves = [_batch(port.dtype, *port.shape) for port in ports.observations]
    entries = _op(graph, "Concat", *map(partial(_entries, graph), ports.observations, leaves), axis=1)
    graph.inputs[0].replace_all_uses_with(entries, replace_graph_outputs=True)
    graph.inputs[:1] = leaves
    outputs = _op(graph, "Cast", graph.outputs[0], to=DataType.FLOAT)
    starts = accumulate((port.network_outputs for port in ports.actions), initial=0)
    graph.outputs[:1] = list(map(partial(_greedy, graph, outputs), ports.actions, starts))
    graph.sort()
    passes.RemoveUnusedNodesPass()(network)
    passes.LiftConstantsToInitializersPass()(network)
    _label(network, ports, interface)
    content: bytes = onnx_ir.to_proto(network).SerializeToString()
    return content
