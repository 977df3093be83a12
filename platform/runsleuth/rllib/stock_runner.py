"""RLlib's own env runner, for the spaces that the array path does not serve."""

from collections import Counter
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from runsleuth.agents.envs import COMPONENTS_KEY, Env, make_env, refusing_empty_masks
from runsleuth.agents.spaces import MASK, OBSERVATIONS, describe, flatten, is_masked, unmasked
from runsleuth.ray_private import set_runner_seed
from runsleuth.rllib.array_runner import runner_seed
from runsleuth.rllib.nonfinite import FINITE_COLUMN, KEPT, report_rows

REGISTERED_ID = "runsleuth/Flattened"
SPOILED_BY = "runsleuth_spoiled_by"
LARGEST = float(np.finfo(np.float32).max)


class _Finite(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Puts 0 for NaN and infinity, and names in `info` what spoiled the step, so that the loss can leave it out."""

    def _cleaned(self, observation: Any) -> Any:
        masked = isinstance(observation, dict)
        values = np.asarray(observation[OBSERVATIONS] if masked else observation)
        usable = np.abs(values) <= LARGEST  # NaN fails this too
        self._spoiled = not usable.all()
        if not self._spoiled:
            return observation
        return observation | {OBSERVATIONS: np.where(usable, values, 0)} if masked else np.where(usable, values, 0)

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        return self._cleaned(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        acted_blind, observation = self._spoiled, self._cleaned(observation)
        if not abs(float(reward)) <= LARGEST:
            reward, info = 0.0, info | {SPOILED_BY: "rewards", COMPONENTS_KEY: {}}
        elif acted_blind or (self._spoiled and not terminated):
            info = info | {SPOILED_BY: "observations"}
        return observation, reward, terminated, truncated, info


def stock_env(env_id: str, settings: dict[str, Any]) -> Env:
    return _Finite(flattened(refusing_empty_masks(make_env(env_id, settings))))


def flattened(env: Env) -> Env:
    """The env, with any observation but a Box turned into one."""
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
    """Samples as RLlib does. It finds the env by our ids, seeds it apart from others, and marks spoiled rows."""

    config: Any

    def make_env(self) -> None:
        config = self.config
        if REGISTERED_ID not in gymnasium.registry:
            gymnasium.register(REGISTERED_ID, f"{__name__}:stock_env", disable_env_checker=True)
        settings = {"env_id": config.env, "settings": dict(config.env_config)}
        self.config = config.copy(copy_frozen=False)
        self.config.env, self.config.env_config = REGISTERED_ID, settings
        try:
            super().make_env()
        finally:
            self.config = config
        set_runner_seed(self, runner_seed(config.seed, self.worker_index or 0, stream=1 + config.in_evaluation))

    def sample(self, **options: Any) -> Any:
        episodes: Any = super().sample(**options)
        rows = Counter[str]({KEPT: 0})
        for episode in episodes:
            fates = [info.get(SPOILED_BY, KEPT) for info in episode.get_infos()[1:]]
            rows.update(fates)
            finite = InfiniteLookbackBuffer([fate == KEPT for fate in fates])
            if episode.is_numpy:
                finite.finalize()
            episode.extra_model_outputs[FINITE_COLUMN] = finite
        report_rows(self, rows)
        return episodes
