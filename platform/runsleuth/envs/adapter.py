"""The one adapter between an env's spaces and a network, and the description from which it is built."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space

from runsleuth.envs import spaces
from runsleuth.envs.actions import ActionAdapter
from runsleuth.envs.critic_only import CRITIC_ONLY, POLICY_KEY, policy_interface
from runsleuth.envs.observations import ObservationAdapter
from runsleuth.envs.parallel_view import is_multi_agent
from runsleuth.envs.resolver import Env

Interface = dict[str, Any]  # all that a policy assumes of its env, as JSON values
OFFERED_MASK = "offered_mask"  # True in an interface whose mask the env gives beside its observation, and not in it
POLICIES = "policies"  # where there are several: each one's interface by name. The other keys are the first one's.


class SpaceAdapter:
    """Adapts observations and actions. Training, evaluation and export all use it, so that they cannot disagree."""

    def __init__(self, interface: Mapping[str, Any]) -> None:
        counts = spaces.choice_counts(interface["action"])
        mask_size = sum(counts) if counts and interface["masked"] else None
        self.observations = ObservationAdapter(interface["observation"], mask_size, interface.get(POLICY_KEY))
        self.actions = ActionAdapter(interface["action"])


def describe_spaces(observation_space: Space[Any], action_space: Space[Any]) -> Interface:
    """Return the part of an interface that follows from the spaces alone."""
    observations = spaces.unmasked(observation_space)
    return {
        "observation": spaces.describe(observations),
        "action": spaces.describe(action_space, actions=True),
        "masked": spaces.is_masked(observation_space),
        "channel_axis": spaces.channel_axis(observations),
    }


def describe_interface(env: Env) -> Interface:
    """Return all that a policy assumes of its env."""
    if is_multi_agent(env):
        return dict(env.get_wrapper_attr("interface")())
    return describe_spaces(env.observation_space, env.action_space) | {
        "feature_names": _names(env, "feature_names"),
        "action_names": _names(env, "action_names"),
    }


def with_offered_mask(interface: Mapping[str, Any], is_offered: bool) -> Interface:
    """Return the interface with or without a mask beside the observation. One in the observation always stays."""
    bare = dict(interface)
    if bare.pop(OFFERED_MASK, False):
        bare["masked"] = False
    return bare | {"masked": True, OFFERED_MASK: True} if is_offered and not bare["masked"] else bare


def _names(env: Env, attribute: str) -> list[str] | None:
    names = getattr(env.unwrapped, attribute, None)
    return None if names is None else [str(name) for name in names]


def completed(trained: Mapping[str, Any], offered: Mapping[str, Any]) -> Interface:
    """Return a stored interface, with any missing details of its actions filled in from the `offered` env's."""
    return {**trained, "action": spaces.completed_actions(trained["action"], offered["action"])}


def first_difference(trained: Mapping[str, Any], offered: Mapping[str, Any]) -> str | None:
    """Describe the first way in which an env differs from the one trained on. None means that it fits.

    Keys that only the critic sees are not compared. They are those of training, unless `offered` lists its own.
    """
    if POLICIES in trained or POLICIES in offered:
        before, now = (list(side.get(POLICIES, ())) or "one" for side in (trained, offered))
        if before != now:
            return f"the policies were {before} in training and are {now} here"
        differences = {name: first_difference(trained[POLICIES][name], offered[POLICIES][name]) for name in now}
        return next((f'for "{name}", {found}' for name, found in differences.items() if found), None)
    offered = policy_interface({CRITIC_ONLY: trained.get(CRITIC_ONLY), **offered})
    trained = policy_interface(trained)
    del offered[CRITIC_ONLY]
    if not (trained.get(POLICY_KEY) and offered.get(POLICY_KEY)):  # One side may give that key's value alone.
        offered.pop(POLICY_KEY, None)
    # A mask outside the observation is found only by stepping the env, and the same weights work with or without it.
    offered = with_offered_mask(offered, False)
    trained = completed(with_offered_mask(trained, False), offered)
    trained["action"] = spaces.without_scaling(trained["action"])
    for key in ("action_names", "feature_names", *offered):
        before = trained[key]
        now = offered[key]
        if isinstance(before, list) and isinstance(now, list) and set(before) != set(now):
            odd = min(set(before) ^ set(now))
            return f'"{odd}" is among the {key} only {"in training" if odd in before else "here"}'
        if isinstance(before, dict) and isinstance(now, dict) and before.get("keys") != now.get("keys"):
            before, now = (f"a dict of {side['keys']}" if "keys" in side else str(side) for side in (before, now))
        if before != now:
            return f"{key} was {before!s:.90} in training and {now!s:.90} here"
    return None
