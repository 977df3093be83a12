"""Keeps an algorithm training while its env runners fail, hang and come back."""

import time
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from runsleuth.algorithms.config import CheckedConfig
from runsleuth.cluster.ray_private import NoLogFolder, kill_remote_runners, runner_arguments_by_value
from runsleuth.cluster.session import connect_until_exit
from runsleuth.envs.hangs import CLOSING_SECONDS, EnvHungError, watching_env
from runsleuth.envs.resolver import training_env_count
from runsleuth.errors import WorkError
from runsleuth.learners.group import CachingLearnerGroup
from runsleuth.runners.base import runner_options

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm as _Algorithm
else:
    _Algorithm = object

PROBE_SECONDS = 0.5  # RLlib's 30 would stall every iteration for as long as a node is gone.
SECONDS_BETWEEN_PROBES = 5
MAX_RESTARTS_WITHOUT_SAMPLE = 2  # for each runner, with no sample from any, after which the run fails
NO_RUNNER_TIMEOUT_SECONDS = 30 * 60  # with no healthy runner, after which the run fails
NORMAL_CLOSING_SECONDS = 60


def starting_no_cluster() -> AbstractContextManager[None]:
    """Keep RLlib from starting a Ray cluster inside the block, where there is none yet."""
    return nullcontext() if ray.is_initialized() else runner_arguments_by_value()


class FaultTolerantAlgorithm(NoLogFolder, _Algorithm):
    """Recovers quickly from dead runners, and needs no Ray cluster when all its work is in this process."""

    # RLlib allows None for these. In our algorithms they are all set once `setup` has run.
    config: CheckedConfig
    env_runner_group: EnvRunnerGroup
    learner_group: CachingLearnerGroup
    metrics: MetricsLogger

    _last_step_failed = False
    _last_probe_time = 0.0
    _last_sample_time = 0.0
    _env_steps_at_last_sample = 0
    _restarts_at_last_sample = 0

    def setup(self, config: AlgorithmConfig) -> None:  # type: ignore[override]
        """Build the runners and the learners."""
        if self.needs_ray(config):
            connect_until_exit()
        training_envs = training_env_count(config.num_env_runners, config.num_envs_per_env_runner)
        runner_options(self.config)["training_envs"] = training_envs
        with runner_arguments_by_value():
            super().setup(config)

    @staticmethod
    def needs_ray(config: AlgorithmConfig) -> bool:
        """Say whether there are remote workers, or a GPU: RLlib asks Ray which is its own, even in the driver."""
        remote_runners = config.num_env_runners or config.evaluation_num_env_runners
        return bool(remote_runners or config.num_learners or config.num_gpus_per_learner)

    @property
    def env_steps(self) -> int:
        """Count the env steps that the runners have reported, over the whole run."""
        return int(self.metrics.peek((ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME), default=0))

    def step(self) -> dict[str, Any]:
        """Run one iteration."""
        self._last_step_failed = True  # cleared below if the iteration succeeds
        with starting_no_cluster():
            result = super().step()
        self._last_step_failed = False
        return result

    def close_envs(self) -> None:
        """Close the envs of every runner. After a failed iteration an env may be stuck, so the timeout is shorter."""
        seconds = CLOSING_SECONDS if self._last_step_failed else NORMAL_CLOSING_SECONDS
        self._last_step_failed = True  # Any second call gets the short timeout.
        self._close_envs_within(seconds)

    def _close_envs_within(self, seconds: float) -> None:
        with suppress(EnvHungError), watching_env(self.config.env, seconds):
            self.env_runner.stop()
        self.env_runner_group.foreach_env_runner(
            lambda runner: runner.stop(), local_env_runner=False, timeout_seconds=seconds
        )

    def cleanup(self) -> None:
        """Close the envs and end the runners, even those that hang."""
        with suppress(Exception):  # A failure to close must not hide how the run ended.
            self.close_envs()
        kill_remote_runners(self.env_runner_group)
        super().cleanup()

    def check_for_runners(self) -> None:
        """Raise if remote runners keep failing or never come back. The driver cannot sample for a stock runner."""
        runners = self.config.num_env_runners
        if not runners:
            return
        env_steps = self.env_steps
        restarts = self.env_runner_group.num_remote_worker_restarts()
        if env_steps > self._env_steps_at_last_sample:
            self._env_steps_at_last_sample = env_steps
            self._restarts_at_last_sample = restarts
            self._last_sample_time = time.monotonic()
        elif restarts - self._restarts_at_last_sample > MAX_RESTARTS_WITHOUT_SAMPLE * runners:
            raise WorkError("the env runners keep failing before they return a sample. Their errors are above.")
        elif not self.env_runner_group.num_healthy_remote_workers():
            if not self._last_sample_time:  # There has never been a sample, so the wait starts now.
                self._last_sample_time = time.monotonic()
            if time.monotonic() > self._last_sample_time + NO_RUNNER_TIMEOUT_SECONDS:
                raise WorkError(f"there has been no healthy env runner for {NO_RUNNER_TIMEOUT_SECONDS // 60} minutes")

    def restore_env_runners(self, env_runner_group: EnvRunnerGroup) -> list[int]:
        """Probe the failed runners, and return the ids of those that are back.

        Probe rarely while others are healthy.
        """
        healthy = env_runner_group.num_healthy_remote_workers()
        if healthy == env_runner_group.num_remote_workers():
            return []
        if healthy and time.monotonic() < self._last_probe_time + SECONDS_BETWEEN_PROBES:
            return []
        self._last_probe_time = time.monotonic()
        return list(super().restore_env_runners(env_runner_group))
