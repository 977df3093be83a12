"""This env runner samples as RLlib does. It serves APPO, and PPO on the spaces that the array runner does not take."""

import copy
from collections import Counter
from functools import partial
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.vector import VectorWrapper
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from runsleuth.cluster.ray_private import has_learner_connector
from runsleuth.environments.resolver import COMPONENTS_KEY, SUCCESS_KEY
from runsleuth.environments.spaces import OBSERVATIONS
from runsleuth.environments.vector import AdaptedVectorEnv, VectorEnv
from runsleuth.errors import InputError, WorkError
from runsleuth.rllib import nonfinite
from runsleuth.rllib.runner_base import AdaptedRunner, runner_options

NONFINITE_SOURCE = "runsleuth_nonfinite_source"  # in the info of a step that the loss must leave out

Info = dict[str, Any]


class _Finite(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Puts 0 for NaN and infinity, and notes their source in the step's info, so that the loss can leave it out.

    It returns an empty `info`, which a vector env cannot fail to merge. The real one is in `last_info`.
    """

    last_info: Info
    _observation_was_nonfinite: bool

    def reset(self, **options: Any) -> tuple[Any, Info]:
        observation, info = self.env.reset(**options)
        self._keep_info(info)
        return self._cleaned(observation), {}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        acted_on_nonfinite = self._observation_was_nonfinite
        observation = self._cleaned(observation)
        bootstraps_from_nonfinite = self._observation_was_nonfinite and not terminated
        if not abs(float(reward)) <= nonfinite.LARGEST_REWARD:  # NaN fails this too.
            reward = 0.0
            info = info | {NONFINITE_SOURCE: nonfinite.REWARDS, COMPONENTS_KEY: {}}
        elif acted_on_nonfinite or bootstraps_from_nonfinite:
            info = info | {NONFINITE_SOURCE: nonfinite.OBSERVATIONS}
        self._keep_info(info)
        return observation, reward, terminated, truncated, {}

    def _cleaned(self, observation: Any) -> Any:
        """Return the observation with 0 for each non-finite value, and remember whether there was one."""
        masked = isinstance(observation, dict)
        values = observation[OBSERVATIONS] if masked else observation
        finite = np.isfinite(values)
        self._observation_was_nonfinite = not finite.all()
        if not self._observation_was_nonfinite:
            return observation
        cleaned = np.where(finite, values, 0)
        return observation | {OBSERVATIONS: cleaned} if masked else cleaned

    def _keep_info(self, checked: Info) -> None:
        """Join the keys that we read, which an inner wrapper has checked, to the rest of the env's own info."""
        whole = self.env.get_wrapper_attr("whole_info")
        rest = {key: value for key, value in whole.items() if key not in (COMPONENTS_KEY, SUCCESS_KEY)}
        self.last_info = rest | checked


class _InfoForEachEnv(VectorWrapper):
    """Gives RLlib what it expects of a vector env: a list of infos, and observations that it may keep."""

    env: Any  # a SyncVectorEnv of `_Finite` envs

    def reset(self, **options: Any) -> Any:
        observations, _ = self.env.reset(**options)
        return copy.deepcopy(observations), self._infos()

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, _ = self.env.step(actions)
        return copy.deepcopy(observations), rewards, terminated, truncated, self._infos()

    def _infos(self) -> list[Info]:
        return [env.get_wrapper_attr("last_info") for env in self.env.envs]


class StockEnvRunner(AdaptedRunner):
    """Samples as RLlib does, with its episodes, connectors and callbacks. It marks the rows that are not finite."""

    def make_envs(self) -> VectorEnv:
        """Return single envs that are stepped in turn, and that never give a NaN or an infinity."""
        looped = self.single_envs(wrap=_Finite)
        return AdaptedVectorEnv(_InfoForEachEnv(looped), runner_options(self.config)["actions"])

    def sample(self, **options: Any) -> list[SingleAgentEpisode]:
        """Return RLlib's episodes, each with a column that says which of its rows are finite."""
        episodes = self._sample_episodes(options)
        rows = Counter({nonfinite.KEPT: 0})
        infos_are_needed = self.config.in_evaluation or has_learner_connector(self.config)
        for episode in episodes:
            rows.update(_mark_finite_rows(episode))
            if not infos_are_needed:
                # An env's info may hold things that cannot be sent to another process, such as a socket.
                episode.infos.data = [{} for _ in episode.infos.data]
        nonfinite.report_rows(self.metrics, rows)
        return episodes

    def _sample_episodes(self, options: dict[str, Any]) -> list[SingleAgentEpisode]:
        try:
            return self.watched(partial(super().sample, **options))
        except WorkError:
            raise
        except RuntimeError as error:
            if isinstance(error.__cause__, InputError | WorkError):
                raise error.__cause__ from None  # RLlib wraps whatever a step raises in an empty error.
            raise


def _mark_finite_rows(episode: SingleAgentEpisode) -> list[str]:
    """Add the column of finite rows to an episode. Return for each row `KEPT`, or the source that it is lost to."""
    step_infos = episode.get_infos()[1:]  # The first info is that of the episode's first observation.
    outcomes = [info.get(NONFINITE_SOURCE, nonfinite.KEPT) for info in step_infos]
    finite = InfiniteLookbackBuffer([outcome == nonfinite.KEPT for outcome in outcomes])
    if episode.is_numpy:
        finite.finalize()
    episode.extra_model_outputs[nonfinite.FINITE_COLUMN] = finite
    return outcomes
