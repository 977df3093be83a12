"""Runs a script under the probe, in processes that never outlive the command."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from runsleuth.diagnose import plan as names
from runsleuth.diagnose.plan import Plan
from runsleuth.errors import InputError
from runsleuth.evidence.records import Observed

Ending = Literal["finished", "step limit", "crashed", "timeout", "interrupted"]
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
    observed: Observed | None
    ending: Ending
    compiled: bool


def _environment(plan: Plan) -> dict[str, str]:
    startup = str(Path(__file__).with_name("startup"))
    plan.path("tmp").mkdir()
    own = {names.VARIABLE: plan.encoded(), "PYTHONUNBUFFERED": "1", "TMPDIR": str(plan.path("tmp"))}
    own["MLFLOW_TRACKING_URI"] = f"sqlite:///{plan.path('mlflow.db')}"
    own["PYTHONPATH"] = os.pathsep.join(filter(None, (startup, os.environ.get("PYTHONPATH"))))
    return {**os.environ, **TRACKERS_OFF, **own}


def _end_all(process: subprocess.Popen[bytes], plan: Plan) -> None:
    """Its processes are known by their plan, since a launcher may start them in sessions of their own."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for other in psutil.process_iter():
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            if other.environ().get(names.VARIABLE) == plan.encoded():
                other.kill()
    process.wait()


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
    """`arguments` are Python's own: a file or `-m` and a module, then the script's."""
    with tempfile.TemporaryDirectory(prefix="runsleuth-") as folder:
        plan, output = Plan(folder, os.getpid(), max_steps, seed, fix), subprocess.DEVNULL if quiet else None
        command = [sys.executable, *arguments]
        process = subprocess.Popen(
            command, env=_environment(plan), stdout=output, stderr=output, start_new_session=True
        )
        try:
            try:
                ending = _wait(process, plan, timeout)
            except KeyboardInterrupt:
                ending = "interrupted"
            if ending in ("timeout", "interrupted"):
                _ask_to_stop(process, plan)
        finally:
            _end_all(process, plan)
        report = json.loads(plan.path(names.REPORT).read_bytes()) if plan.path(names.REPORT).exists() else {}
    if name := report.get("unsupported"):
        raise InputError(
            f"{name} is not supported: it shards the weights that the probe reads. Use one device, or DDP."
        )
    return Run(report.get("observed"), ending, report.get("compiled", False))
