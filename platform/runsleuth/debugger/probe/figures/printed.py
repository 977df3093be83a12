"""Reads labelled figures, such as "val loss 0.31", from what a script writes to its standard streams."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal, NamedTuple

from runsleuth.debugger.probe.hooks import Function, replaced

Metric = Literal["loss", "accuracy"]

MAX_LINE = 500  # characters that are read of each line
# A whole number is a figure only as a percentage, since others count epochs or rows.
NUMBER = re.compile(r"(?<![\w.@-])(-?\d+\.\d+(?:e[-+]?\d+)?|\d+e-\d+|\d+(?= ?%)|nan)(?![\d.]*\d|(?<=n)\w)")
METRICS: dict[str, Metric] = {"loss": "loss", "mse": "loss", "acc": "accuracy", "accuracy": "accuracy"}
TRAINING = re.compile("train(ing)?")
VALIDATION = re.compile("val|valid|validation|test|testing|dev")
# Any other word may give a figure another meaning, as in "top 5 accuracy" or "KL loss".
NEUTRAL = re.compile(
    "epoch|ep|step|iter|iteration|it|s|fold|round|lr|time|final|best|avg|average|mean|eval|set|data|on|the|of|is|at"
    "|tensor|np|float|info|root|main|v|num"
)


class Figure(NamedTuple):
    """This is a number that was printed with a decimal point or a percent sign."""

    label: str  # the words of split and metric since the figure before
    metric: Metric | None  # None unless all words of the line so far are plain
    is_training: bool
    is_validation: bool
    is_mean: bool  # which may be over folds or epochs
    value: float
    precision: float  # one unit of its last digit


def figures_in(line: str) -> Iterator[Figure]:
    """Yield the figures of a line whose labels name a split or a metric."""
    *pieces, _ = NUMBER.split(line[:MAX_LINE].lower())
    is_plain = True
    for text, number in zip(pieces[::2], pieces[1::2], strict=True):
        words = [word for word in re.findall("[a-z]+", text) if not NEUTRAL.fullmatch(word)]
        training, validation = (list(filter(split.fullmatch, words)) for split in (TRAINING, VALIDATION))
        metrics = [METRICS[word] for word in words if word in METRICS]
        is_plain &= len(words) == len(training + validation + metrics)
        digits, _, exponent = number.partition("e")
        precision = 10.0 ** min(max(int(exponent or 0) - len(digits.partition(".")[2]), -99), 99)
        if training or validation or metrics:
            metric = metrics[0] if is_plain and len(metrics) == 1 and not (training and validation) else None
            is_mean = bool(re.search("mean|avg|average", text))
            yield Figure(
                " ".join(words[-3:]), metric, bool(training), bool(validation), is_mean, float(number), precision
            )


@contextmanager
def reading_output(on_line: Callable[[str], None]) -> Iterator[None]:
    """Pass on each line of stdout and stderr, which is still written. A progress bar's lines count too."""

    def wrap(write: Function) -> Function:
        unfinished = ""

        def write_and_read(text: str) -> Any:
            nonlocal unfinished
            written = write(text)
            *lines, rest = re.split("[\r\n]", unfinished + str(text))
            unfinished = rest[:MAX_LINE]
            for line in lines:
                on_line(line)
            return written

        return write_and_read

    with ExitStack() as patches:
        for stream in {id(stream): stream for stream in (sys.stdout, sys.stderr)}.values():
            with suppress(AttributeError):  # There is no stream, or it takes no attributes.
                patches.enter_context(replaced(stream, "write", wrap))
        yield
