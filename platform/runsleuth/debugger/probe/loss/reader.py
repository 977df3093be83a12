"""Checks the end of a forward pass for mistakes: the loss's arguments, and the operations after the last layer."""

import math

import torch
from torch import Tensor
from torch.autograd.graph import Node

from runsleuth.debugger.evidence.facts import LossFacts, Operation, WrongInput
from runsleuth.debugger.probe.graph import RESHAPES, leaf_of, nodes_behind, operation_of, pairs_every_row, sources_of
from runsleuth.debugger.probe.loss.calls import BINARY, REGRESSION, LossCall
from runsleuth.debugger.probe.source.frames import calling_line
from runsleuth.debugger.probe.source.origins import ModuleOrigins
from runsleuth.debugger.probe.source.tracing import describe_node, is_activation_module, line_of_node
from runsleuth.torch_private import result_shape, saved_by

FROZEN_LAYERS = {"Addmm", "Convolution"}  # these count as layers even if their weights take no gradient
# After these, logits are still logits and probabilities are still probabilities. `Mul` is dropout or a temperature.
PASS_THROUGH = RESHAPES | {"T", "Expand", "Slice", "Select", "Index", "Mul", "Div", "NativeDropout", "Stack", "Cat"}
SOFTMAXES = {"Softmax", "LogSoftmax"}
TAKING_LOGITS = SOFTMAXES | {"Logsumexp", "BinaryCrossEntropyWithLogits", "Sigmoid"}
SQUASHING = {"Softmax", "Sigmoid"}
PRODUCTS = {"Mm", "Bmm"}
DISTANCES = {"Cdist", "EuclideanDist", "Pdist"}
NORMS = {"Norm", "LinalgVectorNorm"}
FLAT = {"Round", "Sign", "Floor", "Ceil", "Trunc"}
RANGES = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1), "Relu": (0, math.inf), "LogSoftmax": (-math.inf, 0)}
MIN_TARGETS = 8
OUT_OF_RANGE = 0.25  # the share of the targets' variance that a bounded output cannot reach
DENSE = {"Addmm": 1, "Mm": 0, "Convolution": 0}  # with the place of the input among their arguments
AFFINE = PASS_THROUGH | {"Add", "NativeBatchNorm", "CudnnBatchNorm", "Mean", "AvgPool2D"}
ROUNDING = 1e-2  # enough for half precision


class LossReader:
    """This collects the mistakes in a run's losses, and the properties of them that indicate its task."""

    def __init__(self, origins: ModuleOrigins) -> None:
        self._origins = origins
        self.facts: LossFacts = {
            "squashed": None,
            "rectified": None,
            "batch_softmax": None,
            "wrong_input": None,
            "broadcast": None,
            "flat": None,
            "bounded": None,
            "is_affine": False,
        }
        self.compares_embeddings = False  # the loss is made of similarities between the model's outputs
        self.has_products = False  # its scores are products with something that takes no gradient, such as a queue
        self.gathers_q_values = False  # it fits one chosen entry of each row of outputs, as Q-learning does
        self.measures_overlap = False  # it is a ratio of sums of probabilities, as the Dice loss is

    def read_call(self, call: LossCall) -> None:
        """Look at the arguments of one of torch's loss functions."""
        if call.name == "nll_loss" and call.reduction != "none":  # without a reduction it also serves as a gather
            self.read_log_probabilities(call.name, call.prediction)
        if call.name in BINARY and not _lies_within(call.target, 0, 1):
            self._note_wrong_input(call.name, call.target, given_as_target=True)
        if call.broadcasts() and not self.facts["broadcast"]:
            shapes = f"{call.name} is given {list(call.prediction.shape)} and {list(call.target.shape)}"
            self.facts["broadcast"] = {"shapes": shapes, "line": calling_line()}
        if call.name in REGRESSION:
            producer = _producer(call.prediction.grad_fn) or _producer(call.target.grad_fn)
            self.gathers_q_values |= producer is not None and operation_of(producer) == "Gather"
            self._read_range(call)

    def _read_range(self, call: LossCall) -> None:
        """Record an output activation that cannot reach the targets."""
        last = _producer(call.prediction.grad_fn, past=RESHAPES)
        targets = call.target.detach().float()
        if last is not None and operation_of(last) in RANGES and targets.numel() >= MIN_TARGETS:
            excess = (targets - targets.clamp(*RANGES[operation_of(last)])).square().mean()
            is_bounded = excess > OUT_OF_RANGE * targets.var()
            self.facts["bounded"] = self.facts["bounded"] or (self._describe(last) if is_bounded else None)

    def read_model(self, prediction: Tensor) -> None:
        """Record whether dense layers follow each other, and none is fed by anything but an affine map of another."""
        dense = [node for node in nodes_behind(prediction.grad_fn) if operation_of(node) in DENSE]
        inputs = [_producer(node.next_functions[DENSE[operation_of(node)]][0], past=AFFINE) for node in dense]
        feeds = [operation_of(node) for node in inputs if node is not None and leaf_of(node) is None]
        self.facts["is_affine"] = bool(feeds) and set(feeds) <= DENSE.keys()

    def read_log_probabilities(self, loss_name: str, given: Tensor) -> None:
        """Record a mistake if `given`, of any shape, has values above zero and so cannot be log-probabilities."""
        if given.requires_grad and not _lies_within(given, -math.inf, 0):
            self._note_wrong_input(loss_name, given, given_as_target=False)

    def _note_wrong_input(self, loss_name: str, values: Tensor, *, given_as_target: bool) -> None:
        if self.facts["wrong_input"]:
            return
        wrong: WrongInput = {
            "loss": loss_name,
            "given": "targets" if given_as_target else "logits",
            "lowest": values.detach().min().item(),
            "highest": values.detach().max().item(),
            "line": calling_line(),
        }
        producer = _producer(values.grad_fn)
        if producer is not None and _squashes(producer) and not given_as_target:
            wrong["given"] = "probabilities"
            wrong["line"] = self._describe(producer)["line"] or wrong["line"]
        self.facts["wrong_input"] = wrong

    def read_graph(self, loss: Tensor, *, rows: int | None, has_torch_loss: bool) -> None:
        """Look at the operations between the model's last layers and the loss. `rows` is the batch's size."""
        facts = self.facts
        operations = set()
        for node in nodes_behind(loss.grad_fn, stops_at=is_layer):
            operation = operation_of(node)
            operations.add("Ratio" if operation == "Div" and len(sources_of(node)) == 2 else operation)
            if operation in TAKING_LOGITS:
                self._read_logits(node)
            if operation in SOFTMAXES and _normalises_rows(node, rows):
                facts["batch_softmax"] = facts["batch_softmax"] or self._describe(node)
            if operation in FLAT or (operation in SOFTMAXES and result_shape(node)[-1:] == (1,)):
                facts["flat"] = facts["flat"] or self._describe(node)
            is_ranking = not operations.isdisjoint(SOFTMAXES | {"Logsumexp"})  # among those that follow this one
            if operation in ("Sub", "Mul") and not facts["broadcast"] and not is_ranking and _pairs_vectors(node):
                count = result_shape(node)[0]
                shapes = f"an operation of the loss turns {count} predictions into [{count}, {count}]"
                facts["broadcast"] = {"shapes": shapes, "line": line_of_node(node)}
            is_similarity = operation in PRODUCTS | DISTANCES or (operation in NORMS and not has_torch_loss)
            self.compares_embeddings |= is_similarity
            self.has_products |= any(_is_product_without_weights(source) for source in sources_of(node))
        self.measures_overlap |= operations >= {"Sum", "Ratio"} and not operations.isdisjoint(SQUASHING)

    def _describe(self, node: Node) -> Operation:
        """Describe an activation. If it is a module, give the line that constructed it."""
        operation = describe_node(node)
        if operation_of(node) == "Div":
            return {**operation, "name": "hand-written softmax"}
        made_at = self._origins.of_latest(operation_of(node)) if is_activation_module(node) else None
        return {**operation, "line": made_at or operation["line"]}

    def _read_logits(self, node: Node) -> None:
        producer = _producer(node.next_functions[0][0])
        if producer is None:
            return
        if _squashes(producer):
            self.facts["squashed"] = self.facts["squashed"] or self._describe(producer)
        elif operation_of(producer) == "Relu":
            self.facts["rectified"] = self.facts["rectified"] or self._describe(producer)


def _pairs_vectors(node: Node) -> bool:
    """Return whether a column meets a row. A product with a whole matrix, such as Cox's risk sets, is meant so."""
    if not pairs_every_row(node):
        return False
    if operation_of(node) != "Mul":
        return True
    constant = saved_by(node, "self" if node.next_functions[0][0] is None else "other")
    return bool(constant.numel() == result_shape(node)[0])


def _lies_within(values: Tensor, lowest: float, highest: float) -> bool:
    """Return whether no value is outside a range. NaN passes, since `nonfinite` reports it."""
    values = values.detach()
    return not torch.any((values < lowest - ROUNDING) | (values > highest + ROUNDING)).item()


def _squashes(node: Node) -> bool:
    """Return whether an operation gives probabilities. A hand-written softmax divides exponentials by their sum."""
    if operation_of(node) != "Div":
        return operation_of(node) in SQUASHING
    parts = [_producer(source) for source in sources_of(node)]
    return [part and operation_of(part) for part in parts] == ["Exp", "Sum"]


def _producer(node: Node | None, past: set[str] = PASS_THROUGH) -> Node | None:
    """Return the operation that computed a tensor, looking back `past` some that do not matter."""
    while node is not None and operation_of(node) in past:
        sources = sources_of(node)
        if len(sources) > 1 and operation_of(node) not in ("Stack", "Cat", "NativeBatchNorm", "CudnnBatchNorm"):
            break
        node = sources[0] if sources else None
    return node


def is_layer(node: Node) -> bool:
    """Return whether an operation applies weights."""
    operation = operation_of(node)
    sources = sources_of(node)
    if operation in FROZEN_LAYERS or (operation in PRODUCTS and len(sources) == 1):
        return True
    return any(_is_weight(source) for source in sources)


def _is_product_without_weights(node: Node) -> bool:
    return operation_of(node) in PRODUCTS and not any(map(_is_weight, sources_of(node)))


def _is_weight(node: Node) -> bool:
    """Return whether a node is a parameter, reshaped or normalised. A scalar, such as a temperature, is not."""
    while operation_of(node) in RESHAPES | {"T", "Expand", "Div"}:
        node = sources_of(node)[0]
    leaf = leaf_of(node)
    return leaf is not None and leaf.numel() > 1


def _normalises_rows(node: Node, rows: int | None) -> bool:
    """Return whether a softmax runs over the batch. One over a single column ranks the rows on purpose."""
    shape = result_shape(node)
    if len(shape) < 2 or shape[0] != rows or min(shape[0], shape[-1]) < 2:
        return False
    dim = saved_by(node, "dim")
    return dim in (0, -len(shape), 2**64 - len(shape))  # torch hands a negative axis back as an unsigned number
