"""Turns logged slates into arrays, and refuses any row that cannot be trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from runsleuth.errors import InputError

Array = NDArray[Any]
COLUMNS = {"state": 1, "candidates": 2, "order": 1, "probability": 0, "reward": 0}  # how deeply each is a list
CONTENT_BY_DEPTH = {0: "numbers", 1: "lists of numbers", 2: "lists of lists of numbers"}
PADDING = -1  # fills an order up to the length of the longest
MAX_CANDIDATES = 4096  # in one slate, since the ranker compares every pair of them
SHORT_SLATE = 8  # Slates up to this length are padded together.
PAIRS_AT_ONCE = 2**22  # of candidates that go through the ranker together, unless one slate has more
LIST_TYPES = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
NUMBER_TYPES = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)


class Widths(NamedTuple):
    """Says how many features a state has, and how many a candidate has."""

    state: int
    candidate: int


class PaddedSlates(NamedTuple):
    """Slates of similar length, padded as the networks take them. `most` is the length of the longest."""

    state: Array  # [slates, state features]
    candidates: Array  # [slates, most, candidate features], filled up with zeros
    counts: Array  # [slates]
    order: Array  # [slates, the length of the longest order], filled up with PADDING


@dataclass(frozen=True)
class Slates:
    """Logged slates without padding. The candidates of all the slates are concatenated."""

    state: Array  # [slates, state features]
    candidates: Array  # [all candidates, candidate features]
    counts: Array  # [slates], how many candidates each has
    order: Array  # [all candidates]. PADDING follows an order that does not show all of its slate's candidates.
    log_probability: Array  # [slates], of the order, under the logging policy
    reward: Array  # [slates]
    group: Array  # [slates]. Those with the same number are not independent.

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, rows: slice | Array) -> "Slates":
        counts = self.counts[rows]
        entries = _segment_indices(_starts(self.counts)[rows], counts)
        return Slates(
            state=self.state[rows],
            candidates=self.candidates.take(entries, axis=0),
            counts=counts,
            order=self.order[entries],
            log_probability=self.log_probability[rows],
            reward=self.reward[rows],
            group=self.group[rows],
        )

    @property
    def widths(self) -> Widths:
        """Return the number of features of a state and of a candidate."""
        return Widths(state=self.state.shape[1], candidate=self.candidates.shape[1])

    def padded(self) -> PaddedSlates:
        """Return all the slates, padded to the longest. `by_length` tells which ones are cheap to pad together."""
        present = np.arange(self.counts.max()) < self.counts[:, None]
        candidates = np.zeros((*present.shape, self.widths.candidate), np.float32)
        candidates[present] = self.candidates
        order = np.full(present.shape, PADDING)
        order[present] = self.order
        steps = np.count_nonzero((order != PADDING).any(axis=0))
        return PaddedSlates(self.state, candidates, self.counts, np.ascontiguousarray(order[:, :steps]))

    def by_length(self) -> list[Array]:
        """Group the slates' indices, so that padding in a group at most doubles a slate over `SHORT_SLATE`."""
        lengths = 2 ** np.ceil(np.log2(self.counts.clip(min=SHORT_SLATE))).astype(np.int64)
        parts = []
        for length in np.unique(lengths):
            rows = np.flatnonzero(lengths == length)
            max_rows = max(PAIRS_AT_ONCE // length**2, 1)
            parts += np.split(rows, range(max_rows, len(rows), max_rows))
        return parts


def _starts(lengths: Array) -> Array:
    """Return the start of each segment, if segments of these lengths lie end to end. Both arrays are [segments]."""
    return np.asarray(lengths.cumsum() - lengths)


def _segment_indices(starts: Array, lengths: Array) -> Array:
    """Return the concatenated indices of all the segments. `starts` and `lengths` are [segments]."""
    return np.asarray((starts - _starts(lengths)).repeat(lengths) + np.arange(lengths.sum()))


def joined(parts: Sequence[Slates]) -> Slates:
    """Return the slates of all the parts."""
    return Slates(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in vars(parts[0])})


def holds_numbers(column_type: pa.DataType, depth: int) -> bool:
    """Say whether the type is numbers inside exactly `depth` levels of lists."""
    if depth == 0:
        return any(is_kind(column_type) for is_kind in NUMBER_TYPES)
    is_list = any(is_kind(column_type) for is_kind in LIST_TYPES)
    return is_list and holds_numbers(column_type.value_type, depth - 1)


def check_types(schema: pa.Schema) -> None:
    """Raise InputError unless each column that logs need is there once, and has a usable type."""
    for name, depth in COLUMNS.items():
        if name not in schema.names:
            near = [other for other in schema.names if other.strip().lower().rstrip("s") == name.rstrip("s")]
            hint = f'Rename "{near[0]}".' if near else f"Logs need {', '.join(COLUMNS)}."
            raise InputError(f'the column "{name}" is missing. {hint}')
        if schema.names.count(name) > 1:
            raise InputError(f'the column "{name}" is there twice')
        column_type = schema.field(name).type
        if not holds_numbers(column_type, depth):
            raise InputError(f'the column "{name}" must hold {CONTENT_BY_DEPTH[depth]}, not {column_type}')


@dataclass(frozen=True)
class Entries:
    """Holds a column's entries at some depth of its lists, and knows each one's row, so that errors can name it."""

    column: str
    array: pa.Array
    rows: Array  # for each entry, its row in the batch
    start: int  # the number in the file of the batch's first row, counting from 0 as pandas does

    def refuse(self, bad: Array, problem: str, found: Array | None = None) -> None:
        """Raise InputError for the first entry that `bad` marks, and quote its value in `found`. Both are [entries]."""
        if not bad.any():
            return
        first = int(bad.argmax())
        message = f'column "{self.column}", row {self.start + int(self.rows[first])}: {problem}'
        if found is not None:
            message += f", not {found[first]:g}"
        raise InputError(message)

    def unpacked(self) -> tuple["Entries", Array]:
        """Flatten one level of lists. Return the inner entries, and each list's length."""
        self.refuse(self.array.is_null().to_numpy(zero_copy_only=False), "a list is missing")
        lengths = pc.list_value_length(self.array).to_numpy().astype(np.int64)
        inner = Entries(
            column=self.column, array=self.array.flatten(), rows=self.rows.repeat(lengths), start=self.start
        )
        return inner, lengths

    def numbers(self) -> Array:
        """Return the entries as float64. Each must be finite in float32 too."""
        values: Array = self.array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        finite = np.abs(values) <= np.finfo(np.float32).max  # false for NaN, which a null has become
        self.refuse(~finite, "it must be a finite number", found=values)
        return values

    def vectors(self, width: int | None) -> Array:
        """Return entries that are lists as a float32 matrix. With no `width`, the first list sets it."""
        inner, lengths = self.unpacked()
        if width is None:
            width = int(lengths[0])
        self.refuse(lengths != width, f"it must have {width} features, as the first has", found=lengths)
        return inner.numbers().reshape(len(lengths), width).astype(np.float32)


def _decode_candidates(column: Entries, width: int | None) -> tuple[Array, Array]:
    """Return the candidates' features, and how many candidates each row has."""
    entries, counts = column.unpacked()
    column.refuse(counts == 0, "there must be at least one")
    column.refuse(counts > MAX_CANDIDATES, f"there may be at most {MAX_CANDIDATES}", found=counts)
    features = entries.vectors(width)
    column.refuse(np.full(len(counts), features.shape[1] == 0), "a candidate needs at least one feature")
    return features, counts


def _decode_order(column: Entries, counts: Array) -> Array:
    """Return the concatenated orders, each padded with `PADDING` to its row's number in `counts`, [slates]."""
    entries, lengths = column.unpacked()
    shown = entries.numbers()
    column.refuse(lengths == 0, "it is empty")
    is_index = (shown >= 0) & (shown < counts[entries.rows]) & (shown % 1 == 0)
    entries.refuse(~is_index, "it must hold indices of the row's candidates, from 0", found=shown)

    starts = _starts(counts)
    candidates = starts[entries.rows] + shown.astype(np.int64)
    entries.refuse(np.bincount(candidates)[candidates] > 1, "a candidate is repeated")
    order = np.full(counts.sum(), PADDING)
    order[_segment_indices(starts, lengths)] = shown
    return order


def decode(batch: pa.RecordBatch, start: int, group: Array, widths: Widths | None) -> Slates:
    """Return a batch of a file's rows as slates. Raise InputError, which names the column and the row, for a bad one.

    `start` is the number in the file of the batch's first row. `group` is [slates], as in `Slates`. `widths` are those
    of earlier batches, if any.
    """
    rows = np.arange(len(batch))
    columns = {name: Entries(column=name, array=batch[name], rows=rows, start=start) for name in COLUMNS}
    state = columns["state"].vectors(widths.state if widths else None)
    candidates, counts = _decode_candidates(columns["candidates"], widths.candidate if widths else None)
    order = _decode_order(columns["order"], counts)
    probability = columns["probability"].numbers()
    columns["probability"].refuse((probability <= 0) | (probability > 1), "it must be in (0, 1]", found=probability)
    return Slates(
        state=state,
        candidates=candidates,
        counts=counts,
        order=order,
        log_probability=np.log(probability).astype(np.float32),
        reward=columns["reward"].numbers().astype(np.float32),
        group=group,
    )
