"""Keeps the true loss and accuracy of each forward pass, and finds the printed figures that disagree with them."""

import math
from collections import deque
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from runsleuth.debugger.evidence.facts import Line, Misreport
from runsleuth.debugger.probe.batches.rows import as_rows, fingerprints
from runsleuth.debugger.probe.figures.formulas import PASS, Passes, Scores
from runsleuth.debugger.probe.figures.printed import Figure, figures_in
from runsleuth.debugger.probe.hooks import tensors_in
from runsleuth.debugger.probe.loss.calls import BINARY, MULTICLASS, REGRESSION, LossCall
from runsleuth.debugger.probe.recorder import ForwardPass
from runsleuth.debugger.probe.source.frames import calling_line

MAX_PASSES = 30_000  # Figures that are printed after these are not read.
MAX_LABELS = 16
MAX_SCORES = 1_000_000  # The accuracy of a larger prediction is not computed.
TESTED = 5  # the latest figures of each label
# To fit a formula by more than chance, figures near the truth must be ENOUGH, each FINE units of its last digit. Those
# far from it must have RARE combinations of digits between them.
ENOUGH, FINE, RARE = 3, 200, 1000
MOSTLY_RIGHT = 0.25  # an error rate
CALIBRATED_PASSES = 3

Printed = tuple[Figure, int]  # with the number of passes before it


class FigureAudit:
    """This follows a whole run, through all its phases."""

    def __init__(self) -> None:
        self.prints_validation = False
        self.prints_nan = False
        self._latest_rows: list[int] = []
        self._passes = np.zeros(MAX_PASSES, PASS)
        self._count = 0
        self._printed: dict[tuple[Line, str], deque[Printed]] = {}
        self._finite_labels: set[str] = set()
        self._broadcast: Misreport | None = None
        self._batches: deque[list[Tensor]] = deque(maxlen=3)  # from data loaders, which a trainer may read ahead
        self._loaders_give_labels = True  # that the training loss is given unchanged
        self._head: tuple[int, tuple[int, ...]] | None = None  # of the training passes
        self._training_call: LossCall | None = None  # with no tensors. None unless the loss gets the model's output
        self._compared: tuple[ForwardPass, Tensor] | None = None  # a pass, and the labels it was compared with

    def on_line(self, line: str, *, is_in_pass: bool) -> None:
        """Read a line of output. A pass that is still open is added later, and counts as before it."""
        for figure in figures_in(line) if 0 < self._count < MAX_PASSES else ():
            self.prints_validation |= figure.is_validation
            if math.isnan(figure.value):  # It may only stand for a figure that is not measured this time.
                if figure.is_validation and not (is_in_pass or self._passes["site"][self._count - 1]):
                    continue
                self.prints_nan = True
            else:
                self._finite_labels.add(figure.label)
            key = calling_line(), figure.label
            if key in self._printed or len(self._printed) < MAX_LABELS:
                series = self._printed.setdefault(key, deque(maxlen=TESTED + 1))
                if not series or series[-1][0] != figure:  # A progress bar repeats its figures.
                    series.append((figure, self._count + is_in_pass))

    def on_batch(self, batch: object) -> None:
        """Keep what a data loader has yielded."""
        if self._loaders_give_labels:
            self._batches.append([tensor for tensor in tensors_in(batch) if tensor.layout == torch.strided])

    def on_comparison(self, forward: ForwardPass, sides: tuple[Tensor, Tensor]) -> None:
        """Note the labels that a pass's predicted classes are compared with, and whether the two broadcast."""
        rows = len(forward.inputs)
        if rows < 2 or any(side.numel() != rows for side in sides):
            return
        calls = [self._as_call(forward, side) for side in sides]
        errors = [call.error_rate() if call else None for call in calls]
        if 0 in errors:
            labels = sides[errors[0] == 0]
            self._compared = forward, labels
            shapes = [list(side.shape) for side in sides]
            # A mask of pairs, or a one-hot code, broadcasts on purpose. Its other side is not the same rows' labels.
            are_labels = 0 < sum(filter(None, errors)) <= MOSTLY_RIGHT and len(labels.unique()) < rows
            if are_labels and math.prod(torch.broadcast_shapes(*shapes)) > rows:
                self.note_broadcast(f"== is given {shapes[0]} and {shapes[1]}")

    def note_broadcast(self, shapes: str) -> None:
        """Note a metric that pairs each prediction with every label."""
        message = f"{shapes}, which broadcast, so each prediction is scored against every label of its batch"
        self._broadcast = self._broadcast or {"message": message, "line": calling_line(), "kind": "formula"}

    def add(self, forward: ForwardPass, *, site: int, step: int) -> LossCall | None:
        """Score a pass after `step` steps, and return its classes and labels if known. `site` is 0 for training."""
        call = forward.loss
        if call and not site and self._count < CALIBRATED_PASSES:
            self._calibrate(forward, call)
        # A script may score an ensemble of passes over one batch, or the outputs of many batches at once.
        is_pooled = call and forward.output is not None and call.prediction.numel() > forward.output.numel()
        is_repeat = forward.hashes == self._latest_rows and self._passes["site"][self._count - 1] == site
        self._latest_rows = forward.hashes
        if site and (is_pooled or is_repeat):
            forward, call = replace(forward, output=None), None
        loss = call.mean() if call and call.reduction == "mean" else math.nan
        if not call or call.name in REGRESSION:
            labels = self._compared[1] if self._compared and self._compared[0] is forward else None
            call = self._as_call(forward, self._loaded_labels(forward) if labels is None else labels)
        self._compared = None
        errors = call.error_rate() if call and call.prediction.numel() <= MAX_SCORES else None
        rows = len(forward.inputs)
        count = rows if call is None or errors is None else max(int((call.labels() >= 0).sum()), 1)
        if self._count < MAX_PASSES:
            accuracy = math.nan if errors is None else 1 - errors
            self._passes[self._count] = site, hash((site, step)) % 2**32, rows, count, loss, accuracy
            self._count += 1
        return call

    def _calibrate(self, forward: ForwardPass, call: LossCall) -> None:
        """See whether the model's output and the loader's labels give the training accuracy."""
        if call.name in BINARY + MULTICLASS and forward.output is not None:
            self._head = _head_of(forward)
            nothing = torch.empty(0)
            is_output = call.prediction.data_ptr() == forward.output.data_ptr()
            is_output &= call.prediction.numel() == forward.output.numel()
            self._training_call = (
                replace(call, prediction=nothing, target=nothing, value=nothing) if is_output else None
            )
        loaded = self._as_call(forward, self._loaded_labels(forward))
        self._loaders_give_labels &= loaded is not None and loaded.labels().equal(call.labels().flatten())

    def _loaded_labels(self, forward: ForwardPass) -> Tensor | None:
        """Return the labels of the loader's batch that holds a pass's inputs, if it has just one number for a row."""
        rows = len(forward.inputs)
        for batch in reversed(self._batches) if self._training_call and self._loaders_give_labels else ():
            columns = [tensor for tensor in batch if tensor.numel() == rows]
            wide = (tensor for tensor in batch if tensor.numel() > rows and len(tensor) == rows)
            if len(columns) == 1 and any(fingerprints(as_rows(tensor, rows)) == forward.hashes for tensor in wide):
                return columns[0]
        return None

    def _as_call(self, forward: ForwardPass, labels: Tensor | None) -> LossCall | None:
        """Pair a pass's output with labels of [rows] or [rows, 1], as the training loss does. It has no value."""
        call, output = self._training_call, forward.output
        if call is None or output is None or labels is None or _head_of(forward) != self._head:
            return None
        output = output.flatten() if call.name in BINARY else output
        if output.ndim > 2 or output.shape[:1] != (labels.numel(),):
            return None
        return replace(call, prediction=output, target=labels.flatten().to(output.device, torch.int64))

    def facts(self, epoch_rows: int) -> list[Misreport]:
        """Return the figures that are wrong. `epoch_rows` is the number of distinct training rows."""
        passes = self._passes[: self._count]
        found = [self._broadcast] if self._broadcast else []
        has_right_loss = False
        for (line, label), printed in list(self._printed.items()):
            series = [pair for pair in list(printed) if pair[1] <= len(passes)]
            if label in self._finite_labels:
                series = [pair for pair in series if not math.isnan(pair[0].value)]
            starts = [0, *(time for _, time in series)]
            tested = [Scores(each, passes[:time], starts[at], epoch_rows) for at, (each, time) in enumerate(series)]
            tested = tested[-TESTED:]
            if tested and math.isnan(tested[-1].figure.value):
                found.append({"message": f'the script prints NaN as its "{label}"', "line": line, "kind": "nan"})
            elif tested and tested[-1].figure.metric:
                if 2 * sum(scores.is_right() for scores in tested) >= len(tested):
                    has_right_loss |= tested[-1].figure.metric == "loss"
                elif not any(_is_inside_round(passes, time) for _, time in series):
                    # Several figures with no pass between them are a breakdown, as by class.
                    is_overall = len(set(starts)) == len(starts) and bool((passes["rows"] == passes["labels"]).all())
                    found += _misreport(tested, line, is_overall=is_overall)
        # A loss in another unit misleads only beside one in the usual unit.
        return [{**each, "kind": "formula"} if each["kind"] == "scale" and has_right_loss else each for each in found]


def _head_of(forward: ForwardPass) -> tuple[int, tuple[int, ...]]:
    """Tell class scores from features, by the last module's class and the shape of a row of its output."""
    return id(type(forward.models[-1])), () if forward.output is None else tuple(forward.output.shape[1:])


def _is_inside_round(passes: Passes, time: int) -> bool:
    return time < len(passes) and bool(passes["site"][time]) and passes["round"][time] == passes["round"][time - 1]


def _misreport(tested: list[Scores], line: Line, *, is_overall: bool) -> list[Misreport]:
    """Judge figures that are not the right means. They count if one mistake gives them all, or if far too low."""
    last = tested[-1]
    figure, truth = last.figure, last.truth()
    if math.isnan(truth):
        return []
    is_far = not any(truth / 1.5 < value < 1.5 * truth for value in (figure.value, figure.value / 100))
    units = min(figure.value / figure.precision, 1e9)
    is_no_chance = units ** len(tested) > RARE if is_far else len(tested) >= ENOUGH and units > FINE
    mistakes = [scores.mistakes() for scores in tested]
    shared = [words for words in mistakes[-1] if all(words in each for each in mistakes)]
    shown = f"{truth:.1%}" if figure.metric == "accuracy" else f"{truth:.4g}"
    message = f'the script prints {figure.value:.4g} as its "{figure.label}", where its batches give {shown}'
    if shared and is_no_chance:
        is_scale = mistakes[-1][shared[0]]
        return [{"message": f"{message}: {shared[0]}", "line": line, "kind": "scale" if is_scale else "formula"}]
    if is_overall and last.is_far_too_low() and not any(scores.is_right() for scores in tested):
        return [{"message": message, "line": line, "kind": "far"}]
    return []
