"""What all our env runners share: their seeds and env indices, and replacing envs that hang."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, TypedDict, TypeVar

import numpy as np
import ray
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from runsleuth import watchdog
from runsleuth.agents.hangs import EnvHungError, close_broken, watching_env
from runsleuth.agents.spaces import Description
from runsleuth.agents.vector import VectorEnv
from runsleuth.ray_private import adopt_env

Sample = TypeVar("Sample")
HANGS_IN_A_ROW = 3  # with no sample between them, after which the env is given up


class RunnerOptions(TypedDict):
    """A config's `runner_options`. They are plain data, since RLlib stores them in its checkpoints."""

    hang_seconds: float
    first_env_index: int  # above 0 in a sweep, where each trial has a range of its own
    training_envs: int  # how many indices training takes, which the config of RLlib's evaluation runners cannot tell
    actions: Description | None  # as the run's weights scale them


DEFAULT_OPTIONS = RunnerOptions(hang_seconds=300.0, first_env_index=0, training_envs=0, actions=None)


def runner_options(config: Any) -> RunnerOptions:
    """Return a config's options. One that was restored from a checkpoint of format 1 has none."""
    options: RunnerOptions = getattr(config, "runner_options", None) or DEFAULT_OPTIONS.copy()
    return options


def training_env_count(runners: int, envs_per_runner: int) -> int:
    """Count the env indices that training may use: the remote runners' and then the driver's. Evaluation's follow."""
    return (runners + 1) * envs_per_runner


def _is_restarted() -> bool:
    if not (ray.is_initialized() and ray.get_runtime_context().get_actor_id()):
        return False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This API is deprecated")  # of a call that Ray itself makes in there
        return bool(ray.get_runtime_context().was_current_actor_reconstructed)


def runner_seed(seed: int | None, worker: int, stream: int) -> int | None:
    """Derive a seed. RLlib's `seed + worker` would give env 1 of runner 1 the very episodes of env 0 of runner 2."""
    if seed is None or (worker and _is_restarted()):  # A restarted runner would replay its first life.
        return None
    return int(np.random.SeedSequence([seed, worker, stream]).generate_state(1)[0] >> 1)


def _restart_process(reason: BaseException) -> NoReturn:
    print(f"{reason}. It cannot be interrupted, so its runner is restarted.", file=sys.stderr, flush=True)
    watchdog.exit_with_children(1)


class AdaptedRunner(SingleAgentEnvRunner):
    """Keeps the module and the state of RLlib's runner. Its envs come from `make_envs`, with the network's spaces."""

    config: Any
    env: Any
    _lives = 0  # how many times it has made its envs
    _open = False

    def make_envs(self) -> VectorEnv:
        raise NotImplementedError

    def env_indices(self) -> range:
        """Return the numbers of its envs, which no other runner of the run or sweep has."""
        worker = self.worker_index or 0
        options = runner_options(self.config)
        first = options["first_env_index"]
        count = self.config.num_envs_per_env_runner
        if self.config.in_evaluation:
            first += options["training_envs"] + worker * count
        else:
            first += (worker - 1 if worker else self.config.num_env_runners) * count
        return range(first, first + count)

    def seed_for(self, stream: int) -> int | None:
        """Return the seed of one of three random streams. Envs that replace others get new ones."""
        return runner_seed(self.config.seed, self.worker_index or 0, stream + 3 * (self._lives - 1))

    def make_env(self) -> None:
        self.stop()
        self._lives += 1
        envs = self.make_envs()
        self._open = True
        adopt_env(self, envs, self.seed_for(stream=2 if self.config.in_evaluation else 1))

    def has_open_envs(self) -> bool:
        return self._open

    def stop(self) -> None:
        """Close the envs. `make_env` opens new ones."""
        if self._open:
            self._open = False
            try:
                self.env.close()
            finally:
                self.env.unwrapped.closed = True  # Otherwise a failed close is tried again by the garbage collector.

    def watched(self, sample: Callable[[], Sample]) -> Sample:
        """Return `sample()`. Whenever an env hangs in it, replace all the envs and begin the sample again."""
        limit = runner_options(self.config)["hang_seconds"]
        if self.worker_index:
            watchdog.exit_when_frozen_for(limit + watchdog.LAST_RESORT_SECONDS)
        hangs = 0
        while True:
            try:
                with watching_env(self.config.env, limit, _restart_process if self.worker_index else None):
                    if not self._open:
                        self.make_env()
                    return sample()
            except EnvHungError as hang:
                close_broken(self.config.env, self.stop)
                hangs += 1
                if hangs == HANGS_IN_A_ROW:
                    raise EnvHungError(f"{hang}. It has hung {hangs} times with no sample in between") from hang
                print(f"{hang}. The runner's envs are replaced.", file=sys.stderr, flush=True)
