"""Gymnasium spaces as JSON, which is how checkpoints and exported policies store them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from runsleuth.errors import InputError

Description = dict[str, Any]
MASK = "action_mask"
OBSERVATIONS = "observations"
STRETCH = "stretch"  # False in the description of a Box whose actions are only clipped to its bounds
SMALLEST_IMAGE = 8  # pixels a side; a smaller grid is read as a vector
MISSION_ADVICE = (
    "Add minigrid.wrappers:ImgObsWrapper to env.wrappers to drop the mission, "
    "or minigrid.wrappers:FlatObsWrapper to encode it"
)


def is_masked(space: Space[Any]) -> bool:
    """Say whether observations of this space come with a mask of the legal actions."""
    return isinstance(space, spaces.Dict) and set(space.keys()) == {MASK, OBSERVATIONS}


def unmasked(space: Space[Any]) -> Space[Any]:
    """Return the part of an observation space that a network reads."""
    return space[OBSERVATIONS] if isinstance(space, spaces.Dict) and is_masked(space) else space


def beside_mask(parts: Mapping[str, Any]) -> Any:
    """Return what a dict holds beside its mask. PettingZoo's key for that is `observation`, and there may be others."""
    rest = {key: part for key, part in parts.items() if key != MASK}
    return next(iter(rest.values())) if rest.keys() in ({OBSERVATIONS}, {"observation"}) else rest


def with_mask(space: Space[Any], size: int) -> spaces.Dict:
    """Return the space of these observations together with a flat mask."""
    return spaces.Dict({MASK: spaces.Box(0, 1, (size,), np.int8), OBSERVATIONS: space})


def choice_counts(action_description: Description) -> list[int] | None:
    """Return how many values each of an action's choices has, or None for actions that cannot have a mask."""
    if action_description["kind"] not in ("discrete", "multi_discrete"):
        return None
    counts: list[int] = np.ravel(action_description["n"]).tolist()
    return counts


def flat_mask(mask: Any) -> NDArray[np.bool_]:
    """Return a [logits] mask, from a flat mask or from a tuple of one mask for each choice."""
    if isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
        return np.concatenate([flat_mask(part).ravel() for part in mask])
    flags: NDArray[np.bool_] = np.asarray(mask) != 0
    return flags


def has_legal_choices(masks: NDArray[np.bool_], counts: Sequence[int]) -> NDArray[np.bool_]:
    """Say of each mask whether every choice has a legal value. `masks` is [..., sum(counts)]."""
    if len(counts) == 1:
        return np.asarray(masks.any(axis=-1))
    starts = [0, *accumulate(counts[:-1])]
    return np.asarray(np.logical_or.reduceat(masks, starts, axis=-1).all(axis=-1))


def channel_axis(space: Space[Any]) -> int | None:
    """Return 0 or 2 for an image of three axes, whichever end is shorter, and None for anything else."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or sorted(space.shape)[1] < SMALLEST_IMAGE:
        return None
    axis = 0 if space.shape[0] < space.shape[2] else 2
    return axis if space.shape[1] >= SMALLEST_IMAGE else None


def describe(space: Space[Any], *, actions: bool = False) -> Description:
    """Return a space as JSON values, or refuse one that no network can read or write.

    With `actions`, it also keeps the bounds and the dtype, which every action sent to the env must respect.
    """
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return _describe_parts(space, actions)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box):
        kind = type(space).__name__
        advice = MISSION_ADVICE if kind == "MissionSpace" else "A wrapper in env.wrappers can drop or encode it"
        raise InputError(f"a {kind} space has no fixed size, so no network here can read or write it. {advice}")
    if actions and 0 in (space.shape or ()):
        raise InputError(f"the action space {space} has no entries")
    if isinstance(space, spaces.Box) or (isinstance(space, spaces.MultiBinary) and not actions):
        box: Description = {"kind": "box", "shape": [int(size) for size in space.shape], "dtype": str(space.dtype)}
        return box | _describe_bounds(space) if actions and isinstance(space, spaces.Box) else box
    choices = _describe_choices(space)
    return choices | {"dtype": str(space.dtype)} if actions and space.dtype != np.int64 else choices


def _describe_parts(space: spaces.Tuple | spaces.Dict, actions: bool) -> Description:
    if not len(space):
        raise InputError(f"the space {space} has no parts")
    if isinstance(space, spaces.Tuple):
        return {"kind": "tuple", "parts": [describe(part, actions=actions) for part in space]}
    keys = sorted(space.keys())  # Stored weights lay out the parts in this order.
    return {"kind": "dict", "keys": keys, "parts": [describe(space[key], actions=actions) for key in keys]}


def _describe_choices(space: spaces.Discrete[Any] | spaces.MultiDiscrete | spaces.MultiBinary) -> Description:
    if isinstance(space, spaces.Discrete):
        return {"kind": "discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2))
    return {"kind": "multi_discrete", "n": space.nvec.tolist(), "start": space.start.tolist()}


def _describe_bounds(space: spaces.Box) -> Description:
    """JSON has no infinity, so a missing bound is None. A Box with no bound at all has neither key."""
    if not (space.bounded_below.any() or space.bounded_above.any()):
        return {}
    return {
        "low": _or_none(space.low, space.bounded_below),
        "high": _or_none(space.high, space.bounded_above),
    }


def _or_none(bounds: NDArray[Any], present: NDArray[np.bool_]) -> Any:
    values = bounds.astype(object)
    values[~np.broadcast_to(present, bounds.shape)] = None
    return values.tolist()


def completed_actions(stored: Description, offered: Description) -> Description:
    """Fill in what format 1 could leave out of a stored action space, from the `offered` env's.

    That is the dtype of a discrete space, and the bounds of a partly bounded Box. Weights that were trained without
    those bounds act in the env's own units, so their actions are only clipped, and not rescaled.
    """
    if stored["kind"] != offered["kind"]:
        return stored
    if "parts" in stored and len(stored["parts"]) == len(offered["parts"]):
        return stored | {"parts": list(map(completed_actions, stored["parts"], offered["parts"]))}
    if "low" in offered and "low" not in stored and None in np.ravel([offered["low"], offered["high"]]).tolist():
        return stored | {"low": offered["low"], "high": offered["high"], STRETCH: False}
    return {"dtype": offered["dtype"]} | stored if "dtype" in offered else stored


def without_scaling(description: Description) -> Description:
    """Return the description without the key that says how a network's outputs are scaled to the space."""
    if "parts" in description:
        return description | {"parts": list(map(without_scaling, description["parts"]))}
    return {key: value for key, value in description.items() if key != STRETCH}
