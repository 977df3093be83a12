"""The base of all our algorithms. It keeps evaluation apart from training, and adds state to RLlib's checkpoints."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.tune import Trainable
from ray.tune.result import TRAINING_ITERATION

from runsleuth.algorithms.fault_tolerance import FaultTolerantAlgorithm, starting_no_cluster
from runsleuth.envs.random_state import keeping_random_state

Answer = TypeVar("Answer")
EXTRA_STATE_KEY = "own_state"  # in RLlib's checkpoints, so the value must not change


class BaseAlgorithm(FaultTolerantAlgorithm):
    """Adds what all our algorithms share. List it before the RLlib algorithm that it extends."""

    eval_env_runner_group: EnvRunnerGroup | None

    def extra_state(self) -> object:
        """Return, as JSON values, any state that a checkpoint needs besides the weights, optimizers and counters."""
        return None

    def set_extra_state(self, state: Any, iteration: int) -> None:
        """Restore what `extra_state` returned after `iteration` iterations. An older checkpoint gives None."""

    def save_experience(self, folder: Path, warn: Callable[[str], None]) -> None:
        """Save any replay data to `folder`, or tell `warn` why that failed."""

    def load_experience(self, folder: Path, warn: Callable[[str], None], state: Any) -> None:
        """Load what `save_experience` saved, and `warn` of anything lost. `state` is the checkpoint's `extra_state`."""

    def opening_note(self) -> str | None:
        """Return a line for the start of the run, such as what was read."""
        return None

    def closing_warning(self) -> str | None:
        """Return a warning for the end of the run if something expected never happened, such as a first update."""
        return None

    def ask_learners(self, question: Callable[..., Answer]) -> list[Answer]:
        """Call a function with each learner, and return the results. A remote error is raised, not returned as one."""
        answers = []
        for reply in self.learner_group.foreach_learner(question):
            if not reply.ok:
                raise reply.get()
            answers.append(reply.get())
        return answers

    def evaluate(self, parallel_train_future: ThreadPoolExecutor | None = None) -> dict[str, Any]:
        """Evaluate on runners that do no training.

        Without evaluation runners, RLlib would use the driver's training runner. That one may have no env or may not
        produce episodes, and its steps would count as training.
        """
        with ExitStack() as stack:
            stack.enter_context(starting_no_cluster())
            # Parallel training draws from the same random streams, so in that case they must not be restored.
            if self.config.env and parallel_train_future is None:
                stack.enter_context(keeping_random_state(self.config.env))
            if self.eval_env_runner_group is None:
                self.eval_env_runner_group = EnvRunnerGroup(config=self.evaluation_config)
            return super().evaluate(parallel_train_future)

    @cached_property
    def _config_as_dict(self) -> dict[str, Any]:
        return self.config.to_dict()

    def get_auto_filled_metrics(self, *args: Any, **options: Any) -> dict[str, Any]:
        """Return what Tune adds to each result. RLlib would make a deep copy of the frozen config for every one."""
        return Trainable.get_auto_filled_metrics(self, *args, **options) | {"config": dict(self._config_as_dict)}

    def get_state(self, *args: Any, **options: Any) -> dict[str, Any]:
        """Return RLlib's state of the algorithm, with `extra_state` in it."""
        return {**super().get_state(*args, **options), EXTRA_STATE_KEY: self.extra_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore a state that `get_state` returned."""
        with starting_no_cluster():
            super().set_state(state)
        if TRAINING_ITERATION in state:
            self.set_extra_state(state.get(EXTRA_STATE_KEY), state[TRAINING_ITERATION])

    def restore_from_path(self, *args: Any, **options: Any) -> None:
        """Restore one of RLlib's checkpoints, without starting a Ray cluster."""
        with starting_no_cluster():
            super().restore_from_path(*args, **options)
