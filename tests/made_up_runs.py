"""Run folders with chosen results and checkpoints, for tests that need no training."""

import sys

import numpy as np

from runsleuth.runs.checkpoint import Checkpoint
from runsleuth.runs.folder import RunFolder


def write_run(
    folder,
    rows,
    status="finished",
    seed=0,
    name="study",
    record=None,
    env="runsleuth.env:TrainingDebugger-v0",
    **training,
):
    folder.mkdir(parents=True)
    run = RunFolder(folder)
    run.update(
        status=status,
        experiment={"name": name, "seed": seed, "env": {"id": env}, "training": training},
        **(record or {}),
    )
    for number, row in enumerate(rows, start=1):
        run.append(row_of(number) | row)
    return run


def row_of(iteration):
    return {"iteration": iteration, "env_steps": 100 * iteration, "seconds": iteration / 2, "episodes": 1}


def checkpoint_of(iteration):
    weights = {"policy.0.weight": np.full((2, 2), iteration, np.float32)}
    optimizer = {"policy.0.weight/step": np.array(3.0)}
    return Checkpoint(weights, optimizer, {"activation": "tanh"}, row_of(iteration))


def contents(folder):
    """Return every file's bytes, and None for every folder."""
    return {path.relative_to(folder): path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def forget_imports(folder):
    """Drop the modules that were imported from a folder, as a new command would not have them."""
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{folder}/"):
            del sys.modules[name]
