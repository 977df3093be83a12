"""A distributed experiment platform on Ray RLlib, whose agents debug PyTorch training runs."""

from importlib import import_module
from typing import Any

from runsleuth.collector import collector_paused as _collector_paused

__version__ = "0.2.0"

_HOMES = {
    "EvaluationOffer": "runsleuth.envs.offer",
    "diagnose": "runsleuth.analysis.findings.diagnosis",
    "evaluate": "runsleuth.api.calls",
    "load_policy": "runsleuth.agents.policy_loader",
    "sweep": "runsleuth.api.calls",
    "train": "runsleuth.api.calls",
    "watch": "runsleuth.debugger.diagnose.watcher",
}
__all__ = list(_HOMES)  # `__init__.pyi` names them for type checkers.


def __getattr__(name: str) -> Any:
    """Import a public name on its first use, so that `import runsleuth` stays light."""
    if name not in _HOMES:
        raise AttributeError(f"module 'runsleuth' has no attribute {name!r}")
    with _collector_paused():
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    """List the public names too, so that a notebook completes them."""
    return sorted({*globals(), *__all__})
