"""Behaviour cloning, which fits a policy to logged actions by supervised learning."""

from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Space
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from runsleuth.algorithms import settings
from runsleuth.algorithms.base import BaseAlgorithm
from runsleuth.algorithms.bc.keys import CloningTraining
from runsleuth.algorithms.bc.learner import CloningLearner
from runsleuth.algorithms.bc.logs import forget_logs, unpack_logs
from runsleuth.algorithms.config import CheckedConfig
from runsleuth.algorithms.sampling import ArraySampling
from runsleuth.models.base import PolicyModule
from runsleuth.runners.base import runner_options


class CloningConfig(CheckedConfig):
    """Holds the path of the logs, the env's interface, and the keys of an experiment's `training` as attributes."""

    batch_size: int
    updates_per_iteration: int
    held_out: float

    TRAINING = CloningTraining
    READS = (
        settings.WITH_ENV - {"num_env_runners", "gamma"}
        | settings.POLICY_MODULE
        | settings.keys_of(TRAINING)
        | settings.names("logs logs_seed interface logged_space")
        | settings.model_keys("critic normalize_observations")
    )
    TITLE = "behaviour cloning"
    REQUIRED_PARTS: ClassVar = {"learner_class": CloningLearner, "rl_module_spec": PolicyModule}

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or Cloning)
        self.logs = ""
        self.logs_seed = 0
        self.logged_space: Space[Any] | None = None  # the env's own observation space
        self.interface: dict[str, Any] = {}


class Cloning(ArraySampling, BaseAlgorithm, Algorithm):
    """Draws each batch uniformly from all the training rows, however the logs are ordered. A row is an env step."""

    config: CloningConfig

    @classmethod
    def get_default_config(cls) -> CloningConfig:
        """Return a new config for this algorithm."""
        return CloningConfig(cls)

    def setup(self, config: AlgorithmConfig) -> None:  # type: ignore[override]
        """Build the learners, and unpack the logs. The runner's env has served once RLlib knows its spaces."""
        super().setup(config)
        self.env_runner.stop()
        interface = self.config.interface
        interface = interface | {"action": runner_options(self.config)["actions"] or interface["action"]}
        self._logs = unpack_logs(self.config.logs, interface, self.config.logged_space, self.config.held_out)
        forget_logs()

    def opening_note(self) -> str:
        """Say what was read of the logs."""
        return self._logs.note

    def training_step(self) -> None:
        """Draw the iteration's rows, and train on them. A resumed run draws the rows that an unbroken one would."""
        count = self.config.batch_size * self.config.updates_per_iteration * max(self.config.num_learners, 1)
        rng = np.random.default_rng([self.config.logs_seed, self.env_steps])
        counted = MetricsLogger()
        counted.log_value(NUM_ENV_STEPS_SAMPLED_LIFETIME, count, reduce="lifetime_sum")
        self.metrics.aggregate([counted.reduce()], key=ENV_RUNNER_RESULTS)
        rows, held_out, _ = self._logs
        self.learn_from(rows.read(rng.integers(rows.count, size=count)), held_out=held_out)

    def cleanup(self) -> None:
        """Also delete the unpacked logs."""
        vars(self).pop("_logs", None)
        super().cleanup()
