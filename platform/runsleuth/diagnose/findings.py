"""What the probe saw, in words: facts worth knowing whatever the cause, and the measurements behind a cause."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from runsleuth.evidence.records import Evidence, Observed


@dataclass(frozen=True)
class Finding:
    message: str
    file: str | None
    line: int | None


def located(observed: Observed, message: str, place: str) -> Finding:
    lines = observed["lines"]
    file, line = lines.get(place) or lines.get("backward") or (None, None)
    return Finding(message, file or None, line or None)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)


def findings(observed: Observed, besides: str | None = None) -> list[Finding]:
    """`besides` is a code bug that has been named already, and need not be again."""
    evidence, broken = observed["evidence"], observed["nonfinite_batches"]
    code, modes = evidence["code"], evidence["modes"]
    discarded = code["discarded_share"] if code["counts"].get("step") else 0
    facts = [
        (broken, f"{broken} batches had NaN or infinity in their inputs", "forward"),
        (code["unreached"], f"no gradient reaches {_some(code['unreached'])}", "forward"),
        (
            observed["unused_layers"],
            f"no gradient reaches {_some(observed['unused_layers'])}, which the loss does not use",
            "forward",
        ),
        (code["unoptimized"], f"no optimizer holds {_some(code['unoptimized'])}", "optimizer"),
        (
            modes["train_mode_in_validation"],
            "dropout or batch norm is in training mode during validation",
            "validation",
        ),
        (modes["batchnorm_eval_in_training"], "batch norm is in eval mode during training", "forward"),
        (modes["dropout_eval_in_training"], "dropout is in eval mode during training, and does nothing", "forward"),
        (observed["never_shuffled"], "the data is never shuffled: the same batches come round again", "forward"),
        (discarded > 0.2, f"{discarded:.0%} of the accumulated gradients are thrown away before any step", "zero_grad"),
        (
            code["stale_share"] > 0.5 and besides != "missing_zero_grad",
            "gradients are not cleared between steps",
            "backward",
        ),
        (
            code["squashed_twice"] and besides != "softmax_before_cross_entropy",
            "a softmax or sigmoid feeds a loss that applies its own",
            "loss",
        ),
        (
            code["broadcast"] and besides != "loss_broadcasting",
            "the loss broadcasts predictions against other rows' targets",
            "loss",
        ),
    ]
    return [located(observed, message, place) for seen, message, place in facts if seen]


def measurements(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """By the names that `Advice.sections` uses. What was not measured is left out."""
    code, data, settings, layers = evidence["code"], evidence["data"], evidence["optimizer"], evidence["gradients"]
    if rates := settings["lr"]:
        schedule = (
            f" about {rates[0]:.2g} early on, and {rates[-1]:.2g} at last"
            if min(rates) < 0.99 * max(rates)
            else f" {rates[0]:.3g}"
        )
        yield "optimizer", f"{settings['name']}, learning rate{schedule}"
    ratios = evidence["weights"]["update_ratios"]
    steps = f"{code['counts'].get('step', 0):,} steps in {code['counts']['backward']:,} backward passes"
    yield (
        "steps",
        steps
        + (
            f". A step moves a typical layer by {ratios[0]:.2g} of its norm at first, and {ratios[-1]:.2g} at last"
            if ratios
            else ""
        ),
    )
    if layers:
        first, last = (f"{fmean(layer['norms']):.2g} in layer {layer['name']}" for layer in (layers[0], layers[-1]))
        yield "gradients", f"mean gradient norm {first}, and {last}"
    yield (
        "nonlinearities",
        "activations: " + (", ".join(f"{count} {name}" for name, count in code["activations"].items()) or "none"),
    )
    yield "stale", f"{code['stale_share']:.0%} of steps still held the step before's gradients"
    yield "unoptimized", f"{len(code['unoptimized'])} of {code['trainable_layers']} layers are in no optimizer"
    if code["loss"]:
        yield "loss", f"{code['loss']} of {code['prediction_shape']} against {code['target_shape']}"
    if (share := evidence["modes"]["batchnorm_eval_in_training"]) is not None:
        yield "modes", f"batch norm was in eval mode in {share:.0%} of the sampled training steps"
    if data:
        yield (
            "inputs",
            f"inputs have mean {data['input_mean']:.3g} and deviation {data['input_std']:.3g}",
        )
        yield (
            "rows",
            f"{data['distinct_rows']:,} distinct rows, each seen {data['rows_seen'] / data['distinct_rows']:.1f} times",
        )
        if data["overlap"] is not None:
            yield "overlap", f"{data['overlap']:.0%} of the validation rows are exact copies of training rows"
        if signal := data["train_signal"]:
            yield (
                "labels",
                f"simple models' guesses correlate {max(signal['linear'], signal['neighbours']):.2f} with the labels",
            )
        if data["label_conflicts"]:
            yield "labels", f"{data['label_conflicts']:.0%} of repeated rows came back with another label"
