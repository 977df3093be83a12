"""Turns an env's observations into the arrays that a network reads."""

import math
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from runsleuth.arrays import as_dtype, library_of
from runsleuth.envs.spaces import MASK, OBSERVATIONS, Description, beside_mask, flat_mask, with_mask
from runsleuth.errors import InputError

KeyPath = tuple[str | int, ...]  # leads from an observation to one of its parts


def flat_width(description: Description) -> int:
    """Count the numbers that stand for a value of the space, with choices one-hot."""
    if "parts" in description:
        return sum(map(flat_width, description["parts"]))
    return math.prod(description["shape"]) if description["kind"] == "box" else sum(np.ravel(description["n"]).tolist())


def _box(description: Description, value: Any, dtype: type) -> NDArray[Any]:
    if isinstance(value, Mapping) or list(np.shape(value)) != description["shape"]:
        given = "a dict" if isinstance(value, Mapping) else list(np.shape(value))
        raise InputError(f"this policy takes observations of shape {description['shape']}, not {given}")
    values = np.asarray(value)
    if dtype is np.uint8 and values.dtype != np.uint8 and not np.array_equal(values, values.astype(np.uint8)):
        raise InputError("the observation space is of uint8, and an observation holds other numbers than 0 to 255")
    return values.astype(dtype, copy=False)


class _Flattener:
    """Lays out a value of any space as one vector, with each choice one-hot. The layout is worked out once."""

    def __init__(self, description: Description) -> None:
        self._width = 0
        self._boxes: list[tuple[KeyPath, slice, int]] = []  # with the entries that each takes, and their number
        self._choices: list[tuple[KeyPath, list[tuple[range, int]]]] = []  # with each one's values and first entry
        self._add(description, path=())

    def _add(self, description: Description, path: KeyPath) -> None:
        if "parts" in description:
            keys = description.get("keys", range(len(description["parts"])))
            for key, part in zip(keys, description["parts"], strict=True):
                self._add(part, (*path, key))
        elif description["kind"] == "box":
            size = math.prod(description["shape"])
            self._boxes.append((path, slice(self._width, self._width + size), size))
            self._width += size
        else:
            counts = np.ravel(description["n"]).tolist()
            starts = np.ravel(description["start"]).tolist()
            places = []
            for count, start in zip(counts, starts, strict=True):
                places.append((range(start, start + count), self._width))
                self._width += count
            self._choices.append((path, places))

    def __call__(self, value: Any) -> NDArray[np.float32]:
        flat = np.zeros(self._width, np.float32)
        for path, entries, size in self._boxes:
            flat[entries] = _part_of(value, path, size)
        for path, places in self._choices:
            chosen = _part_of(value, path, len(places)).tolist()
            for choice, (values, first_entry) in zip(chosen, places, strict=True):
                if choice in values:  # A value outside the space leaves all zeros.
                    flat[first_entry + values.index(choice)] = 1
        return flat

    def batch(self, values: Any) -> Any:
        """Lay out a batch, whose leaves are arrays or tensors of [envs, ...], as [envs, width] in the same library."""
        columns = {}  # by first entry
        for path, entries, size in self._boxes:
            part = reduce(getitem, path, values)
            columns[entries.start] = part.reshape(len(part), size)
        for path, places in self._choices:
            chosen = reduce(getitem, path, values).reshape(-1, len(places))
            for index, (choices, first_entry) in enumerate(places):
                every_value = library_of(chosen).arange(choices.start, choices.stop, device=chosen.device)
                columns[first_entry] = chosen[:, index, None] == every_value
        parts = [as_dtype(columns[first_entry], "float32") for first_entry in sorted(columns)]
        return library_of(parts[0]).concatenate(parts, axis=1)


def _part_of(value: Any, path: KeyPath, size: int) -> NDArray[Any]:
    """Return the flattened entries of one part of an observation, and check that there are `size` of them."""
    for key in path:
        value = value[key]
    entries = np.asarray(value).ravel()
    if len(entries) != size:
        name = "".join(f"[{key!r}]" for key in path)
        raise InputError(f"observation{name} has {len(entries)} entries, and its space has {size}")
    return entries


class ObservationAdapter:
    """Prepares observations alike for every runner, for evaluation and for exported policies.

    The network reads `space`. A Box keeps its shape, in uint8 or else float32, and any other space becomes one
    vector. `mask_size` is the number of logits where observations come with a mask, and otherwise None.
    With a `key`, an observation may also come under that key of a dict, whose other keys are ignored.
    """

    def __init__(self, description: Description, mask_size: int | None, key: str | None = None) -> None:
        self._key = key
        self._description = description
        self._mask_size = mask_size
        self._flattened = _Flattener(description)
        self._is_box = description["kind"] == "box" and bool(description["shape"])
        self._dtype = np.uint8 if self._is_box and description["dtype"] == "uint8" else np.float32
        shape = tuple(description["shape"]) if self._is_box else (flat_width(description),)
        if not math.prod(shape):
            raise InputError("the observation space has no entries")
        self.space: Space[Any] = (
            spaces.Box(0, 255, shape, np.uint8) if self._dtype is np.uint8 else spaces.Box(-np.inf, np.inf, shape)
        )
        self._ready_form = (shape, np.dtype(self._dtype)) if self._is_box else None  # which needs no conversion
        if mask_size is not None:
            self.space = with_mask(self.space, mask_size)

    def selected(self, value: Any) -> Any:
        """Return the part of an observation, or of a batch, that the description covers. It must have no mask."""
        if self._key and isinstance(value, Mapping) and value.keys() != set(self._description.get("keys", ())):
            return value.get(self._key, value)
        return value

    def _values(self, value: Any) -> NDArray[Any]:
        if type(value) is np.ndarray and (value.shape, value.dtype) == self._ready_form:
            return value
        value = self.selected(value)
        return _box(self._description, value, self._dtype) if self._is_box else self._flattened(value)

    def for_network(self, observation: Any) -> Any:
        """Map one of the env's observations into `space`."""
        if self._mask_size is None:
            return self._values(observation)
        if not (isinstance(observation, Mapping) and MASK in observation and len(observation) > 1):
            raise InputError(f'this policy needs a dict of "{OBSERVATIONS}" and "{MASK}"')
        mask = flat_mask(observation[MASK])
        if mask.shape != (self._mask_size,):
            raise InputError(f'"{MASK}" needs {self._mask_size} entries, at least one of them legal')
        return {MASK: mask.view(np.int8), OBSERVATIONS: self._values(beside_mask(observation))}

    def for_network_batch(self, observations: Any) -> Any:
        """Map a vector env's observations into `space`, as arrays or tensors of [envs, ...]. A Box keeps its dtype."""
        values = self.selected(observations if self._mask_size is None else observations[OBSERVATIONS])
        values = values if self._is_box else self._flattened.batch(values)
        if self._mask_size is None:
            return values
        mask = observations[MASK]
        if isinstance(mask, tuple):
            mask = library_of(mask[0]).concatenate(mask, axis=1)
        return {MASK: mask != 0, OBSERVATIONS: values}
