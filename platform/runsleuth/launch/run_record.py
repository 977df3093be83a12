"""Records in a run's folder that the run has begun, and how it has failed."""

import errno
import platform
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from runsleuth import __version__
from runsleuth.errors import InputError, WorkError, one_line
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.yaml_reader import dump
from runsleuth.files import write_whole
from runsleuth.launch.resume_rules import changed_keys
from runsleuth.runs.folder import EPISODES_FILE, ERROR_FILE, EXPERIMENT_FILE, RunFolder
from runsleuth.runs.relocation import whereabouts

RECORDED_PACKAGES = ("ray", "torch", "gymnasium", "numpy")
NO_ROOM_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in RECORDED_PACKAGES}
    return {"python": platform.python_version(), "runsleuth": __version__, **packages}


def _earlier_settings(record: Mapping[str, Any], stored: Mapping[str, Any], iteration: int) -> list[dict[str, Any]]:
    """Return the history of a run's settings. Each entry has the old `values`, and the iteration `until` they held."""
    # The run may have gone back to a checkpoint from before an earlier change.
    history = [entry | {"until": min(entry["until"], iteration)} for entry in record.get("earlier", [])]
    old_values = {key: change.old for key, change in changed_keys(record["experiment"], stored).items()}
    if old_values and iteration:
        history.append({"until": iteration, "values": old_values})
    return history


def record_start(run: RunFolder, experiment: Experiment, iteration: int = 0, **facts: Any) -> None:
    """Mark a run as running, and store its experiment. `facts` are further entries for its record.

    If the run resumes after `iteration`, the settings that have changed are kept with their old values.
    """
    stored = experiment.stored()
    facts["versions"] = _versions()
    facts |= whereabouts(stored, run.path)
    if run.exists():
        facts["earlier"] = _earlier_settings(run.record(), stored, iteration)
        for stale in (ERROR_FILE, EPISODES_FILE):
            (run.path / stale).unlink(missing_ok=True)
    else:
        facts["started"] = datetime.now(UTC).isoformat(timespec="seconds")

    # The record is written first, since it makes the folder a run's. One upload then takes both files.
    unpublished = RunFolder(run.path)
    unpublished.update(status="running", error=None, experiment=stored, **facts)
    write_whole(run.path / EXPERIMENT_FILE, dump(without_none(stored)).encode())
    run.publish()


def without_none(experiment: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the sections and limits that are unset. Under `training`, None may turn a default off, and stays."""
    kept = {}
    for key, value in experiment.items():
        if isinstance(value, dict) and key != "training":
            kept[key] = {name: setting for name, setting in value.items() if setting is not None}
        elif value is not None:
            kept[key] = value
    return kept


def _explained(error: Exception, run: RunFolder) -> InputError | WorkError:
    """Return one of our errors for any exception that ends a run."""
    if isinstance(error, InputError | WorkError):
        return error
    if isinstance(error, OSError) and error.errno in NO_ROOM_ERRNOS:
        return WorkError(
            f"cannot write to {run.path}: {error.strerror}. The last checkpoint is whole: make room, then add --resume."
        )
    cause: BaseException = error
    while not str(cause) and cause.__cause__:  # RLlib wraps an env's error in an empty one.
        cause = cause.__cause__
    return WorkError(f"training failed: {one_line(cause):.500}. The traceback is in {run.path / ERROR_FILE}")


@contextmanager
def recording_failure(run: RunFolder) -> Iterator[None]:
    """Turn an exception in the block into `InputError` or `WorkError`, and record it in the folder if possible."""
    try:
        yield
    except KeyboardInterrupt:
        if run.exists() and run.record()["status"] != "finished":  # It may only be waiting for a tracker.
            run.update(status="interrupted")
        raise
    except Exception as error:
        failure = _explained(error, run)
        try:
            if run.exists():
                write_whole(run.path / ERROR_FILE, traceback.format_exc().encode(errors="backslashreplace"))
                run.update(status="failed", error=str(failure).replace(f"{run.path}/", ""))
        except (InputError, OSError, WorkError):
            failure = type(failure)(f"{failure} (The failure could not be recorded in the run folder.)")
        if failure is error:
            raise
        raise failure from error
