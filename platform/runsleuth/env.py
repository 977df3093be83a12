"""Registers the debugger's ids with Gymnasium. Stored runs name this module, so it must stay importable."""

import gymnasium

gymnasium.register(
    "TrainingDebugger-v0",
    entry_point="runsleuth.debugger.env.single:TrainingDebugger",
    vector_entry_point="runsleuth.debugger.env.vector:TrainingDebuggerVector",
)
