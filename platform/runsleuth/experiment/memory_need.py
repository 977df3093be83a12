"""The least memory that an experiment needs, worked out from its sizes.

Every figure is a lower bound. It counts only arrays that must exist at the same time, so what exceeds it cannot fit.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from runsleuth.agents.architecture import cnn_for, has_own_network
from runsleuth.environments.layout import images_in
from runsleuth.environments.observations import flat_width
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.source import EnvFacts

FLOAT_BYTES = 4
PYTHON_OBJECT_BYTES = 256  # an env or a tensor, however small, takes more than this
BATCH_COPIES = 2  # rows are gathered step by step, and then joined
GATES = {"lstm": 4, "gru": 3}


@dataclass(frozen=True)
class Use:
    """An amount of memory, with what it holds and the keys that make it smaller."""

    size: int  # bytes
    purpose: str
    keys: str


@dataclass(frozen=True)
class Need:
    """What each role needs. One process may play several roles."""

    weights: Use  # one copy: each runner has one, and a learner has one more for each of Adam's two moments
    envs: Use  # one runner's
    batch: Use  # in the process that gathers it
    sampling: Use  # one runner's peak
    learning: Use  # one learner's peak
    buffer: Use | None = None  # which the driver holds throughout


@dataclass(frozen=True)
class NetworkSize:
    """The sizes of a network, as counts of floats."""

    parameters: int
    activations: int  # what one row keeps for the backward pass
    widest: int  # what one row takes in a pass without gradients
    keys: str  # that set the number of parameters


def dense_parameters(widths: list[int]) -> int:
    """Count the weights and biases of a stack of dense layers."""
    return sum((before + 1) * after for before, after in pairwise(widths))


def _encoder_widths(experiment: Experiment, facts: EnvFacts) -> tuple[list[int], int]:
    """Return the size of an observation and of each convolution's output, and the number of features at the end."""
    entries = flat_width(facts.interface["observation"])
    model = experiment.model.model_dump()
    if has_own_network(model):
        return [entries], 1  # Nothing more is known of it.
    cnns = [cnn_for(image, model["encoder"]) for image in images_in(facts.interface["observation"])]
    pixels = sum(math.prod(cnn.image.shape) for cnn in cnns)
    convolved = [width for cnn in cnns for width in cnn.convolved_widths]
    return [entries, *convolved], entries - pixels + sum(cnn.features for cnn in cnns)


def actor_critic(experiment: Experiment, facts: EnvFacts, *, critic: bool = True) -> NetworkSize:
    """Return the sizes of the network. A user's own layers are not counted."""
    model = experiment.model
    encoder, features = _encoder_widths(experiment, facts)
    hidden = [] if model.module else model.hidden
    heads = [flat_width(facts.interface["action"])]
    if critic:
        heads.append(1)  # the critic, which has hidden layers and a memory of its own
    memory_parameters = 0
    gates = 0
    if model.memory:
        gates = GATES[model.memory] * model.memory_size
        memory_parameters = len(heads) * gates * (features + model.memory_size)
        features = model.memory_size
    return NetworkSize(
        parameters=memory_parameters + sum(dense_parameters([features, *hidden, outputs]) for outputs in heads),
        activations=sum(encoder) + len(heads) * (gates + sum(hidden)) + sum(heads),
        widest=max(encoder + hidden),
        keys="model.hidden or model.memory_size" if model.memory else "model.hidden",
    )


def _row_bytes(facts: EnvFacts) -> int:
    """Return the size of an observation, an action and a reward."""
    observation = facts.interface["observation"]
    entry_bytes = min(np.dtype(observation.get("dtype", "float32")).itemsize, FLOAT_BYTES)
    return flat_width(observation) * entry_bytes + 2 * FLOAT_BYTES


def activations(rows: int, floats: int, keys: str) -> Use:
    """Return the memory of one pass through a network, in which each row takes so many floats."""
    return Use(rows * floats * FLOAT_BYTES, f"passing {rows:,} rows through the network", keys)


def largest(*uses: Use) -> Use:
    """Return the use that takes most memory."""
    return max(uses, key=lambda use: use.size)


def with_env(experiment: Experiment, facts: EnvFacts, network: NetworkSize, rows: int, batch_key: str) -> Need:
    """Return the need of an algorithm that samples `rows` steps, and learns from them in one pass.

    `batch_key` is the key that sets their number. The experiment's `workers` must have no `auto` left.
    """
    workers = experiment.workers
    learners = max(workers.learners, 1)
    env_bytes = _row_bytes(facts) if facts.natively_vectorised else PYTHON_OBJECT_BYTES
    return Need(
        weights=Use(network.parameters * FLOAT_BYTES, f"{network.parameters:,} weights", network.keys),
        envs=Use(workers.envs_per_runner * env_bytes, "the envs", "workers.envs_per_runner"),
        batch=Use(BATCH_COPIES * rows * _row_bytes(facts), f"a batch of {rows:,} rows", batch_key),
        sampling=activations(workers.envs_per_runner, network.widest, "model.hidden or workers.envs_per_runner"),
        learning=activations(rows // learners, network.activations, f"model.hidden or {batch_key}"),
    )
