"""Behaviour cloning, which fits a policy to logged actions by supervised learning."""

from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Box, Space
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from runsleuth.algorithms import settings
from runsleuth.algorithms.base import BaseAlgorithm
from runsleuth.algorithms.bc.columns import RowDecoder
from runsleuth.algorithms.bc.keys import CloningTraining
from runsleuth.algorithms.bc.learner import CloningLearner
from runsleuth.algorithms.bc.logs import HeldOutEpisodes, RecordFile, read_steps
from runsleuth.algorithms.config import CheckedConfig
from runsleuth.algorithms.sampling import ArraySampling
from runsleuth.models.base import PolicyModule
from runsleuth.runners.base import runner_options
from runsleuth.slates.parquet import HELD_OUT, TRAIN

HELD_OUT_ROWS = 2048  # the most that are scored after each iteration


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
        self._note = self._unpack_logs()

    def _unpack_logs(self) -> str:
        """Keep the training rows and some held-out ones, and return a line on what was read."""
        interface = self.config.interface
        decoder = RowDecoder(interface | {"action": runner_options(self.config)["actions"] or interface["action"]})
        self._rows, held_out = RecordFile(decoder.dtype), RecordFile(decoder.dtype)
        episodes, space = HeldOutEpisodes(self.config.held_out), self.config.logged_space
        rows, outside = 0, None
        for records, splits in read_steps(self.config.logs, decoder, episodes):
            if outside is None and isinstance(space, Box):
                seen = records["obs"].reshape(len(records), -1)
                is_outside = (seen != seen.clip(space.low.ravel(), space.high.ravel()).astype(seen.dtype)).any(axis=1)
                outside = rows + is_outside.argmax() if is_outside.any() else None
            rows += len(records)
            self._rows.append(records[splits == TRAIN])
            held_out.append(records[splits == HELD_OUT])
        evenly = np.linspace(0, held_out.count - 1, min(held_out.count, HELD_OUT_ROWS)).astype(int)
        self._held_out = held_out.read(evenly) if held_out.count else None
        held_out.close()

        used = ", ".join(f'"{name}"' for name in decoder.columns_used)
        note = f"The logs have {rows:,} rows of {used:.200}: "
        note += f"{self._rows.count:,} train, and {held_out.count:,} are held out."
        if episodes.share and not held_out.count:
            cause = f"only {len(episodes.numbers)} episodes" if episodes.numbers else f'no "{HELD_OUT}" in their split'
            note += f" They have {cause}, so the results have no held_out_loss."
        if outside is not None:
            note += f" Row {outside} is the first outside the env's observation space. Are the logs in its units?"
        return note

    def opening_note(self) -> str:
        """Say what was read of the logs."""
        return self._note

    def training_step(self) -> None:
        """Draw the iteration's rows, and train on them. A resumed run draws the rows that an unbroken one would."""
        count = self.config.batch_size * self.config.updates_per_iteration * max(self.config.num_learners, 1)
        rng = np.random.default_rng([self.config.logs_seed, self.env_steps])
        counted = MetricsLogger()
        counted.log_value(NUM_ENV_STEPS_SAMPLED_LIFETIME, count, reduce="lifetime_sum")
        self.metrics.aggregate([counted.reduce()], key=ENV_RUNNER_RESULTS)
        self.learn_from(self._rows.read(rng.integers(self._rows.count, size=count)), held_out=self._held_out)

    def cleanup(self) -> None:
        """Also delete the unpacked logs."""
        self._rows.close()
        super().cleanup()
