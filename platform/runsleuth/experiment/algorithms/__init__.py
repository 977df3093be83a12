"""The algorithms that an experiment can name. docs/extending.md shows how to add one."""

from collections.abc import Mapping
from typing import Any

from runsleuth.experiment.algorithms.appo import APPO
from runsleuth.experiment.algorithms.description import Algorithm
from runsleuth.experiment.algorithms.dqn import DQN
from runsleuth.experiment.algorithms.ppo import PPO
from runsleuth.experiment.algorithms.reinforce import REINFORCE
from runsleuth.experiment.algorithms.sac import SAC
from runsleuth.experiment.algorithms.seq2slate import SEQ2SLATE
from runsleuth.experiment.schema import DEFAULT_ALGORITHM, KNOWN_ALGORITHMS, Experiment

ALGORITHMS: dict[str, Algorithm] = {
    "ppo": PPO,
    "appo": APPO,
    "sac": SAC,
    "dqn": DQN,
    "reinforce": REINFORCE,
    "seq2slate": SEQ2SLATE,
}


def algorithm_of(experiment: Experiment) -> Algorithm:
    """Return the description of the experiment's algorithm."""
    return ALGORITHMS[experiment.algorithm]


def keys_for(data: Mapping[str, Any]) -> type[Experiment]:
    """Return the schema for some unchecked data. An unknown algorithm gets the default's, which then refuses it."""
    return ALGORITHMS.get(str(data.get("algorithm")), ALGORITHMS[DEFAULT_ALGORITHM]).keys


def checked(data: Mapping[str, Any]) -> Experiment:
    """Return the data as an experiment, or raise pydantic's `ValidationError`."""
    return keys_for(data).model_validate(data, context={KNOWN_ALGORITHMS: list(ALGORITHMS)})
