"""A diagnosis as text for a terminal."""

import linecache
import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from runsleuth.diagnose.findings import Finding
from runsleuth.evidence.records import Curves

if TYPE_CHECKING:
    from runsleuth.diagnose.diagnosis import Diagnosis

BARS, WIDTH = "▁▂▃▄▅▆▇█", 32


def _plot(curves: Curves) -> Iterator[str]:
    """Both curves on one scale, from 0 or their lowest. ! is NaN or infinity."""
    series = {"training loss": [curves["first_loss"], *curves["train_loss"]], "validation loss": curves["val_loss"]}
    finite = [value for values in series.values() for value in values if math.isfinite(value)] or [0.0]
    low, high = min(0.0, *finite), max(finite)

    def bars(values: Sequence[float]) -> str:
        shown = [values[round(place)] for place in np.linspace(0, len(values) - 1, WIDTH)]
        return "".join(BARS[round(7 * (one - low) / (high - low or 1))] if math.isfinite(one) else "!" for one in shown)

    yield from (
        f"  {name:<16}{bars(values)}  {values[0]:.3g} to {values[-1]:.3g}" for name, values in series.items() if values
    )
    if curves["constant_loss"]:
        yield f"  a constant guess has a loss of {curves['constant_loss']:.3g}"


def _place(finding: Finding) -> str:
    if not finding.file:
        return ""
    near = os.path.relpath(finding.file)
    return f"{finding.file if near.startswith('..') else near}:{finding.line}"


def explain(diagnosis: "Diagnosis") -> str:
    name = diagnosis.cause and ": ".join(filter(None, (diagnosis.cause, diagnosis.detail)))
    lines = [
        f"{diagnosis.summary} ({name}, {min(diagnosis.confidence, 0.99):.0%} confident)."
        if name
        else f"{diagnosis.summary}."
    ]
    if diagnosis.runner_up:
        rival, chance = diagnosis.runner_up
        lines.append(f"{'The runner-up' if name else 'The nearest'} is {rival}, at {chance:.0%}.")
    lines += ["", *_plot(diagnosis.curves), *(f"  {text}" for text in diagnosis.measurements)]
    others = diagnosis.findings[bool(diagnosis.change) :]
    if diagnosis.change:
        own = diagnosis.findings[0]
        source = linecache.getline(own.file or "", own.line or 0).strip()
        lines += ["", f"{_place(own)}  {''.join(filter(str.isprintable, source)):.120}", diagnosis.change]
    if others:
        lines += ["", "Findings:", *(f"  {_place(finding)}  {finding.message}" for finding in others)]
    return "\n".join(lines)
