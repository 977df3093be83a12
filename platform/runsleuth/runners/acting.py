"""Turns a batch of observations into sampled actions. Every array here has one row for each env."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runsleuth.arrays import library_of
from runsleuth.envs.spaces import MASK, OBSERVATIONS
from runsleuth.models import distributions
from runsleuth.models.base import PolicyModule, PolicyOutput
from runsleuth.small_ops import scalar

Array = NDArray[Any]


class ObservationBatch(NamedTuple):
    """A batch of observations, in the form that a module reads."""

    observations: Array  # [envs, ...], uint8 or float32
    mask: Array | None  # [envs, logits], true for the legal actions
    nonfinite: Array  # [envs], true where a NaN or infinity was replaced by 0

    @staticmethod
    def of(given: Any) -> "ObservationBatch":
        """Copy a vector env's observations, [envs, ...]. The env may write the next ones into the same array."""
        mask = given[MASK] != 0 if not isinstance(given, np.ndarray) else None
        observations = given if mask is None else given[OBSERVATIONS]
        is_bytes = observations.dtype.type is np.uint8
        observations = observations.astype(np.uint8 if is_bytes else np.float32)
        if is_bytes or np.count_nonzero(np.isfinite(observations)) == observations.size:  # quicker than `all`
            return ObservationBatch(observations, mask, nonfinite=np.zeros(len(observations), bool))
        finite = np.isfinite(observations)
        observations[~finite] = 0
        return ObservationBatch(observations, mask, nonfinite=~finite.reshape(len(finite), -1).all(axis=1))

    def forward(self, module: PolicyModule, state: Tensor | None) -> PolicyOutput:
        """Run the module on these observations. `state` is the recurrent state, [envs, state width]."""
        mask = None if self.mask is None else torch.from_numpy(self.mask)
        return module.run(torch.from_numpy(self.observations), mask, state)


class ActionSample(NamedTuple):
    """Sampled actions, with the module's outputs for the same step. They are tensors only for a tensor env."""

    actions: Any  # [envs] for a Discrete space, and [envs, dimensions] otherwise
    inputs: Any  # of the action distribution, [envs, input width]
    value_features: Any  # [envs, features]
    next_state: Tensor | None  # [envs, state width], or None if the module is not recurrent

    @staticmethod
    def joined(samples: Sequence["ActionSample"]) -> "ActionSample":
        """Concatenate the samples of several groups of envs, or of several steps."""
        states = [sample.next_state for sample in samples if sample.next_state is not None]
        concatenate = library_of(samples[0].actions).concatenate
        return ActionSample(
            actions=concatenate([sample.actions for sample in samples]),
            inputs=concatenate([sample.inputs for sample in samples]),
            value_features=concatenate([sample.value_features for sample in samples]),
            next_state=torch.cat(states) if states else None,
        )


def sample_actions(
    module: PolicyModule, batch: ObservationBatch, state: Tensor | None, rng: np.random.Generator
) -> ActionSample:
    """Sample an action for each env. `state` is the recurrent state, [envs, state width].

    Sampling for several groups of envs in turn gives the same actions as sampling for all of them at once.
    """
    draw = rng.standard_normal if module.is_gaussian else rng.random
    sample = sample_from(module, batch.forward(module, state), lambda shape: torch.from_numpy(draw(shape, np.float32)))
    return ActionSample(sample.actions.numpy(), sample.inputs.numpy(), sample.value_features.numpy(), sample.next_state)


def sample_from(module: PolicyModule, output: PolicyOutput, draw: Callable[[tuple[int, int]], Tensor]) -> ActionSample:
    """Sample from the module's `output`. `draw` gives standard normal noise for Box actions, or else uniform."""
    inputs = output.inputs
    if module.is_gaussian:
        actions = distributions.sample_gaussian(inputs, draw((len(inputs), inputs.shape[1] // 2)))
    else:
        logits = distributions.logits_per_choice(inputs, module.counts) if module.counts else inputs
        actions = distributions.sample_categorical(logits, scalar(1) - draw((len(logits), 1)))
    return ActionSample(actions.view(len(inputs), -1) if module.counts else actions, *output)
