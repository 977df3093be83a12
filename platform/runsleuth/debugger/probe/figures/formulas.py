"""Finds the formula behind a printed loss or accuracy: the mean over a round of passes, or a known mistake.

A round is a series of passes that one call site makes with no training between them. `passes` is an array of `PASS`.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from runsleuth.debugger.probe.figures.printed import Figure

Passes = NDArray[np.void]

# `site` is 0 for training. `labels` counts the targets, and a score that is not known is NaN.
PASS = np.dtype([(name, float) for name in ("site", "round", "rows", "labels", "loss", "accuracy")])
FAR = 0.2  # between two accuracies
MIN_BATCHES = 4  # A shorter round may be a loop over splits, whose last pass is rightly printed alone.


def matches(figure: Figure, values: NDArray[np.float64] | float) -> bool:
    """Return whether a figure is any of these values, rounded or cut short. An accuracy may be a percentage."""
    scales = (1, 100) if figure.metric == "accuracy" else (1,)
    return any(np.isclose(scale * values, figure.value, rtol=1e-5, atol=figure.precision).any() for scale in scales)


class Scores:
    """This holds the passes that came before a figure, and gives the values that it could have."""

    def __init__(self, figure: Figure, passes: Passes, since: int, epoch_rows: int) -> None:
        """`since` is the number of passes before the last figure of the same label, which begins the epoch."""
        self.figure = figure
        self._metric = figure.metric or "loss"
        self._passes = passes
        self._training = passes[passes["site"] == 0]
        recent = passes[since:][passes["site"][since:] == 0]
        later_rows = recent["rows"].sum() - recent["rows"].cumsum()
        self._epoch = recent[later_rows < epoch_rows] if recent["rows"].sum() >= 2 * epoch_rows else recent
        scored = self._scored = passes[passes["site"] > 0]
        self._starts = np.flatnonzero(np.diff(scored["round"], prepend=-1))  # of the rounds
        ends = dict(zip(scored["site"][self._starts], pairwise([*self._starts, len(scored)]), strict=True))
        self._latest = [scored[start:end] for start, end in sorted(ends.values())]  # the last round of each site

    def _running_means(self, passes: Passes) -> NDArray[np.float64]:
        """Return the mean of the first 1, 2, ... passes, as [2, passes], by both of their `_weights`."""
        weights = _weights(passes)
        return np.asarray((weights * passes[self._metric]).cumsum(1) / weights.cumsum(1))

    def _current(self) -> NDArray[np.float64]:
        """Return the right values for the latest rounds, and for the latest training steps, the last one alone too."""
        means = [] if self.figure.is_validation else [self._running_means(self._training[::-1])]
        for each in self._latest:  # One site may score several splits in a row.
            means += [self._running_means(part)[:, len(each) >= MIN_BATCHES :] for part in (each, each[::-1])]
        return np.concatenate([np.zeros((2, 0)), *means], axis=1)

    def _round_means(self) -> NDArray[np.float64]:
        """Return the mean of every round so far, as [2, rounds]."""
        weights = _weights(self._scored)
        totals = np.add.reduceat(weights * self._scored[self._metric], self._starts, 1)
        return np.asarray(totals / np.add.reduceat(weights, self._starts, 1))

    def is_right(self) -> bool:
        """Return whether the figure is a current value, or that of an earlier round, as a best score is."""
        return matches(self.figure, self._current()) or matches(self.figure, self._round_means())

    def is_far_too_low(self) -> bool:
        """Return whether a validation's accuracy is lower than another threshold or way of averaging would make it."""
        figure = self.figure
        if figure.metric != "accuracy" or not figure.is_validation or not self._latest:
            return False
        right = np.append(self._current(), self._round_means() if figure.is_mean else [])
        value = figure.value / 100 if figure.value > 1 else figure.value
        return bool(right.size and (right > max(2 * value, value + FAR)).all())

    def truth(self) -> float:
        """Return the mean of the split that the figure seems to be about."""
        is_training = not self._latest or (self.figure.is_training and len(self._epoch))
        passes = self._epoch if is_training else self._latest[-1]
        return float(self._running_means(passes if len(passes) else self._training[-50:])[0, -1])

    def mistakes(self) -> dict[str, bool]:
        """Describe each wrong formula that gives the figure, and say whether only its scale is wrong."""
        found = {}
        for window, passes, divisors in self._windows():
            scores = passes[self._metric]
            by_row = "the right answers" if self._metric == "accuracy" else "the rows' losses"
            sums = {by_row: scores @ passes["labels"], f"each batch's mean {self._metric}": scores.sum()}
            for summed, total in sums.items():
                for divisor, count in divisors.items():
                    is_plain_sum = count == 1 and (len(passes) > 1 or summed == by_row)
                    if count and not is_plain_sum and matches(self.figure, total / count):
                        words = f"it sums {summed} over {window}, and divides by the number of {divisor}"
                        found[words] = window.startswith("one ") and self._metric == "loss"
        return found

    def _windows(self) -> Iterator[tuple[str, Passes, dict[str, float]]]:
        """Yield each stretch of passes that a script may have summed, with the counts that it may have divided by."""
        figure, passes, epoch = self.figure, self._passes, self._epoch
        splits = {"training": epoch, "validation": self._latest[-1] if self._latest else passes[:0]}
        counts = {name: _counts(split, name) for name, split in splits.items()}
        for name, split in splits.items():
            if not len(split) or (figure.is_validation if name == "training" else figure.is_training):
                continue
            yield f"one {name} epoch", split, counts["training"] | counts["validation"]
            windows = {
                f"all {name} epochs so far, with no reset": passes[passes["site"] == split["site"][0]],
                "training and validation together, with no reset between them": np.concatenate([*splits.values()]),
                "all passes so far, with no reset": passes,
            }
            if len(split) >= MIN_BATCHES and (name == "validation" or self._metric == "accuracy"):
                windows[f"only the last {name} batch"] = split[-1:]
            if figure.is_validation:
                windows |= {"the training epoch": epoch, "the last training batch": epoch[-1:]}
            for window, summed in windows.items():
                yield window, summed, _counts(summed, "those") | counts[name]


def _weights(passes: Passes) -> NDArray[np.float64]:
    """Return both usual weights of each pass, as [2, passes]: its number of labels, and 1."""
    return np.stack([passes["labels"], np.ones(len(passes))])


def _counts(passes: Passes, name: str) -> dict[str, float]:
    return {f"{name} rows": passes["rows"].sum(), f"{name} batches": len(passes)}
