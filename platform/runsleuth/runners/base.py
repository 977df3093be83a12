"""The base of our env runners. It seeds and numbers their envs, and replaces envs that hang."""

import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, NotRequired, Protocol, TypedDict, TypeVar

import numpy as np
import ray
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils import metrics as metric_names

from runsleuth.callbacks.state import send_totals
from runsleuth.callbacks.totals import EpisodeTotals
from runsleuth.cluster.ray_private import adopt_env, local_cpus
from runsleuth.envs import watchdog
from runsleuth.envs.copies import EnvFactory
from runsleuth.envs.hangs import EnvCrashedError, EnvHungError, try_to_close, watching_env
from runsleuth.envs.numpy_views import NumpyView
from runsleuth.envs.parts import NamedPart
from runsleuth.envs.policy_groups import Patterns
from runsleuth.envs.resolver import Env, is_vector_only
from runsleuth.envs.rewards import RewardKeys, weighted_vector
from runsleuth.envs.spaces import Description
from runsleuth.envs.subprocess_vector import SubprocessVectorEnv
from runsleuth.envs.vector import LoopedEnvs, VectorEnv, native_vector_env
from runsleuth.envs.vector_only import make_vector_env
from runsleuth.threads import at_most_threads

Sample = TypeVar("Sample")
MAX_CONSECUTIVE_HANGS = 3  # with no sample between them, after which the runner raises

# Each set of envs that a runner makes has three random streams, with a seed for each.
ACTION_STREAM = 0
TRAINING_ENV_STREAM = 1
EVALUATION_ENV_STREAM = 2
STREAM_COUNT = 3


class RunnerConfig(Protocol):
    """The settings of an RLlib config that all our runners read."""

    env: str
    env_config: dict[str, Any]
    seed: int | None
    in_evaluation: bool
    num_env_runners: int
    num_envs_per_env_runner: int


class RunnerOptions(TypedDict):
    """Holds a config's `runner_options`. They are plain data, since RLlib's checkpoints store them."""

    hang_seconds: float
    first_env_index: int  # above 0 in a sweep, where each trial has a range of its own
    training_envs: int  # the number of env indices that training uses, which evaluation runners cannot work out
    actions: Description | None  # the action space, with the scaling that the run's weights were trained with
    wrappers: list[NamedPart]  # around each env, innermost first
    adds_mask: NotRequired[bool]  # as in `EnvFactory`. Older checkpoints lack it.
    reward: NotRequired[RewardKeys | None]  # likewise
    policies: NotRequired[Patterns | None]  # likewise
    vectorization: str  # Under auto, a runner takes the env's own vector form if it can, and else steps envs in turn.


DEFAULT_OPTIONS = RunnerOptions(
    hang_seconds=300.0, first_env_index=0, training_envs=0, actions=None, wrappers=[], vectorization="auto"
)


def runner_options(config: object) -> RunnerOptions:
    """Return an RLlib config's options. A stock config has none, and nor has one from a checkpoint of format 1."""
    options: RunnerOptions | None = getattr(config, "runner_options", None)
    return options or DEFAULT_OPTIONS.copy()


def derived_seed(*numbers: int) -> int:
    """Mix some numbers into one seed. It has 31 bits, so that it fits a C int."""
    [word] = np.random.SeedSequence(numbers).generate_state(1)
    return int(word >> 1)


def runner_seed(seed: int | None, worker: int, stream: int) -> int | None:
    """Return the seed for one of a runner's random streams, or None if the stream is to go unseeded.

    RLlib's `seed + worker` would give env 1 of runner 1 the very episodes of env 0 of runner 2.
    """
    if seed is None:
        return None
    if worker and _is_restarted():
        return None  # With a seed, a restarted runner would replay its first episodes.
    return derived_seed(seed, worker, stream)


def _is_restarted() -> bool:
    if not (ray.is_initialized() and ray.get_runtime_context().get_actor_id()):
        return False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This API is deprecated")  # Ray warns of a call that it makes itself.
        return bool(ray.get_runtime_context().was_current_actor_reconstructed)


def _restart_process(reason: BaseException) -> NoReturn:
    print(f"{reason}. It cannot be interrupted, so its runner is restarted.", file=sys.stderr, flush=True)
    watchdog.exit_with_children(1)


class BaseRunner(SingleAgentEnvRunner):
    """Uses the module and the state of RLlib's runner, and takes its envs from a subclass's `make_envs`.

    Remote runners have a `worker_index` from 1. The driver's has 0.
    """

    config: RunnerConfig  # type: ignore[assignment]
    env: VectorEnv
    # These are class defaults because RLlib's constructor already calls `make_env`.
    _times_made = 0
    _open = False

    def make_envs(self) -> VectorEnv:
        """Return a new vector env that has the network's spaces."""
        raise NotImplementedError

    @classmethod
    def reason_to_refuse_native(cls, metadata: Mapping[str, Any]) -> str | None:
        """Return why this kind of runner cannot step a native vector env with this metadata, or None if it can."""
        return None

    def native_envs(self) -> VectorEnv | None:
        """Return the env's native vector implementation, or None if the config rules it out or it is not usable."""
        config = self.config
        options = runner_options(config)
        if options["wrappers"] or options["vectorization"] in ("sync", "pooled", "async"):
            return None
        if is_vector_only(config.env):
            count = config.num_envs_per_env_runner
            envs = make_vector_env(config.env, config.env_config, count, env_index=self.env_indices()[0])
            return weighted_vector(NumpyView(envs), options.get("reward"))
        adds_mask = options.get("adds_mask", False)
        native = native_vector_env(config.env, config.env_config, config.num_envs_per_env_runner, adds_mask)
        if native is not None and self.reason_to_refuse_native(native.metadata):
            native.close()
            return None
        return native and weighted_vector(NumpyView(native), options.get("reward"))

    def single_envs(self, wrap: Callable[[Env], Env] | None = None, list_infos: bool = False) -> VectorEnv:
        """Return a vector of single envs. `wrap` goes around each, outside the user's wrappers."""
        options = runner_options(self.config)
        adds_mask = options.get("adds_mask", False)
        settings = dict(self.config.env_config)
        reward, policies = options.get("reward"), options.get("policies")
        factory = EnvFactory(self.config.env, settings, options["wrappers"], wrap, adds_mask, reward, policies)
        if options["vectorization"] == "async":
            return SubprocessVectorEnv(factory, self.env_indices(), self._env_seed(), list_infos)
        if options["vectorization"] == "pooled":
            cores = max(local_cpus() // max(self.config.num_env_runners, 1), 1)
            return SubprocessVectorEnv(factory, self.env_indices(), self._env_seed(), list_infos, cores)
        return LoopedEnvs(factory, self.env_indices(), list_infos)

    def env_indices(self) -> range:
        """Return the numbers of its envs, which no other runner of the run or sweep has."""
        worker = self.worker_index or 0
        options = runner_options(self.config)
        count = self.config.num_envs_per_env_runner
        if self.config.in_evaluation:
            envs_before = options["training_envs"] + worker * count
        elif worker:
            envs_before = (worker - 1) * count
        else:
            envs_before = self.config.num_env_runners * count
        first = options["first_env_index"] + envs_before
        return range(first, first + count)

    def seed_for(self, stream: int) -> int | None:
        """Return the seed of one of the three random streams. Envs that replace others get new seeds."""
        earlier_streams = STREAM_COUNT * (self._times_made - 1)
        return runner_seed(self.config.seed, worker=self.worker_index or 0, stream=earlier_streams + stream)

    def make_env(self) -> None:
        """Close the current envs, if there are any, and open new ones."""
        self.stop()
        self._times_made += 1
        envs = self.make_envs()
        self._open = True
        adopt_env(self, envs, self._env_seed())

    def _env_seed(self) -> int | None:
        return self.seed_for(EVALUATION_ENV_STREAM if self.config.in_evaluation else TRAINING_ENV_STREAM)

    def report(self, totals: EpisodeTotals, env_steps: int) -> None:
        """Send the totals to the driver, and log the counts that RLlib expects of any runner."""
        send_totals(self, totals)
        self.metrics.log_value(metric_names.NUM_ENV_STEPS_SAMPLED, env_steps, reduce="sum")
        self.metrics.log_value(metric_names.NUM_ENV_STEPS_SAMPLED_LIFETIME, env_steps, reduce="lifetime_sum")
        self.metrics.log_value(metric_names.NUM_EPISODES, totals.episodes, reduce="sum")
        if totals.episodes:  # Tune configs are often written against RLlib's own name for the mean return.
            self.metrics.log_value(metric_names.EPISODE_RETURN_MEAN, totals.returns / totals.episodes, window=1)

    def has_open_envs(self) -> bool:
        """Say whether its envs have been made, and not closed since."""
        return self._open

    def stop(self) -> None:
        """Close the envs. `make_env` opens new ones."""
        if not self._open:
            return
        self._open = False
        try:
            self.env.close()
        finally:
            self.env.unwrapped.closed = True  # Otherwise a failed close is tried again by the garbage collector.

    def watched(self, sample: Callable[[], Sample]) -> Sample:
        """Return `sample()`. If an env hangs or its process dies, replace all the envs and try again."""
        limit = runner_options(self.config)["hang_seconds"]
        last_resort = None
        if self.worker_index:  # Ray restarts a remote runner whose process exits.
            last_resort = _restart_process
            watchdog.exit_when_frozen_for(limit + watchdog.LAST_RESORT_SECONDS)
        hangs = 0
        while True:
            try:
                with watching_env(self.config.env, limit, last_resort):
                    if not self._open or self.env.unwrapped.closed:  # Subprocess envs close when interrupted.
                        self.make_env()
                    # Torch's idle threads would spin on the cores of envs in subprocesses.
                    with at_most_threads(1 if isinstance(self.env.unwrapped, SubprocessVectorEnv) else None):
                        return sample()
            except EnvHungError as hang:
                try_to_close(self.config.env, self.stop)
                hangs += 1
                if hangs == MAX_CONSECUTIVE_HANGS:
                    fault = "failed" if isinstance(hang, EnvCrashedError) else "hung"
                    raise EnvHungError(f"{hang}. It has {fault} {hangs} times with no sample in between") from hang
                print(f"{hang}. The runner's envs are replaced.", file=sys.stderr, flush=True)
