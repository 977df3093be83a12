"""PPO comes in two forms: one on RLlib's stock runner and learner, and a faster one that never builds an episode.

See Schulman et al. (2017), "Proximal Policy Optimization Algorithms".
"""

import functools
import logging
from typing import ClassVar

from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.utils.typing import LearningRateOrSchedule

from runsleuth.nn.objectives import Moments
from runsleuth.rllib.algorithm_base import OwnAlgorithm
from runsleuth.rllib.array_runner import ArrayEnvRunner, Fragment
from runsleuth.rllib.callback_state import announce_phase
from runsleuth.rllib.config_base import CheckedConfig
from runsleuth.rllib.learners import ArrayPPOLearner, ClippedPPOLearner
from runsleuth.rllib.module_base import PolicyModule
from runsleuth.rllib.nonfinite import check_rows
from runsleuth.rllib.sampling import ArraySampling
from runsleuth.rllib.setting_checks import objections
from runsleuth.rllib.setting_verdicts import Route
from runsleuth.rllib.stock_runner import StockEnvRunner

logger = logging.getLogger(__name__)


class ExtendedPPOConfig(CheckedConfig, PPOConfig):
    """Holds RLlib's PPO settings, and the keys of an experiment's `training` that RLlib has no place for."""

    ROUTE = Route.STOCK_PPO
    TITLE = "PPO"

    # These are class defaults too, since a config that the first release stored has none of them.
    adam_epsilon = 1e-8
    target_kl: float | None = None
    vf_clip_range: LearningRateOrSchedule | None = None
    standardize_advantages = "batch"

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or StockPPO)
        self.training(use_kl_loss=False, kl_coeff=0.0)
        self.weight_decay = 0.0
        self.log_barrier_coeff: LearningRateOrSchedule = 0.0
        self.overlap_sampling = False
        for name in ("adam_epsilon", "target_kl", "vf_clip_range", "standardize_advantages"):
            setattr(self, name, getattr(ExtendedPPOConfig, name))  # RLlib finds settings among the instance's own.


class ArrayPPOConfig(ExtendedPPOConfig):
    """Holds the same settings, and refuses those that the array path does not read."""

    ROUTE = Route.ARRAY_PPO
    TITLE = "PPO on the array path"
    REQUIRED_PARTS: ClassVar = {
        "env_runner_cls": ArrayEnvRunner,
        "learner_class": ArrayPPOLearner,
        "rl_module_spec": PolicyModule,
    }

    # The first release had some spaces on the stock path. Programs for those may use any setting that works there.
    may_take_stock_path = False

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or ArrayPPO)
        self.may_take_stock_path = False

    @property
    def route(self) -> Route:
        """Return the array path, unless `validate` has moved the config off it."""
        has_moved = self.may_take_stock_path and not issubclass(self.learner_class, ArrayPPOLearner)
        return Route.STOCK_PPO if has_moved else Route.ARRAY_PPO

    def validate(self) -> None:
        """Refuse what the array path cannot honour, or where that is allowed, move to the stock path for it."""
        if self.may_take_stock_path and not self.in_evaluation and self.env_runner_cls is ArrayEnvRunner:
            reasons = objections(self, self.ROUTE, self.REQUIRED_PARTS)
            if reasons:
                logger.warning(f"This config takes RLlib's stock path, since on the array path {reasons[0]}")
                self._take_stock_path()
        super().validate()

    def _take_stock_path(self) -> None:
        stock = ExtendedPPOConfig()
        self.merge_env_runner_states = stock.merge_env_runner_states
        self.broadcast_env_runner_states = stock.broadcast_env_runner_states
        self.env_runners(env_runner_cls=StockEnvRunner)
        if self.learner_class is ArrayPPOLearner:
            self.learners(learner_class=ClippedPPOLearner)


class StockPPO(OwnAlgorithm, PPO):
    """Runs RLlib's PPO, and needs no Ray cluster when all its work is in this process."""

    @classmethod
    def get_default_config(cls) -> ExtendedPPOConfig:
        """Return a new config for this algorithm."""
        return ExtendedPPOConfig(cls)

    def training_step(self) -> None:
        """Wait until some runner is healthy, and then sample and train as RLlib does."""
        while self.config.num_env_runners and not self.env_runner_group.num_healthy_remote_workers():
            self.check_for_runners()
            if self.restore_env_runners(self.env_runner_group):
                announce_phase(self)
        super().training_step()
        check_rows(self.metrics, self.config.env)
        self.check_for_runners()


class ArrayPPO(ArraySampling, StockPPO):
    """Runs PPO with runners that return arrays, whose advantages are already worked out."""

    config: ExtendedPPOConfig  # type: ignore[assignment]

    @classmethod
    def get_default_config(cls) -> ArrayPPOConfig:
        """Return a new config for this algorithm."""
        return ArrayPPOConfig(cls)

    @property
    def overlaps_sampling(self) -> bool:
        """Say whether the config asks for the next batch to be sampled during the update."""
        return self.config.overlap_sampling

    def training_step(self) -> None:
        """Sample a batch, and train on it."""
        if self.config.route is Route.STOCK_PPO:
            super().training_step()
            return
        fragments: list[Fragment] = self.sample_batch(self.config.total_train_batch_size)
        check_rows(self.metrics, self.config.env)
        of_returns = [fragment.return_moments for fragment in fragments if fragment.return_moments]
        moments = {"return_moments": functools.reduce(Moments.merged, of_returns)} if of_returns else {}
        self.learn_from(*(fragment.columns for fragment in fragments), moments=moments)
