"""Seq2Slate: learns to order candidates from logged slates alone."""

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    EPISODE_RETURN_MEAN,
    EVALUATION_RESULTS,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from runsleuth import objectives
from runsleuth.adjoint import clip_sample_adjoints
from runsleuth.rllib.algorithm_base import OwnAlgorithm
from runsleuth.rllib.config_base import CheckedConfig
from runsleuth.rllib.learner_base import OwnLearner
from runsleuth.rllib.sampling import ArraySampling
from runsleuth.rllib.setting_verdicts import Route
from runsleuth.slates.logs import HELD_OUT, TRAIN, Logs
from runsleuth.slates.model import Baseline, Ranker
from runsleuth.slates.policy import SlatePolicy
from runsleuth.slates.rows import Slates

BASELINE = "baseline"  # the name of its optimizer
UNUSED_SPACE = spaces.Box(-1, 1, (1,), np.float32)  # RLlib wants spaces, and slates have no fixed size


class SlateModule(TorchRLModule):
    """`model_config` is the ranker's description, and the baseline's `hidden` if there is one."""

    def setup(self) -> None:
        config: Any = self.model_config
        self.ranker = Ranker(config)
        self.baseline = None if config["hidden"] is None else Baseline(self.ranker.features, config["hidden"])

    def _forward_inference(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {Columns.ACTIONS: self.ranker.decode(batch["state"], batch["candidates"], batch["counts"], greedy=True)}

    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {Columns.ACTIONS: self.ranker.decode(batch["state"], batch["candidates"], batch["counts"], greedy=False)}

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        logits = self.ranker.logits(batch["state"], batch["candidates"], batch["counts"], batch["order"])
        return {Columns.ACTION_DIST_INPUTS: logits}


class LogRunner(SingleAgentEnvRunner):
    """Reads the logs where another runner would step an env. A slate counts as an env step."""

    config: Any

    def make_env(self) -> None:
        self.seek(0)

    def get_spaces(self) -> dict[str, Any]:
        return {DEFAULT_MODULE_ID: (UNUSED_SPACE, UNUSED_SPACE)}

    def _from(self, batch: int) -> Iterator[Slates]:
        logs, size = Logs(self.config.logs), self.config.batch_size
        first, skipped = divmod(batch, math.ceil(logs.survey().rows[TRAIN] / size))
        for epoch in count(first):
            yield from islice(logs.epoch(size, self.config.logs_seed, epoch), skipped * (epoch == first), None)

    def seek(self, batch: int) -> None:
        self._batches = self._from(batch)

    def sample_share(self, count: int) -> Slates:
        slates = next(self._batches)
        self.metrics.log_value(NUM_ENV_STEPS_SAMPLED_LIFETIME, len(slates), reduce="lifetime_sum")
        return slates


class SlateLearner(OwnLearner, TorchLearner):
    def configure_optimizers_for_module(self, module_id: Any, config: Any = None) -> None:
        self.add_optimizer(self.network.ranker, config.lr)
        if self.network.baseline is not None:
            self.add_optimizer(self.network.baseline, config.baseline_lr, optimizer_name=BASELINE)

    def _fit_baseline(self, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        if self.network.baseline is None:
            return torch.zeros_like(batch["reward"]), {}
        features = self.network.ranker.standardized(batch["state"], batch["candidates"])
        expected, optimizer = (
            self.network.baseline(features, batch["counts"]),
            self.get_optimizer(optimizer_name=BASELINE),
        )
        loss = torch.nn.functional.mse_loss(expected, batch["reward"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return expected.detach(), {"baseline_loss": loss.detach()}

    def update(  # type: ignore[override]
        self, *, training_data: Any, timesteps: dict[str, Any], number: int, **kwargs: Any
    ) -> Any:
        """`number` counts batches from 1."""
        config, batch = self.config, self.begin_arrays(training_data, timesteps)
        expected, figures = self._fit_baseline(batch)
        passes = number + 1 - (max(config.baseline_warmup_num_batches, 1) if config.baseline else 1)
        with torch.set_grad_enabled(passes > 0):
            logits = self.network.forward_train(batch)[Columns.ACTION_DIST_INPUTS]
            logits = clip_sample_adjoints(logits, self.adjoint_limit, self.adjoint_stats)  # a row is a whole slate
            chosen = objectives.order_log_probabilities(logits, batch["order"])
            logged = batch["log_probability"], batch["reward"], expected
            loss, own = objectives.ips_loss(chosen, *logged, config.clamp, config.clamp_limit)
        if passes > 0:
            loss.backward()
            if passes % config.policy_gradient_interval == 0:
                self.get_optimizer().step()
                self.get_optimizer().zero_grad()
        return self.end_arrays(figures | own, timesteps)

    def compute_loss_for_module(self, **kwargs: Any) -> Any:
        raise TypeError("this learner is given arrays, through `update`")


def evaluate_on_logs(algorithm: Any, runners: Any) -> tuple[dict[str, float], int, int]:
    """Value the ranker on the validation rows. This is a `custom_evaluation_function` of RLlib's."""
    policy = SlatePolicy(algorithm.env_runner.module.ranker)
    estimates = policy.evaluate(Logs(algorithm.config.logs), HELD_OUT, most=None)
    metrics = MetricsLogger()
    metrics.log_dict(estimates, window=1)
    metrics.log_value((ENV_RUNNER_RESULTS, EPISODE_RETURN_MEAN), estimates["episode_return"], window=1)
    algorithm.metrics.aggregate([metrics.reduce()], key=EVALUATION_RESULTS)
    slates = int(estimates["episodes"])
    return estimates, slates, slates


class Seq2SlateConfig(CheckedConfig):
    """The keys of an experiment's `training` are attributes here."""

    ROUTE = Route.SEQ2SLATE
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
        self.batch_size = 1024
        self.baseline = True
        self.baseline_lr = 1e-3
        self.baseline_warmup_num_batches = 1
        self.policy_gradient_interval = 1
        self.clamp = "none"
        self.clamp_limit = 10.0
        self.environment(observation_space=UNUSED_SPACE, action_space=UNUSED_SPACE)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(SlateModule)

    def validate(self) -> None:
        super().validate()
        if self.custom_evaluation_function is None:  # here and not in `__init__`, so that a stored config gets it too
            self.evaluation(custom_evaluation_function=evaluate_on_logs)


class Seq2Slate(ArraySampling, OwnAlgorithm, Algorithm):
    _batches = 0

    @classmethod
    def get_default_config(cls) -> Seq2SlateConfig:
        return Seq2SlateConfig(cls)

    def set_own_state(self, state: Any, iteration: int) -> None:
        self._batches = iteration
        self.env_runner.seek(iteration)

    def training_step(self) -> None:
        [slates] = self.sample_batch(self.config.batch_size)
        self._batches += 1
        self.learn_from(vars(slates), number=self._batches)
