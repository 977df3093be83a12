"""The debugger env. Importing this package registers `TrainingDebugger-v0`."""

import gymnasium

gymnasium.register(
    "TrainingDebugger-v0",
    entry_point="runsleuth.env.single:TrainingDebugger",
    vector_entry_point="runsleuth.env.vector:TrainingDebuggerVector",
)
