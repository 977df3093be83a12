"""Exports a trained agent, as a policy's folder or as one ONNX file."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from runsleuth.agents.exported import ranks_slates, write_policy
from runsleuth.agents.onnx.policy import GraphPolicy
from runsleuth.agents.onnx.ports import Ports
from runsleuth.agents.policy import Policy
from runsleuth.agents.stored_module import network_name, stored_module
from runsleuth.agents.trained import TrainedAgent, open_for_command
from runsleuth.collector import collector_paused
from runsleuth.envs.critic_only import policy_interface
from runsleuth.envs.parts import blaming
from runsleuth.errors import InputError, require_extra
from runsleuth.files import make_writable_folder
from runsleuth.launch.new_file import new_file
from runsleuth.redaction import redacted
from runsleuth.runs.relocation import relocation_entries
from runsleuth.runs.storage import Location, mirrored

ONNX_MODULES = ("onnx", "onnxruntime", "onnxscript")


def _checked_graph(trained: TrainedAgent) -> bytes:
    from runsleuth.agents.onnx.check import Sampler, check_graph
    from runsleuth.agents.onnx.graph import dense_network, policy_graph

    interface = policy_interface(trained.description)
    has_encoder_or_memory = any(name.startswith(("encoder.", "policy_memory.")) for name in trained.weights)
    module = stored_module(trained) if trained.needs_users_code or has_encoder_or_memory else None
    ports = Ports(interface, has_state=module is not None and module.initial_state is not None)
    sampler = Sampler(interface, ports, module.model_config.get("env_observation_space") if module else None)
    with blaming(f"{network_name(trained.description)} cannot be exported to ONNX"):
        if module is None:
            graph = policy_graph(dense_network(interface, trained.weights), ports, interface)
            check_graph(graph, partial(Policy, trained.description, trained.weights), ports, sampler)
        else:
            from runsleuth.agents.live import ModuleAgent
            from runsleuth.agents.onnx.export import traced_network

            graph = policy_graph(traced_network(module, interface), ports, interface)
            check_graph(graph, partial(ModuleAgent, module, interface), ports, sampler)
    return graph


def _onnx_graph_of(trained: TrainedAgent, purpose: str) -> bytes:
    require_extra("onnx", purpose, *ONNX_MODULES)
    if trained.graph is not None:
        GraphPolicy(trained.description, trained.graph)  # This refuses a graph that we would not run ourselves.
        return trained.graph
    with collector_paused():  # Nearly all of the time goes to imports.
        return _checked_graph(trained)


def _redacted_description(description: Mapping[str, Any]) -> dict[str, Any]:
    """Hide the secrets in the settings of a user's network. The rest describes spaces, where "key" is no secret."""
    return {key: redacted(value) if key in ("encoder", "module") else value for key, value in description.items()}


def _summary(trained: TrainedAgent, location: Location) -> dict[str, Any]:
    return {"policy": location.text, "env_steps": trained.source["env_steps"]}


def _write_export(trained: TrainedAgent, folder: Path) -> None:
    graph = _onnx_graph_of(trained, "exporting your own network") if trained.needs_users_code else trained.graph
    make_writable_folder(folder)
    source = redacted(trained.source)
    source |= relocation_entries(source.get("experiment", {}), folder)
    write_policy(folder, _redacted_description(trained.description), trained.weights, source, graph)


def export(run: str, out: str, checkpoint: str | None = None) -> dict[str, Any]:
    """Write a run's policy into a new folder, and return where it is and how long it had trained."""
    trained = open_for_command(run, checkpoint)
    with mirrored(Location.of(out)) as mirror:
        if mirror.path.is_dir() and any(mirror.path.iterdir()):
            raise InputError(f"{mirror.path} is not empty, and is never overwritten. Choose another --out.")
        for name, policy in (trained.policies or {"": trained}).items():
            _write_export(policy, mirror.path / name)
        mirror.push()
    return _summary(trained, mirror.location)


def _may_lack_bounds(description: Mapping[str, Any]) -> bool:
    """Say whether the policy may have been stored without the bounds of its Box actions.

    The first release stored no bounds for a partly unbounded Box. Its policies are those with no `memory` key.
    """
    leaves = [port.description for port in Ports(description, has_state=False).actions]
    return "memory" not in description and any(leaf["kind"] == "box" and "low" not in leaf for leaf in leaves)


def export_onnx(run: str, out: str, checkpoint: str | None = None) -> dict[str, Any]:
    """Write a run's policy as a new ONNX file, and return where it is, how long it had trained, and any warning."""
    location = Location.of(out)
    trained = open_for_command(run, checkpoint)
    if ranks_slates(trained.description):
        raise InputError("a seq2slate policy cannot be exported to ONNX. Leave out --format, for safetensors.")
    files = {Location(f"{location.text}/{name}.onnx"): policy for name, policy in trained.policies.items()}
    with ExitStack() as written:  # Several policies make a folder, with all its files or none.
        for file, policy in (files or {location: trained}).items():
            written.enter_context(new_file(file, "--out")).write_bytes(_onnx_graph_of(policy, "--format onnx"))
    if _may_lack_bounds(trained.description):
        warning = "this run stored no bounds for its Box actions, so the graph does not clip them to any."
        return _summary(trained, location) | {"warning": warning}
    return _summary(trained, location)
