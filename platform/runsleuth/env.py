"""Registers the debugger's ids with Gymnasium. Stored runs name this module, so it must stay importable."""

from typing import TYPE_CHECKING

import gymnasium

if TYPE_CHECKING:
    from runsleuth.debugger.language.tools import DebuggerTools

__all__ = ["DebuggerTools"]

gymnasium.register(
    "TrainingDebugger-v0",
    entry_point="runsleuth.debugger.env.single:TrainingDebugger",
    vector_entry_point="runsleuth.debugger.env.vector:TrainingDebuggerVector",
)
gymnasium.register(
    "TrainingDebugger-v1",
    entry_point="runsleuth.debugger.env.single:TrainingDebuggerV1",
    vector_entry_point="runsleuth.debugger.env.vector:TrainingDebuggerV1Vector",
)


def __getattr__(name: str) -> object:
    """Import the tools on first use, so that registering the ids loads nothing of the debugger."""
    if name != "DebuggerTools":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from runsleuth.debugger.language.tools import DebuggerTools

    return DebuggerTools
