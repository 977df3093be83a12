"""RLlib's own env runner, on our envs. It serves PPO and APPO where the array runner cannot be used."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from runsleuth.cluster.ray_private import SameStepEpisodes, has_learner_connector
from runsleuth.envs.resolver import is_vector_only
from runsleuth.envs.runner_wrappers import NONFINITE_SOURCE, ReplaceNonfinite
from runsleuth.envs.separate_copies import SeparateCopies
from runsleuth.envs.vector import AdaptedVectorEnv, VectorEnv
from runsleuth.errors import InputError, WorkError
from runsleuth.runners import nonfinite
from runsleuth.runners.base import BaseRunner, runner_options


class StockEnvRunner(SameStepEpisodes, BaseRunner):
    """Samples as RLlib does, with its episodes, connectors and callbacks. It marks the rows that are not finite."""

    @classmethod
    def reason_to_refuse_native(cls, metadata: Mapping[str, Any]) -> str | None:
        """Refuse the vector form of a single env, since RLlib's episodes take each copy's steps apart anyway."""
        return "RLlib's stock runner steps single envs"

    def make_envs(self) -> VectorEnv:
        """Return single envs that never give a NaN or an infinity, with the list of infos that RLlib expects."""
        actions = runner_options(self.config)["actions"]
        if is_vector_only(self.config.env):
            return SeparateCopies(AdaptedVectorEnv(cast(VectorEnv, self.native_envs()), actions), ReplaceNonfinite)
        return AdaptedVectorEnv(self.single_envs(wrap=ReplaceNonfinite, list_infos=True), actions)

    def sample(self, **options: Any) -> list[SingleAgentEpisode]:
        """Return RLlib's episodes, each with a column that says which of its rows are finite."""
        episodes = self.watched(partial(self._sample_episodes, options))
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
            episodes: list[SingleAgentEpisode] = super().sample(**options)
        except WorkError:
            raise
        except RuntimeError as error:
            if isinstance(error.__cause__, InputError | WorkError):
                raise error.__cause__ from None  # RLlib wraps whatever a step raises in an empty error.
            raise
        return episodes


def _mark_finite_rows(episode: SingleAgentEpisode) -> list[str]:
    """Add the column of finite rows to an episode. Return for each row `KEPT`, or the source that it is lost to."""
    step_infos = episode.get_infos()[1:]  # The first info is that of the episode's first observation.
    outcomes = [info.get(NONFINITE_SOURCE, nonfinite.KEPT) for info in step_infos]
    finite = InfiniteLookbackBuffer([outcome == nonfinite.KEPT for outcome in outcomes])
    if episode.is_numpy:
        finite.finalize()
    episode.extra_model_outputs[nonfinite.FINITE_COLUMN] = finite
    return outcomes
