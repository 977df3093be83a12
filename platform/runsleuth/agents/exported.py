"""An exported policy's format: a folder with the weights in safetensors and the rest in JSON. Nothing is pickled.

Format 2 adds recurrent and squashed policies, more encoders and spaces, and an ONNX graph for a user's own network.
Format 3 adds a CNN for stacked colour frames, and for grey ones with no channel axis, and `critic_only`.
Each format only adds to the one before, so one reader serves them all. Exports are always written in the latest.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runsleuth.errors import InputError
from runsleuth.files import read_json, write_atomically
from runsleuth.models.architecture import has_user_network
from runsleuth.runs.checkpoint import pack_tensors, unpack_tensors

FORMAT_VERSION = 3
POLICY_FILE = "policy.json"
WEIGHTS_FILE = "weights.safetensors"
GRAPH_FILE = "graph.onnx"
GRAPH_DIGEST = "graph_sha256"
FOR_TRAINING_ONLY = (
    "value.",
    "value_memory.",
    "value_encoder.",
    "observation_moments.critic.",
    "return_moments.",
    "value_moments.",
    "value_unit",
    "critic.",
    "baseline.",
    "target.",
    "critics.",
    "log_temperature",
    "state_value.",
)


def ranks_slates(description: Mapping[str, Any]) -> bool:
    """Say whether a stored policy ranks slates of candidates, as opposed to acting in an env."""
    return description.get("kind") == "slates"


def write_policy(
    folder: Path,
    description: Mapping[str, Any],
    weights: Mapping[str, Any],
    source: Mapping[str, Any],
    graph: bytes | None = None,
) -> None:
    """Write a policy into a folder. `source` holds the experiment that trained it, which `evaluate` reads."""
    content, digest = pack_tensors(
        {name: tensor for name, tensor in weights.items() if not name.startswith(FOR_TRAINING_ONLY)}
    )
    header = {"format_version": FORMAT_VERSION, "tensors_sha256": digest}
    write_atomically(folder / WEIGHTS_FILE, content)
    if graph is not None:
        header[GRAPH_DIGEST] = hashlib.sha256(graph).hexdigest()
        write_atomically(folder / GRAPH_FILE, graph)
    header |= {"policy": description, "source": source}
    write_atomically(folder / POLICY_FILE, json.dumps(header, indent=2).encode())


def read_policy(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return an exported policy's JSON and its weights."""
    if not (folder / POLICY_FILE).is_file():
        raise InputError(f'{folder} is not an exported policy: it has no {POLICY_FILE}. "runsleuth export" makes one.')
    header = read_json(folder / POLICY_FILE, FORMAT_VERSION)
    if not all(isinstance(header.get(key), dict) for key in ("policy", "source")):
        raise InputError(f"{folder / POLICY_FILE} is damaged: it describes no policy")
    return header, unpack_tensors(folder / WEIGHTS_FILE, header.get("tensors_sha256"))


def read_graph(folder: Path, header: Mapping[str, Any]) -> bytes | None:
    """Return an export's ONNX graph, or None if it needs none. `header` is the JSON that `read_policy` returned."""
    if GRAPH_DIGEST not in header:
        if has_user_network(header["policy"]):  # Importing the user's class instead would run the export's code.
            raise InputError(f"the policy {folder} has its own network, and no graph of it. Export it again.")
        return None
    path = folder / GRAPH_FILE
    try:
        graph = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if hashlib.sha256(graph).hexdigest() != header[GRAPH_DIGEST]:
        raise InputError(f"{path} is damaged: it is not as it was written")
    return graph
