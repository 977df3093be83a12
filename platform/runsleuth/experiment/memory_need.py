"""The least memory that an experiment needs, worked out from its sizes.

Every figure is a lower bound. It counts only arrays that must exist at the same time, so what exceeds it cannot fit.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from runsleuth.agents.policy import CONVOLUTION_STRIDE
from runsleuth.agents.spaces import Description
from runsleuth.experiment.preflight import EnvFacts
from runsleuth.experiment.schema import Experiment, SlateExperiment
from runsleuth.rllib.module import FINAL_IMAGE_SIDE
from runsleuth.slates.logs import TRAIN, Logs

FLOAT_BYTES = 4
PYTHON_OBJECT_BYTES = 256  # an env or a tensor, however small, takes more than this
BATCH_COPIES = 2  # rows are gathered step by step, and then joined
KERNEL_SIDE = 4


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


@dataclass(frozen=True)
class Network:
    """The sizes of a network, as counts of floats."""

    parameters: int
    activations: int  # what one row keeps for the backward pass
    widest: int  # what one row takes in a pass without gradients


def _flat_width(space: Description) -> int:
    """Return how many numbers stand for a value of the space, with choices one-hot."""
    if "parts" in space:
        return sum(_flat_width(part) for part in space["parts"])
    if "n" in space:
        return sum(np.ravel(space["n"]).tolist())
    return int(math.prod(space["shape"]))


def _dense_parameters(widths: list[int]) -> int:
    return sum((before + 1) * after for before, after in pairwise(widths))


def _encoder_widths(facts: EnvFacts) -> list[int]:
    """Return the size of an observation, and then of each convolution's output if it is an image."""
    observation = facts.interface["observation"]
    widths = [_flat_width(observation)]
    channel_axis = facts.interface["channel_axis"]
    if channel_axis is None:
        return widths
    sides = [side for axis, side in enumerate(observation["shape"]) if axis != channel_axis]
    filters = 16
    while min(sides) > FINAL_IMAGE_SIDE:
        sides = [(side - KERNEL_SIDE) // CONVOLUTION_STRIDE + 1 for side in sides]
        widths.append(filters * math.prod(sides))
        filters = min(2 * filters, 64)
    return widths


def _actor_critic(experiment: Experiment, facts: EnvFacts) -> Network:
    encoder = _encoder_widths(facts)
    hidden = experiment.model.hidden
    heads = [_flat_width(facts.interface["action"])]
    if experiment.algorithm != "reinforce":
        heads.append(1)  # the critic, which has hidden layers of its own
    return Network(
        parameters=sum(_dense_parameters([encoder[-1], *hidden, outputs]) for outputs in heads),
        activations=sum(encoder) + len(heads) * sum(hidden) + sum(heads),
        widest=max(encoder + hidden),
    )


def _row_bytes(facts: EnvFacts) -> int:
    """Return the size of an observation, an action and a reward."""
    observation = facts.interface["observation"]
    entry_bytes = min(np.dtype(observation.get("dtype", "float32")).itemsize, FLOAT_BYTES)
    return _flat_width(observation) * entry_bytes + 2 * FLOAT_BYTES


def _activations(rows: int, floats: int, keys: str) -> Use:
    return Use(rows * floats * FLOAT_BYTES, f"passing {rows:,} rows through the network", keys)


def largest(*uses: Use) -> Use:
    """Return the use that takes most memory."""
    return max(uses, key=lambda use: use.size)


def _ppo_learning(experiment: Experiment, facts: EnvFacts, network: Network) -> Use:
    training = experiment.training
    rows = training.train_batch_size_per_learner
    minibatches = (rows + training.minibatch_size - 1) // training.minibatch_size
    step = _activations(rows // minibatches, network.activations, "model.hidden or training.minibatch_size")
    if facts.stock_reason:  # the learner estimates the values of all its rows at once
        values = _activations(rows, network.widest, "model.hidden or training.train_batch_size_per_learner")
        return largest(step, values)
    steps = training.num_epochs * minibatches
    losses = Use(steps * PYTHON_OBJECT_BYTES, f"the losses of {steps:,} minibatches", "training.num_epochs")
    return largest(step, losses)


def _need_with_env(experiment: Experiment, facts: EnvFacts) -> Need:
    workers = experiment.workers
    learners = max(workers.learners, 1)
    if experiment.algorithm == "reinforce":
        rows = experiment.training.batch_size  # each problem takes a step at least
        batch_key = "training.batch_size"
    else:
        rows = experiment.training.train_batch_size_per_learner * learners
        batch_key = "training.train_batch_size_per_learner"

    network = _actor_critic(experiment, facts)
    sampling = _activations(workers.envs_per_runner, network.widest, "model.hidden or workers.envs_per_runner")
    learning = _activations(rows // learners, network.activations, f"model.hidden or {batch_key}")
    if experiment.algorithm == "ppo":
        learning = _ppo_learning(experiment, facts, network)
    if experiment.algorithm == "ppo" and not facts.stock_reason:  # a runner estimates its rows' values at once
        sampling = _activations(rows // max(workers.env_runners, 1), network.widest, f"model.hidden or {batch_key}")

    env_bytes = _row_bytes(facts) if facts.natively_vectorised else PYTHON_OBJECT_BYTES
    return Need(
        weights=Use(network.parameters * FLOAT_BYTES, f"{network.parameters:,} weights", "model.hidden"),
        envs=Use(workers.envs_per_runner * env_bytes, "the envs", "workers.envs_per_runner"),
        batch=Use(BATCH_COPIES * rows * _row_bytes(facts), f"a batch of {rows:,} rows", batch_key),
        sampling=sampling,
        learning=learning,
    )


def _need_with_logs(experiment: SlateExperiment) -> Need:
    survey = Logs(experiment.logs).survey()
    slates = min(experiment.training.batch_size, survey.rows[TRAIN])  # a batch never spans two epochs
    candidates = int(survey.mean_candidates)
    candidate_features = len(survey.moments["candidates"][0])
    features = len(survey.moments["state"][0]) + candidate_features
    width = experiment.model.width

    # An encoder layer has four square matrices for attention, and two of twice that size after it.
    parameters = experiment.model.layers * 8 * width**2
    parameters += _dense_parameters([features, width, width]) + _dense_parameters([3 * width + 1, 2 * width, width])
    # For each candidate a layer keeps its input, query, key and value, and twice the width after attention.
    floats = features + experiment.model.layers * 6 * width + candidates
    keys = "model.width or model.layers"
    if experiment.training.baseline:
        hidden = experiment.model.hidden
        parameters += _dense_parameters([features, *hidden]) + _dense_parameters([hidden[-1], hidden[-1], 1])
        floats = max(floats, sum(hidden))  # it is fitted before the ranker runs
        keys = "model.width, model.layers or model.hidden"

    batch_bytes = slates * candidates * candidate_features * FLOAT_BYTES
    batch = Use(batch_bytes, f"a batch of {slates:,} slates", "training.batch_size")
    nothing = Use(0, "", "")
    return Need(
        weights=Use(parameters * FLOAT_BYTES, f"{parameters:,} weights", keys),
        envs=nothing,
        batch=batch,
        sampling=nothing,
        learning=_activations(slates, candidates * floats, f"training.batch_size, {keys}"),
    )


def least_need(experiment: Experiment, facts: EnvFacts) -> Need:
    """Return what the experiment cannot do without. Its `workers` must have no `auto` left."""
    if isinstance(experiment, SlateExperiment):
        return _need_with_logs(experiment)
    return _need_with_env(experiment, facts)
