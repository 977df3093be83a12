"""Finds every layer that takes part in a run, and whether gradients, optimizers and updates reach it.

`layers` measures only the models whose output reaches a loss call. This module also finds a GAN's generator, a layer
in a plain list, and a parameter that belongs to no module.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer
from torch.utils.checkpoint import CheckpointFunction

from runsleuth.debugger.evidence.facts import InputScale, LayerFacts, Line
from runsleuth.debugger.probe.graph import leaf_of, nodes_behind
from runsleuth.debugger.probe.hooks import parameters_of
from runsleuth.debugger.probe.model.initialisation import InitialMatrix, first_matrix
from runsleuth.debugger.probe.model.layers import Layer, has_values
from runsleuth.debugger.probe.source.frames import definition_of, line_of, stack, user_frames
from runsleuth.debugger.probe.source.origins import ModuleOrigins


@dataclass
class _Entry:
    """This is what is known of one layer. `LayerFacts` explains the fields."""

    layer: Layer
    model: nn.Module | None  # the outermost module
    registered: bool
    matrix: InitialMatrix | None
    made_at: Line | None
    defined_at: Line | None = None
    called_from: list[Line] = field(default_factory=list)
    had_gradient: bool = False  # before it was first seen here, as a teacher from an earlier phase has
    has_gradient: bool = False
    ran: bool = False
    checkpointed: bool = False
    reached: bool = False
    side_branch: bool = False
    makes_target: bool = False
    makes_prediction: bool = False


@dataclass(frozen=True)
class _Call:
    """This is the latest call of a module. Its input is not kept, or activation checkpointing could not free it."""

    model: nn.Module
    input_node: Node | None
    called_from: list[Line]
    checkpointed: bool


class LayerInventory:
    """This lists the layers of a run, from the modules that run before its first backward passes."""

    def __init__(self, origins: ModuleOrigins, trained: Collection[int | None]) -> None:
        self._trained = trained  # the `fingerprints` of earlier phases
        self.first_layer_input: InputScale | None = None
        self._origins = origins
        self._entries: dict[int, _Entry] = {}  # by the id of the module, or of a bare tensor
        self._calls: dict[nn.Module, _Call] = {}  # since the last backward pass
        self._known_tensors: set[int] = set()  # the ids of the entries' parameters
        self._models: dict[nn.Module, dict[nn.Module, str]] = {}  # each outermost module, with its submodules' names

    def record_call(self, module: nn.Module, inputs: list[Tensor], model: nn.Module) -> None:
        """Note that a module ran inside the outermost module `model`."""
        if model not in self._models:
            self._models[model] = {submodule: path for path, submodule in model.named_modules()}
        if next(module.parameters(recurse=False), None) is None:
            return
        if not self._calls and not self._entries and inputs and inputs[0].is_floating_point():
            self.first_layer_input = _scale_of(inputs[0])
        earlier = self._calls.get(module)
        called_from = earlier.called_from if earlier else [line_of(frame) for frame in user_frames()]
        nodes = (tensor.grad_fn for tensor in inputs if tensor.grad_fn is not None)
        self._calls[module] = _Call(model, next(nodes, None), called_from, _is_checkpointed())

    def read_graph(self, loss: Tensor, *, prediction: Tensor | None, target: Tensor | None) -> None:
        """Add the layers that have run, and record which of them the loss, its prediction and its target depend on."""
        calls = self._calls
        self._calls = {}
        for module, call in calls.items():
            entry = self._entries.get(id(module)) or self._add_module(module, call.model)
            if entry:
                entry.ran = True
                entry.checkpointed = call.checkpointed
                entry.called_from = call.called_from
        for model, paths in self._models.items():
            for module in paths:
                if id(module) not in self._entries:
                    self._add_module(module, model)

        nodes = set(nodes_behind(loss.grad_fn))
        leaves = _leaves(loss)
        for leaf in leaves.values():
            if isinstance(leaf, nn.Parameter):
                self.add_tensor(leaf)
        reached_ids = set(leaves)
        of_prediction = set(_leaves(prediction))
        only_of_target = _leaves(target).keys() - of_prediction
        for entry in self._entries.values():
            entry.reached |= entry.layer.is_among(reached_ids)
            entry.makes_target |= entry.layer.is_among(only_of_target)
            entry.makes_prediction |= entry.layer.is_among(of_prediction)
        for module, call in calls.items():
            entry = self._entries.get(id(module))
            if entry and not entry.reached and entry.layer.trainable:
                behind = nodes_behind(call.input_node)
                entry.side_branch |= any(node in nodes and leaf_of(node) is None for node in behind)

    def _add_module(self, module: nn.Module, model: nn.Module) -> _Entry | None:
        parameters = [parameter for parameter in module.parameters(recurse=False) if has_values(parameter)]
        if not parameters:
            return None
        kind = type(module).__name__
        path = self._models[model].get(module)
        entry = _Entry(
            layer=Layer(self._name(model, path, kind), kind, parameters),
            model=model,
            registered=path is not None,
            matrix=first_matrix(parameters, module),
            made_at=self._origins.of(module),
            defined_at=definition_of(module.forward),
            had_gradient=bool(self._trained) and any(parameter.grad is not None for parameter in parameters),
        )
        self._entries[id(module)] = entry
        self._known_tensors.update(map(id, parameters))
        return entry

    def _name(self, model: nn.Module, path: str | None, kind: str) -> str:
        if not path:
            return f"{kind} {len(self._entries) + 1}"
        return f"{type(model).__name__}.{path}" if len(self._models) > 1 or path.isdigit() else path

    def add_tensor(self, tensor: Tensor) -> None:
        """Count a tensor as a layer of its own, unless it is part of a known one."""
        if id(tensor) in self._known_tensors or not has_values(tensor):
            return
        self._known_tensors.add(id(tensor))
        self._entries[id(tensor)] = _Entry(
            layer=Layer(f"a parameter of shape {list(tensor.shape)}", "Tensor", [tensor]),
            model=None,
            registered=True,
            matrix=first_matrix([tensor], None),
            made_at=None,
        )

    def read_gradients(self) -> None:
        """Note which layers hold a gradient now. Some get one only later, or only in a nested backward pass."""
        for entry in self._entries.values():
            entry.has_gradient |= any(parameter.grad is not None for parameter in entry.layer.parameters)
            entry.reached |= entry.has_gradient and not entry.had_gradient

    def weights(self) -> Iterator[Tensor]:
        """Yield every parameter that takes gradients."""
        for entry in list(self._entries.values()):
            yield from (parameter for parameter in entry.layer.parameters if parameter.requires_grad)

    def fingerprints(self) -> set[int | None]:
        """Return hashes by which a later phase recognises the trained layers, even in a copy."""
        return {*self._trained, *(entry.matrix.fingerprint() for entry in self._entries.values() if entry.matrix)}

    def facts(self, optimizers: Collection[Optimizer], stepped: Collection[Optimizer]) -> list[LayerFacts]:
        """Describe each layer. `stepped` holds those of the optimizers that have made a step."""
        optimized_ids = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
        stepped_ids = {id(parameter) for optimizer in stepped for parameter in parameters_of(optimizer)}
        model_numbers = {model: number for number, model in enumerate(self._models)}
        counted: set[int] = set()  # tied weights count once
        described: list[LayerFacts] = []
        for entry in list(self._entries.values()):
            layer = entry.layer
            parameters = [parameter for parameter in layer.parameters if id(parameter) not in counted]
            counted.update(map(id, parameters))
            if not parameters:
                continue
            described.append(
                {
                    "name": layer.name,
                    "kind": layer.kind,
                    "size": sum(parameter.numel() for parameter in parameters),
                    "trainable_size": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
                    "model": -1 if entry.model is None else model_numbers[entry.model],
                    "model_kind": type(entry.model).__name__,
                    "made_at": entry.made_at,
                    "defined_at": entry.defined_at,
                    "called_from": entry.called_from,
                    "ran": entry.ran,
                    "checkpointed": entry.checkpointed,
                    "registered": entry.registered,
                    "reached": entry.reached or (entry.has_gradient and layer.is_among(optimized_ids)),
                    "side_branch": entry.side_branch,
                    "makes_target": entry.makes_target,
                    "makes_prediction": entry.makes_prediction,
                    "optimized": layer.is_among(optimized_ids),
                    "stepped": layer.is_among(stepped_ids),
                    "moved": layer.describe_weights()["travel"] != 0,
                    "matrix": entry.matrix.facts(self._trained) if entry.matrix else None,
                }
            )
        return described


def _is_checkpointed() -> bool:
    return not torch.is_grad_enabled() and any(frame.f_code is CheckpointFunction.forward.__code__ for frame in stack())


def _leaves(tensor: Tensor | None) -> dict[int, Tensor]:
    """Return the tensors that a backward pass from this one would give gradients, by their ids."""
    leaves = map(leaf_of, nodes_behind(None if tensor is None else tensor.grad_fn))
    return {id(leaf): leaf for leaf in leaves if leaf is not None}


def _scale_of(batch: Tensor) -> InputScale | None:
    if batch.layout != torch.strided or batch.is_nested or batch.is_meta or batch.numel() < 2:
        return None
    std, mean = torch.std_mean(batch.detach().float())
    return {"mean": mean.item(), "std": std.item()}
