"""Divides each batch among the env runners, and passes their samples to the learners."""

import logging
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
import ray
from numpy.typing import NDArray
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME

from runsleuth.algorithms.fault_tolerance import FaultTolerantAlgorithm
from runsleuth.callbacks.phases import Phase
from runsleuth.callbacks.state import driver_state, enter_phase, runner_state
from runsleuth.errors import InputError, WorkError
from runsleuth.runners.transport import Table, TableRefs, as_training_data, row_count

Answer = TypeVar("Answer")
SAMPLE_TAG = "sample"
NONFINITE_WEIGHTS = "the update made the weights non-finite. Lower training.lr, or scale the observations down."

logger = logging.getLogger(__name__)


class ShareSampler(Protocol):
    """Describes what `ArraySampling` needs of an env runner, beyond RLlib's own methods."""

    def sample_share(self, count: int, **options: float) -> object:
        """Return the runner's part of a batch. The algorithm decides what the arguments mean, and what comes back."""


class _Answer(NamedTuple):
    share: object  # what the runner's `sample_share` returned
    metrics: dict[str, Any]


_Reply = _Answer | InputError | WorkError


def answers_of(replies: Sequence[Answer | InputError | WorkError]) -> list[Answer]:
    """Return the workers' replies, or raise the first error that one has returned."""
    for reply in replies:
        if isinstance(reply, InputError | WorkError):
            raise reply
    return cast(list[Answer], replies)


def _sample(
    weights: dict[str, Any] | None,
    phase: Phase | None,
    share_sizes: dict[int, int],
    options: dict[str, float],
    runner: SingleAgentEnvRunner,
) -> _Reply:
    """Sample a runner's share of a batch, in the runner's process. `share_sizes` is keyed by worker index."""
    if weights is not None:
        runner.set_state({COMPONENT_RL_MODULE: weights})
    if phase is not None and runner_state(runner).phase is None:
        enter_phase(runner, phase)
    try:
        share = cast(ShareSampler, runner).sample_share(share_sizes[runner.worker_index or 0], **options)
        return _Answer(share, runner.get_metrics())
    except (InputError, WorkError) as error:
        return error  # If it were raised here, RLlib would restart the runner and meet the same fault again.


class ArraySampling(FaultTolerantAlgorithm):
    """Divides each batch among the healthy runners, or samples on the driver if there is none.

    Each runner must be a `ShareSampler`.
    """

    _request_is_pending = False

    @property
    def overlaps_sampling(self) -> bool:
        """Say whether remote runners sample the next batch while the learners train on this one."""
        return False

    def sample_batch(self, size: int, **options: float) -> list[Any]:
        """Return what each runner's `sample_share` returned, for these options and counts that add up to `size`."""
        replies = self._sample_remotely(size, options) if self.config.num_env_runners else []
        if replies:
            self.env_runner.stop()  # The driver may have been sampling while there were no remote runners.
        else:
            replies = [self._sample_on_driver(size, options)]
        answers = answers_of(replies)
        self.metrics.aggregate([answer.metrics for answer in answers], key=ENV_RUNNER_RESULTS)
        return [answer.share for answer in answers]

    def _sample_remotely(self, size: int, options: dict[str, float]) -> list[_Reply]:
        if not self._request_is_pending:
            self._request(size, options)
        ready: list[tuple[int, _Reply]] = self.env_runner_group.fetch_ready_async_reqs(
            tags=SAMPLE_TAG, timeout_seconds=None
        )
        self._request_is_pending = False
        if self.overlaps_sampling:
            self._request(size, options)
        by_worker = sorted(ready, key=itemgetter(0))
        return [reply for _, reply in by_worker]

    def _request(self, size: int, options: dict[str, float]) -> None:
        """Ask for a batch. Weights and phase go with the request, so even a runner that just restarted has them."""
        workers = self.env_runner_group.healthy_worker_ids()
        share_sizes = {worker: (size + place) // len(workers) for place, worker in enumerate(workers)}
        weights: Any = ray.put(self._sync_weights())  # The runner's `set_state` fetches them.
        request = partial(_sample, weights, driver_state(self).phase, share_sizes, options)
        self.env_runner_group.foreach_env_runner_async(request, tag=SAMPLE_TAG)
        self._request_is_pending = True

    def _sample_on_driver(self, size: int, options: dict[str, float]) -> _Reply:
        if self.config.num_env_runners and not self.env_runner.has_open_envs():
            logger.warning("No env runner is left. The driver samples until one is back.")
            self.env_runner.make_env()
            phase = driver_state(self).phase
            if phase is not None:
                enter_phase(self.env_runner, phase)
        self._sync_weights()
        return _sample(weights=None, phase=None, share_sizes={0: size}, options=options, runner=self.env_runner)

    def learn_from(self, *parts: Table | TableRefs, **extras: Any) -> None:
        """Update the learners once, and give their new weights to the driver's runner.

        `parts` make up the batch, and `extras` are passed on to each learner's `update`.
        """
        if sum(map(row_count, parts)) < max(self.config.num_learners, 1) ** 2:
            return  # With so few rows, RLlib's sharding might leave a learner with none.
        self.update_learners(as_training_data(parts), **extras)

    def update_learners(self, training_data: TrainingData, **extras: Any) -> None:
        """Do as `learn_from` does, with a batch that is packed already."""
        timesteps = {NUM_ENV_STEPS_SAMPLED_LIFETIME: self.env_steps}
        results = self.learner_group.update(training_data=training_data, timesteps=timesteps, **extras)
        self.metrics.aggregate(results, key=LEARNER_RESULTS)
        self._sync_weights()

    def _sync_weights(self) -> dict[str, Any]:
        """Return the learners' weights. If they have changed, fetch them and give them to the driver's runner."""
        if self.learner_group.known_weights is None:
            weights = self.learner_group.get_weights()
            if self._have_become_nonfinite(weights[DEFAULT_MODULE_ID]):
                raise WorkError(NONFINITE_WEIGHTS)
            self.env_runner.set_state({COMPONENT_RL_MODULE: weights})
            self.learner_group.known_weights = weights
        return self.learner_group.known_weights

    def _have_become_nonfinite(self, weights: dict[str, NDArray[Any]]) -> bool:
        """Say whether a weight that was finite no longer is. A user's attention mask may hold infinity on purpose."""
        nonfinite = [name for name, values in weights.items() if not np.isfinite(values).all()]
        return any(np.isfinite(self.env_runner.module.get_state()[name]).all() for name in nonfinite)
