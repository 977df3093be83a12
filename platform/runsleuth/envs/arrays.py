"""Copies and splits what an env gives, which may be numpy arrays or torch tensors. It never imports torch itself."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from runsleuth.arrays import is_tensor


def numpy_copy(value: Any) -> Any:
    """Return the value with a new numpy array for each array or tensor in it, at any depth of dicts and tuples."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict | Mapping):
        return {key: numpy_copy(part) for key, part in value.items()}
    if is_tensor(value):
        return value.numpy(force=True).copy()
    return tuple(map(numpy_copy, value)) if type(value) is tuple else value


def map_leaves(function: Callable[..., Any], space: Space[Any], *values: Any) -> Any:
    """Call `function(leaf's space, *each value's leaf)` throughout a Dict or Tuple space, and keep its structure."""
    if isinstance(space, spaces.Dict):
        return {key: map_leaves(function, part, *(value[key] for value in values)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(space, *values, strict=True))
    return function(space, *values)


def share_of_env(batched: Any, env: int, envs: int) -> Any:
    """Return one env's part of a vector env's info or of an entry of it: an array over the envs, or a dict."""
    if not isinstance(batched, Mapping):
        has_one_for_each = isinstance(batched, list | tuple) or np.ndim(batched) > 0
        return batched[env] if has_one_for_each and len(batched) == envs else batched
    masks = {f"_{name}" for name in batched}  # Gymnasium pairs each key with a mask named `_key`.
    given = [name for name in batched if name not in masks and (f"_{name}" not in batched or batched[f"_{name}"][env])]
    return {name: share_of_env(batched[name], env, envs) for name in given}
