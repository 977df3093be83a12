"""Seq2Slate learns to order candidates from logged slates alone. A slate is a list of candidates, as it was shown.

See Bello et al. (2018), "Seq2Slate: Re-ranking and Slate Optimization with RNNs". Here the encoder is a transformer.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    EPISODE_RETURN_MEAN,
    EVALUATION_RESULTS,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from runsleuth.algorithms import settings
from runsleuth.algorithms.base import BaseAlgorithm
from runsleuth.algorithms.config import CheckedConfig
from runsleuth.algorithms.sampling import ArraySampling
from runsleuth.algorithms.seq2slate.keys import SlateTraining
from runsleuth.algorithms.seq2slate.learner import SlateLearner, SlateModule
from runsleuth.slates.logs import Logs
from runsleuth.slates.parquet import HELD_OUT, TRAIN
from runsleuth.slates.policy import SlatePolicy
from runsleuth.slates.rows import Slates

UNUSED_SPACE = spaces.Box(-1, 1, (1,), np.float32)  # RLlib wants spaces, and slates have no fixed size.


class LogRunner(SingleAgentEnvRunner):
    """Reads the logs where another runner would step an env. A slate counts as an env step."""

    config: "Seq2SlateConfig"

    def make_env(self) -> None:
        """Start at the first batch of the logs. There is no env to make."""
        self.seek(0)

    def get_spaces(self) -> dict[str, Any]:
        """Return placeholders for the observation and action spaces."""
        return {DEFAULT_MODULE_ID: (UNUSED_SPACE, UNUSED_SPACE)}

    def seek(self, batches_done: int) -> None:
        """Position the logs where an uninterrupted run would be after this many batches."""
        self._batches = self._batches_after(batches_done)

    def sample_share(self, count: int) -> Slates:
        """Return the next batch. The only runner is the driver's, so `count` is always the config's batch size."""
        slates = next(self._batches)
        self.metrics.log_value(NUM_ENV_STEPS_SAMPLED_LIFETIME, len(slates), reduce="lifetime_sum")
        return slates

    def _batches_after(self, batches_done: int) -> Iterator[Slates]:
        logs = Logs(self.config.logs)
        batch_size = self.config.batch_size
        batches_per_epoch = math.ceil(logs.survey().rows[TRAIN] / batch_size)
        first_epoch, to_skip = divmod(batches_done, batches_per_epoch)
        for epoch in itertools.count(first_epoch):
            batches = logs.epoch(batch_size, self.config.logs_seed, epoch)
            yield from itertools.islice(batches, to_skip, None)
            to_skip = 0


def evaluate_on_logs(algorithm: "Seq2Slate", runners: EnvRunnerGroup) -> tuple[dict[str, float], int, int]:
    """Estimate the ranker's reward on the validation rows.

    This is a `custom_evaluation_function` of RLlib's, so it returns the results, the env steps and the agent steps.
    """
    policy = SlatePolicy(algorithm.env_runner.module.ranker)
    estimates = policy.evaluate(Logs(algorithm.config.logs), HELD_OUT, most=None)
    metrics = MetricsLogger()
    metrics.log_dict(estimates, window=1)
    metrics.log_value((ENV_RUNNER_RESULTS, EPISODE_RETURN_MEAN), estimates["episode_return"], window=1)
    algorithm.metrics.aggregate([metrics.reduce()], key=EVALUATION_RESULTS)
    slates = int(estimates["episodes"])
    return estimates, slates, slates


class Seq2SlateConfig(CheckedConfig):
    """Holds the path of the logs and the keys of an experiment's `training` as attributes."""

    batch_size: int
    baseline: bool

    TRAINING = SlateTraining
    READS = (
        settings.ANY_ALGORITHM
        | settings.keys_of(TRAINING)
        | settings.names("logs logs_seed")
        | settings.model_keys("kind moments width layers heads")
    )
    TITLE = "Seq2Slate"
    REQUIRED_PARTS: ClassVar = {
        "env_runner_cls": LogRunner,
        "learner_class": SlateLearner,
        "rl_module_spec": SlateModule,
    }

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or Seq2Slate)
        self.logs = ""
        self.logs_seed = 0
        self.environment(observation_space=UNUSED_SPACE, action_space=UNUSED_SPACE)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        """Return the spec of the module that holds the ranker."""
        return RLModuleSpec(SlateModule)

    def objections(self) -> Iterator[str]:
        """Also refuse several learners, and a `baseline` that contradicts the module."""
        yield from super().objections()
        if self.num_learners > 1:
            yield "num_learners may be 1 at most."
        if self.baseline != (self.model_config.get("hidden") is not None):
            yield 'baseline would have no effect. There is a baseline unless model_config["hidden"] is None.'

    def validate(self) -> None:
        """Check the settings, and have evaluation read the logs unless the user has given a function for it."""
        super().validate()
        # This is here and not in `__init__`, so that a stored config gets it too.
        if self.custom_evaluation_function is None:
            self.evaluation(custom_evaluation_function=evaluate_on_logs)


class Seq2Slate(ArraySampling, BaseAlgorithm, Algorithm):
    """Trains on one batch of logged slates in each iteration."""

    config: Seq2SlateConfig
    _batches_done = 0

    @classmethod
    def get_default_config(cls) -> Seq2SlateConfig:
        """Return a new config for this algorithm."""
        return Seq2SlateConfig(cls)

    def set_extra_state(self, state: None, iteration: int) -> None:
        """Continue with the batch that follows `iteration`."""
        self._batches_done = iteration
        self.env_runner.seek(iteration)

    def training_step(self) -> None:
        """Read the next batch, and train on it."""
        [slates] = self.sample_batch(self.config.batch_size)
        self._batches_done += 1
        parts = slates.by_length()
        rows = np.concatenate(parts)
        self.learn_from(
            {"reward": slates.reward[rows], "log_probability": slates.log_probability[rows]},
            parts=[slates[part].padded() for part in parts],
            batch_number=self._batches_done,
        )
