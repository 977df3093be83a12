"""Chooses how a runner steps its envs: as a native vector env, in a loop (sync), or in processes (pooled, async)."""

from runsleuth.algorithms.registry import algorithm_of
from runsleuth.errors import InputError
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.env import Vectorization
from runsleuth.schema.experiment import Experiment

LEAST_SPEEDUP = 1.5  # of stepping, below which subprocesses are not worth their memory and start-up time
LEAST_GAIN_OF_POOL = 1.1  # over a process for each env, which copes better with steps of unequal length


def _why_not_native(experiment: Experiment, facts: EnvFacts) -> str | None:
    """Return why the algorithm's runner cannot step the env's native vector env, or None if it can."""
    from runsleuth.runners.base import BaseRunner

    runner = algorithm_of(experiment).parts(experiment, facts).runner
    assert runner
    assert issubclass(runner, BaseRunner)
    has_tasks = experiment.curriculum and experiment.curriculum.tasks  # One task is drawn for a whole vector's reset.
    return runner.reason_to_refuse_native({**facts.native_metadata, **({"seeds_each_env": False} if has_tasks else {})})


def _callbacks_may_read_envs(experiment: Experiment, facts: EnvFacts) -> bool:
    """Say whether episode hooks run. They often read `env.envs[env_index]`, which needs the envs in-process."""
    from runsleuth.runners.stock_runner import StockEnvRunner

    return bool(experiment.callbacks) and algorithm_of(experiment).parts(experiment, facts).runner is StockEnvRunner


def choose_vectorization(experiment: Experiment, facts: EnvFacts, cores: float) -> Vectorization:
    """Resolve `env.vectorization: auto`, given each runner's `cores`. `workers` must be resolved already."""
    asked = experiment.env.vectorization
    if facts.is_vector_only:
        return "native"
    if facts.has_native_vector_env:
        objection = _why_not_native(experiment, facts)
        if objection is None:
            return "native"
        if asked == "native":
            raise InputError(f"env.vectorization cannot be native under {experiment.algorithm} here: {objection}")
    if asked != "auto":
        return asked
    if facts.slow_step is None or facts.process_bytes is None or _callbacks_may_read_envs(experiment, facts):
        return "sync"
    envs = experiment.workers.envs_per_runner
    apart, pooled = facts.slow_step.speedup(envs, cores), facts.slow_step.pooled_speedup(envs, cores)
    # Which copies share a stream decides what each draws, and that should not hang on a tenth of a millisecond.
    if pooled >= max(LEAST_SPEEDUP, LEAST_GAIN_OF_POOL * apart) and not facts.slow_step.shares_streams:
        return "pooled"
    return "async" if apart >= LEAST_SPEEDUP else "sync"
