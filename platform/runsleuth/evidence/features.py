"""The feature vector of a run. No feature counts layers, steps or rows, or has the loss's unit."""

from collections.abc import Callable, Sequence

import numpy as np

from runsleuth.evidence.curve_features import curve_features
from runsleuth.evidence.records import Evidence, LabelSignal, LayerGradient
from runsleuth.evidence.scales import bounded, decades, finite, ratio, stretches

Features = dict[str, float]

EXPLODING_NORM = 10.0
VANISHING_NORM = 1e-6


def gradients_are_normal(layers: Sequence[LayerGradient]) -> bool:
    return all(VANISHING_NORM <= finite(layer["norms"]).mean() <= EXPLODING_NORM for layer in layers)


def _present(features: Features, measured: object) -> Features:
    """What the run gave no chance to measure reads zero."""
    return features if measured else dict.fromkeys(features, 0.0)


def _optimizer(evidence: Evidence) -> Features:
    settings = evidence["optimizer"]
    rates = finite(settings["lr"] or [0.0])
    peak = rates.max()
    quarters = stretches(rates, 4) / peak if peak else np.ones(4)
    # Momentum lengthens plain SGD's steps. Adaptive optimizers set the length themselves.
    stride = peak / 5e-3 if settings["adaptive"] else peak / max(1 - settings["momentum"], 0.01) / 0.2
    features = {
        "adaptive": float(settings["adaptive"]),
        "momentum": settings["momentum"],
        "lr": decades(peak, 2, centre=1e-2),
        "lr_for_its_kind": decades(stride),
        "weight_decay": float(settings["weight_decay"] > 0),
        "scheduler": float(settings["scheduler"] is not None),
        "lr_mean_share": decades(quarters.mean(), 0.5),
        "lr_first_quarter": quarters[0] - 1,
        "lr_second_quarter": decades(quarters[1], 1.5),
        "lr_last_quarter": decades(quarters[3], 4),
    }
    return _present(features, settings["name"])


def _gradients(evidence: Evidence) -> Features:
    layers = evidence["gradients"]
    norms = np.array([stretches(finite(layer["norms"]), 4) for layer in layers] or [np.zeros(4)])
    means = norms.mean(axis=1)
    reached = norms[means > 0] if means.any() else norms
    largest = norms.max(axis=0)
    zero_shares = [layer["zero_share"] for layer in layers] or [0.0]
    features = {
        "abnormal": float(not gradients_are_normal(layers)),
        "nonfinite": float(any(not np.isfinite(layer["norms"]).all() for layer in layers)),
        "absent_share": float((means == 0).mean()),
        "largest": decades(means.max(), 1.5),
        "largest_at_start": decades(largest[0], 1.5),
        "smallest": decades(reached.mean(axis=1).min(), 2, centre=0.1),
        "input_over_output": decades(ratio(reached[0].mean(), reached[-1].mean()), 1.5),
        "input_over_output_at_start": decades(ratio(reached[0, 0], reached[-1, 0]), 1.5),
        "growth": decades(ratio(largest[-1], largest[0])),
        "zero_entries": 2 * float(np.mean(zero_shares)),
    }
    return _present(features, layers)


def _signal(prefix: str, signal: LabelSignal | None) -> Features:
    values = signal or {"neighbours": 0.0, "linear": 0.0}
    features = {
        f"has_{prefix}": 1.0,
        f"{prefix}_neighbours": 3 * (values["neighbours"] - 0.5),
        f"{prefix}_linear": 3 * (values["linear"] - 0.5),
    }
    return _present(features, signal)


def _data(evidence: Evidence) -> Features:
    data = evidence["data"]
    train, validation = (data["train_signal"], data["val_signal"]) if data else (None, None)
    scale = {
        "input_std": decades(data["input_std"]) if data else 0.0,
        "input_max": decades(data["input_max"], centre=4) if data else 0.0,
        "input_offset": decades(1 + ratio(abs(data["input_mean"]), data["input_std"]), 0.5) if data else 0.0,
        "column_spread": decades(data["column_spread"]) if data else 0.0,
    }
    return {
        "tokens": float(bool(data and data["tokens"])),
        **_present(scale, data and not data["tokens"]),  # token ids have no scale
        "nonfinite_inputs": float(bool(data and data["nonfinite_share"])),
        "has_overlap": float(data is not None and data["overlap"] is not None),
        "overlap": 2 * ((data and data["overlap"]) or 0.0),
        "classification": float(bool(data and data["classes"])),
        "label_conflicts": 2 * ((data and data["label_conflicts"]) or 0.0),
        **_signal("train_signal", train),
        **_signal("val_signal", validation),
        "signal_gap": 3 * (validation["linear"] - train["linear"]) if train and validation else 0.0,
    }


def _modes(evidence: Evidence) -> Features:
    modes = evidence["modes"]
    return {
        "has_batchnorm": float(modes["batchnorm_eval_in_training"] is not None),
        "batchnorm_eval_in_training": 2 * (modes["batchnorm_eval_in_training"] or 0.0),
        "has_dropout": float(modes["dropout_eval_in_training"] is not None),
        "dropout_eval_in_training": modes["dropout_eval_in_training"] or 0.0,
        "train_mode_in_validation": modes["train_mode_in_validation"] or 0.0,
    }


def _weights(evidence: Evidence) -> Features:
    weights = evidence["weights"]
    layers = [layer for layer in weights["layers"] if layer["trainable"] and layer["first_norm"]]
    travel = finite([layer["travel"] / layer["first_norm"] for layer in layers] or [0.0])
    growth = finite([layer["last_norm"] / layer["first_norm"] for layer in layers] or [1.0])
    updates = stretches(finite(weights["update_ratios"] or [0.0]), 4)
    spreads = stretches(finite(weights["output_spreads"] or [0.0]), 4)
    features = {
        "nonfinite": float(any(not np.isfinite(layer["last_norm"]) for layer in layers)),
        "frozen": float(any(not layer["trainable"] for layer in weights["layers"])),
        "unmoved_share": 2 * float((travel == 0).mean()),
        "travel": decades(float(np.median(travel)), centre=0.3),
        "travel_at_input": decades(travel[0], centre=0.3),
        "travel_at_output": decades(travel[-1], centre=0.3),
        "growth": decades(growth.max()),
        "update_at_start": decades(updates[0], centre=0.02),
        "update_at_end": decades(updates[-1], 2, centre=0.01),
        "output_spread_at_start": decades(spreads[0], 1.5, centre=0.3),
        "output_spread_at_end": decades(spreads[-1], 1.5, centre=0.5),
    }
    return _present(features, layers)


def _code(evidence: Evidence) -> Features:
    code = evidence["code"]
    backwards, steps = code["counts"].get("backward", 0), code["counts"].get("step", 0)
    activations, trainable = code["activations"], max(code["trainable_layers"], 1)
    nonlinear = max(sum(activations.values()), 1)
    # A plain yes reads 2, so that it stands out among the many graded features.
    return {
        "never_steps": 2.0 * (steps == 0),
        "accumulates": float(0 < steps < 0.75 * backwards),
        "stale_gradients": 2 * code["stale_share"],
        "discarded_gradients": code["discarded_share"],
        "any_unreached": 2.0 * bool(code["unreached"]),
        "unreached_share": len(code["unreached"]) / trainable,
        "any_unoptimized": 2.0 * bool(code["unoptimized"]),
        "foreign_parameters": code["foreign_share"],
        "broadcast_loss": 2.0 * code["broadcast"],
        "squashed_twice": 2.0 * code["squashed_twice"],
        "clips_gradients": float("clip" in code["counts"]),
        "sigmoid_share": 2 * activations.get("sigmoid", 0) / nonlinear,
        "tanh_share": activations.get("tanh", 0) / nonlinear,
    }


ALWAYS_VISIBLE = ("curves", "optimizer")
SECTIONS: dict[str, Callable[[Evidence], Features]] = {
    "curves": lambda evidence: curve_features(evidence["curves"]),
    "optimizer": _optimizer,
    "gradients": _gradients,
    "data": _data,
    "modes": _modes,
    "weights": _weights,
    "code": _code,
}


def features(evidence: Evidence) -> Features:
    """Every feature, named `section/feature`."""
    return {
        f"{section}/{name}": bounded(value)
        for section, read in SECTIONS.items()
        for name, value in read(evidence).items()
    }
