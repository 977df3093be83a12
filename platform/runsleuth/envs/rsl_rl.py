"""Gives rsl_rl's `VecEnv` the form of Gymnasium's vector envs, with same-step autoreset."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode

from runsleuth.arrays import library_of
from runsleuth.envs.critic_only import CRITIC_ONLY
from runsleuth.envs.vector_contract import AUTORESET_MODE, FINAL_OBSERVATIONS
from runsleuth.errors import WorkError

POLICY_GROUP = "policy"
CRITIC_GROUP = "critic"  # These are the two groups that rsl_rl's `obs_groups` defaults to.
UNIT_ACTIONS = "unit_actions"  # in the metadata: actions have no bounds, and SAC keeps to [-1, 1] as rsl_rl's does


def is_rsl_rl_env(env: object) -> bool:
    """Say whether an object follows rsl_rl's `VecEnv`, as a subclass or not."""
    return hasattr(env, "get_observations") and hasattr(env, "num_actions")


def _groups_read(groups: Any) -> dict[str, Any]:
    if not hasattr(groups, "keys") or POLICY_GROUP not in list(groups.keys()):
        given = list(groups.keys()) if hasattr(groups, "keys") else f"a {type(groups).__name__}"
        raise WorkError(f'an rsl_rl env must give observation groups, with one named "{POLICY_GROUP}", not {given}')
    return {name: groups[name] for name in (POLICY_GROUP, CRITIC_GROUP) if name in list(groups.keys())}


def _shown(groups: dict[str, Any]) -> Any:
    return groups if CRITIC_GROUP in groups else groups[POLICY_GROUP]


class RslRlAdapter:
    """Shows the `policy` group, and any `critic` group as `critic_only`. It splits `dones` by `time_outs`.

    Where the env gives no `final_obs`, the observation before the last step stands in for it, as in rsl_rl's PPO.

    Args:
        env: the `VecEnv`.
        remake: returns a new one, which is the last way to reset it.
    """

    def __init__(self, env: Any, remake: Callable[[], Any]) -> None:
        self.env = env
        self._remake = remake
        self._groups = _groups_read(env.get_observations())
        self.num_envs = env.num_envs
        critic_only = list(self._groups.keys() - {POLICY_GROUP})
        self.metadata = {AUTORESET_MODE: AutoresetMode.SAME_STEP, UNIT_ACTIONS: True, CRITIC_ONLY: critic_only}
        boxes = {name: Box(-np.inf, np.inf, tuple(group.shape[1:])) for name, group in self._groups.items()}
        self.single_observation_space = Dict(list(boxes.items())) if CRITIC_GROUP in boxes else boxes[POLICY_GROUP]
        self.single_action_space = Box(-np.inf, np.inf, (env.num_actions,))

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Any, dict[str, Any]]:
        """Begin a new episode in every copy. A `VecEnv` need have no `reset`, and draws from torch's global stream."""
        if seed is not None:
            library_of(self._groups[POLICY_GROUP]).default_generator.manual_seed(seed)
            if callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
        if hasattr(self.env, "reset"):
            self.env.reset()
        elif not self._time_out():
            if hasattr(self.env, "set_phase"):
                raise WorkError("it needs a reset(), since its episodes do not end by episode_length_buf")
            self.close()
            self.env = self._remake()
        self._groups = _groups_read(self.env.get_observations())
        return _shown(self._groups), {}

    def _time_out(self) -> bool:
        """Put every copy at its time limit, take one step, and say whether that has ended all the episodes."""
        if not hasattr(self.env, "episode_length_buf"):
            return False
        self.env.episode_length_buf[:] = self.env.max_episode_length
        _, _, dones, _ = self.env.step(self._groups[POLICY_GROUP].new_zeros(self.num_envs, self.env.num_actions))
        return bool(dones.all())

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
        """Step every copy with actions, [envs, num_actions]."""
        before = {name: group.clone() for name, group in self._groups.items()}  # The env may overwrite them.
        groups, rewards, dones, extras = self.env.step(actions)
        self._groups = _groups_read(groups)
        ended = dones.bool()
        truncated = ended & extras["time_outs"].bool() if "time_outs" in extras else ended.new_zeros(ended.shape)
        final = _shown(before | _groups_read(extras.get(FINAL_OBSERVATIONS, before)))
        return _shown(self._groups), rewards, ended & ~truncated, truncated, {**extras, FINAL_OBSERVATIONS: final}

    def close(self) -> None:
        """Close the env, if it can be closed."""
        getattr(self.env, "close", dict)()
