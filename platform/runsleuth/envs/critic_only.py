"""Splits a Dict observation into the policy's keys and those that only the value network sees.

The policy is exactly that of an env without the critic's keys. If one key is left, its value is the observation.
Pinto et al. (2018), "Asymmetric Actor Critic for Image-Based Robot Learning".
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from gymnasium import Space, spaces

from runsleuth.envs.observations import flat_width
from runsleuth.envs.spaces import OBSERVATIONS, Description, channel_axis, is_masked
from runsleuth.errors import InputError

CRITIC_ONLY = "critic_only"  # lists the keys in an interface, and in the metadata of an env that names its own
POLICY_KEY = "policy_key"  # in the result of `policy_interface`: the one key that is left, or None for several


@dataclass(frozen=True)
class ObservationSplit:
    """The two sides of an observation space. Each has its description, and its slices of the flat observation."""

    policy: Description
    policy_entries: list[slice]
    critic: Description | None
    critic_entries: list[slice]

    @staticmethod
    def of(observation: Description, critic_only: Collection[str]) -> "ObservationSplit":
        """Split a space, or raise `InputError` if it does not have these keys and another."""
        if not critic_only:
            return ObservationSplit(observation, [slice(0, flat_width(observation))], None, [])
        if "keys" not in observation:
            kind = observation["kind"]
            raise InputError(f"model.critic_only needs a Dict observation, and after any env.wrappers it is a {kind}")
        keys = observation["keys"]
        for key in critic_only:
            if key not in keys:
                raise InputError(f'model.critic_only names "{key}", and the observation has only {keys}')
        policy_keys = [key for key in keys if key not in critic_only]
        if not policy_keys:
            raise InputError("model.critic_only names every key of the observation, and leaves the policy none")
        bounds = pairwise(accumulate(map(flat_width, observation["parts"]), initial=0))
        entries = {key: slice(start, stop) for key, (start, stop) in zip(keys, bounds, strict=True)}
        return ObservationSplit(
            policy=_selected(observation, policy_keys),
            policy_entries=[entries[key] for key in policy_keys],
            critic=_selected(observation, critic_only),
            critic_entries=[entries[key] for key in keys if key in critic_only],
        )


def _selected(observation: Description, keys: Collection[str]) -> Description:
    """Describe these keys of a Dict, or the value of the only one."""
    parts = {key: part for key, part in zip(observation["keys"], observation["parts"], strict=True) if key in keys}
    only: Description = next(iter(parts.values()))
    return only if len(parts) == 1 else {"kind": "dict", "keys": list(parts), "parts": list(parts.values())}


def policy_interface(interface: Mapping[str, Any]) -> dict[str, Any]:
    """Return the interface of the policy alone. It need not have all the keys that its `critic_only` lists."""
    critic_only = interface.get(CRITIC_ONLY)
    if not critic_only or POLICY_KEY in interface:
        return dict(interface)
    keys = [key for key in interface["observation"].get("keys", ()) if key not in critic_only]
    if not keys:
        return dict(interface)
    observation = _selected(interface["observation"], keys)
    return {
        **interface,
        "observation": observation,
        "channel_axis": channel_axis(spaces.Box(0, 1, observation["shape"])) if "shape" in observation else None,
        POLICY_KEY: keys[0] if len(keys) == 1 else None,
    }


def policy_space(space: Space[Any], critic_only: Collection[str]) -> Space[Any]:
    """Return the policy's side of an env's observation space, with any mask."""
    if not critic_only or not isinstance(space, spaces.Dict):
        return space
    if is_masked(space):
        return spaces.Dict({**space, OBSERVATIONS: policy_space(space[OBSERVATIONS], critic_only)})
    parts = {key: part for key, part in space.items() if key not in critic_only}
    return next(iter(parts.values())) if len(parts) == 1 else spaces.Dict(parts)
