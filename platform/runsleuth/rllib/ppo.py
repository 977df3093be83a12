"""PPO on arrays: RLlib's algorithm, with a training step that never builds an episode."""

import functools
from contextlib import nullcontext
from operator import itemgetter
from typing import Any

import numpy as np
import ray
import torch
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME

from runsleuth.errors import WorkError
from runsleuth.objectives import Moments, standardized
from runsleuth.ray_private import NoLogFolder, runner_arguments_by_value
from runsleuth.rllib.array_runner import ArrayEnvRunner, Fragment
from runsleuth.rllib.nonfinite import check_rows

SAMPLE_TAG = "sample"
MAX_EMPTY_STEPS = 5  # in a row; a lost runner is back well within these


class ExtendedPPOConfig(PPOConfig):
    """RLlib's settings, and those of an experiment's `training` that it has no place for."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class)
        self.weight_decay = 0.0
        self.log_barrier_coeff: Any = 0.0
        self.overlap_sampling = False


class StockPPO(NoLogFolder, PPO):
    """RLlib's PPO, which needs no Ray cluster when all its work is in this process."""

    config: Any

    @classmethod
    def get_default_config(cls) -> ExtendedPPOConfig:
        return ExtendedPPOConfig(cls)

    def setup(self, config: Any) -> None:
        with runner_arguments_by_value():
            super().setup(config)

    def step(self) -> Any:
        with nullcontext() if ray.is_initialized() else runner_arguments_by_value():
            return super().step()

    def training_step(self) -> None:
        super().training_step()
        check_rows(self)


def _sample(weights: Any, shares: dict[int, int], runner: ArrayEnvRunner) -> tuple[Fragment | WorkError, Any]:
    if weights is not None:
        runner.set_state({COMPONENT_RL_MODULE: weights})
    try:
        return runner.sample(num_timesteps=shares[runner.worker_index]), runner.get_metrics()
    except WorkError as error:
        return error, None  # raised here, RLlib would restart the runner and meet the same fault again


class ArrayPPO(StockPPO):
    env_runner_group: Any
    learner_group: Any
    metrics: Any
    env_runner: Any
    _empty_steps = 0
    _requested = False

    def training_step(self) -> None:
        fragments = self._sample()
        self._empty_steps = 0 if fragments else self._empty_steps + 1
        if self._empty_steps == MAX_EMPTY_STEPS:
            raise WorkError(f"no env runner returned a sample in {MAX_EMPTY_STEPS} tries. Their errors are above.")
        if not fragments:
            return
        columns = {name: _joined([part.columns[name] for part in fragments]) for name in fragments[0].columns}
        rows = len(columns[Columns.ACTIONS])
        check_rows(self)
        if rows < self.config.total_train_batch_size // self.config.minibatch_size + self.config.num_learners:
            return  # so many runners were lost that a minibatch would be empty
        columns[Columns.ADVANTAGES] = standardized(torch.tensor(columns[Columns.ADVANTAGES])).numpy()
        steps = self.metrics.peek((ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME))
        results = self.learner_group.update(
            batch=MultiAgentBatch({DEFAULT_MODULE_ID: SampleBatch(columns)}, rows),
            timesteps={NUM_ENV_STEPS_SAMPLED_LIFETIME: steps},
            moments=self._moments(fragments, columns[Columns.OBS]),
        )
        self.metrics.aggregate(results, key=LEARNER_RESULTS)
        weights = self.learner_group.get_weights()
        if not all(np.isfinite(values).all() for values in weights[DEFAULT_MODULE_ID].values()):
            raise WorkError("the update made the weights non-finite. Lower training.lr, or normalise the observations.")
        self.env_runner.set_state({COMPONENT_RL_MODULE: weights})

    def _sample(self) -> list[Fragment]:
        if not self.config.num_env_runners:
            answers = [_sample(None, {0: self.config.total_train_batch_size}, self.env_runner)]
        else:
            if not self._requested:
                self._request_samples()
            ready = self.env_runner_group.fetch_ready_async_reqs(tags=SAMPLE_TAG, timeout_seconds=None)
            answers, self._requested = [answer for _, answer in sorted(ready, key=itemgetter(0))], False
            if self.config.overlap_sampling:
                self._request_samples()
        for fragment, _ in answers:
            if isinstance(fragment, WorkError):
                raise fragment
        self.metrics.aggregate([metrics for _, metrics in answers], key=ENV_RUNNER_RESULTS)
        return [fragment for fragment, _ in answers if isinstance(fragment, Fragment)]

    def _request_samples(self) -> None:
        """The healthy runners share the batch. Weights go with the request, so no runner can miss an update."""
        workers, total = self.env_runner_group.healthy_worker_ids(), self.config.total_train_batch_size
        shares = {worker: (total + place) // len(workers) for place, worker in enumerate(workers)}
        request = functools.partial(_sample, ray.put(self.learner_group.get_weights()), shares)
        self.env_runner_group.foreach_env_runner_async(request, tag=SAMPLE_TAG)
        self._requested = True

    def _moments(self, fragments: list[Fragment], observations: np.ndarray) -> dict[str, Moments]:
        moments = {}
        if returns := [fragment.return_moments for fragment in fragments if fragment.return_moments]:
            moments["return_moments"] = functools.reduce(Moments.merged, returns)
        if self.config.model_config.get("normalize_observations"):
            moments["observation_moments"] = Moments.of(torch.tensor(observations).reshape(len(observations), -1))
        return moments


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
