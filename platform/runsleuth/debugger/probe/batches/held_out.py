"""Finds the rows on which a script validates its model, and compares them with the rows that it trains on.

Scripts also run their model to score the training set, to draw a plot or to generate a sample. So forward passes are
grouped by their call site in the script, and each call site is assessed separately.
"""

import linecache
import re
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType

import numpy as np
from numpy.typing import NDArray

from runsleuth.debugger.evidence.facts import HeldOut, InputScale, Line, Operation
from runsleuth.debugger.probe.batches.rows import RowSample, TrainingRows
from runsleuth.debugger.probe.loss.calls import LossCall
from runsleuth.debugger.probe.loss.scores import RecentPredictions
from runsleuth.debugger.probe.recorder import ForwardPass
from runsleuth.debugger.probe.source.frames import line_of, stack, user_frames

MAX_CALL_SITES = 32
MAX_ROWS = 20_000
MAX_BATCHES = 2000
MIN_ROWS = 16
LINES_ABOVE = 6  # source lines above a call that are searched for the loop over its data
FULL_OVERLAP = 0.97  # a site with this share of training rows is probably scoring the training set
FULL_COVERAGE = 0.9  # a site that has seen this share of the training set is scoring all of it
CLEAN = 0.25  # rows with a smaller share of copies are held out
VALIDATION_WORDS = re.compile("(?<![a-z])(val|valid|validate|validation|test|dev|held|holdout)(?![a-z])", re.I)
TRAINING_WORDS = re.compile("(?<![a-z])train(ing)?_?(loader|data|set|ds|dl|iter|x)|x_?train", re.I)
TRAINING_SCORE = re.compile("(?<![a-z])train(ing)?[ _]?(acc|loss|err|score)", re.I)
SPLIT_NAMES = {"train", "val", "valid", "validation", "dev", "test"}
LIBRARY_VALIDATIONS = {"evaluation_loop", "_evaluation_step"}  # functions of Hugging Face's Trainer and of Lightning

CallSiteKey = tuple[tuple[Line, ...], tuple[int | None, ...], frozenset[str]]


@dataclass
class CallSite:
    """This holds the forward passes that one call site in a script has made.

    A round is a series of passes with no backward pass between them. `hashes`, `copies` and `classes` cover only the
    latest round.
    """

    number: int  # from 1
    lines: tuple[Line, ...]  # of the user's frames, innermost first
    named_validation: bool  # names in the script's source say that these rows are held out
    named_training: bool  # names say that they are the training set, even if some have not been trained on yet
    sample: RowSample = field(default_factory=RowSample)  # of rows that were not trained on
    step: int = -1
    scored: bool = False
    hashes: set[int] = field(default_factory=set)
    copies: set[int] = field(default_factory=set)  # the hashes of rows that had already been trained on
    inherited: bool = False  # some of those were trained on only in the phase before
    has_clean_batch: bool = False
    rows_run: int = 0  # with repeats
    in_training_mode: Operation | None = None  # in the latest pass
    is_other_model: bool = False
    training_rows: int = 0
    classes: RecentPredictions = field(default_factory=lambda: RecentPredictions(MAX_BATCHES))

    def add(self, forward: ForwardPass, step: int, training: TrainingRows, earlier: TrainingRows | None) -> None:
        """Record a pass after `step` backward passes. `earlier` has the rows that the weights had learned before."""
        self._enter_round(step)
        if len(self.hashes) < MAX_ROWS:
            self.hashes.update(forward.hashes)
            self.rows_run += len(forward.hashes)
            inherited = [row for row in forward.hashes if earlier and row in earlier and row not in training]
            self.copies.update(inherited, (row for row in forward.hashes if row in training))
            self.inherited |= bool(inherited)
            self.training_rows = training.distinct
            self.has_clean_batch |= len(forward.hashes) >= MIN_ROWS and training.overlap(forward.hashes) < CLEAN
        if forward.loss:
            self.add_scores(forward.loss, step)
        new = [row for row, row_hash in enumerate(forward.hashes) if row_hash not in training]
        if not forward.tokens:
            self.sample.add([forward.hashes[row] for row in new], forward.inputs[new], labels=None)

    @property
    def covers_training_set(self) -> bool:
        """Return whether nearly every row that had been trained on is among its rows."""
        return len(self.copies) >= FULL_COVERAGE * self.training_rows

    def add_scores(self, call: LossCall, step: int) -> None:
        """Record the predictions and labels of a pass."""
        self._enter_round(step)
        self.scored = True
        self.classes.add(call)

    def _enter_round(self, step: int) -> None:
        if step != self.step:
            self.step = step
            self.hashes = set()
            self.copies = set()
            self.rows_run = 0
            self.has_clean_batch = False
            self.classes = RecentPredictions(MAX_BATCHES)


class HeldOutTracker:
    """This tracks each call site at which a trained model runs with no backward pass."""

    def __init__(self) -> None:
        self._sites: dict[CallSiteKey, CallSite] = {}

    def current_call_site(self) -> CallSite | None:
        """Return the call site that is running the model now, or None if it is new and there is no room for more."""
        frames = user_frames()
        splits = frozenset(word for frame in frames for word in _split_names(frame))
        columns = tuple(_column(frame.f_code, frame.f_lasti) for frame in frames)
        key = (tuple(map(line_of, frames)), columns, splits)
        if key not in self._sites and len(self._sites) < MAX_CALL_SITES:
            is_validation = splits != {"train"} and (_is_named_validation(frames) or bool(splits - {"train"}))
            is_training = not is_validation and (splits == {"train"} or _receives_training_set(frames))
            self._sites[key] = CallSite(len(self._sites) + 1, key[0], is_validation, is_training)
        return self._sites.get(key)

    def facts(
        self, training: TrainingRows, common_class: int | None, *, is_all_there_is: bool, has_validated: bool
    ) -> HeldOut | None:
        """Describe the call site that is most likely the script's validation, or return None if none looks like one.

        With `is_all_there_is`, the script prints validation figures and has run no model on any row but training's.
        With `has_validated`, an earlier phase was scored on rows that it had not trained on.
        """
        sites = [site for site in list(self._sites.values()) if len(site.hashes) >= MIN_ROWS]
        sites = [site for site in sites if is_all_there_is or not (site.named_training and site.copies)]
        overlaps = [(site, _overlap(site)) for site in sites]
        candidates = [(site, overlap) for site, overlap in overlaps if overlap < FULL_OVERLAP]
        candidates = [(site, overlap) for site, overlap in candidates if site.scored or site.named_validation]
        # Beside a true validation, to score the training rows is no leak, whatever they are called.
        candidates = candidates or [
            (site, overlap)
            for site, overlap in overlaps
            if site.named_validation and (site.inherited or not has_validated)
        ]
        candidates = candidates or (overlaps[::-1] if is_all_there_is else [])
        if not candidates:
            return None
        site, overlap = max(candidates, key=lambda pair: _preference(pair[0]))
        given_training_set = [line for line in site.lines if overlap and TRAINING_WORDS.search(_code_at(*line))]
        is_sampling = site.rows_run >= 2 * len(site.hashes)  # as Monte Carlo dropout is

        trained = training.sample.inputs()
        held_out = site.sample.inputs()
        is_comparable = trained is not None and held_out is not None and len(held_out) >= MIN_ROWS
        return {
            "line": next(iter(given_training_set or site.lines), None),
            "rows": len(site.hashes),
            "overlap": overlap,
            "inherited": site.inherited,
            "in_training_mode": None if is_sampling else site.in_training_mode,
            "is_other_model": site.is_other_model,
            "scored": site.scored,
            "training_scale": _scale(trained) if is_comparable else None,
            "scale": _scale(held_out) if is_comparable else None,
            "column_shift": _column_shift(trained, held_out) if is_comparable else None,
            "classes": site.classes.scores(common_class),
        }


def _preference(site: CallSite) -> tuple[int, ...]:
    return not site.is_other_model, site.scored, not site.covers_training_set, len(site.hashes)


@lru_cache(maxsize=1024)
def _column(code: CodeType, offset: int) -> int | None:
    """Return the column at which an instruction's expression ends, which tells apart two calls on one line."""
    return next(islice(code.co_positions(), offset // 2, None))[3]


def _overlap(site: CallSite) -> float:
    """Return the share of a site's rows that were trained on, or 0 if it scores both the training set and another."""
    share = len(site.copies) / len(site.hashes)
    scores_both_sets = site.covers_training_set and share < FULL_OVERLAP and not site.inherited
    return 0.0 if scores_both_sets and (site.has_clean_batch or not site.named_validation) else share


def _split_names(frame: FrameType) -> list[str]:
    """Return the split names among a frame's locals, to separate the iterations of `for split in ("train", "val")`."""
    return [value for value in list(frame.f_locals.values()) if type(value) is str and value in SPLIT_NAMES]


def _is_named_validation(frames: list[FrameType]) -> bool:
    """Return whether the source around a call mentions validation or testing before it mentions the training set.

    The caller's arguments are read before the function's name, since a `test` function may be given the training set.
    """
    if any(frame.f_code.co_name in LIBRARY_VALIDATIONS for frame in stack()):
        return True
    if not frames:
        return False
    innermost, *callers = frames
    file, line = line_of(innermost)
    first_line = max(line - LINES_ABOVE, innermost.f_code.co_firstlineno)
    nearby = [_code_at(file, number) for number in range(line, first_line - 1, -1)]
    calls = [_code_at(*line_of(caller)) for caller in callers]
    arguments = [call.partition("(")[2] for call in calls[:1]]
    statements = " ".join([*nearby[:1], *calls[:1]])
    if TRAINING_SCORE.search(statements) and not VALIDATION_WORDS.search(statements):
        return False
    for text in (*nearby, *arguments, innermost.f_code.co_name, *calls):
        if TRAINING_WORDS.search(text):
            return False
        if VALIDATION_WORDS.search(text) and not text.lstrip().startswith("def "):
            return True
    return False


def _receives_training_set(frames: list[FrameType]) -> bool:
    """Return whether the function that runs the model was called with the training set, and with no other."""
    arguments = _code_at(*line_of(frames[1])).partition("(")[2] if len(frames) > 1 else ""
    return bool(TRAINING_WORDS.search(arguments)) and not VALIDATION_WORDS.search(arguments)


def _code_at(file: str, line: int) -> str:
    return linecache.getline(file, line).partition("#")[0]


def _scale(rows: NDArray[np.float64] | None) -> InputScale:
    assert rows is not None
    return {"mean": float(rows.mean()), "std": float(rows.std())}


def _column_shift(trained: NDArray[np.float64] | None, held_out: NDArray[np.float64] | None) -> float | None:
    """Return the mean distance between the column means of two [rows, columns] arrays, in standard deviations."""
    assert trained is not None
    assert held_out is not None
    if trained.shape[1] != held_out.shape[1]:
        return None
    deviations = trained.std(axis=0)
    floor = max(float(np.median(deviations)), 0.1 * deviations.mean(), 1e-12)  # an image's border hardly varies
    distances = np.abs(trained.mean(axis=0) - held_out.mean(axis=0))
    return float(np.mean(distances / np.maximum(deviations, floor)))
