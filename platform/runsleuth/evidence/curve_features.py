"""Features of loss and validation curves, in units of the loss of a constant prediction."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from runsleuth.evidence.records import Curves
from runsleuth.evidence.scales import BLOWN_UP, bounded, decades, finite, ratio, stretches


@dataclass(frozen=True)
class Shape:
    """A run's curves at a fixed length. 1 is the loss of a model that has learned nothing."""

    start: float
    train: NDArray[np.float64]  # eighths of the run
    validation: NDArray[np.float64] | None
    skill: float | None  # as validation reports it


def shape(curves: Curves) -> Shape:
    # Where no loss function showed the labels, the untrained model stands in for the constant one.
    unit = abs(curves["constant_loss"] or curves["first_loss"])
    unit = unit if 0 < unit < BLOWN_UP else 1.0
    train = stretches(finite([value / unit for value in curves["train_loss"]]), 8)
    validation = stretches(finite([value / unit for value in curves["val_loss"]]), 8) if curves["val_loss"] else None
    skill = None if validation is None else 1 - validation[-1]
    if curves["val_error"] and curves["constant_error"]:
        skill = 1 - finite(curves["val_error"])[-1] / curves["constant_error"]
    return Shape(float(finite([curves["first_loss"] / unit])[0]), train, validation, skill)


def _level(loss: float) -> float:
    """-1 for a perfect fit, 1 for no fit."""
    return bounded(2 * loss - 1)


def _capped(loss: float) -> float:
    return min(loss, 1.5)


def curve_features(curves: Curves) -> dict[str, float]:
    run = shape(curves)
    train = run.train
    validation = np.ones(8) if run.validation is None else run.validation
    bends = np.abs(np.diff(np.minimum(train[2:], 3), 2)).mean()
    validation_features = {
        "has_validation": 1.0,
        "val_early": _level(validation[1]),
        "val_middle": _level(validation[3]),
        "val_end": _level(validation[-1]),
        "val_end_log": decades(validation[-1]),
        "val_rebound": decades(ratio(validation[-1], validation.min()), 0.15),
        "val_gap": bounded(3 * (_capped(validation[-1]) - _capped(train[-1]))),
        "val_gap_log": decades(ratio(validation[-1], train[-1])),
        "val_skill": bounded(2 * max(run.skill or 0.0, 0.0) - 1),
    }
    return {
        "has_constant_loss": float(bool(curves["constant_loss"])),
        "loss_nonfinite": float(not np.isfinite(curves["train_loss"]).all()),
        "loss_start_log": decades(run.start, 0.7),
        "loss_first": _level(train[0]),
        "loss_early": _level(train[1]),
        "loss_middle": _level(train[3:5].mean()),
        "loss_end": _level(train[-1]),
        "loss_end_log": decades(train[-1]),
        "loss_peak": decades(ratio(train.max(), run.start), 0.5),
        "loss_fall": decades(ratio(train[-1], run.start)),
        "loss_rebound": decades(ratio(train[-1], train.min()), 0.15),
        "loss_late_progress": bounded(8 * (_capped(train[3:5].mean()) - _capped(train[6:].mean()))),
        "loss_roughness": decades(bends, centre=0.03),
        **{name: 0.0 if run.validation is None else value for name, value in validation_features.items()},
    }


def restart_features(restart: Curves, original: Curves) -> dict[str, float]:
    """The curves of a restart, and how they differ from the original run's."""
    new, old = shape(restart), shape(original)
    val_change, skill_change = 0.0, 0.0
    if new.validation is not None and old.validation is not None:
        val_change = _capped(new.validation[-1]) - _capped(old.validation[-1])
    if new.skill is not None and old.skill is not None:
        skill_change = max(new.skill, 0.0) - max(old.skill, 0.0)
    kept = ("loss_nonfinite", "loss_early", "loss_end", "val_end", "val_gap", "val_skill")
    features = curve_features(restart)
    return {
        **{name: features[name] for name in kept},
        "unchanged": float(np.allclose(new.train, old.train, rtol=1e-3) and abs(val_change) < 1e-4),
        "loss_change": bounded(4 * (_capped(new.train[-1]) - _capped(old.train[-1]))),
        "loss_change_log": decades(ratio(new.train[-1], old.train[-1]), 0.5),
        "val_change": bounded(4 * val_change),
        "skill_change": bounded(4 * skill_change),
    }
