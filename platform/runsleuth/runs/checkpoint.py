"""Checkpoints: tensors in safetensors and the rest in JSON. Nothing is pickled, so they outlive Ray's versions."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from runsleuth.errors import InputError
from runsleuth.files import read_json, write_whole
from runsleuth.runs.folder import CHECKPOINTS_FOLDER

FORMAT_VERSION = 1
STATE_FILE = "checkpoint.json"
TENSORS_FILE = "tensors.safetensors"
GROUPS = ("weights", "optimizer")


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, NDArray[Any]]
    optimizer: dict[str, NDArray[Any]]
    policy: dict[str, Any]  # what `agents.policy.Policy` needs beside the weights
    progress: dict[str, Any]  # iteration, step counts and the curriculum's state


def checkpoints_in(run: Path) -> list[Path]:
    """A run's whole checkpoints, oldest first."""
    return sorted(
        (path for path in (run / CHECKPOINTS_FOLDER).glob("*") if path.name.isdigit()), key=lambda path: int(path.name)
    )


def save_checkpoint(run: Path, checkpoint: Checkpoint, also_keep: Path | None = None) -> Path:
    """Add a checkpoint, and only once it is whole remove the older ones."""
    folder = run / CHECKPOINTS_FOLDER / f"{checkpoint.progress['iteration']:06d}"
    partial = folder.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    tensors = safetensors.numpy.save(
        {f"{group}/{name}": value for group in GROUPS for name, value in getattr(checkpoint, group).items()}
    )
    state = {
        "format_version": FORMAT_VERSION,
        "tensors_sha256": hashlib.sha256(tensors).hexdigest(),
        "policy": checkpoint.policy,
        "progress": checkpoint.progress,
    }
    write_whole(partial / TENSORS_FILE, tensors)
    write_whole(partial / STATE_FILE, json.dumps(state).encode())
    partial.rename(folder)
    for old in set(checkpoints_in(run)) - {folder, also_keep}:
        shutil.rmtree(old)
    return folder


def load_checkpoint(folder: Path) -> Checkpoint:
    state = read_json(folder / STATE_FILE, FORMAT_VERSION)
    try:
        content = (folder / TENSORS_FILE).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {folder / TENSORS_FILE}: {error.strerror}") from error
    if hashlib.sha256(content).hexdigest() != state.get("tensors_sha256") or not {"policy", "progress"} <= set(state):
        raise InputError(f"the checkpoint {folder} is damaged: its files are not as they were written")
    tensors = safetensors.numpy.load(content)
    weights, optimizer = (
        {name.removeprefix(f"{group}/"): value for name, value in tensors.items() if name.startswith(f"{group}/")}
        for group in GROUPS
    )
    return Checkpoint(weights, optimizer, state["policy"], state["progress"])
