"""Runs inside the script's processes: attaches the probe, reports what it sees, and ends the run at its step limit."""

import atexit
import functools
import json
import multiprocessing.util
import os
import random
import sys
import threading
import time
from contextlib import suppress
from types import TracebackType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runsleuth.diagnose import plan as names
from runsleuth.diagnose.hook_fixes import HOOK_FIXES
from runsleuth.diagnose.plan import Plan, current_plan, note_probe_failure
from runsleuth.files import write_whole
from runsleuth.probe.loop import OURS
from runsleuth.probe.script import ScriptProbe

SNAPSHOT_SECONDS, PULSE_SECONDS, GRACE_SECONDS = 20, 0.2, 1
MOST_PASSES_A_STEP = 256  # so that a loop which steps once and never again still ends


def _is_first_rank() -> bool:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (torch.distributed.get_rank() if distributed else int(os.environ.get("RANK", 0))) == 0


def _unsupported(module: nn.Module) -> str | None:
    kinds = {kind.__name__ for inner in module.modules() for kind in type(inner).__mro__}
    return (
        "DeepSpeed"
        if "DeepSpeedEngine" in kinds
        else "FSDP"
        if {"FullyShardedDataParallel", "FSDPModule"} & kinds
        else None
    )


class _Reporter(ScriptProbe):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, self.compiled = plan, False
        self._trainer = 0  # the process that has made a backward pass: a DataLoader's fork must not report
        self._first_rank = True
        self._pulsed = self._reported = 0.0
        self._reporting, self._stopping = threading.RLock(), False

    def failed(self, error: Exception) -> None:
        super().failed(error)
        note_probe_failure(error)

    def report(self) -> None:
        if self._trainer == os.getpid() and self._first_rank and self.backward_passes:
            with self._reporting:
                try:
                    content = {"observed": self.observed(), "compiled": self.compiled}
                    write_whole(self.plan.path(names.REPORT), json.dumps(content).encode())
                except Exception as error:
                    self.failed(error)
        self._reported = time.monotonic()

    def _halt(self) -> None:
        """Nothing more of the script runs, not even its `finally`. The command ends the process."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):  # the script has replaced or closed it
                stream.flush()
        self.plan.path(f"{names.DONE}-{'first' if self._first_rank else 'other'}").touch()
        threading.Event().wait()

    def _watch(self) -> None:
        """Report for a script that is stuck, once the command asks it to stop."""
        while not self.plan.path(names.STOP).exists():
            time.sleep(PULSE_SECONDS)
        self._stopping = True
        time.sleep(GRACE_SECONDS)  # a script that is still going halts at its next backward pass
        self.report()
        self.plan.path(f"{names.DONE}-first").touch()

    def _pulse(self) -> None:
        if time.monotonic() > self._pulsed + PULSE_SECONDS:
            self._pulsed = time.monotonic()
            self.plan.path(names.PULSE).touch()

    def forward(self, module: nn.Module, inputs: list[Tensor]) -> None:
        if not self.backward_passes and module not in self._is_model and (name := _unsupported(module)):
            write_whole(self.plan.path(names.REPORT), json.dumps({"unsupported": name}).encode())
            self._halt()
        self._pulse()
        super().forward(module, inputs)

    def before_backward(self, loss: Tensor) -> None:
        if not self.backward_passes:
            self._trainer, self._first_rank = os.getpid(), _is_first_rank()
            threading.Thread(target=self._watch, daemon=True).start()
            multiprocessing.util.Finalize(None, self.finish, exitpriority=0)  # a spawned rank skips atexit
        if (
            self._stopping
            or self.steps >= self.plan.max_steps + 1
            or self.backward_passes >= MOST_PASSES_A_STEP * self.plan.max_steps
        ):
            self.report()
            self._halt()
        self._pulse()
        super().before_backward(loss)

    def after_backward(self) -> None:
        super().after_backward()
        if self.backward_passes in (1, 32) or time.monotonic() > self._reported + SNAPSHOT_SECONDS:
            self.report()  # in case the process is killed, or never lets go of the interpreter

    def after_step(self, optimizer: Optimizer) -> None:
        try:
            super().after_step(optimizer)
        finally:
            if self.steps >= self.plan.max_steps:
                self.report()
                self._halt()

    def finish(self) -> None:
        if self._trainer == os.getpid():
            self.close_last_pass()
            self.report()
            self._trainer = 0


def _run_eagerly(reporter: _Reporter) -> None:
    """A compiled graph would hide its calls from the probe."""
    compile_ = torch.compile

    def eager(*args: Any, **kwargs: Any) -> Any:
        reporter.compiled = True
        torch.compiler.set_stance("force_eager")
        return compile_(*args, **kwargs)

    torch.compile = functools.wraps(compile_)(eager)


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace and trace.tb_frame.f_code.co_filename.startswith(OURS) and trace.tb_next:
        trace = trace.tb_next
    if trace:
        trace.tb_next = _without_our_frames(trace.tb_next)
    return trace


def attach() -> None:
    plan, show = current_plan(), sys.excepthook
    if plan.seed is not None:  # the script's own seeding comes later, and wins
        random.seed(plan.seed)
        np.random.seed(plan.seed)
        torch.manual_seed(plan.seed)
    reporter = _Reporter(plan).__enter__()
    if plan.fix:
        HOOK_FIXES[plan.fix]()
    _run_eagerly(reporter)
    sys.excepthook = lambda kind, error, trace: show(
        kind, error.with_traceback(_without_our_frames(trace)), error.__traceback__
    )
    atexit.register(reporter.finish)
