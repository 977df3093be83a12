"""Importing this package registers the debugger env, `TrainingDebugger-v0`, with Gymnasium."""

import gymnasium

gymnasium.register(
    "TrainingDebugger-v0",
    entry_point="runsleuth.env.single:TrainingDebugger",
    vector_entry_point="runsleuth.env.vector:TrainingDebuggerVector",
)
