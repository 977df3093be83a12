"""This module puts a run's details into words, as rows for the sections' tables. It draws no conclusion."""

from collections.abc import Callable

from runsleuth.debugger.evidence.records import Details

Rows = list[tuple[str, str]]  # each has a label and a text


def _curves(details: Details) -> Rows:
    return [("task", details["task"].replace("_", " "))]


def _gradients(details: Details) -> Rows:
    nonfinite = details["nonfinite"]
    if nonfinite is None:
        return [("first NaN or infinity", "none")]
    origin = ""
    if nonfinite["operation"]:
        part = "the derivative of " if nonfinite["in_backward"] else ""
        origin = f", made by {part}{nonfinite['operation']} from finite values"
    return [("first NaN or infinity", f"step {nonfinite['step']}{origin}")]


def _data(details: Details) -> Rows:
    rows = []
    if details["commonest_label"] is not None:
        rows.append(("the commonest label", f"{details['commonest_label']:.0%} of the training labels"))
    if details["deviation_ratio"] is not None:
        rows.append(("validation std over training std", f"{details['deviation_ratio']:.3g}"))
    if details["column_shift"] is not None:
        rows.append(("validation means differ by", f"{details['column_shift']:.2g} std"))
    if details["target_shift"] is not None:
        rows.append(("target at position t", f"is the input at t{details['target_shift']:+d}"))
    if details["padding_share"] is not None:
        rows.append(("scored targets in a run at a row's end", f"{details['padding_share']:.0%}"))
    return rows


def _modes(details: Details) -> Rows:
    rows = []
    if details["row_mixing"] is not None:
        rows.append(("outputs move when other rows change", f"by {details['row_mixing']:.0%}"))
    if details["lookahead"] is not None:
        rows.append(("outputs move when later tokens change", f"by {details['lookahead']:.0%}"))
    if details["commonest_prediction"] is not None:
        rows.append(("the commonest prediction", f"{details['commonest_prediction']:.0%} of the training rows"))
    return rows


def _weights(details: Details) -> Rows:
    matrices = details["matrices"]
    identical = [matrix["name"] for matrix in matrices if matrix["identical_units"]]
    trained = [matrix["name"] for matrix in matrices if not matrix["untrained"] and not matrix["identical_units"]]
    return [
        ("first gains, input to output", " ".join(f"{matrix['gain']:.2g}" for matrix in matrices)),
        ("began with identical units", ", ".join(identical) or "none"),
        ("began unlike a random matrix", ", ".join(trained) or "none"),
    ]


def _code(details: Details) -> Rows:
    rows = []
    if details["loss_input_range"]:
        lowest, highest = details["loss_input_range"]
        rows.append(("the loss is given", f"values from {lowest:.3g} to {highest:.3g}"))
    if details["rectified_logits"]:
        rows.append(("the scores come from", "a relu"))
    return rows


DETAIL_ROWS: dict[str, Callable[[Details], Rows]] = {
    "curves": _curves,
    "gradients": _gradients,
    "data": _data,
    "modes": _modes,
    "weights": _weights,
    "code": _code,
}
