"""Prepares the process of `train` or `sweep`, if it is the driver of a Ray job."""

import os
from pathlib import Path

from runsleuth.cluster import shipped
from runsleuth.experiment.loader import load_experiment
from runsleuth.runs.lock import default_folder

THREADS_VARIABLE = "OMP_NUM_THREADS"


def use_all_cores() -> None:
    """Give torch its default threads in a job's driver, where the learner runs. Call it before importing torch.

    A job's driver is a child of an actor, and Ray sets OMP_NUM_THREADS=1 in an actor that lacks it. `ray up` exports
    the same on every node. So a value of 1 is kept only if the job's `runtime_env` sets it.
    """
    if os.environ.get(THREADS_VARIABLE) != "1":
        return
    from runsleuth.cluster.session import is_job, job_runtime_env  # Ray takes a second to import

    if is_job() and THREADS_VARIABLE not in job_runtime_env().get("env_vars", {}):
        del os.environ[THREADS_VARIABLE]


def prepare_driver(file: str | None, out: str | None, resume: bool, kind: str = "run") -> str | None:
    """Set the thread count, switch to the files that `submit` has shipped, if any, and return the `--out` to use."""
    use_all_cores()
    is_submitted = shipped.use_shipped_files()
    if is_submitted and out is None:  # Ray deletes the shipped files after the job
        return str(default_folder(Path.home() / "runs", load_experiment(file).name, resume, kind))
    return out
