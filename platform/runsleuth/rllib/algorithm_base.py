"""What all our algorithms share under RLlib's own API: evaluation, and checkpoints."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import ray
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.tune.result import TRAINING_ITERATION

from runsleuth.agents.random_state import keeping_random_state
from runsleuth.ray_private import runner_arguments_by_value
from runsleuth.rllib.sampling import Resilient

OWN_STATE_KEY = "own_state"


def _starting_no_cluster() -> AbstractContextManager[None]:
    return nullcontext() if ray.is_initialized() else runner_arguments_by_value()


class OwnAlgorithm(Resilient):
    """List it before the RLlib algorithm that it extends."""

    eval_env_runner_group: Any

    def evaluate(self, parallel_train_future: Any = None) -> Any:
        """Evaluate on runners of the evaluation's own.

        Where none were asked for, RLlib would borrow the driver's training runner. That one may have no env or no
        episodes, and what it played would count as training.
        """
        # Training that runs beside the evaluation draws from the same streams, which must then be left alone.
        keeps_streams = self.config.env and parallel_train_future is None
        streams = keeping_random_state(self.config.env) if keeps_streams else nullcontext()
        with _starting_no_cluster(), streams:
            if self.eval_env_runner_group is None:
                self.eval_env_runner_group = EnvRunnerGroup(config=self.evaluation_config)
            return super().evaluate(parallel_train_future)

    def get_state(self, *args: Any, **options: Any) -> dict[str, Any]:
        return {**super().get_state(*args, **options), OWN_STATE_KEY: self.own_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        with _starting_no_cluster():
            super().set_state(state)
        if TRAINING_ITERATION in state:
            self.set_own_state(state.get(OWN_STATE_KEY), state[TRAINING_ITERATION])

    def restore_from_path(self, *args: Any, **options: Any) -> None:
        with _starting_no_cluster():
            super().restore_from_path(*args, **options)
