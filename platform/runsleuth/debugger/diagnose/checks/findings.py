"""Puts what the probe saw into words.

A finding is a fact that is worth knowing whatever the cause. A measurement is a figure that supports one cause.
"""

import linecache
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from statistics import fmean

from runsleuth.debugger.diagnose.sandbox.isolation import name_some
from runsleuth.debugger.evidence.records import Code, Data, Evidence, LayerGradient, Modes, Observed

MAX_LAYERS_NAMED = 4
MAX_SOURCE_WIDTH = 120
# A share of the run above these is a finding.
DISCARDED_SHARE = 0.2
STALE_SHARE = 0.5


@dataclass(frozen=True)
class Finding:
    """A finding is a fact about a run, with the line of the script that it concerns if that is known."""

    message: str
    file: str | None
    line: int | None

    def location(self) -> str:
        """Return "file:line", with a relative path for a file under the current folder."""
        if not self.file:
            return ""
        relative = os.path.relpath(self.file)
        shown = self.file if relative.startswith("..") else relative
        return f"{shown}:{self.line}"

    def source(self) -> str:
        """Return the line's code, shortened and without control characters."""
        code = linecache.getline(self.file or "", self.line or 0).strip()
        return "".join(filter(str.isprintable, code))[:MAX_SOURCE_WIDTH]


def finding_at(observed: Observed, call: str, message: str) -> Finding:
    """Make a finding at the script's first call of this kind, or at its backward pass if it made no such call."""
    lines = observed["lines"]
    file, line = lines.get(call) or lines.get("backward") or (None, None)
    return Finding(message, file or None, line or None)


def findings(observed: Observed, named_bug: str | None = None) -> list[Finding]:
    """List a run's findings. `named_bug` is a code bug that the diagnosis names, and that need not be repeated."""
    evidence = observed["evidence"]
    facts = []  # each is a kind of call, and a message
    if observed["nonfinite_batches"]:
        facts.append(("forward", f"{observed['nonfinite_batches']} batches had NaN or infinity in their inputs"))
    facts += _layer_facts(evidence["code"], observed["unused_layers"])
    facts += _mode_facts(evidence["modes"])
    if observed["never_shuffled"]:
        facts.append(("forward", "the data is never shuffled: the same batches come round again"))
    facts += _loop_facts(evidence["code"], named_bug)
    return [finding_at(observed, call, message) for call, message in facts]


def _layer_facts(code: Code, unused_layers: list[str]) -> Iterator[tuple[str, str]]:
    if code["unreached"]:
        yield "forward", f"no gradient reaches {name_some(code['unreached'], MAX_LAYERS_NAMED)}"
    if unused_layers:
        unused = name_some(unused_layers, MAX_LAYERS_NAMED)
        yield "forward", f"no gradient reaches {unused}, which the loss does not use"
    if code["unoptimized"]:
        yield "optimizer", f"no optimizer holds {name_some(code['unoptimized'], MAX_LAYERS_NAMED)}"


def _mode_facts(modes: Modes) -> Iterator[tuple[str, str]]:
    if modes["train_mode_in_validation"]:
        yield "validation", "dropout or batch norm is in training mode during validation"
    if modes["batchnorm_eval_in_training"]:
        yield "forward", "batch norm is in eval mode during training"
    if modes["dropout_eval_in_training"]:
        yield "forward", "dropout is in eval mode during training, and does nothing"


def _loop_facts(code: Code, named_bug: str | None) -> Iterator[tuple[str, str]]:
    discarded = code["discarded_share"]
    if code["counts"].get("step") and discarded > DISCARDED_SHARE:
        yield "zero_grad", f"{discarded:.0%} of the accumulated gradients are thrown away before any step"
    if code["stale_share"] > STALE_SHARE and named_bug != "missing_zero_grad":
        yield "backward", "gradients are not cleared between steps"
    if code["squashed_twice"] and named_bug != "softmax_before_cross_entropy":
        yield "loss", "a softmax or sigmoid feeds a loss that applies its own"
    if code["broadcast"] and named_bug != "loss_broadcasting":
        yield "loss", "the loss broadcasts predictions against other rows' targets"


def measurements(evidence: Evidence, topics: Collection[str]) -> list[str]:
    """Return a line for each measurement on these topics. What was not measured is left out."""
    measured = [*_training_measurements(evidence)]  # each is a topic, and a line
    if evidence["data"]:
        measured += _data_measurements(evidence["data"])
    return [text for topic, text in measured if topic in topics]


def _training_measurements(evidence: Evidence) -> Iterator[tuple[str, str]]:
    code = evidence["code"]
    optimizer = evidence["optimizer"]
    if optimizer["lr"]:
        yield "optimizer", f"{optimizer['name']}, learning rate {_describe_rates(optimizer['lr'])}"
    yield "steps", _describe_steps(code["counts"], evidence["weights"]["update_ratios"])

    layers = evidence["gradients"]
    if layers:
        yield "gradients", f"mean gradient norm {_describe_norm(layers[0])}, and {_describe_norm(layers[-1])}"
    activations = ", ".join(f"{count} {name}" for name, count in code["activations"].items())
    yield "nonlinearities", f"activations: {activations or 'none'}"

    yield "stale", f"{code['stale_share']:.0%} of steps still held the step before's gradients"
    yield "unoptimized", f"{len(code['unoptimized'])} of {code['trainable_layers']} layers are in no optimizer"
    if code["loss"]:
        yield "loss", f"{code['loss']} of {code['prediction_shape']} against {code['target_shape']}"
    eval_share = evidence["modes"]["batchnorm_eval_in_training"]
    if eval_share is not None:
        yield "modes", f"batch norm was in eval mode in {eval_share:.0%} of the sampled training steps"


def _data_measurements(data: Data) -> Iterator[tuple[str, str]]:
    yield "inputs", f"inputs have mean {data['input_mean']:.3g} and deviation {data['input_std']:.3g}"
    epochs = data["rows_seen"] / data["distinct_rows"]
    yield "rows", f"{data['distinct_rows']:,} distinct rows, each seen {epochs:.1f} times"
    if data["overlap"] is not None:
        yield "overlap", f"{data['overlap']:.0%} of the validation rows are exact copies of training rows"
    signal = data["train_signal"]
    if signal:
        correlation = max(signal["linear"], signal["neighbours"])
        yield "labels", f"simple models' guesses correlate {correlation:.2f} with the labels"
    if data["label_conflicts"]:
        yield "labels", f"{data['label_conflicts']:.0%} of repeated rows came back with another label"


def _describe_rates(rates: list[float]) -> str:
    varies = min(rates) < 0.99 * max(rates)
    return f"about {rates[0]:.2g} early on, and {rates[-1]:.2g} at last" if varies else f"{rates[0]:.3g}"


def _describe_steps(counts: dict[str, int], update_ratios: list[float]) -> str:
    steps = f"{counts.get('step', 0):,} steps in {counts['backward']:,} backward passes"
    if not update_ratios:
        return steps
    return (
        f"{steps}. A step moves a typical layer by {update_ratios[0]:.2g} of its norm at first, "
        f"and {update_ratios[-1]:.2g} at last"
    )


def _describe_norm(layer: LayerGradient) -> str:
    return f"{fmean(layer['norms']):.2g} in layer {layer['name']}"
