"""RLlib's own sampling, for APPO and for the spaces that the array path does not serve."""

import copy
from collections import Counter
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorWrapper
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from runsleuth.agents.envs import COMPONENTS_KEY, SUCCESS_KEY
from runsleuth.agents.spaces import OBSERVATIONS
from runsleuth.agents.vector import AdaptedVectorEnv, VectorEnv, looped_vector_env
from runsleuth.errors import InputError, WorkError
from runsleuth.ray_private import has_learner_connector
from runsleuth.rllib.nonfinite import FINITE_COLUMN, KEPT, report_rows
from runsleuth.rllib.runner_base import AdaptedRunner, runner_options

SPOILED_BY = "runsleuth_spoiled_by"
LARGEST = float(np.finfo(np.float32).max)


class _Finite(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Puts 0 for NaN and infinity, and notes what spoiled the step, so that the loss can leave it out.

    It returns an empty `info`, which a vector env cannot fail to merge. The real one is in `last_info`.
    """

    last_info: dict[Any, Any]

    def _cleaned(self, observation: Any) -> Any:
        masked = isinstance(observation, dict)
        values = observation[OBSERVATIONS] if masked else observation
        finite = np.isfinite(values)
        self._spoiled = not finite.all()
        if not self._spoiled:
            return observation
        return observation | {OBSERVATIONS: np.where(finite, values, 0)} if masked else np.where(finite, values, 0)

    def _keep(self, read: dict[str, Any]) -> None:
        whole = self.env.get_wrapper_attr("whole_info")
        unread = {key: value for key, value in whole.items() if key not in (COMPONENTS_KEY, SUCCESS_KEY)}
        self.last_info = unread | read

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        self._keep(info)
        return self._cleaned(observation), {}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        acted_blind = self._spoiled
        observation = self._cleaned(observation)
        if not abs(float(reward)) <= LARGEST:  # NaN fails this too.
            reward = 0.0
            info = info | {SPOILED_BY: "rewards", COMPONENTS_KEY: {}}
        elif acted_blind or (self._spoiled and not terminated):
            info = info | {SPOILED_BY: "observations"}
        self._keep(info)
        return observation, reward, terminated, truncated, {}


class _InfoForEachEnv(VectorWrapper):
    """Gives RLlib what it expects of a vector env: a list of infos, and observations that it may keep."""

    env: Any  # a SyncVectorEnv of `_Finite` envs

    def _infos(self) -> list[dict[Any, Any]]:
        return [env.get_wrapper_attr("last_info") for env in self.env.envs]

    def reset(self, **options: Any) -> Any:
        observations, _ = self.env.reset(**options)
        return copy.deepcopy(observations), self._infos()

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, _ = self.env.step(actions)
        return copy.deepcopy(observations), rewards, terminated, truncated, self._infos()


class StockEnvRunner(AdaptedRunner):
    """Samples as RLlib does, with its episodes, connectors and callbacks. It marks the rows that are not finite."""

    def make_envs(self) -> VectorEnv:
        looped = looped_vector_env(self.config.env, self.config.env_config, self.env_indices(), _Finite)
        return AdaptedVectorEnv(_InfoForEachEnv(looped), runner_options(self.config)["actions"])

    def sample(self, **options: Any) -> Any:
        try:
            episodes: Any = self.watched(partial(super().sample, **options))
        except RuntimeError as error:
            if isinstance(error.__cause__, InputError | WorkError) and not isinstance(error, WorkError):
                raise error.__cause__ from None  # RLlib wraps whatever a step raises in an empty error.
            raise
        rows = Counter[str]({KEPT: 0})
        for episode in episodes:
            fates = [info.get(SPOILED_BY, KEPT) for info in episode.get_infos()[1:]]
            rows.update(fates)
            finite = InfiniteLookbackBuffer([fate == KEPT for fate in fates])
            if episode.is_numpy:
                finite.finalize()
            episode.extra_model_outputs[FINITE_COLUMN] = finite
            if not (self.config.in_evaluation or has_learner_connector(self.config)):
                # An env's info may hold things that cannot be sent to another process, such as a socket.
                episode.infos.data = [{} for _ in episode.infos.data]
        report_rows(self, rows)
        return episodes
