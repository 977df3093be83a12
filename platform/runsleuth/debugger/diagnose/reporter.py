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
from contextlib import ExitStack, suppress
from types import ModuleType, TracebackType
from typing import Any

import numpy as np
import torch
import wrapt
from torch import Tensor, nn
from torch.optim import Optimizer

from runsleuth.debugger.diagnose.checks.trial_fixes.table import applying
from runsleuth.debugger.diagnose.plan import (
    HEARTBEAT,
    REPORT,
    STOP,
    Plan,
    current_plan,
    launched_as_first_rank,
    note_probe_failure,
)
from runsleuth.debugger.probe.hooks import Function, replaced
from runsleuth.debugger.probe.loss.calls import LossCall
from runsleuth.debugger.probe.script import ScriptProbe
from runsleuth.debugger.probe.source.frames import is_probe_file
from runsleuth.files import write_atomically

REPORT_SECONDS = 20
EARLY_REPORTS = (1, 32)  # backward passes after which a report is written, however little time has passed
HEARTBEAT_SECONDS = 0.2
GRACE_SECONDS = 1
MAX_PASSES_PER_STEP = 256  # so that a loop which steps once and never again still ends

_HOOKS = ExitStack()  # is never closed: the hooks stay for as long as the process lives


def attach() -> None:
    """Put this process under the probe, with the seed and the fixes that its plan names."""
    plan = current_plan()
    if plan.seed is not None:  # the script's own seeding comes later, and wins
        random.seed(plan.seed)
        np.random.seed(plan.seed)
        torch.manual_seed(plan.seed)
    probe = _HOOKS.enter_context(_ReportingProbe(plan))
    _HOOKS.enter_context(applying(plan.fixes))
    _HOOKS.enter_context(replaced(torch, "compile", probe.wrap_compile))
    wrapt.register_post_import_hook(probe.follow_from_pretrained, "transformers.modeling_utils")
    _hide_probe_from_tracebacks()
    atexit.register(probe.finish)


class _ReportingProbe(ScriptProbe):
    """Writes the probe's report for the command to read, and halts the script at its limits."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self._script_compiles = False
        self._training_pid: int | None = None  # a DataLoader's worker is a fork of that process, and must not report
        self._is_first_rank = True
        self._last_heartbeat_time = 0.0
        self._last_report_time = 0.0
        self._report_lock = threading.RLock()
        self._stop_requested = False

    def wrap_compile(self, original: Function) -> Function:
        """Make `torch.compile` leave models eager, because a compiled graph would hide its calls from the probe."""

        def compile_eagerly(*args: Any, **kwargs: Any) -> Any:
            self._script_compiles = True
            torch.compiler.set_stance("force_eager")
            return original(*args, **kwargs)

        return compile_eagerly

    def follow_from_pretrained(self, modeling_utils: ModuleType) -> None:
        """Ask each of transformers' loads which weights it missed. It only logs them, and draws those at random."""
        original = modeling_utils.PreTrainedModel.from_pretrained.__func__

        @functools.wraps(original)
        def from_pretrained(*args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
            model, info = original(*args, output_loading_info=True, **kwargs)
            self.on_pretrained(model, sorted(info["missing_keys"]), sorted(info["unexpected_keys"]))
            return (model, info) if output_loading_info else model

        modeling_utils.PreTrainedModel.from_pretrained = classmethod(from_pretrained)

    def on_error(self, error: Exception) -> None:
        """Record an error of the probe's, and tell the command about it."""
        super().on_error(error)
        note_probe_failure(error)

    def before_forward(self, module: nn.Module, inputs: list[Tensor]) -> None:
        """Send a heartbeat, and refuse a model whose weights are sharded."""
        is_new_module = module not in self._has_parameters
        if self.backward_passes == 0 and is_new_module:
            library = _sharding_library(module)
            if library:
                write_atomically(self._plan.path(REPORT), json.dumps({"unsupported": library}).encode())
                self._halt()
        self._heartbeat()
        super().before_forward(module, inputs)

    def on_loss(self, call: LossCall) -> None:
        """Report from here on, even if no backward pass follows."""
        if call.value.requires_grad:
            self._start_reporting()
        super().on_loss(call)

    def before_backward(self, loss: Tensor) -> None:
        """Send a heartbeat, and halt if the command has asked for that or a limit is passed."""
        self._start_reporting()
        max_steps = self._plan.max_steps
        is_past_limit = self.steps > max_steps or self.backward_passes >= MAX_PASSES_PER_STEP * max_steps
        if self._stop_requested or is_past_limit:
            self._report()
            self._halt()
        self._heartbeat()
        super().before_backward(loss)

    def after_backward(self) -> None:
        """Report periodically, in case the process is killed or hangs while it holds the GIL."""
        super().after_backward()
        if self.backward_passes in EARLY_REPORTS or time.monotonic() > self._last_report_time + REPORT_SECONDS:
            self._report()

    def after_step(self, optimizer: Optimizer) -> None:
        """Halt at the step limit, even if the probe has failed."""
        try:
            super().after_step(optimizer)
        finally:
            if self.steps >= self._plan.max_steps:
                if not self.has_trained:
                    self.close_last_pass()
                self._report()
                self._halt()

    def finish(self) -> None:
        """Make the last report, as the process exits."""
        if self._training_pid == os.getpid():
            self.close_last_pass()
            self._report()
            self._training_pid = None

    def _start_reporting(self) -> None:
        if self.has_trained or self._training_pid == os.getpid():
            return
        self._training_pid = os.getpid()
        self._is_first_rank = _is_first_rank()
        threading.Thread(target=self._answer_stop_request, daemon=True).start()
        multiprocessing.util.Finalize(None, self.finish, exitpriority=0)  # a spawned rank skips atexit

    def _report(self) -> None:
        if self._training_pid == os.getpid() and self._is_first_rank and self.has_trained:
            with self._report_lock:
                try:
                    report = {"observed": self.observed(), "compiled": self._script_compiles}
                    write_atomically(self._plan.path(REPORT), json.dumps(report).encode())
                except Exception as error:
                    self.on_error(error)
        self._last_report_time = time.monotonic()

    def _halt(self) -> None:
        """Block until the command ends the process, so that nothing more of the script runs, not even a `finally`."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):  # the script has replaced or closed it
                stream.flush()
        self._plan.done_path(first_rank=self._is_first_rank).touch()
        threading.Event().wait()

    def _answer_stop_request(self) -> None:
        """Wait in a thread until the command asks for a stop, and then report for a script that is stuck."""
        while not self._plan.path(STOP).exists():
            time.sleep(HEARTBEAT_SECONDS)
        self._stop_requested = True
        time.sleep(GRACE_SECONDS)  # a script that is still going halts at its next backward pass
        self._report()
        self._plan.done_path(first_rank=True).touch()

    def _heartbeat(self) -> None:
        """Show the command that the script is making progress, which resets its timeout."""
        if time.monotonic() > self._last_heartbeat_time + HEARTBEAT_SECONDS:
            self._last_heartbeat_time = time.monotonic()
            self._plan.path(HEARTBEAT).touch()


def _is_first_rank() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return launched_as_first_rank()


def _sharding_library(model: nn.Module) -> str | None:
    """Name the library that shards a model's weights, if any. Class names tell it without importing that library."""
    class_names = {base.__name__ for module in model.modules() for base in type(module).__mro__}
    if "DeepSpeedEngine" in class_names:
        return "DeepSpeed"
    if class_names & {"FullyShardedDataParallel", "FSDPModule"}:
        return "FSDP"
    return None


def _hide_probe_from_tracebacks() -> None:
    """Make an uncaught error print as it would without the probe's wrappers."""
    original_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        shortened = _without_probe_frames(trace)
        original_hook(kind, error.with_traceback(shortened), shortened)

    sys.excepthook = hook


def _without_probe_frames(trace: TracebackType | None) -> TracebackType | None:
    """Unlink the probe's frames from a traceback. The last frame stays, since the error was raised there."""
    while trace and trace.tb_next and is_probe_file(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    if trace:
        trace.tb_next = _without_probe_frames(trace.tb_next)
    return trace
