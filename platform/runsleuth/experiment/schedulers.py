"""A sweep's scheduler, as Tune's. Each acts at the trials' milestones, on the evaluation's metric."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining, TrialScheduler

from runsleuth.errors import InputError
from runsleuth.experiment.schema import Dimension, Experiment
from runsleuth.experiment.space import is_whole
from runsleuth.experiment.trial import MILESTONES, PERCENT, SCORE

STRIDE = 100 // MILESTONES
MUTABLE = ("training.", "adjoint_clip", "env.config.")  # a clone inherits all other keys, as its weights need
IMMUTABLE = ("training.normalize_observations", "training.normalize_rewards", "training.baseline")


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
        return dimension.grid or dimension.choice
    return (tune.uniform if dimension.uniform else tune.loguniform)(*dimension.bounds)


def _within_bounds(experiment: Experiment, config: dict[str, Any]) -> dict[str, Any]:
    assert experiment.sweep
    values = config["plan"]["values"]
    for key, dimension in experiment.sweep.space.items():
        if dimension.bounds:
            value = min(max(float(f"{values[key]:.3g}"), dimension.bounds[0]), dimension.bounds[1])
            values[key] = round(value) if is_whole(experiment, key) else float(value)
    return config


def _pbt(experiment: Experiment) -> TrialScheduler:
    """At each milestone, the worst quarter become mutated clones of the best quarter."""
    assert experiment.sweep
    space = {key: own for key, own in experiment.sweep.space.items() if key.startswith(MUTABLE)}
    mutations = {key: _mutation(own) for key, own in space.items() if key not in IMMUTABLE}
    if not mutations:
        raise InputError("pbt needs a key in sweep.space to mutate: adjoint_clip, or one under training or env.config")
    return PopulationBasedTraining(
        PERCENT,
        SCORE,
        "max",
        perturbation_interval=STRIDE,
        hyperparam_mutations={"plan": {"values": mutations}},
        custom_explore_fn=partial(_within_bounds, experiment),
        log_config=False,
        require_attrs=False,
        synch=True,  # so that trials are compared at the same point of their runs
    )


def make_scheduler(experiment: Experiment, histories: Sequence[Sequence[Mapping[str, Any]]]) -> TrialScheduler | None:
    assert experiment.sweep
    if experiment.sweep.scheduler == "asha":
        return _asha(experiment, histories)
    return _pbt(experiment) if experiment.sweep.scheduler == "pbt" else None
