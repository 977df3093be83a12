"""Turns a sweep's space into trials. Every setting is drawn once, and then repeated over the seeds."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np

from runsleuth.errors import InputError
from runsleuth.experiment.loading import varied
from runsleuth.experiment.schema import Dimension, Experiment, checked
from runsleuth.runs.folder import RunFolder, flattened
from runsleuth.runs.sweeps import PlannedTrial

MOST_TRIALS = 10_000
UNSWEPT = {
    "seed": "list seeds under sweep.seeds",
    "sweep": "it is the sweep itself",
    "evaluation": "every trial must be judged the same way",
    "runtime_env": "all trials share one",
}

FREE_BLOCKS = ("stop", "workers", "checkpoint")  # a resumed sweep may change these in any case


def keys_set_by(key: str, dimension: Dimension) -> set[str]:
    """Return the dotted keys that a swept key sets: itself, or those inside its blocks."""
    if dimension.bounds:
        return {key}
    return {inner for option in dimension.options for inner in flattened({key: option}, ".")}


def _check_apart(space: Mapping[str, Dimension]) -> None:
    """Refuse two swept keys that set one value, since a trial would be ranked under a value that it never had."""
    keys = {key: keys_set_by(key, dimension) for key, dimension in space.items()}
    for first, second in combinations(keys, 2):
        shared = keys[first] & keys[second]
        if shared:
            raise InputError(f'sweep.space sets "{min(shared)}" twice, under "{first}" and "{second}". Keep one.')


def is_whole(experiment: Experiment, key: str) -> bool:
    """Whether a range over this key must give whole numbers."""
    present = flattened(experiment.model_dump(), ".").get(key)
    free = key.startswith(("env.config.", "curriculum.phases."))  # with no schema to say, the bounds' own type does
    assert experiment.sweep
    bounds = experiment.sweep.space[key].bounds or []
    return all(isinstance(bound, int) for bound in bounds) and (
        isinstance(present, int) or present == "auto" or (present is None and (free or key.startswith("stop.")))
    )


def _draw(dimension: Dimension, whole: bool, rng: np.random.Generator) -> Any:
    if dimension.choice is not None:
        return dimension.choice[rng.integers(len(dimension.choice))]
    assert dimension.bounds
    low, high = dimension.bounds
    value = rng.uniform(low, high) if dimension.uniform else math.exp(rng.uniform(math.log(low), math.log(high)))
    return round(value) if whole else min(max(float(f"{value:.3g}"), low), high)


def plan(experiment: Experiment) -> list[PlannedTrial]:
    """Each sample draws the random keys once, for every point of the grid. More samples or seeds only add trials."""
    if (sweep := experiment.sweep) is None:
        raise InputError('the experiment has no "sweep". Add one, such as sweep: {seeds: [0, 1, 2]}')
    seeds = sweep.seeds or [experiment.seed]
    for key in sweep.space:
        if reason := UNSWEPT.get(key.partition(".")[0]):
            raise InputError(f'sweep.space cannot vary "{key}": {reason}')
        for bound in sweep.space[key].bounds or ():  # any draw could be refused where an end of the range is
            varied(experiment, {key: bound})
    _check_apart(sweep.space)
    grids = {key: dimension.grid for key, dimension in sweep.space.items() if dimension.grid is not None}
    if (trials := math.prod(map(len, grids.values())) * sweep.samples * len(seeds)) > MOST_TRIALS:
        raise InputError(f"the sweep would have {trials:,} trials, and the most is {MOST_TRIALS:,}")
    rng, settings = np.random.default_rng(experiment.seed), list[dict[str, Any]]()
    for _ in range(sweep.samples):
        drawn = {
            key: _draw(own, is_whole(experiment, key), rng) for key, own in sweep.space.items() if key not in grids
        }
        for point in product(*grids.values()):
            values = drawn | dict(zip(grids, point, strict=True))
            if (setting := {key: values[key] for key in sweep.space}) not in settings:  # a repeat would pass for a seed
                settings.append(setting)
    return [
        PlannedTrial(f"setting-{number}-seed-{seed}", seed, setting)
        for seed in seeds
        for number, setting in enumerate(settings, start=1)
    ]


def trial_experiment(experiment: Experiment, seed: int, values: Mapping[str, Any]) -> Experiment:
    """It keeps nothing of the sweep but the metric, by which its best checkpoint is chosen."""
    return varied(experiment, {**values, "seed": seed, "sweep": {"metric": experiment.metric}})


def check_stored_trials(experiment: Experiment, trials: Sequence[PlannedTrial], folder: Path) -> None:
    """Refuse to resume a sweep whose trials began with other settings than their values give today.

    An earlier release let a swept block reset the block's other keys.
    """
    for trial in trials:
        try:
            record = RunFolder(folder / trial.name).record()
        except InputError:
            continue  # it has not begun, or is damaged, which the sweep itself reports
        values = record["values"] if record.get("clones") else trial.values  # the plan follows a moved project
        blocks = {key.partition(".")[0] for key, value in values.items() if isinstance(value, dict)}
        compared = {"training", *blocks} - set(FREE_BLOCKS)  # the default of minibatch_size follows the batch
        before = flattened(checked(record["experiment"]).model_dump(include=compared), ".")
        now = flattened(trial_experiment(experiment, trial.seed, values).model_dump(include=compared), ".")
        for key in before | now:
            old = before.get(key)
            new = now.get(key)
            has_moved = all(isinstance(value, str) and Path(value).is_absolute() for value in (old, new))
            if old != new and not has_moved:
                raise InputError(
                    f'cannot resume: {trial.name} began with "{key}" at {old}, and its swept values laid over the '
                    f"file give {new}. Its results could not be compared with the rest, so choose another --out."
                )
