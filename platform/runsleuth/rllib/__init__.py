"""This package holds our RLlib algorithms, modules, env runners, learners and callbacks.

The three names below are public, and drop into a stock RLlib config. RLlib's checkpoints are pickles that name the
classes of this package, so every algorithm, config, runner, learner, module and callback must keep its import path.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runsleuth.rllib.callbacks import CurriculumCallback, RewardComponentCallback
    from runsleuth.rllib.clip_mixin import AdjointClipMixin

__all__ = ["AdjointClipMixin", "CurriculumCallback", "RewardComponentCallback"]

_MODULE_OF = {
    "AdjointClipMixin": "runsleuth.rllib.clip_mixin",
    "CurriculumCallback": "runsleuth.rllib.callbacks",
    "RewardComponentCallback": "runsleuth.rllib.callbacks",
}


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that `clip_default` can be read without importing Ray or torch."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)
