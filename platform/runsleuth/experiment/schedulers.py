"""A sweep's scheduler, as Tune's. Each acts at the trials' milestones, on the evaluation's metric."""

import random
from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining, TrialScheduler

from runsleuth.errors import InputError
from runsleuth.experiment.schema import Dimension, Experiment
from runsleuth.experiment.space import is_whole, keys_set_by
from runsleuth.experiment.trial import MILESTONES, PERCENT, SCORE

STRIDE = 100 // MILESTONES
MUTABLE = ("training.", "adjoint_clip", "env.config.")  # a clone inherits all other keys, as its weights need
IMMUTABLE = ("training.normalize_observations", "training.normalize_rewards", "training.baseline")
RESAMPLED_SHARE = 0.25  # of the mutations draw a value afresh, and the others move to one nearby


def _asha(experiment: Experiment, histories: Sequence[Sequence[Mapping[str, Any]]]) -> TrialScheduler:
    """The better third of trials go on after 20% of their run, and again after 60%."""
    scheduler = ASHAScheduler(PERCENT, SCORE, "max", max_t=101, grace_period=STRIDE, reduction_factor=3)
    for number, rows in enumerate(histories):  # a resumed sweep's trials still compete with those of before
        trial: Any = SimpleNamespace(trial_id=f"earlier-{number}")
        controller: Any = None
        scheduler.on_trial_add(controller, trial)
        passed = 0
        for row in rows:
            now = int(experiment.stop.share_done(row["env_steps"], row["iteration"], row["seconds"]) * MILESTONES)
            if now > passed and row.get(experiment.metric) is not None:
                scheduler.on_trial_result(controller, trial, {PERCENT: now * STRIDE, SCORE: row[experiment.metric]})
            passed = now
    return scheduler


def _mutation(dimension: Dimension) -> Any:
    if not dimension.bounds:
        return dimension.options
    return (tune.uniform if dimension.uniform else tune.loguniform)(*dimension.bounds)


def _is_mutable(key: str, dimension: Dimension) -> bool:
    keys = keys_set_by(key, dimension)
    return bool(keys) and all(inner.startswith(MUTABLE) and inner not in IMMUTABLE for inner in keys)


def _next_block(options: list[Any], present: Any) -> Any:
    """Mutate a block as Tune mutates any other choice. Tune's own log of the change fails on a mapping."""
    if present not in options or random.random() < RESAMPLED_SHARE:
        return random.choice(options)
    index = options.index(present) + random.choice((-1, 1))
    return options[min(max(index, 0), len(options) - 1)]


def _finish_mutation(experiment: Experiment, blocks: Sequence[str], config: dict[str, Any]) -> dict[str, Any]:
    """Mutate the swept blocks, and bring the numbers that Tune has mutated back into their ranges."""
    assert experiment.sweep
    values = config["plan"]["values"]
    for key in blocks:
        values[key] = _next_block(experiment.sweep.space[key].options, values[key])
    for key, dimension in experiment.sweep.space.items():
        if dimension.bounds:
            value = min(max(float(f"{values[key]:.3g}"), dimension.bounds[0]), dimension.bounds[1])
            values[key] = round(value) if is_whole(experiment, key) else float(value)
    return config


def _pbt(experiment: Experiment) -> TrialScheduler:
    """At each milestone, the worst quarter become mutated clones of the best quarter."""
    assert experiment.sweep
    space = {key: dimension for key, dimension in experiment.sweep.space.items() if _is_mutable(key, dimension)}
    blocks = [key for key in space if any(isinstance(option, dict) for option in space[key].options)]
    mutations = {key: _mutation(dimension) for key, dimension in space.items() if key not in blocks}
    if not space:
        raise InputError("pbt needs a key in sweep.space to mutate: adjoint_clip, or one under training or env.config")
    return PopulationBasedTraining(
        PERCENT,
        SCORE,
        "max",
        perturbation_interval=STRIDE,
        hyperparam_mutations={"plan": {"values": mutations}},
        custom_explore_fn=partial(_finish_mutation, experiment, blocks),
        resample_probability=RESAMPLED_SHARE,
        log_config=False,
        require_attrs=False,
        synch=True,  # so that trials are compared at the same point of their runs
    )


def make_scheduler(experiment: Experiment, histories: Sequence[Sequence[Mapping[str, Any]]]) -> TrialScheduler | None:
    assert experiment.sweep
    if experiment.sweep.scheduler == "asha":
        return _asha(experiment, histories)
    return _pbt(experiment) if experiment.sweep.scheduler == "pbt" else None
