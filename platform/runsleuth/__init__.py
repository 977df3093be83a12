"""A distributed experiment platform on Ray RLlib, whose agents debug PyTorch training runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runsleuth.diagnose.watching import watch
    from runsleuth.policies import load_policy

__all__ = ["load_policy", "watch"]
__version__ = "0.1.0"

_HOMES = {"load_policy": "runsleuth.policies", "watch": "runsleuth.diagnose.watching"}


def __getattr__(name: str) -> Any:
    """The public names are imported on first use, so that `import runsleuth` stays light."""
    if name not in _HOMES:
        raise AttributeError(f"module 'runsleuth' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
