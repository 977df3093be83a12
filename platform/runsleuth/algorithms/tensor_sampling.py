"""Runs the iterations of an algorithm whose learners step a tensor env themselves."""

from functools import partial
from operator import methodcaller
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME

from runsleuth.algorithms.base import BaseAlgorithm
from runsleuth.algorithms.sampling import ArraySampling, answers_of
from runsleuth.callbacks.phases import Phase
from runsleuth.callbacks.state import driver_state, enter_phase, runner_state
from runsleuth.envs.hangs import try_to_close
from runsleuth.errors import InputError, WorkError
from runsleuth.learners.tensor_env import TensorEnvLearner
from runsleuth.runners.nonfinite import check_rows


def _sample(phase: Phase | None, learner: TensorEnvLearner) -> dict[str, Any] | InputError | WorkError:
    """Sample in a learner's process, and return its runner's metrics. An error is returned, to reach the user whole."""
    try:
        runner = learner.env_runner
        if phase is not None and runner_state(runner).phase != phase:
            enter_phase(runner, phase)
        runner.watched(learner.sample)
        return runner.get_metrics()
    except (InputError, WorkError) as error:
        return error


class TensorSampling(ArraySampling, BaseAlgorithm):
    """Needs a `TensorEnvLearner` and a `TensorEnvRunner`. Only totals, metrics and weights reach the driver."""

    def setup(self, config: AlgorithmConfig) -> None:  # type: ignore[override]
        """Build the learners. The driver's env has served once RLlib knows its spaces."""
        if config.num_env_runners:
            raise InputError("num_env_runners must be 0, since each learner steps its own env. Use num_learners.")
        super().setup(config)
        self.env_runner.stop()

    def training_step(self) -> None:
        """Have every learner sample, and then train. Give the new weights to the driver's runner."""
        self.sample_and_learn()
        self._sync_weights()

    def sample_and_learn(self) -> None:
        """Have every learner sample, and then train."""
        replies = self.ask_learners(partial(_sample, driver_state(self).phase))
        self.metrics.aggregate(answers_of(replies), key=ENV_RUNNER_RESULTS)
        check_rows(self.metrics, self.config.env)
        with self.learner_group.updating():
            results = self.ask_learners(methodcaller("learn", {NUM_ENV_STEPS_SAMPLED_LIFETIME: self.env_steps}))
        self.metrics.aggregate(results, key=LEARNER_RESULTS)

    def _close_envs_within(self, seconds: float) -> None:
        try_to_close(self.config.env, partial(self.ask_learners, methodcaller("close_envs")), seconds)
