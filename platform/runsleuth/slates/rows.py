"""Logged slates as padded arrays, and the checks that each row must pass to become one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from runsleuth.errors import InputError

Array = NDArray[Any]
COLUMNS = {"state": 1, "candidates": 2, "order": 1, "probability": 0, "reward": 0}  # how deeply each is a list
PADDING = -1
NUMBER_TYPES = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)


@dataclass(frozen=True)
class Slates:
    state: Array  # [rows, state features]
    candidates: Array  # [rows, most candidates, candidate features]
    counts: Array  # of each row's candidates
    order: Array  # [rows, most candidates], filled up with PADDING
    log_probability: Array
    reward: Array
    group: Array  # rows with the same number are not independent

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, rows: Any) -> "Slates":
        return Slates(*(column[rows] for column in vars(self).values()))


def joined(parts: Sequence[Slates]) -> Slates:
    most = max(part.order.shape[1] for part in parts)

    def widened(name: str, column: Array) -> Array:
        if name not in ("candidates", "order") or column.shape[1] == most:
            return column
        widths = [(0, 0), (0, most - column.shape[1]), (0, 0)][: column.ndim]
        return np.pad(column, widths, constant_values=PADDING if name == "order" else 0)

    return Slates(*(np.concatenate([widened(name, vars(part)[name]) for part in parts]) for name in vars(parts[0])))


def check_types(schema: pa.Schema) -> None:
    for name, depth in COLUMNS.items():
        if name not in schema.names:
            near = [other for other in schema.names if other.strip().lower().rstrip("s") == name.rstrip("s")]
            hint = f'Rename "{near[0]}".' if near else f"Logs need {', '.join(COLUMNS)}."
            raise InputError(f'the column "{name}" is missing. {hint}')
        if schema.names.count(name) > 1:
            raise InputError(f'the column "{name}" is there twice')
        kind = schema.field(name).type
        found = 0
        while pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
            kind, found = kind.value_type, found + 1
        numeric = any(test(kind) for test in NUMBER_TYPES)
        if found != depth or not numeric:
            wanted = ("numbers", "lists of numbers", "lists of lists of numbers")[depth]
            raise InputError(f'the column "{name}" must hold {wanted}, not {schema.field(name).type}')


class _Reading:
    """One stretch of a file. Its first row is the file's row `start`, counting from 0 as pandas does."""

    def __init__(self, batch: pa.RecordBatch, start: int) -> None:
        self._batch, self._start = batch, start

    def refuse(
        self, bad: Array, column: str, problem: str, owners: Array | None = None, values: Array | None = None
    ) -> None:
        """`bad` flags rows, or entries that belong to the rows `owners`."""
        if bad.any():
            first = int(bad.argmax())
            row = self._start + (first if owners is None else int(owners[first]))
            raise InputError(
                f'column "{column}", row {row}: {problem}' + ("" if values is None else f", not {values[first]:g}")
            )

    def lists(
        self, column: str, array: pa.Array | None = None, owners: Array | None = None
    ) -> tuple[pa.Array, Array, Array]:
        """All the lists' entries, each list's length, and each entry's row."""
        array = self._batch[column] if array is None else array
        self.refuse(array.is_null().to_numpy(zero_copy_only=False), column, "a list is missing", owners)
        lengths = pc.list_value_length(array).to_numpy().astype(np.int64)
        return array.flatten(), lengths, (np.arange(len(array)) if owners is None else owners).repeat(lengths)

    def numbers(self, column: str, array: pa.Array | None = None, owners: Array | None = None) -> Array:
        array = self._batch[column] if array is None else array
        values: Array = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        self.refuse(~(np.abs(values) <= np.finfo(np.float32).max), column, "it must be a finite number", owners, values)
        return values

    def vectors(
        self, column: str, width: int | None, array: pa.Array | None = None, owners: Array | None = None
    ) -> Array:
        entries, lengths, rows = self.lists(column, array, owners)
        width = int(lengths[0]) if width is None else width
        self.refuse(lengths != width, column, f"it must have {width} features, as the first has", owners, lengths)
        return self.numbers(column, entries, rows).reshape(len(lengths), width).astype(np.float32)


def decode(batch: pa.RecordBatch, start: int, group: Array, widths: tuple[int, int] | None) -> Slates:
    """`widths` are the features of a state and of a candidate, once an earlier stretch has shown them."""
    reading = _Reading(batch, start)
    state = reading.vectors("state", widths and widths[0])
    entries, counts, owners = reading.lists("candidates")
    reading.refuse(counts == 0, "candidates", "there must be at least one")
    features = reading.vectors("candidates", widths and widths[1], entries, owners)
    reading.refuse(np.full(1, not features.shape[1]), "candidates", "a candidate needs at least one feature")
    places = np.arange(counts.max())
    candidates = np.zeros((len(batch), len(places), features.shape[1]), np.float32)
    candidates[places < counts[:, None]] = features

    entries, lengths, owners = reading.lists("order")
    shown = reading.numbers("order", entries, owners)
    reading.refuse(lengths == 0, "order", "it is empty")
    known = (shown >= 0) & (shown < counts[owners]) & (shown % 1 == 0)
    reading.refuse(~known, "order", "it must hold indices of the row's candidates, from 0", owners, shown)
    uses = np.bincount(owners * len(places) + shown.astype(np.int64), minlength=len(batch) * len(places))
    reading.refuse(uses.reshape(len(batch), -1).max(axis=1) > 1, "order", "a candidate is repeated")
    order = np.full((len(batch), len(places)), PADDING)
    order[places < lengths[:, None]] = shown

    probability = reading.numbers("probability")
    reading.refuse((probability <= 0) | (probability > 1), "probability", "it must be in (0, 1]", values=probability)
    reward = reading.numbers("reward").astype(np.float32)
    return Slates(state, candidates, counts, order, np.log(probability).astype(np.float32), reward, group)
