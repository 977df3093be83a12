"""REINFORCE with retries, for search problems whose result is sparse."""

from collections import Counter, deque
from typing import Any, ClassVar

import numpy as np
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from runsleuth import objectives
from runsleuth.adjoint import clip_adjoint
from runsleuth.rllib.algorithm_base import OwnAlgorithm
from runsleuth.rllib.attempt_runner import RETURNS, AttemptRunner, Attempts
from runsleuth.rllib.config_base import CheckedConfig
from runsleuth.rllib.learner_base import OwnLearner
from runsleuth.rllib.learners import module_inputs
from runsleuth.rllib.module import ActorCritic
from runsleuth.rllib.nonfinite import check_rows
from runsleuth.rllib.sampling import ArraySampling
from runsleuth.rllib.setting_verdicts import Route

TRACKING_KEY = "tracking"


class ReinforceLearner(OwnLearner, TorchLearner):
    def update(self, *, training_data: Any, timesteps: dict[str, Any], **kwargs: Any) -> Any:  # type: ignore[override]
        batch, optimizer = self.begin_arrays(training_data, timesteps), self.get_optimizer()
        inputs = self.module[DEFAULT_MODULE_ID].forward_train(module_inputs(batch))[Columns.ACTION_DIST_INPUTS]
        inputs = clip_adjoint(inputs, self.adjoint_limit, self.adjoint_stats)  # the loss is a sum: no scaling
        log_probabilities, entropy = objectives.action_terms(inputs, batch[Columns.ACTIONS])
        loss = objectives.reinforce_loss(log_probabilities, batch[RETURNS])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return self.end_arrays({"policy_loss": loss.detach(), "entropy": entropy.detach().mean()}, timesteps)

    def compute_loss_for_module(self, **kwargs: Any) -> Any:
        raise TypeError("this learner is given arrays, through `update`")


class ReinforceConfig(CheckedConfig):
    """The keys of an experiment's `training` are attributes here."""

    ROUTE = Route.REINFORCE
    TITLE = "REINFORCE"
    REQUIRED_PARTS: ClassVar = {
        "env_runner_cls": AttemptRunner,
        "learner_class": ReinforceLearner,
        "rl_module_spec": ActorCritic,
    }

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or Reinforce)
        self.batch_size = 32
        self.restart_count = 1
        self.tracking_window = 250
        self.terminal_reward = False

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(ActorCritic)


class Reinforce(ArraySampling, OwnAlgorithm, Algorithm):
    @classmethod
    def get_default_config(cls) -> ReinforceConfig:
        return ReinforceConfig(cls)

    def setup(self, config: Any) -> None:
        super().setup(config)
        self._recent: deque[Counter[str]] = deque(maxlen=self.config.tracking_window)

    def own_state(self) -> Any:
        return [dict(counts) for counts in self._recent]

    def set_own_state(self, state: Any, iteration: int) -> None:
        self._recent.clear()
        self._recent.extend(map(Counter, state or []))  # RLlib's older checkpoints have none

    def training_step(self) -> None:
        shares: list[Attempts] = self.sample_batch(self.config.batch_size)
        self._track(sum((share.counts for share in shares), Counter()))
        check_rows(self)
        rounds = [own for share in shares for own in share.columns]
        columns = {name: np.concatenate([own[name] for own in rounds]) for name in rounds[0]}
        if len(columns[RETURNS]) >= max(self.config.num_learners, 1) ** 2:  # or a learner's shard might be empty
            columns[RETURNS] = objectives.standardized(torch.from_numpy(columns[RETURNS])).numpy()
            self.learn_from(columns)

    def _track(self, counts: Counter[str]) -> None:
        self._recent.append(counts)
        names = ("problems", "solved", "attempts", "steps", "distinct")
        problems, solved, attempts, steps, distinct = (sum(own[name] for own in self._recent) for name in names)
        means = {
            "success_rate": solved / problems,
            "episode_length": steps / attempts,
            "distinct_actions": distinct / attempts,
        }
        self.metrics.log_dict(means, key=TRACKING_KEY, window=1)
