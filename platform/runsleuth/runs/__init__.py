"""Defines the run folder's format: what was run, its results and its checkpoints."""
