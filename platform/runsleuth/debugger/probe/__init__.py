"""The probe hooks into torch, and turns a live training run into evidence."""

from runsleuth.debugger.probe.recorder import CurveProbe, NoTrainingError, Probe

__all__ = ["CurveProbe", "NoTrainingError", "Probe"]
