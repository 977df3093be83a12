"""`runsleuth.train`, `sweep` and `evaluate`: the commands, as functions. docs/python.md describes them."""
