"""How our algorithms get on with runners that come and go."""

import functools
import logging
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME

from runsleuth.agents.hangs import CLOSING_SECONDS, EnvHungError, watching_env
from runsleuth.errors import InputError, WorkError
from runsleuth.ray_private import NoLogFolder, kill_remote_runners, runner_arguments_by_value
from runsleuth.rllib.callbacks import is_told, phase_entry
from runsleuth.rllib.runner_base import runner_options, training_env_count
from runsleuth.watchdog import uninterrupted

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm as _Algorithm
else:
    _Algorithm = object

SAMPLE_TAG = "sample"
PROBE_SECONDS = 0.5  # RLlib's 30 would stall every iteration for as long as a node is gone
SECONDS_BETWEEN_PROBES = 5
FRUITLESS_RESTARTS, PATIENCE_SECONDS = 2, 30 * 60
PATIENT_CLOSING_SECONDS = 60
logger = logging.getLogger(__name__)


def _close_envs(runner: Any) -> None:
    runner.stop()


class Resilient(NoLogFolder, _Algorithm):
    """Needs no Ray cluster when all its work is in this process, and loses little time to runners that are gone."""

    config: Any
    env_runner_group: Any
    learner_group: Any
    metrics: Any
    env_runner: Any
    _probed = _last_sample = 0.0
    _sampled = _restarts = 0

    def setup(self, config: Any) -> None:
        training_envs = training_env_count(config.num_env_runners, config.num_envs_per_env_runner)
        runner_options(self.config)["training_envs"] = training_envs
        with runner_arguments_by_value():
            super().setup(config)
        self.learner_group.update = uninterrupted()(self.learner_group.update)

    def close_envs(self, *, may_hang: bool = False) -> None:
        """Close the envs of every runner. One that is stuck in a sample is not waited for long."""
        seconds = CLOSING_SECONDS if may_hang else PATIENT_CLOSING_SECONDS
        with suppress(EnvHungError), watching_env(self.config.env, seconds):
            self.env_runner.stop()
        self.env_runner_group.foreach_env_runner(_close_envs, local_env_runner=False, timeout_seconds=seconds)

    def cleanup(self) -> None:
        with suppress(Exception):  # A failure to close must not hide how the run ended.
            self.close_envs(may_hang=True)
        kill_remote_runners(self.env_runner_group)
        super().cleanup()

    def step(self) -> Any:
        with nullcontext() if ray.is_initialized() else runner_arguments_by_value():
            return super().step()

    def own_state(self) -> Any:
        """Whatever else a checkpoint must keep, as JSON values."""

    def set_own_state(self, state: Any, iteration: int) -> None:
        pass

    def check_for_runners(self) -> None:
        """For the stock runners, whose work the driver cannot take over."""
        if (
            not self.config.num_env_runners
            or self.metrics.peek((ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME), default=0) > self._sampled
        ):
            self._sampled = self.metrics.peek((ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME), default=0)
            self._restarts, self._last_sample = self.env_runner_group.num_remote_worker_restarts(), time.monotonic()
        elif (
            self.env_runner_group.num_remote_worker_restarts() - self._restarts
            > FRUITLESS_RESTARTS * self.config.num_env_runners
        ):
            raise WorkError("the env runners keep failing before they return a sample. Their errors are above.")
        elif not self.env_runner_group.num_healthy_remote_workers():
            self._last_sample = self._last_sample or time.monotonic()
            if time.monotonic() > self._last_sample + PATIENCE_SECONDS:
                raise WorkError(f"no env runner has been left for {PATIENCE_SECONDS // 60} minutes")

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        if env_runner_group.num_healthy_remote_workers() == env_runner_group.num_remote_workers():
            return []
        if time.monotonic() < self._probed + SECONDS_BETWEEN_PROBES and env_runner_group.num_healthy_remote_workers():
            return []
        self._probed = time.monotonic()
        return list(super().restore_env_runners(env_runner_group))


def _sample(weights: Any, enter_phase: Callable[[Any], None] | None, shares: dict[int, int], runner: Any) -> Any:
    if weights is not None:
        runner.set_state({COMPONENT_RL_MODULE: weights})
    if enter_phase and not is_told(runner):
        enter_phase(runner)
    try:
        return runner.sample_share(shares[runner.worker_index]), runner.get_metrics()
    except (InputError, WorkError) as error:
        return error, None  # raised here, RLlib would restart the runner and meet the same fault again


class ArraySampling(Resilient):
    """For runners with `sample_share(count)`. The healthy ones share a batch. If none is, the driver samples."""

    _requested = False

    def sample_batch(self, size: int) -> list[Any]:
        answers = []
        if self.config.num_env_runners:
            if not self._requested:
                self._request(size)
            ready = self.env_runner_group.fetch_ready_async_reqs(tags=SAMPLE_TAG, timeout_seconds=None)
            answers, self._requested = [answer for _, answer in sorted(ready, key=itemgetter(0))], False
            if getattr(self.config, "overlap_sampling", False):
                self._request(size)
        if answers:
            self.env_runner.stop()  # in case the driver has been standing in for them
        answers = answers or [self._sample_here(size)]
        for sample, _ in answers:
            if isinstance(sample, InputError | WorkError):
                raise sample
        self.metrics.aggregate([metrics for _, metrics in answers], key=ENV_RUNNER_RESULTS)
        return [sample for sample, _ in answers]

    def _sample_here(self, size: int) -> Any:
        if self.config.num_env_runners and not self.env_runner.has_open_envs():
            logger.warning("No env runner is left. The driver samples whenever that is so.")
            self.env_runner.make_env()
            if enter_phase := phase_entry(self):
                enter_phase(self.env_runner)
        return _sample(None, None, {0: size}, self.env_runner)

    def _request(self, size: int) -> None:
        """Weights and phase go with the request, so not even a runner that was just restarted can miss them."""
        workers = self.env_runner_group.healthy_worker_ids()
        shares = {worker: (size + place) // len(workers) for place, worker in enumerate(workers)}
        request = functools.partial(_sample, ray.put(self.learner_group.get_weights()), phase_entry(self), shares)
        self.env_runner_group.foreach_env_runner_async(request, tag=SAMPLE_TAG)
        self._requested = True

    def learn_from(self, columns: dict[str, Any], **extras: Any) -> None:
        """One update of the learners, whose new weights then go to the driver's runner."""
        batch = SampleBatch(columns)
        results = self.learner_group.update(
            batch=MultiAgentBatch({DEFAULT_MODULE_ID: batch}, len(batch)),
            timesteps={
                NUM_ENV_STEPS_SAMPLED_LIFETIME: self.metrics.peek((ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME))
            },
            **extras,
        )
        self.metrics.aggregate(results, key=LEARNER_RESULTS)
        weights = self.learner_group.get_weights()
        if not all(np.isfinite(values).all() for values in weights[DEFAULT_MODULE_ID].values()):
            raise WorkError("the update made the weights non-finite. Lower training.lr, or normalise the observations.")
        self.env_runner.set_state({COMPONENT_RL_MODULE: weights})
