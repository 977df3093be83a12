"""PPO on arrays: RLlib's algorithm, with a training step that never builds an episode."""

import functools
from typing import Any, ClassVar

import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.core.columns import Columns

from runsleuth.objectives import Moments, standardized
from runsleuth.rllib.algorithm_base import OwnAlgorithm
from runsleuth.rllib.array_runner import ArrayEnvRunner, Fragment
from runsleuth.rllib.callbacks import announce_phase
from runsleuth.rllib.config_base import CheckedConfig
from runsleuth.rllib.learners import ArrayPPOLearner
from runsleuth.rllib.module import ActorCritic
from runsleuth.rllib.nonfinite import check_rows
from runsleuth.rllib.sampling import ArraySampling
from runsleuth.rllib.setting_verdicts import Route


class ExtendedPPOConfig(CheckedConfig, PPOConfig):
    """RLlib's settings, and those of an experiment's `training` that it has no place for."""

    ROUTE = Route.STOCK_PPO
    TITLE = "PPO"

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or StockPPO)
        self.training(use_kl_loss=False, kl_coeff=0.0)
        self.weight_decay = 0.0
        self.log_barrier_coeff: Any = 0.0
        self.overlap_sampling = False


class ArrayPPOConfig(ExtendedPPOConfig):
    """The same settings, of which the array path reads fewer."""

    ROUTE = Route.ARRAY_PPO
    TITLE = "PPO on the array path"
    REQUIRED_PARTS: ClassVar = {
        "env_runner_cls": ArrayEnvRunner,
        "learner_class": ArrayPPOLearner,
        "rl_module_spec": ActorCritic,
    }

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or ArrayPPO)


class StockPPO(OwnAlgorithm, PPO):
    """RLlib's PPO, which needs no Ray cluster when all its work is in this process."""

    @classmethod
    def get_default_config(cls) -> ExtendedPPOConfig:
        return ExtendedPPOConfig(cls)

    def training_step(self) -> None:
        while self.config.num_env_runners and not self.env_runner_group.num_healthy_remote_workers():
            self.check_for_runners()
            if self.restore_env_runners(self.env_runner_group):
                announce_phase(self)
        super().training_step()
        check_rows(self)
        self.check_for_runners()


class ArrayPPO(ArraySampling, StockPPO):
    """PPO whose runners return arrays, with their advantages already worked out."""

    @classmethod
    def get_default_config(cls) -> ArrayPPOConfig:
        return ArrayPPOConfig(cls)

    def training_step(self) -> None:
        fragments: list[Fragment] = self.sample_batch(self.config.total_train_batch_size)
        columns = {name: _joined([part.columns[name] for part in fragments]) for name in fragments[0].columns}
        rows = len(columns[Columns.ACTIONS])
        check_rows(self)
        if rows < self.config.total_train_batch_size // self.config.minibatch_size + self.config.num_learners:
            return  # so many runners were lost that a minibatch would be empty
        columns[Columns.ADVANTAGES] = standardized(torch.tensor(columns[Columns.ADVANTAGES])).numpy()
        self.learn_from(columns, moments=self._moments(fragments, columns[Columns.OBS]))

    def _moments(self, fragments: list[Fragment], observations: np.ndarray) -> dict[str, Moments]:
        moments = {}
        if returns := [fragment.return_moments for fragment in fragments if fragment.return_moments]:
            moments["return_moments"] = functools.reduce(Moments.merged, returns)
        if self.env_runner.module.observation_moments is not None:
            moments["observation_moments"] = Moments.of(torch.tensor(observations).reshape(len(observations), -1))
        return moments


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
