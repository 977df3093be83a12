"""Draws a run's loss curves as lines of text for a terminal."""

import math
from collections.abc import Sequence

import numpy as np

from runsleuth.debugger.evidence.records import Curves

BARS = "▁▂▃▄▅▆▇█"
NONFINITE = "!"
WIDTH = 32


def plot_losses(curves: Curves) -> list[str]:
    """Return a line of bars for each curve. They share one scale, which starts at 0 or at the lowest loss below it."""
    series = {
        "training loss": [curves["first_loss"], *curves["train_loss"]],
        "validation loss": curves["val_loss"],
    }
    finite = [loss for losses in series.values() for loss in losses if math.isfinite(loss)] or [0.0]
    lowest = min(0.0, *finite)
    span = max(finite) - lowest or 1
    lines = [
        f"{name:<16}{_bars(losses, lowest, span)}  {losses[0]:.3g} to {losses[-1]:.3g}"
        for name, losses in series.items()
        if losses
    ]
    if curves["constant_loss"]:
        lines.append(f"a constant guess has a loss of {curves['constant_loss']:.3g}")
    return lines


def _bars(losses: Sequence[float], lowest: float, span: float) -> str:
    tallest = len(BARS) - 1
    bars = []
    for position in np.linspace(0, len(losses) - 1, WIDTH):
        loss = losses[round(position)]
        bars.append(BARS[round(tallest * (loss - lowest) / span)] if math.isfinite(loss) else NONFINITE)
    return "".join(bars)
