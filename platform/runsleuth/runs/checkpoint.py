"""Checkpoints: tensors in safetensors and the rest in JSON. Nothing is pickled, so they outlive Ray's versions."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from runsleuth.errors import InputError
from runsleuth.files import read_json, sync_folder, write_whole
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
    folders = (state.parent for state in (run / CHECKPOINTS_FOLDER).glob(f"*/{STATE_FILE}"))
    return sorted((folder for folder in folders if folder.name.isdigit()), key=lambda folder: int(folder.name))


def pack_tensors(tensors: dict[str, NDArray[Any]]) -> tuple[bytes, str]:
    """As safetensors, and their SHA-256."""
    content = safetensors.numpy.save({name: np.array(value, order="C") for name, value in tensors.items()})
    return content, hashlib.sha256(content).hexdigest()


def unpack_tensors(path: Path, sha256: object) -> dict[str, NDArray[Any]]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if hashlib.sha256(content).hexdigest() != sha256:
        raise InputError(f"{path} is damaged: it is not as it was written")
    return safetensors.numpy.load(content)


def save_checkpoint(run: Path, checkpoint: Checkpoint, also_keep: int | None = None) -> Path:
    """Add a checkpoint, and only once it is whole remove all others but that of iteration `also_keep`."""
    folder = run / CHECKPOINTS_FOLDER / f"{checkpoint.progress['iteration']:06d}"
    partial = folder.with_name(f".{folder.name}")
    tensors, digest = pack_tensors(
        {f"{group}/{name}": value for group in GROUPS for name, value in getattr(checkpoint, group).items()}
    )
    state = {
        "format_version": FORMAT_VERSION,
        "tensors_sha256": digest,
        "policy": checkpoint.policy,
        "progress": checkpoint.progress,
    }
    try:
        partial.mkdir(parents=True, exist_ok=True)
        write_whole(partial / TENSORS_FILE, tensors)
        write_whole(partial / STATE_FILE, json.dumps(state).encode())
        if folder.exists():  # an upload that was cut off
            shutil.rmtree(folder)
        partial.rename(folder)
    finally:
        if partial.exists():
            shutil.rmtree(partial)
    sync_folder(folder.parent)
    for old in folder.parent.iterdir():
        if old != folder and old.name.lstrip(".").isdigit() and old.name != f"{also_keep or 0:06d}":
            (old / STATE_FILE).unlink(missing_ok=True)  # first, so that a half-removed one is not taken for whole
            shutil.rmtree(old)
    return folder


def load_checkpoint(folder: Path) -> Checkpoint:
    state = read_json(folder / STATE_FILE, FORMAT_VERSION)
    if not {"policy", "progress"} <= set(state):
        raise InputError(f"{folder / STATE_FILE} is damaged: it lacks the policy or the progress")
    tensors = unpack_tensors(folder / TENSORS_FILE, state.get("tensors_sha256"))
    weights, optimizer = (
        {name.removeprefix(f"{group}/"): value for name, value in tensors.items() if name.startswith(f"{group}/")}
        for group in GROUPS
    )
    return Checkpoint(weights, optimizer, state["policy"], state["progress"])
