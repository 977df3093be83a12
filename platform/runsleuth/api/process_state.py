"""Restores the global state that Ray, RLlib and an env change in the caller's process. A command just exits."""

import logging
import os
import random
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module

import numpy as np

from runsleuth.collector import collector_paused
from runsleuth.envs.random_state import keeping_torch_streams
from runsleuth.envs.user_modules import USER_MODULES

RAYS_LOGGERS = ("ray", "ray.tune", "ray.rllib")
RAYS_VARIABLES = ("RAY_", "TUNE_", "CUBLAS_", "PYTHONBREAKPOINT")  # prefixes of the variables that Ray sets
# Calls share Ray's one connection and the global random generators, so only one thread may be in a call.
_call_lock = threading.RLock()


def _restore_variables(before: Mapping[str, str], prefixes: tuple[str, ...]) -> None:
    for name in os.environ.keys() - before.keys():
        if name.startswith(prefixes):
            del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if name.startswith(prefixes)})


def _keep_torch_settings(restore: ExitStack) -> None:
    """RLlib asks for deterministic algorithms when it sets the seed."""
    import torch

    restore.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
    for flag in ("deterministic", "benchmark"):
        restore.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    restore.callback(setattr, torch.utils.deterministic, "fill_uninitialized_memory", fills)
    restore.callback(torch.set_num_threads, torch.get_num_threads())


def _unseed_torch() -> None:
    """Leave a torch that the call itself has imported, and perhaps seeded, as random as a new one."""
    if "torch" in sys.modules:
        sys.modules["torch"].seed()


def _keep_signal_handlers(restore: ExitStack) -> None:
    def put_back(number: int, handler: signal.Handlers) -> None:
        if signal.getsignal(number) is not handler:
            signal.signal(number, handler)

    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        if handler is not None:  # None means that native code installed it, and Python cannot restore it.
            restore.callback(put_back, number, handler)  # type: ignore[arg-type]


def _keep_logging(restore: ExitStack) -> None:
    for logger in map(logging.getLogger, RAYS_LOGGERS):
        restore.callback(logger.setLevel, logger.level)


@contextmanager
def preserving_process_state(*libraries: str) -> Iterator[None]:
    """Run a block with the user's modules as they now are on disk, then restore the process's global state.

    `libraries` are those of "ray" and "torch" whose settings the block changes. They are imported first, to read those.
    """
    with _call_lock, ExitStack() as restore:
        with collector_paused():
            for name in libraries:
                import_module(name)
        # While a call runs in another thread, the main thread may change these on purpose, so leave them then.
        if threading.current_thread() is threading.main_thread():
            restore.callback(os.chdir, os.getcwd())
            restore.callback(_restore_variables, dict(os.environ), ("",))
            restore.callback(random.setstate, random.getstate())
            restore.callback(np.random.set_state, np.random.get_state())
            if "torch" in sys.modules:
                restore.enter_context(keeping_torch_streams())
            else:
                restore.callback(_unseed_torch)
            _keep_signal_handlers(restore)
        else:
            restore.callback(_restore_variables, dict(os.environ), RAYS_VARIABLES)
        restore.callback(setattr, sys, "excepthook", sys.excepthook)
        if "torch" in sys.modules:
            _keep_torch_settings(restore)
        if "ray" in sys.modules:
            _keep_logging(restore)
        restore.enter_context(USER_MODULES.as_on_disk())
        yield
