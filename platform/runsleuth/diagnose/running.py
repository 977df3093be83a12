"""Runs a script under the probe and in the sandbox, in processes that never outlive the command."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from runsleuth.diagnose import plan as names
from runsleuth.diagnose.plan import Plan
from runsleuth.diagnose.sandbox.isolation import Isolation
from runsleuth.diagnose.sandbox.places import remove_scratch
from runsleuth.diagnose.sandbox.refusals import explain_failure, may_hide_refusal, read_notes, refused_paths
from runsleuth.diagnose.sandbox.supervisor import end_strays, supervisor_command
from runsleuth.errors import InputError, WorkError
from runsleuth.evidence.records import Observed

Ending = Literal["finished", "step limit", "crashed", "blocked", "timeout", "interrupted"]
POLL_SECONDS, STOP_SECONDS = 0.05, 10
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",  # so the hub refuses uploads, and public downloads still work
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@dataclass(frozen=True)
class Run:
    """What one run of a script showed. It is "blocked" when the sandbox made it fail."""

    observed: Observed | None
    ending: Ending
    compiled: bool
    isolation: Isolation | None = None  # None if it was stopped before the script started
    blocked_by: str | None = None
    maybe_blocked: bool = False  # it failed with no reason of its own, where a refused write may go unseen
    refused: list[str] = field(default_factory=list)  # paths that it was not allowed to write
    probe_failure: str | None = None


def _environment(plan: Plan) -> dict[str, str]:
    ours = {
        names.VARIABLE: plan.encoded(),
        "PYTHONUNBUFFERED": "1",
        "MLFLOW_TRACKING_URI": f"sqlite:///{plan.path('mlflow.db')}",
    }
    return {**os.environ, **TRACKERS_OFF, **ours}


def _end_all(supervisor: subprocess.Popen[bytes], plan: Plan) -> None:
    supervisor.terminate()
    if supervisor.wait() < 0:  # it was killed, and could not end the script itself
        end_strays(plan)


def _is_done(plan: Plan) -> bool:
    """Under `torchrun -m runsleuth`, each rank has a command of its own, which waits for that rank alone."""
    return plan.path(f"{names.DONE}-{'other' if int(os.environ.get('RANK', 0)) else 'first'}").exists()


def _wait(process: subprocess.Popen[bytes], plan: Plan, timeout: float) -> Ending:
    plan.path(names.PULSE).touch()
    while not _is_done(plan):
        if process.poll() is not None:
            return "crashed" if process.returncode else "finished"
        if time.time() > plan.path(names.PULSE).stat().st_mtime + timeout:
            return "timeout"
        time.sleep(POLL_SECONDS)
    return "step limit"


def _ask_to_stop(process: subprocess.Popen[bytes], plan: Plan) -> None:
    plan.path(names.STOP).touch()
    deadline = time.monotonic() + STOP_SECONDS * plan.path(names.REPORT).exists()
    while process.poll() is None and not _is_done(plan) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def run_script(
    arguments: Sequence[str],
    max_steps: int,
    timeout: float,
    seed: int | None = None,
    fix: str | None = None,
    quiet: bool = False,
) -> Run:
    """Run a script once. `arguments` are Python's own: a file or `-m` and a module, then the script's."""
    scratch = tempfile.mkdtemp(prefix=".runsleuth-")  # hidden, from a script that empties /tmp/*
    plan = Plan(os.path.realpath(scratch), os.getpid(), max_steps, seed, fix)
    output = subprocess.DEVNULL if quiet else None
    try:
        os.mkdir(plan.folder)
        command = supervisor_command(list(arguments))
        supervisor = subprocess.Popen(
            command, env=_environment(plan), stdout=output, stderr=output, start_new_session=True
        )
        try:
            try:
                ending = _wait(supervisor, plan, timeout)
            except KeyboardInterrupt:
                ending = "interrupted"
            if ending in ("timeout", "interrupted"):
                _ask_to_stop(supervisor, plan)
        finally:
            _end_all(supervisor, plan)
        return _read_run(plan, ending)
    finally:
        remove_scratch(plan.scratch)


def _read(plan: Plan, name: str) -> str | None:
    return plan.path(name).read_text() if plan.path(name).exists() else None


def _read_run(plan: Plan, ending: Ending) -> Run:
    if not plan.path(names.ISOLATION).exists():
        if ending == "crashed":
            raise WorkError(f"runsleuth could not start the script: {_read(plan, names.NOT_STARTED) or 'see above'}")
        return Run(None, ending, compiled=False)
    isolation = Isolation.load(plan.path(names.ISOLATION))
    text = _read(plan, names.REPORT) or "{}"
    copy_in_json = json.dumps(isolation.copy).strip('"')
    report = json.loads(text.replace(copy_in_json, ""))  # its lines must be those of the user's own files
    if "unsupported" in report:
        raise InputError(
            f"{report['unsupported']} is not supported: it shards the weights that the probe reads. "
            "Use one device, or DDP."
        )
    notes = read_notes(plan.path(names.NOTES))
    blocked_by = explain_failure(notes, isolation) if ending == "crashed" else None
    return Run(
        observed=report.get("observed"),
        ending="blocked" if blocked_by else ending,
        compiled=report.get("compiled", False),
        isolation=isolation,
        blocked_by=blocked_by,
        maybe_blocked=ending == "crashed" and not blocked_by and may_hide_refusal(notes, isolation),
        refused=refused_paths(notes),
        probe_failure=_read(plan, names.PROBE_FAILURE),
    )
