"""Gymnasium spaces as JSON, and the maps between their values and a network's vectors."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from runsleuth.errors import InputError

Description = dict[str, Any]
MASK, OBSERVATIONS = "action_mask", "observations"
SMALLEST_IMAGE = 8  # pixels a side; a smaller grid is read as a vector


def is_masked(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and set(space.keys()) == {MASK, OBSERVATIONS}


def unmasked(space: Space[Any]) -> Space[Any]:
    return space[OBSERVATIONS] if isinstance(space, spaces.Dict) and is_masked(space) else space


def channel_axis(space: Space[Any]) -> int | None:
    """For an image, 0 or 2, whichever end is shorter. None for anything else."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or sorted(space.shape)[1] < SMALLEST_IMAGE:
        return None
    axis = 0 if space.shape[0] < space.shape[2] else 2
    return axis if space.shape[1] >= SMALLEST_IMAGE else None


def describe(space: Space[Any], *, bounds: bool = False) -> Description:
    if isinstance(space, spaces.Discrete):
        return {"kind": "discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"kind": "multi_discrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        description: Description = {
            "kind": "box",
            "shape": [int(size) for size in space.shape],
            "dtype": str(space.dtype),
        }
        if bounds and isinstance(space, spaces.Box) and space.is_bounded():
            description |= {"low": space.low.tolist(), "high": space.high.tolist()}
        return description
    if isinstance(space, spaces.Tuple):
        return {"kind": "tuple", "parts": [describe(part, bounds=bounds) for part in space]}
    if isinstance(space, spaces.Dict):
        keys = sorted(space.keys())  # the order in which RLlib lays out a Dict action
        return {"kind": "dict", "keys": keys, "parts": [describe(space[key], bounds=bounds) for key in keys]}
    raise InputError(f"a {type(space).__name__} space has no fixed size, so no network here can read or write it")


def flatten(description: Description, value: Any) -> NDArray[np.float32]:
    """An observation as one vector, with choices one-hot."""
    if description["kind"] == "box":
        return np.asarray(value, np.float32).ravel()
    if "parts" in description:
        keys = description.get("keys", range(len(description["parts"])))
        return np.concatenate([flatten(part, value[key]) for key, part in zip(keys, description["parts"], strict=True)])
    choices = zip(np.ravel(description["n"]), np.ravel(value) - np.ravel(description["start"]), strict=True)
    return np.concatenate([np.arange(count) == choice for count, choice in choices]).astype(np.float32)


def scale_action(description: Description, actions: NDArray[Any]) -> NDArray[Any]:
    """A network acts in [-1, 1], which is stretched over a bounded Box."""
    if "low" in description:
        low, high = np.asarray(description["low"]), np.asarray(description["high"])
        actions = (low + (actions + 1) * (high - low) / 2).clip(low, high)
    return actions.astype(description["dtype"])


def likeliest_action(description: Description, outputs: Iterator[float]) -> Any:
    """Read one action off a network's outputs: logits for a choice, means then log deviations for a Box."""
    if "parts" in description:
        parts = [likeliest_action(part, outputs) for part in description["parts"]]
        return dict(zip(description["keys"], parts, strict=True)) if "keys" in description else tuple(parts)
    if description["kind"] == "box":
        shape = description["shape"]
        means = np.fromiter(outputs, np.float32, 2 * int(np.prod(shape))).reshape(2, *shape)[0]
        return scale_action(description, means)
    choices = [np.fromiter(outputs, np.float32, count).argmax() for count in np.ravel(description["n"])]
    action = np.reshape(choices, np.shape(description["n"])) + description["start"]
    return int(action) if description["kind"] == "discrete" else action
