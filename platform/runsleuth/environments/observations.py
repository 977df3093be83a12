"""Turns an env's observations into the arrays that a network reads."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from runsleuth.environments.spaces import MASK, OBSERVATIONS, Description
from runsleuth.errors import InputError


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


def _flattened(description: Description, value: Any) -> NDArray[np.float32]:
    """Return a value as one vector, with each choice one-hot."""
    if description["kind"] == "box":
        return np.asarray(value, np.float32).ravel()
    if "parts" in description:
        keys = description.get("keys", range(len(description["parts"])))
        parts = zip(keys, description["parts"], strict=True)
        return np.concatenate([_flattened(part, value[key]) for key, part in parts])
    choices = zip(np.ravel(description["n"]), np.ravel(value) - np.ravel(description["start"]), strict=True)
    return np.concatenate([np.arange(count) == choice for count, choice in choices]).astype(np.float32)


class ObservationAdapter:
    """Prepares observations alike for every runner, for evaluation and for exported policies.

    The network reads `space`. A Box keeps its shape, in uint8 or else float32, and any other space becomes one
    vector. `mask_size` is the number of actions where observations come with a mask, and otherwise None.
    """

    def __init__(self, description: Description, mask_size: int | None) -> None:
        self._description = description
        self._mask_size = mask_size
        self._is_box = description["kind"] == "box" and bool(description["shape"])
        self._dtype = np.uint8 if self._is_box and description["dtype"] == "uint8" else np.float32
        shape = tuple(description["shape"]) if self._is_box else (flat_width(description),)
        if not math.prod(shape):
            raise InputError("the observation space has no entries")
        self.space: Space[Any] = (
            spaces.Box(0, 255, shape, np.uint8) if self._dtype is np.uint8 else spaces.Box(-np.inf, np.inf, shape)
        )
        if mask_size is not None:
            self.space = spaces.Dict({MASK: spaces.Box(0, 1, (mask_size,), np.int8), OBSERVATIONS: self.space})

    def _values(self, value: Any) -> NDArray[Any]:
        return _box(self._description, value, self._dtype) if self._is_box else _flattened(self._description, value)

    def for_network(self, observation: Any) -> Any:
        """Map one of the env's observations into `space`."""
        if self._mask_size is None:
            return self._values(observation)
        if not (isinstance(observation, Mapping) and MASK in observation and OBSERVATIONS in observation):
            raise InputError(f'this policy needs a dict of "{OBSERVATIONS}" and "{MASK}"')
        mask = np.asarray(observation[MASK]) != 0
        if mask.shape != (self._mask_size,):
            raise InputError(f'"{MASK}" needs {self._mask_size} entries, at least one of them legal')
        return {MASK: mask.view(np.int8), OBSERVATIONS: self._values(observation[OBSERVATIONS])}
