"""Hooks that turn a live training run into evidence."""

from runsleuth.probe.recorder import CurveProbe, NoTrainingError, Probe

__all__ = ["CurveProbe", "NoTrainingError", "Probe"]
