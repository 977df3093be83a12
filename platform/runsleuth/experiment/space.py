"""Turns a sweep's space into trials. Every setting is drawn once, and then repeated over the seeds."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np

from runsleuth.errors import InputError
from runsleuth.experiment.loading import varied
from runsleuth.experiment.schema import Dimension, Experiment
from runsleuth.runs.folder import flattened
from runsleuth.runs.sweeps import PlannedTrial

MOST_TRIALS = 10_000
UNSWEPT = {
    "seed": "list seeds under sweep.seeds",
    "sweep": "it is the sweep itself",
    "evaluation": "every trial must be judged the same way",
    "runtime_env": "all trials share one",
}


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
            varied(experiment, {key: bound, "sweep": None})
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
