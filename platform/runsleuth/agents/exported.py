"""An exported policy's format: a folder with the weights in safetensors and the rest in JSON. Nothing is pickled."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runsleuth.errors import InputError
from runsleuth.files import read_json, write_whole
from runsleuth.runs.checkpoint import pack_tensors, unpack_tensors

FORMAT_VERSION = 1
POLICY_FILE = "policy.json"
WEIGHTS_FILE = "weights.safetensors"
FOR_TRAINING_ONLY = ("value.", "value_memory.", "return_moments.", "baseline.", "target.")


def write_policy(
    folder: Path, description: Mapping[str, Any], weights: Mapping[str, Any], source: Mapping[str, Any]
) -> None:
    """Write a policy into a folder. `source` says what it was trained on, and is evaluated on."""
    content, digest = pack_tensors(
        {name: tensor for name, tensor in weights.items() if not name.startswith(FOR_TRAINING_ONLY)}
    )
    header = {"format_version": FORMAT_VERSION, "tensors_sha256": digest, "policy": description, "source": source}
    write_whole(folder / WEIGHTS_FILE, content)
    write_whole(folder / POLICY_FILE, json.dumps(header, indent=2).encode())


def read_policy(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return an exported policy's JSON and its weights."""
    if not (folder / POLICY_FILE).is_file():
        raise InputError(f'{folder} is not an exported policy: it has no {POLICY_FILE}. "runsleuth export" makes one.')
    header = read_json(folder / POLICY_FILE, FORMAT_VERSION)
    if not all(isinstance(header.get(key), dict) for key in ("policy", "source")):
        raise InputError(f"{folder / POLICY_FILE} is damaged: it describes no policy")
    return header, unpack_tensors(folder / WEIGHTS_FILE, header.get("tensors_sha256"))
