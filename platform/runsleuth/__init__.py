"""A distributed experiment platform on Ray RLlib, whose agents debug PyTorch training runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runsleuth.agents.offer import EvaluationOffer
    from runsleuth.diagnose.watching import watch
    from runsleuth.policies import load_policy

__all__ = ["EvaluationOffer", "load_policy", "watch"]
__version__ = "0.1.0"

_HOMES = {
    "EvaluationOffer": "runsleuth.agents.offer",
    "load_policy": "runsleuth.policies",
    "watch": "runsleuth.diagnose.watching",
}


def __getattr__(name: str) -> Any:
    """Import a public name on its first use, so that `import runsleuth` stays light."""
    if name not in _HOMES:
        raise AttributeError(f"module 'runsleuth' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
