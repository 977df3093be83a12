"""Builds validation curves from the forward passes that no backward pass follows."""

from dataclasses import dataclass

import numpy as np

from runsleuth.debugger.probe.batches.rows import RowSample, TrainingRows
from runsleuth.debugger.probe.series import Samples

MAX_ROUNDS = 16
MAX_BATCHES = 64  # kept of each round
# A batch counts as training data if its overlap with the training set exceeds the round's lowest by this much.
TRAINING_SET_MARGIN = 0.5


@dataclass(frozen=True)
class ScoredBatch:
    """This is a batch that a model ran on without training. Its scores are None if no loss was seen."""

    model_id: int  # of the outermost module
    hashes: list[int]  # one for each row
    loss: float | None
    error_rate: float | None


@dataclass(frozen=True)
class ValidationSummary:
    """This holds each round's scores, and the share of all validation rows that were also trained on."""

    losses: list[float]
    error_rates: list[float]
    overlap: float | None


class ValidationRounds:
    """This groups batches into rounds. A round is a series of batches with no backward pass between them."""

    def __init__(self) -> None:
        self.sample = RowSample()
        self.round_count = 0
        self._rounds: Samples[list[ScoredBatch]] = Samples(MAX_ROUNDS)
        self._latest_round: list[ScoredBatch] = []
        self.latest_step = -1

    def add(self, step: int, batch: ScoredBatch) -> None:
        """Record a batch that was scored after `step` backward passes."""
        if step != self.latest_step:
            self._begin_round(step)
        if len(self._latest_round) < MAX_BATCHES:
            self._latest_round.append(batch)

    def _begin_round(self, step: int) -> None:
        if self.latest_step == 0:  # leave an evaluation of the untrained model out of the curve
            self._rounds = Samples(MAX_ROUNDS)
            self.round_count = 0
        self._latest_round = []
        self.latest_step = step
        if self._rounds.due(self.round_count):
            self._rounds.add(self._latest_round)
        self.round_count += 1

    def summarize(self, training: TrainingRows, trained_model_ids: set[int]) -> ValidationSummary:
        """Pool the batches of each sampled round, and of the latest round whether it was sampled or not."""
        earlier_rounds = [batches for batches in self._rounds.items if batches is not self._latest_round]
        rounds = []
        for batches in [*earlier_rounds, self._latest_round]:
            # A teacher or a target network also runs without gradients, but validates nothing.
            of_trained_models = [batch for batch in batches if batch.model_id in trained_model_ids]
            if of_trained_models:
                rounds.append(_held_out(of_trained_models, training))

        losses = [_pooled([(batch.loss, len(batch.hashes)) for batch in batches]) for batches in rounds]
        error_rates = [_pooled([(batch.error_rate, len(batch.hashes)) for batch in batches]) for batches in rounds]
        rows = {row_hash for batches in rounds for batch in batches for row_hash in batch.hashes}
        return ValidationSummary(
            losses=[loss for loss in losses if loss is not None],
            error_rates=[rate for rate in error_rates if rate is not None],
            overlap=training.overlap(list(rows)) if rows else None,
        )


def _held_out(batches: list[ScoredBatch], training: TrainingRows) -> list[ScoredBatch]:
    """Drop the batches of a round that score the training set, as many scripts do beside their validation."""
    overlaps = [(batch, training.overlap(batch.hashes)) for batch in batches]
    # A short last batch too often has a low overlap by chance, so it is left out of the minimum.
    min_rows = max(len(batch.hashes) for batch in batches) / 8
    least = min(overlap for batch, overlap in overlaps if len(batch.hashes) >= min_rows)
    return [batch for batch, overlap in overlaps if overlap < least + TRAINING_SET_MARGIN]


def _pooled(scores_and_rows: list[tuple[float | None, int]]) -> float | None:
    """Return the mean of the known scores, weighted by their batches' rows."""
    scores = [score for score, _ in scores_and_rows if score is not None]
    weights = [rows for score, rows in scores_and_rows if score is not None]
    return float(np.average(scores, weights=weights)) if scores else None
