"""The passes that a run makes without learning from them."""

from dataclasses import dataclass

import numpy as np

from runsleuth.probe.rows import RowSample, TrainingRows
from runsleuth.probe.series import Samples

MAX_BATCHES = 64  # kept of each round
# A batch this much more familiar than the round's least familiar one is the training set being scored.
TRAINING_SET_MARGIN = 0.5


@dataclass(frozen=True)
class ScoredBatch:
    model: int  # id of the outermost module
    hashes: list[int]
    loss: float | None
    error: float | None


@dataclass(frozen=True)
class ValidationSummary:
    loss: list[float]
    error: list[float]
    overlap: float | None


class Validation:
    """Groups batches into rounds: those with no backward pass between them."""

    def __init__(self) -> None:
        self.sample = RowSample()
        self._rounds: Samples[list[ScoredBatch]] = Samples(capacity=16)
        self._count = 0
        self._latest: list[ScoredBatch] = []
        self._latest_step = -1

    def add(self, step: int, batch: ScoredBatch) -> None:
        if step != self._latest_step:
            if self._latest_step == 0:  # a check of the untrained model is no point of the curve
                self._rounds, self._count = Samples(capacity=16), 0
            self._latest, self._latest_step = [], step
            if self._rounds.due(self._count):
                self._rounds.add(self._latest)
            self._count += 1
        if len(self._latest) < MAX_BATCHES:
            self._latest.append(batch)

    @property
    def rounds(self) -> int:
        return self._count

    def covers(self, training: TrainingRows) -> bool:
        """Whether the latest round scored as many rows as were trained on, or as many batches as are kept."""
        rows = {key for batch in self._latest for key in batch.hashes}
        return len(rows) >= 0.95 * len(training.known) or len(self._latest) == MAX_BATCHES

    def summarize(self, training: TrainingRows, trained_models: set[int]) -> ValidationSummary:
        rounds = [batches for batches in self._rounds.items if batches is not self._latest] + [self._latest]
        # A teacher or a target network also runs without gradients, but validates nothing.
        rounds = [[batch for batch in batches if batch.model in trained_models] for batches in rounds]
        rounds = [_held_out(batches, training) for batches in rounds if batches]
        losses = [_pooled([(batch.loss, len(batch.hashes)) for batch in batches]) for batches in rounds]
        errors = [_pooled([(batch.error, len(batch.hashes)) for batch in batches]) for batches in rounds]
        rows = list({key for batches in rounds for batch in batches for key in batch.hashes})
        return ValidationSummary(
            loss=[value for value in losses if value is not None],
            error=[value for value in errors if value is not None],
            overlap=training.overlap(rows) if rows else None,
        )


def _held_out(batches: list[ScoredBatch], training: TrainingRows) -> list[ScoredBatch]:
    overlaps = [training.overlap(batch.hashes) for batch in batches]
    # A short last batch is unfamiliar by chance too often to set the floor.
    full = max(len(batch.hashes) for batch in batches) / 8
    floor = min(overlap for overlap, batch in zip(overlaps, batches, strict=True) if len(batch.hashes) >= full)
    return [batch for batch, overlap in zip(batches, overlaps, strict=True) if overlap < floor + TRAINING_SET_MARGIN]


def _pooled(values: list[tuple[float | None, int]]) -> float | None:
    known = [(value, rows) for value, rows in values if value is not None]
    return float(np.average([value for value, _ in known], weights=[rows for _, rows in known])) if known else None
