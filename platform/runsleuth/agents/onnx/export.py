"""Turns a trained module into an ONNX graph, with torch's exporter."""

import io
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any
from unittest.mock import patch

import onnx_ir
import torch
from onnxscript import optimizer
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from runsleuth.agents.onnx.graph import OPSET
from runsleuth.envs.spaces import choice_counts
from runsleuth.errors import InputError, message_of, quoted_line
from runsleuth.models.base import PolicyModule

EXAMPLE_ROWS = 3  # torch takes a size of 0 or 1 for a constant


class _Network(nn.Module):
    """Runs a module with the inputs and outputs that `graph` describes.

    The state is all zeros at an episode's start. Where the module's own first state is not, the state has one more
    entry, which says whether the episode has begun.
    """

    def __init__(self, module: PolicyModule) -> None:
        super().__init__()
        self.module = module
        initial_state = module.initial_state
        self._marks_start = initial_state is not None and bool(initial_state.any())
        self.state_width = 0 if initial_state is None else len(initial_state) + self._marks_start

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Map the entries, [rows, entries], and any mask, [rows, logits], and state, [rows, state_width]."""
        mask = inputs[1].float() if self.module.masked else None
        state = inputs[-1] if self.state_width else None
        if state is not None and self._marks_start:
            assert self.module.initial_state is not None
            state = torch.where(state[:, -1:] != 0, state[:, :-1], self.module.initial_state)
        outputs, _, next_state = self.module.run(inputs[0], mask, state)
        if next_state is None:
            return (outputs,)
        if self._marks_start:
            next_state = torch.cat([next_state, torch.ones_like(next_state[:, :1])], dim=1)
        return outputs, next_state


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back the exporter's warnings, logs and dumps of graphs, which concern only its internals."""
    disabled_before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_before)


def _length(value: Sized) -> int:
    return value.shape[0] if isinstance(value, Tensor) else len(value)


def _source_modules(network: nn.Module) -> set[str]:
    """Return the names of the Python modules that define the network's classes, other than torch's and Ray's."""
    names = {kind.__module__ for layer in network.modules() for kind in type(layer).__mro__}
    libraries = {"torch", "ray", *sys.stdlib_module_names}
    return {name for name in names & sys.modules.keys() if name.partition(".")[0] not in libraries}


@contextmanager
def _symbolic_len(network: nn.Module) -> Iterator[None]:
    """Patch `len` in the network's modules while it is traced. The built-in would make the batch size a constant."""
    with ExitStack() as stack:
        for name in _source_modules(network):
            if not hasattr(sys.modules[name], "len"):
                stack.enter_context(patch.object(sys.modules[name], "len", _length, create=True))
        yield


def _traced(module: PolicyModule, interface: Mapping[str, Any]) -> onnx_ir.Model:
    actor = _Network(module).eval()
    example = [torch.zeros(EXAMPLE_ROWS, module.entries)]
    if module.masked:
        example.append(torch.ones(EXAMPLE_ROWS, sum(choice_counts(interface["action"]) or ()), dtype=torch.int8))
    if actor.state_width:
        example.append(torch.zeros(EXAMPLE_ROWS, actor.state_width))
    any_batch = tuple({0: torch.export.Dim.DYNAMIC} for _ in example)
    with _symbolic_len(actor.module):
        program = torch.export.export(actor, tuple(example), dynamic_shapes=(any_batch,), strict=False)
    # The exporter's own optimizer takes an added 1e-8 for 0 and drops it, so only constants are folded.
    exported = torch.onnx.export(program, dynamo=True, opset_version=OPSET, optimize=False, verbose=False)
    assert exported is not None
    model: onnx_ir.Model = exported.model
    optimizer.inline(model)
    optimizer.fold_constants(model)
    optimizer.remove_unused_nodes(model)
    return model


def _users_line(error: BaseException, network: nn.Module) -> str | None:
    """Return the last line of the user's network that an error has passed through."""
    names = {name for name in _source_modules(network) if not name.startswith("runsleuth.")}
    files = {getattr(sys.modules[name], "__file__", None) for name in names}
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    return quoted_line(frames[-1]) if frames else None


def _root_cause(error: BaseException, network: nn.Module) -> str:
    """Return the first line of the innermost error. The exporter wraps that in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, GuardOnDataDependentSymNode):
        line = _users_line(error, network)
        place = f" ({line})" if line else ""
        return (
            f"what it does depends on the values in a tensor{place}, and a graph takes the same steps for every input. "
            "Use torch.where in place of an if or a loop on such a value."
        )
    first_line = message_of(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.300}"


def traced_network(module: PolicyModule, interface: Mapping[str, Any]) -> onnx_ir.Model:
    """Return the graph of a module's network, or raise `InputError`."""
    try:
        with _quiet():
            return _traced(module, interface)
    except InputError:
        raise
    except Exception as error:
        raise InputError(_root_cause(error, module)) from error
