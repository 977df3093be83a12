"""RLlib's own env runner, for the spaces that the array path does not serve."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from runsleuth.agents.envs import Env, make_env, refusing_empty_masks
from runsleuth.agents.spaces import MASK, OBSERVATIONS, describe, flatten, is_masked, unmasked
from runsleuth.ray_private import set_runner_seed
from runsleuth.rllib.array_runner import runner_seed

REGISTERED_ID = "runsleuth/Flattened"


def flattened_env(env_id: str, settings: dict[str, Any]) -> Env:
    """The env, with any observation but a Box turned into one."""
    env = refusing_empty_masks(make_env(env_id, settings))
    space = unmasked(env.observation_space)
    if isinstance(space, spaces.Box):
        return env
    description = describe(space)
    flat = spaces.Box(-np.inf, np.inf, (spaces.flatdim(space),), np.float32)
    if not isinstance(env.observation_space, spaces.Dict) or not is_masked(env.observation_space):
        return TransformObservation(env, lambda seen: flatten(description, seen), flat)
    masked = spaces.Dict({MASK: env.observation_space[MASK], OBSERVATIONS: flat})
    return TransformObservation(
        env, lambda seen: seen | {OBSERVATIONS: flatten(description, seen[OBSERVATIONS])}, masked
    )


class StockEnvRunner(SingleAgentEnvRunner):
    """Samples as RLlib does. It only finds the env by our ids, and seeds it apart from other runners'."""

    config: Any

    def make_env(self) -> None:
        config = self.config
        if REGISTERED_ID not in gymnasium.registry:
            gymnasium.register(REGISTERED_ID, f"{__name__}:flattened_env", disable_env_checker=True)
        settings = {"env_id": config.env, "settings": dict(config.env_config)}
        self.config = config.copy(copy_frozen=False)
        self.config.env, self.config.env_config = REGISTERED_ID, settings
        try:
            super().make_env()
        finally:
            self.config = config
        set_runner_seed(self, runner_seed(config.seed, self.worker_index or 0, stream=1 + config.in_evaluation))
