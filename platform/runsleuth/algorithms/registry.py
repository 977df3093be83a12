"""The algorithms that an experiment can name. docs/contributing.md shows how to add one."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from runsleuth.algorithms.spec import AlgorithmSpec
from runsleuth.schema.experiment import DEFAULT_ALGORITHM, KNOWN_ALGORITHMS, Experiment

NAMES = [  # Each is a folder here, with a `spec.py`.
    "ppo",
    "appo",
    "sac",
    "dqn",
    "reinforce",
    "seq2slate",
    "shac",
    "bc",
]
ALGORITHMS: dict[str, AlgorithmSpec] = {name: import_module(f"runsleuth.algorithms.{name}.spec").SPEC for name in NAMES}


def algorithm_of(experiment: Experiment) -> AlgorithmSpec:
    """Return the description of the experiment's algorithm."""
    return ALGORITHMS[experiment.algorithm]


def keys_for(data: Mapping[str, Any]) -> type[Experiment]:
    """Return the schema for unchecked data. An unknown algorithm gets the default's schema, which refuses it."""
    return ALGORITHMS.get(str(data.get("algorithm")), ALGORITHMS[DEFAULT_ALGORITHM]).keys


def checked(data: Mapping[str, Any]) -> Experiment:
    """Return the data as an experiment, or raise pydantic's `ValidationError`."""
    return keys_for(data).model_validate(data, context={KNOWN_ALGORITHMS: list(ALGORITHMS)})
