"""Maps a network's actions into the env's own action space."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from runsleuth.arrays import as_dtype, is_tensor, library_of
from runsleuth.envs.spaces import STRETCH, Description

Array = NDArray[Any]
# A bound beyond this is its dtype's limit, written in place of infinity, and is too wide to scale actions to.
LARGEST_REAL_BOUND = {"f": 1e18, "i": 2**31 - 2, "u": 2**31 - 2, "b": 1}
LARGEST_EXACT_INTEGER = 2**53  # in float64, in which actions are scaled


class _Constants:
    """Holds arrays, and a copy of them on each device whose tensors they have met, so that a step uploads nothing."""

    def __init__(self, *arrays: Array, tensor_dtype: str) -> None:
        self._arrays = arrays
        self._tensor_dtype = tensor_dtype
        self._by_device: dict[object, list[Any]] = {}

    def like(self, batch: Any) -> Sequence[Any]:
        if not is_tensor(batch):
            return self._arrays
        if batch.device not in self._by_device:
            tensors = (as_dtype(library_of(batch).tensor(array), self._tensor_dtype) for array in self._arrays)
            self._by_device[batch.device] = [tensor.to(batch.device) for tensor in tensors]
        return self._by_device[batch.device]


class _DiscreteActionAdapter:
    """Adapts a Discrete, MultiDiscrete or MultiBinary space. The network numbers each choice's values from 0."""

    def __init__(self, description: Description) -> None:
        self._counts = np.array(description["n"])
        self._start = _Constants(np.array(description["start"]), tensor_dtype="int64")
        self._dtype = description.get("dtype", "int64")
        self.outputs = int(self._counts.sum())
        self.space: Space[Any] = (
            spaces.Discrete(description["n"])
            if description["kind"] == "discrete"
            else spaces.MultiDiscrete(self._counts.ravel())
        )

    def for_env(self, chosen: Any) -> Any:
        """Map the network's actions, [envs] or [envs, choices], to the env's, [envs, *the space's shape]."""
        [start] = self._start.like(chosen)
        return as_dtype(chosen.reshape(-1, *self._counts.shape) + start, self._dtype)

    def for_network(self, actions: Array) -> Array:
        """Invert `for_env`. A row with a value that is not in the space gets -1 in its place."""
        [start] = self._start.like(actions)
        chosen = actions.astype(np.float64).reshape(-1, *self._counts.shape) - start
        is_in_space = (chosen >= 0) & (chosen < self._counts) & (chosen == chosen.round())
        return np.where(is_in_space, chosen, -1).astype(np.int64).reshape(-1, *self.space.shape or ())

    def greedy(self, logits: Array) -> Array:
        """Return the likeliest values, [envs, choices], from logits, [envs, outputs]."""
        each_choice = np.split(logits, self._counts.cumsum()[:-1], axis=1)
        return np.stack([choice.argmax(axis=1) for choice in each_choice], axis=1)


class BoxActionAdapter:
    """Adapts a Box action space. The network's actions are centred on 0 with a scale of 1, whatever the bounds are.

    Each entry is scaled separately. With two bounds, [-1, 1] is mapped onto them. With one bound, the entry is centred
    on 0, or on 1 inside the bound if 0 is closer than that or outside it. Integers are rounded.
    """

    def __init__(self, description: Description) -> None:
        self._shape = tuple(description["shape"])
        self._dtype = np.dtype(description["dtype"])
        self._whole = self._dtype.kind != "f"
        size = math.prod(self._shape)
        self.outputs = 2 * size  # the means, and then the log deviations
        self.space: Space[Any] = spaces.Box(-np.inf, np.inf, (size,), np.float32)

        largest = LARGEST_EXACT_INTEGER if self._whole else float(np.finfo(self._dtype).max)
        # None becomes NaN here, which fmax and fmin pass over.
        low = np.array(description.get("low"), np.float64).ravel()
        high = np.array(description.get("high"), np.float64).ravel()
        self.low = np.fmax(low, -largest)
        self.high = np.fmin(high, largest)
        # An entry is origin + (chosen + shift) * radius.
        self.origin = np.zeros(size)
        self.shift = np.zeros(size, np.float32)
        self.radius = np.ones(size)
        if description.get(STRETCH, True):
            self._stretch(low, high)
        self._dtype_name: str = description["dtype"]
        precision = "float32" if self._dtype == np.float32 else "float64"
        self._scaling = _Constants(self.origin, self.shift, self.radius, self.low, self.high, tensor_dtype=precision)

    def _stretch(self, low: Array, high: Array) -> None:
        """Set the scaling from the bounds, each [entries], with NaN for a missing one."""
        limit = LARGEST_REAL_BOUND[self._dtype.kind]
        low = np.where(np.abs(low) <= limit, low, np.nan)
        high = np.where(np.abs(high) <= limit, high, np.nan)
        both = np.isfinite(low + high)
        # Half a unit more at each end gives the lowest and the highest integer as wide a share as the others.
        margin = 0.5 if self._whole else 0.0
        self.origin = np.where(both, low - margin, np.fmin(np.fmax(0, low + 1), high - 1))
        self.shift = both.astype(np.float32)
        self.radius = np.where(both, (high - low) / 2 + margin, 1)

    @property
    def has_both_bounds(self) -> Array:
        """Say of each entry whether [-1, 1] covers all its values."""
        return np.asarray(self.shift != 0)

    def for_env(self, chosen: Any) -> Any:
        """Map the network's actions, [envs, entries], to the env's, [envs, *the space's shape]."""
        origin, shift, radius, low, high = self._scaling.like(chosen)
        values = origin + (chosen + shift) * radius
        if self._whole:
            values = values.round()
        return as_dtype(values.clip(low, high), self._dtype_name).reshape(-1, *self._shape)

    def for_network(self, actions: Array) -> Array:
        """Invert `for_env`. A value beyond a bound counts as that bound."""
        values = actions.astype(np.float64).reshape(-1, len(self.origin)).clip(self.low, self.high)
        scaled = np.divide(values - self.origin, self.radius, out=np.ones_like(values), where=self.radius > 0)
        chosen: Array = (scaled - self.shift).astype(np.float32)
        return chosen

    def greedy(self, outputs: Array) -> Array:
        """Return the means, [envs, entries], from the distribution's inputs, [envs, 2 * entries]."""
        return outputs[:, : self.outputs // 2]


def _leaves(description: Description) -> list[_DiscreteActionAdapter | BoxActionAdapter]:
    if "parts" in description:
        return [leaf for part in description["parts"] for leaf in _leaves(part)]
    return [BoxActionAdapter(description) if description["kind"] == "box" else _DiscreteActionAdapter(description)]


def nested(description: Description, values: Iterator[Any]) -> Any:
    """Put one value for each leaf back into the space's dicts and tuples."""
    if "parts" not in description:
        return next(values)
    parts = [nested(part, values) for part in description["parts"]]
    return dict(zip(description["keys"], parts, strict=True)) if "keys" in description else tuple(parts)


class ActionAdapter:
    """Maps a network's actions into the env's space, for every runner, for evaluation and for exported policies.

    The network acts in `space`: a Discrete, a flat MultiDiscrete, a flat unbounded Box, or a flat Tuple of those.
    """

    def __init__(self, description: Description) -> None:
        self._description = description
        self._leaves = _leaves(description)
        self._has_parts = "parts" in description
        self.space = spaces.Tuple(leaf.space for leaf in self._leaves) if self._has_parts else self._leaves[0].space

    def for_envs(self, chosen: Any) -> Any:
        """Map the network's actions, [envs, ...] or one such array for each part of a Tuple, to a vector env's.

        Tensors stay on their device and keep their graph. An entry that is clipped has no gradient.
        """
        if not self._has_parts:
            return self._leaves[0].for_env(chosen if is_tensor(chosen) else np.asarray(chosen))
        batches = (part if is_tensor(part) else np.asarray(part) for part in chosen)
        actions = (leaf.for_env(batch) for leaf, batch in zip(self._leaves, batches, strict=True))
        return nested(self._description, actions)

    def for_network(self, actions: Array) -> Array:
        """Map the env's actions, [rows, *the space's shape], to the network's, for a space that has no parts."""
        [leaf] = self._leaves
        return leaf.for_network(actions)

    def _greedy_leaves(self, outputs: Array) -> Iterator[Array]:
        start = 0
        for leaf in self._leaves:
            yield leaf.for_env(leaf.greedy(outputs[:, start : start + leaf.outputs]))
            start += leaf.outputs

    def greedy_for_envs(self, outputs: Array) -> Any:
        """Return a vector env's likeliest actions, from the inputs of their distributions, [envs, input width]."""
        return nested(self._description, self._greedy_leaves(outputs))

    def greedy(self, outputs: Array) -> Any:
        """Return the likeliest action for one env, from the inputs of its action distribution, [input width]."""
        if isinstance(self.space, spaces.Discrete):  # By way of a batch, this would take longer than a small network.
            return int(outputs[: self._leaves[0].outputs].argmax() + self._description["start"])
        batches = zip(self._leaves, self._greedy_leaves(outputs[None]), strict=True)
        actions = (
            int(batch[0]) if isinstance(leaf.space, spaces.Discrete) else batch[0, ...] for leaf, batch in batches
        )
        return nested(self._description, actions)
