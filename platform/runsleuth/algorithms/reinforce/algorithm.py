"""REINFORCE with retries, for search problems with sparse rewards.

See Williams (1992), "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning".
"""

from collections import Counter, deque
from typing import ClassVar

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from runsleuth.algorithms import settings
from runsleuth.algorithms.base import BaseAlgorithm
from runsleuth.algorithms.config import CheckedConfig
from runsleuth.algorithms.reinforce.keys import ReinforceTraining
from runsleuth.algorithms.reinforce.learner import ReinforceLearner
from runsleuth.algorithms.reinforce.runner import AttemptRunner, Attempts
from runsleuth.algorithms.sampling import ArraySampling
from runsleuth.models.base import PolicyModule
from runsleuth.runners.nonfinite import check_rows

TRACKING_KEY = "tracking"  # in a result: means over the latest `tracking_window` batches


class ReinforceConfig(CheckedConfig):
    """Holds the keys of an experiment's `training` as attributes."""

    batch_size: int
    tracking_window: int

    TRAINING = ReinforceTraining
    READS = settings.WITH_ENV | settings.POLICY_MODULE | settings.keys_of(TRAINING) | settings.model_keys("critic")
    TITLE = "REINFORCE"
    REQUIRED_PARTS: ClassVar = {
        "env_runner_cls": AttemptRunner,
        "learner_class": ReinforceLearner,
        "rl_module_spec": PolicyModule,
    }

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or Reinforce)

    def update_rows(self) -> None:
        """Return None, since `batch_size` counts problems and not steps."""


class Reinforce(ArraySampling, BaseAlgorithm, Algorithm):
    """Attempts a batch of problems in each iteration, and trains on all the attempts, failed ones too."""

    config: ReinforceConfig

    @classmethod
    def get_default_config(cls) -> ReinforceConfig:
        """Return a new config for this algorithm."""
        return ReinforceConfig(cls)

    def setup(self, config: AlgorithmConfig) -> None:  # type: ignore[override]
        """Build the algorithm, with an empty tracking window."""
        super().setup(config)
        self._recent_counts: deque[Counter[str]] = deque(maxlen=self.config.tracking_window)

    def extra_state(self) -> list[dict[str, int]]:
        """Return the counts of each batch in the tracking window."""
        return [dict(counts) for counts in self._recent_counts]

    def set_extra_state(self, state: list[dict[str, int]] | None, iteration: int) -> None:
        """Refill the tracking window. RLlib's older checkpoints have none."""
        self._recent_counts.clear()
        self._recent_counts.extend(Counter(counts) for counts in state or [])

    def training_step(self) -> None:
        """Attempt a batch of problems, and train on the attempts."""
        shares: list[Attempts] = self.sample_batch(self.config.batch_size)
        self._track(shares)
        check_rows(self.metrics, self.config.env)
        self.learn_from(*(share.columns for share in shares))

    def _track(self, shares: list[Attempts]) -> None:
        """Add a batch to the tracking window, and log the window's means."""
        self._recent_counts.append(sum((share.counts for share in shares), Counter()))
        window: Counter[str] = Counter()
        for counts in self._recent_counts:
            window.update(counts)
        means = {
            "success_rate": window["solved"] / window["problems"],
            "episode_length": window["steps"] / window["attempts"],
            "distinct_actions": window["distinct"] / window["attempts"],
        }
        self.metrics.log_dict(means, key=TRACKING_KEY, window=1)
