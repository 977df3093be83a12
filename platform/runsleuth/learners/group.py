"""Our learner group, which sets an update's threads, protects it from interruption, and caches the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.learner_group import LearnerGroup

from runsleuth.envs.watchdog import uninterrupted
from runsleuth.learners.threads import useful_threads
from runsleuth.threads import SPIN, at_most_threads


class CachingLearnerGroup(LearnerGroup):
    """Clears the `known_weights` cache whenever a call may change the learners' weights."""

    known_weights: dict[str, Any] | None = None  # for the algorithm to set, once it has fetched them

    def __init__(self, *, update_rows: int | None, **options: Any) -> None:
        """`update_rows` is the number of rows in one optimizer step, if that is fixed."""
        self._spin = SPIN  # At exit, RLlib calls `shutdown` after this module's names are gone.
        self._spin.shorten(torch.get_num_threads())
        super().__init__(**options)
        self._threads = None  # A remote learner has the threads that Ray gives it.
        if self.is_local:
            [reply] = self.foreach_learner(lambda learner: learner.module[DEFAULT_MODULE_ID])
            self._threads = useful_threads(reply.get(), update_rows)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Wrap an update, and give it its threads. No deadline or hang guard may interrupt an optimizer's step."""
        self.known_weights = None
        sampling_threads = 1 if self.config.num_env_runners else torch.get_num_threads()
        with (
            uninterrupted(),
            at_most_threads(self._threads),
            self._spin.adapting(max(sampling_threads, torch.get_num_threads())),
        ):
            yield

    def update(self, *, async_update: bool = False, **options: Any) -> Any:
        """Update the learners, and wait for them even if APPO asks not to.

        RLlib drops a batch for each learner that is behind. One that did get its share would then wait for the others'
        gradients, and a checkpoint for that learner.
        """
        with self.updating():
            return super().update(**options)

    def shutdown(self) -> None:
        """End the learners."""
        self._spin.release()
        super().shutdown()

    def set_state(self, state: dict[str, Any]) -> None:
        """Give the learners a state, as `set_weights` does too."""
        self.known_weights = None
        super().set_state(state)

    def restore_from_path(self, *arguments: Any, **options: Any) -> None:
        """Restore the learners from one of RLlib's checkpoints."""
        self.known_weights = None
        super().restore_from_path(*arguments, **options)

    def foreach_learner(self, *arguments: Any, **options: Any) -> Any:
        """Call a function with each learner, which it may change."""
        self.known_weights = None
        return super().foreach_learner(*arguments, **options)
