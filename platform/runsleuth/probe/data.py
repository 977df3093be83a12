"""Statistics of a run's inputs and labels."""

import numpy as np
from numpy.typing import NDArray

from runsleuth.evidence.records import Data, LabelSignal
from runsleuth.probe.rows import RowSample, TrainingRows

Matrix = NDArray[np.float64]

MIN_ROWS = 12  # below this a leave-one-out score is noise
NEIGHBOURS = 3


def _similarity(inputs: Matrix, tokens: bool) -> Matrix:
    """A centred linear kernel whose diagonal averages 1. Tokens count as one-hot."""
    if tokens:
        kernel = sum((column[:, None] == column for column in inputs.T), np.zeros((len(inputs),) * 2))
    else:
        scaled = (inputs - inputs.mean(axis=0)) / (inputs.std(axis=0) + 1e-12)
        kernel = scaled @ scaled.T
    kernel = kernel - kernel.mean(axis=0) - kernel.mean(axis=1, keepdims=True) + kernel.mean()
    return np.asarray(kernel / (kernel.diagonal().mean() + 1e-12))


def _correlation(guess: Matrix, truth: Matrix) -> float:
    return float((guess * truth).sum() / (np.linalg.norm(guess) * np.linalg.norm(truth) + 1e-12))


def label_signal(sample: RowSample, tokens: bool, classes: bool) -> LabelSignal | None:
    """Correlations between labels and their leave-one-out predictions from the inputs."""
    labelled = sample.labelled()
    if labelled is None or len(labelled[0]) < MIN_ROWS:
        return None
    inputs, labels = (np.nan_to_num(part, posinf=0, neginf=0) for part in labelled)
    if classes:
        values, counts = np.unique(labels, return_counts=True)
        commonest = values[np.argsort(-counts)[:32]]
        labels = (labels[:, :16, None] == commonest).reshape(len(labels), -1).astype(np.float64)
    labels = labels - labels.mean(axis=0)
    kernel = _similarity(inputs, tokens)

    distance = kernel.diagonal()[:, None] + kernel.diagonal() - 2 * kernel
    np.fill_diagonal(distance, np.inf)
    nearest = np.argpartition(distance, NEIGHBOURS, axis=1)[:, :NEIGHBOURS]

    inverse = np.linalg.inv(kernel + np.eye(len(kernel)))
    ridge = labels - inverse @ labels / inverse.diagonal()[:, None]  # leave-one-out, in closed form
    return {"neighbours": _correlation(labels[nearest].mean(axis=1), labels), "linear": _correlation(ridge, labels)}


def describe_data(
    training: TrainingRows, validation: RowSample, overlap: float | None, tokens: bool, classes: bool
) -> Data | None:
    inputs = training.sample.inputs()
    if inputs is None:
        return None
    finite = np.isfinite(inputs)
    inputs = np.where(finite, inputs, 0.0)
    spreads = inputs.std(axis=0)
    spreads = spreads[spreads > 0]
    labelled = training.sample.labelled()
    return {
        "tokens": tokens,
        "input_mean": float(inputs.mean()),
        "input_std": float(inputs.std()),
        "input_max": float(np.abs(inputs).max()),
        "column_spread": float(spreads.max() / np.median(spreads)) if spreads.size else 1.0,
        "nonfinite_share": float(1 - finite.mean()),
        "rows_seen": training.seen,
        "distinct_rows": len(training.known),
        "overlap": overlap,
        "classes": len(np.unique(labelled[1][labelled[1] >= 0])) if labelled and classes else None,
        "label_std": float(labelled[1].std()) if labelled and not classes else None,
        "label_conflicts": training.conflicts / training.repeats if training.repeats else None,
        "train_signal": label_signal(training.sample, tokens, classes),
        "val_signal": label_signal(validation, tokens, classes),
    }
