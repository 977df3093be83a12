"""Finds observations and actions among the columns of logs, and refuses any row that does not fit the env."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from runsleuth.envs.actions import BoxActionAdapter, nested
from runsleuth.envs.adapter import SpaceAdapter
from runsleuth.envs.critic_only import CRITIC_ONLY, POLICY_KEY, policy_interface
from runsleuth.envs.spaces import MASK, OBSERVATIONS, Description, choice_counts
from runsleuth.errors import InputError
from runsleuth.slates.parquet import READ_ROWS
from runsleuth.slates.rows import LIST_TYPES, Array, Entries, holds_numbers

STATE_NAMES = ("observation.state", "state", "states")  # read only if there is no other observation
OBSERVATION_NAMES = ("observation", "observations", "obs", *STATE_NAMES)
ACTION_NAMES = ("action", "actions", "act")
READ_BYTES = 2**21
BOUND_TOLERANCE = 1e-6  # relative to a Box action's scale, for bounds that were rounded to float32


def plain_name(name: str) -> str:
    """Return one spelling for `Obs.0`, `obs/0`, `obs[0]`, `obs_0` and `obs0`."""
    return "_".join(re.findall(r"\d+|[^\W\d_]+", name.lower()))


def _leaves(description: Description, path: str = "") -> Iterator[tuple[str, Description]]:
    """Yield each array of an observation, with what it adds to a column's name."""
    if "parts" not in description:
        yield path, description
        return
    for key, part in zip(description.get("keys", range(len(description["parts"]))), description["parts"], strict=True):
        yield from _leaves(part, f"{path}.{key}")


def _shape(description: Description) -> tuple[int, ...]:
    return tuple(description["shape"]) if description["kind"] == "box" else np.shape(description["n"])


def _unnested(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Yield a column, or each field of a column of dicts as a column."""
    if not pa.types.is_struct(array.type):
        yield name, array
        return
    for field, inner in zip(array.type, array.flatten(), strict=True):
        yield from _unnested(f"{name}.{field.name}", inner)


def _numbers(column: Entries, shape: tuple[int, ...]) -> Array:
    """Return a column as [rows, entries]. Its lists must be flat or have the shape, apart from axes of length 1."""
    found: list[int] = []
    entries = column
    while any(is_kind(entries.array.type) for is_kind in LIST_TYPES):
        inner, lengths = entries.unpacked()
        found.append(int(lengths[0]))
        if len(found) == 1 and holds_numbers(entries.array.type, depth=1):
            entries.refuse(lengths != math.prod(shape), f"the env needs a length of {math.prod(shape)}", found=lengths)
        entries.refuse((lengths != lengths[0]) | (lengths == 0), f"the env needs the shape {list(shape)}")
        entries = inner
    if not holds_numbers(entries.array.type, depth=0):
        raise InputError(f'the column "{column.column}" must hold numbers or lists of them, not {column.array.type}')
    axes, wanted = ([size for size in sizes if size != 1] for sizes in (found, shape))
    fits = math.prod(found) == math.prod(shape) and (len(axes) <= 1 or axes == wanted)
    column.refuse(np.array([not fits]), f"the env needs the shape {list(shape)}, not {found or 'one number'}")
    return entries.numbers().reshape(len(column.rows), -1)


class Columns:
    """The columns of some rows, by their plain names. `start` is the number of the first row."""

    def __init__(self, batch: pa.RecordBatch, start: int, all_names: Sequence[str]) -> None:
        self._all_names = all_names
        self.used: list[str] = []  # the names of those whose values have been read
        self._rows = np.arange(len(batch))
        self._start = start
        self._by_name: dict[str, Entries] = {}
        for column in zip(batch.schema.names, batch.columns, strict=True):
            for name, array in _unnested(*column):
                if other := self._by_name.get(plain_name(name)):
                    raise InputError(f'the columns "{other.column}" and "{name}" mean the same. Keep one.')
                if isinstance(array, pa.FixedShapeTensorArray):
                    array = as_lists(array.to_numpy_ndarray()) if not array.null_count else array
                stored = array.storage if isinstance(array, pa.ExtensionArray) else array
                self._by_name[plain_name(name)] = Entries(name, stored, self._rows, start)

    def __len__(self) -> int:
        return len(self._rows)

    def find(self, names: Sequence[str]) -> list[Entries]:
        """Return the column with the first of these names, or the columns that add a number to it, in order."""
        for name in map(plain_name, names):
            if name in self._by_name:
                return [self._by_name[name]]
            endings = {key.removeprefix(f"{name}_"): key for key in self._by_name if key.startswith(f"{name}_")}
            if numbers := sorted(filter(str.isdecimal, endings), key=int):
                if int(numbers[-1]) - int(numbers[0]) >= len(numbers):
                    raise InputError(f'the columns from "{name}_{numbers[0]}" to "{name}_{numbers[-1]}" have a gap')
                return [self._by_name[endings[number]] for number in numbers]
        return []

    def spread(self, name: str, count: int) -> None:
        """Make a column of each entry of a column of lists, as which pandas writes a Tuple observation."""
        column = self._by_name.get(name)
        if column and any(is_kind(column.array.type) for is_kind in LIST_TYPES):
            inner, lengths = column.unpacked()
            column.refuse(lengths != count, f"the env needs a length of {count}", found=lengths)
            for index in range(count):
                self._by_name[f"{name}_{index}"] = replace(column, array=inner.array[index::count])

    def values(self, names: Sequence[str], description: Description) -> tuple[Array, Entries]:
        """Return the values of a space that has no parts, [rows, *its shape], and their entries, to refuse any."""
        columns, shape = self.find(names), _shape(description)
        if not columns:
            raise InputError(
                f'there is no column "{names[0]}", nor one for each entry as in "{names[0]}_0". '
                f"There are: {', '.join(self._all_names):.300}"
            )
        name = columns[0].column + (f'" to "{columns[-1].column}' if len(columns) > 1 else "")
        for other in (other for other in names if not other.startswith(STATE_NAMES)):
            if (found := self.find([other])) and found[0] is not columns[0]:
                raise InputError(f'"{name}" and "{found[0].column}" may both be meant. Drop or rename one.')
        self.used.append(name)
        size = math.prod(shape)
        entries = Entries(name, columns[0].array, self._rows.repeat(size), self._start)
        entries.refuse(
            np.array([len(columns) not in (1, size)]), f"the env needs a length of {size}, not {len(columns)}"
        )
        values = np.hstack([_numbers(column, shape if len(columns) == 1 else ()) for column in columns])
        if description["kind"] != "box":
            low = np.ravel(description["start"])
            _refuse_outside(entries, values, low, low + np.ravel(description["n"]) - 1, whole=True)
        elif description["dtype"] == "uint8":
            _refuse_outside(entries, values, 0, 255, whole=True)
        return values.reshape(-1, *shape), entries


def as_lists(values: Array) -> pa.Array:
    """Return [rows, ...] as a column of nested lists."""
    array = pa.array(values.ravel())
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _refuse_outside(entries: Entries, values: Array, low: Any, high: Any, whole: bool, slack: Any = 0) -> None:
    """Refuse the first of [rows, entries] values that is beyond its bounds by more than `slack`."""
    is_wrong = (values < low - slack) | (values > high + slack) | (whole and values % 1 != 0)
    if is_wrong.any():
        least, most = (np.broadcast_to(bound, values.shape).flat[is_wrong.argmax()] for bound in (low, high))
        problem = f"the env needs a {'whole ' * whole}number from {least:g} to {most:g}"
        entries.refuse(is_wrong.ravel(), problem, found=values.ravel())


class RowDecoder:
    """Turns logged rows into records of `dtype`, with the observation, the action and any mask of the network."""

    def __init__(self, interface: Mapping[str, Any]) -> None:
        self._interface = interface
        self.columns_used: list[str] = []  # for the latest records
        self._adapter = SpaceAdapter({**interface, "masked": False})
        self._counts = choice_counts(interface["action"]) if interface["masked"] else None
        seen, chosen = self._adapter.observations.space, self._adapter.actions.space
        fields = [("obs", seen.dtype, seen.shape), ("actions", chosen.dtype, chosen.shape)]
        self.dtype = np.dtype(fields + ([(MASK, np.dtype(bool), (sum(self._counts),))] if self._counts else []))

    @property
    def rows_at_once(self) -> int:
        """How many rows to decode together. Decoding takes about 30 times their final size."""
        return min(max(READ_BYTES // self.dtype.itemsize, 1), READ_ROWS)

    def _observations(self, columns: Columns) -> Array:
        description = self._interface["observation"]
        prefixes = [*OBSERVATION_NAMES, *(f"{name}.{OBSERVATIONS}" for name in OBSERVATION_NAMES if self._counts)]
        for prefix in prefixes if description["kind"] == "tuple" else ():
            columns.spread(plain_name(prefix), len(description["parts"]))
        unseen = tuple(f".{key}." for key in self._interface.get(CRITIC_ONLY, ()))
        only_key = policy_interface(self._interface).get(POLICY_KEY)
        arrays = []
        for path, leaf in _leaves(description):
            names = [prefix + path for prefix in prefixes]
            if "keys" in description and plain_name(path) not in ACTION_NAMES:
                names.append(path[1:])
            if only_key is not None:  # Its value stands for the observation.
                names += [prefix + path.removeprefix(f".{only_key}") for prefix in prefixes]
            is_left_out = f"{path}.".startswith(unseen)  # There is no critic, so the logs need not have its keys.
            arrays.append(np.zeros((len(columns), *_shape(leaf))) if is_left_out else columns.values(names, leaf)[0])
        return np.asarray(self._adapter.observations.for_network_batch(nested(description, iter(arrays))))

    def columns_read(self) -> list[str]:
        """Return the plain names with which the columns that it may read begin."""
        keys = self._interface["observation"].get("keys", ())
        return [*OBSERVATION_NAMES, *ACTION_NAMES, *map(plain_name, keys)]

    def records(self, columns: Columns) -> Array:
        """Return the rows as records, [rows]."""
        records = np.empty(len(columns), self.dtype)
        records["obs"] = self._observations(columns)
        description = self._interface["action"]
        actions, entries = columns.values(ACTION_NAMES, description)
        if description["kind"] == "box":
            box = BoxActionAdapter(description)
            slack = BOUND_TOLERANCE * (np.abs(box.origin) + box.radius)
            _refuse_outside(entries, actions.reshape(len(actions), -1), box.low, box.high, whole=False, slack=slack)
        records["actions"] = self._adapter.actions.for_network(actions)
        if self._counts:
            names = [MASK, *(f"{name}.{MASK}" for name in OBSERVATION_NAMES)]
            mask = {"kind": "box", "shape": [sum(self._counts)], "dtype": "bool"}
            records[MASK] = columns.values(names, mask)[0] if columns.find(names) else True
            logits = records["actions"].reshape(len(records), -1) + np.cumsum([0, *self._counts[:-1]])
            is_legal = np.take_along_axis(records[MASK], logits, axis=1)
            entries.refuse(~is_legal.ravel(), f'the row\'s "{MASK}" forbids this action')
        self.columns_used = list(columns.used)
        return records
