"""Exports a trained agent, as a policy's folder or as one ONNX file."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from runsleuth.agents.exported import ranks_slates, write_policy
from runsleuth.agents.onnx.policy import GraphPolicy
from runsleuth.agents.onnx.ports import Ports
from runsleuth.agents.stored_module import network_name, stored_module
from runsleuth.agents.trained import TrainedAgent, open_for_command
from runsleuth.envs.critic_only import policy_interface
from runsleuth.envs.parts import blaming
from runsleuth.errors import InputError, require_extra
from runsleuth.files import make_writable_folder
from runsleuth.launch.new_file import new_file
from runsleuth.redaction import redacted
from runsleuth.runs.relocation import relocation_entries
from runsleuth.runs.storage import Location, mirrored

ONNX_MODULES = ("onnx", "onnxruntime", "onnxscript")


def _onnx_graph_of(trained: TrainedAgent, purpose: str) -> bytes:
    require_extra("onnx", purpose, *ONNX_MODULES)
    if trained.graph is not None:
        GraphPolicy(trained.description, trained.graph)  # This refuses a graph that we would not run ourselves.
        return trained.graph
    from runsleuth.agents.onnx.export import onnx_graph

    module = stored_module(trained)
    with blaming(f"{network_name(trained.description)} cannot be exported to ONNX"):
        return onnx_graph(module, policy_interface(trained.description))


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
