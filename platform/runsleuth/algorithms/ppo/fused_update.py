"""PPO's gradient steps for two dense networks, without autograd and with the adjoint clip.

A step works on one flat copy of the weights, with one flat Adam. All state is copied back to the modules and their
torch optimizer, so checkpoints, exports and `set_weights` are unaffected.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from runsleuth.adjoint import AdjointStats, clip_unpadded_rows
from runsleuth.algorithms.ppo import loss_gradients
from runsleuth.algorithms.ppo.loss import EpochRecord, PolicyTerms, PPOCoefficients, mean_losses, row_losses
from runsleuth.algorithms.ppo.stacked_networks import StackedNetworks
from runsleuth.arrays import Array, as_array, as_tensor, library_of
from runsleuth.learners.cuda_graphs import CudaGraphs, Step
from runsleuth.learners.flat_adamw import adam_state, take_step
from runsleuth.models.dense import Dense
from runsleuth.models.statistics import standardized
from runsleuth.torch_private import adamw_settings, copy_each

Batch = dict[str, Array]
CACHED_BYTES = 2**23  # A CPU takes a large minibatch in blocks whose activations fit in this much of its cache.


@dataclass(frozen=True)
class StepSettings:
    """The settings that are constant over one update."""

    coefficients: PPOCoefficients
    adjoint_limit: float
    adjoint_stats: AdjointStats
    standardizes: bool = False  # whether each minibatch's advantages are standardised
    grad_clip: float | None = None  # the limit of the whole gradient's norm
    learners: int = 1  # that average their gradients


class FusedPPO:
    """Makes the same update as autograd and `optimizer`, an AdamW over all the networks' parameters, would.

    `log_std` is [dimensions] for Gaussian actions, and otherwise None. `counts` is as in `PolicyModule`.
    """

    def __init__(
        self,
        policy: Dense,
        value: Dense,
        log_std: Tensor | None,
        counts: Sequence[int],
        optimizer: torch.optim.AdamW,
        graphs: CudaGraphs | None = None,
    ) -> None:
        self.networks = StackedNetworks(policy, value, log_std)
        self.counts = counts
        self.optimizer = optimizer
        weights = self.networks.weights
        self._adam = {"exp_avg": torch.zeros_like(weights), "exp_avg_sq": torch.zeros_like(weights)}
        self._steps = weights.new_zeros(())
        self._slots = [[flat] for flat in (weights, self.networks.gradient, *self._adam.values(), self._steps)]
        self._copies = [view for flat in (weights, *self._adam.values()) for view in self.networks.split(flat)]
        self._graphs = graphs
        self._replayed: tuple[object, Step] | None = None  # the settings that were captured, and their step

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Copy the weights and Adam's state in before the block, and back after it."""
        parameters = self.networks.parameters
        states = [adam_state(self.optimizer, parameter) for parameter in parameters]
        self._adam_settings = adamw_settings(self.optimizer)
        originals = [*parameters, *(state[name] for name in self._adam for state in states)]
        # Each of torch's calls costs a sixth less than under `no_grad`. The clip deals with rows that overflow.
        with torch.inference_mode(), np.errstate(all="ignore"):
            for flat in (self.networks.weights, *self._adam.values()):
                flat.zero_()  # A failed update may have left NaN in the padding.
            copy_each([*self._copies, self._steps], [*originals, states[0]["step"]])
            yield
            copy_each(originals, self._copies)
            copy_each([state["step"] for state in states], [self._steps] * len(states))

    def epoch(
        self, features: Tensor, batch: dict[str, Tensor], minibatches: int, settings: StepSettings
    ) -> EpochRecord:
        """Shuffle the rows and take a step for each minibatch. Call it inside `updating`.

        Args:
            features: [rows, features], the encoded observations.
            batch: the other columns, each [rows, ...].
        """
        order = torch.randperm(len(features), device=features.device)
        shuffled = {name: column.index_select(0, order) for name, column in batch.items()}
        if settings.standardizes:
            for advantages in shuffled["advantages"].tensor_split(minibatches):
                if len(advantages) > 1:
                    advantages.copy_(standardized(advantages))
        columns = {name: as_array(column) for name, column in shuffled.items()}
        step = self._step_for(settings)
        steps = []
        for minibatch, rows in zip(_split(columns, minibatches), order.tensor_split(minibatches), strict=True):
            # The features are the widest column, and are gathered only now so that they are in the cache.
            steps.append(step(minibatch | {"features": as_array(features.index_select(0, rows))}))

        recorded = {name: as_tensor(column) for name, column in _joined(steps).items()}
        terms = PolicyTerms(recorded["log_ratios"], recorded["entropy"], recorded.get("barrier"))
        losses = row_losses(terms, recorded["values"], shuffled, settings.coefficients)
        log_std = self.networks.log_std
        return EpochRecord(
            means=mean_losses(*losses, terms.entropy),
            log_ratios=terms.log_ratios,
            gradient_norms=recorded["norm"],
            action_std=None if log_std is None else as_tensor(log_std).exp().mean(),
        )

    def _step_for(self, settings: StepSettings) -> Step:
        """Return `_step` with these settings. A CUDA graph has their values built in, so a change needs a new graph."""
        step = partial(self._step, settings)
        if self._graphs is None:
            return step
        captured = (settings, self._adam_settings)
        if self._replayed is None or self._replayed[0] != captured:
            self._replayed = (captured, self._graphs.replaying(step))
        return self._replayed[1]

    def _step(self, settings: StepSettings, minibatch: Batch) -> Batch:
        """Train on a minibatch. Return its terms and values, each [rows], and the gradient's norm, [1]."""
        terms = self.take_gradient(minibatch, settings)
        gradient, adam = self.networks.gradient, self._adam_settings
        norm = take_step(gradient, self._slots, adam, settings.grad_clip, settings.learners, returns_norm=True)
        return terms | {"norm": norm}

    def take_gradient(self, batch: Batch, settings: StepSettings) -> Batch:
        """Write the gradient of a minibatch's mean loss to `networks.gradient`. Return its terms and values, [rows].

        The columns of `batch` are [rows, ...], and one is "features".
        """
        rows, gradient = len(batch["features"]), self.networks.gradient
        blocks = math.ceil(rows * self.networks.bytes_per_row / CACHED_BYTES) if gradient.is_cpu else 1
        if blocks <= 1:
            return self._block_gradient(batch, settings)
        total = torch.zeros_like(gradient)
        outputs = []
        for block in _split(batch, blocks):
            outputs.append(self._block_gradient(block, settings))
            total.add_(gradient, alpha=len(block["features"]) / rows)
        gradient.copy_(total)
        return _joined(outputs)

    def _block_gradient(self, batch: Batch, settings: StepSettings) -> Batch:
        """Do as `take_gradient` does, in one pass."""
        coefficients, networks = settings.coefficients, self.networks
        outputs, values = networks.forward(batch["features"])
        if networks.log_std is None:
            adjoint, terms = loss_gradients.categorical_adjoint(outputs, batch, coefficients, self.counts)
        else:
            adjoint, terms = loss_gradients.gaussian_adjoint(outputs, networks.log_std, batch, coefficients)
        clipped = clip_unpadded_rows(as_tensor(adjoint.T), settings.adjoint_limit, settings.adjoint_stats)
        adjoint = as_array(clipped).T
        if networks.log_std_gradient is not None:
            networks.log_std_gradient[...] = adjoint[len(outputs) :].mean(1)
        networks.backward(adjoint[: len(outputs)], loss_gradients.value_adjoint(values, batch, coefficients))
        given = {name: term for name, term in terms._asdict().items() if term is not None}
        return given | {"values": values + 0}  # a copy, since the next pass overwrites them


def _split(batch: Batch, parts: int) -> Iterator[Batch]:
    """Cut [rows, ...] columns into parts of consecutive rows, as `tensor_split` does."""
    size, longer = divmod(len(batch["actions"]), parts)
    for start, end in pairwise(part * size + min(part, longer) for part in range(parts + 1)):
        yield {name: column[start:end] for name, column in batch.items()}


def _joined(parts: Sequence[Batch]) -> Batch:
    """Concatenate the parts' [rows] columns."""
    return {name: library_of(first).concatenate([part[name] for part in parts]) for name, first in parts[0].items()}
