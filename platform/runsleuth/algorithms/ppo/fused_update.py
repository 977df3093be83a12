"""PPO's gradient steps for two dense networks, without autograd and with the adjoint clip.

A step works on one flat copy of the weights, with one flat Adam. All state is copied back to the modules and their
torch optimizer, so checkpoints, exports and `set_weights` are unaffected.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from runsleuth.adjoint import AdjointStats, clip_unpadded_rows
from runsleuth.algorithms.ppo import loss_gradients
from runsleuth.algorithms.ppo.loss import EpochRecord, PolicyTerms, PPOCoefficients, mean_losses, row_losses
from runsleuth.algorithms.ppo.stacked_networks import StackedNetworks
from runsleuth.learners.cuda_graphs import CudaGraphs, Step
from runsleuth.learners.flat_adamw import adam_state, clip_divisor
from runsleuth.models.dense import Dense
from runsleuth.models.imitation import TEACHER_ACTIONS, imitation_adjoint
from runsleuth.models.statistics import standardized
from runsleuth.torch_private import adamw_settings, adamw_steps, copy_each

Batch = dict[str, Tensor]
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
        with torch.inference_mode():  # Each small operation costs a sixth less than under `no_grad`.
            for flat in (self.networks.weights, *self._adam.values()):
                flat.zero_()  # A failed update may have left NaN in the padding.
            copy_each([*self._copies, self._steps], [*originals, states[0]["step"]])
            yield
            copy_each(originals, self._copies)
            copy_each([state["step"] for state in states], [self._steps] * len(states))

    def epoch(self, features: Tensor, batch: Batch, minibatches: int, settings: StepSettings) -> EpochRecord:
        """Shuffle the rows and take a step for each minibatch. Call it inside `updating`.

        Args:
            features: [rows, features], the encoded observations.
            batch: the other columns, each [rows, ...].
        """
        order = torch.randperm(len(features), device=features.device)
        shuffled = {name: column.index_select(0, order) for name, column in batch.items()}
        parts = {name: column.tensor_split(minibatches) for name, column in shuffled.items()}
        step = self._step_for(settings)
        steps = []
        for index, rows in enumerate(order.tensor_split(minibatches)):
            minibatch = {name: column[index] for name, column in parts.items()}
            if settings.standardizes and len(rows) > 1:
                minibatch["advantages"].copy_(standardized(minibatch["advantages"]))
            # The features are the widest column, and are gathered only now so that they are in the cache.
            steps.append(step(minibatch | {"features": features.index_select(0, rows)}))

        recorded = {name: torch.cat([outputs[name] for outputs in steps]) for name in steps[0]}
        terms = PolicyTerms(recorded["log_ratios"], recorded["entropy"], recorded.get("barrier"))
        losses = row_losses(terms, recorded["values"], shuffled, settings.coefficients)
        log_std = self.networks.log_std
        return EpochRecord(
            means=mean_losses(*losses, terms.entropy),
            log_ratios=terms.log_ratios,
            gradient_norms=recorded["norm"],
            action_std=None if log_std is None else log_std.exp().mean(),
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
        terms, values = self.take_gradient(minibatch["features"], minibatch, settings)
        given = {name: term for name, term in terms._asdict().items() if term is not None}
        return given | {"values": values, "norm": self._optimizer_step(settings)[None]}

    def _optimizer_step(self, settings: StepSettings) -> Tensor:
        """Take one AdamW step, and return the gradient's norm before clipping."""
        gradient = self.networks.gradient
        if settings.learners > 1:
            torch.distributed.all_reduce(gradient.div_(settings.learners))
        norm: Tensor = torch.linalg.vector_norm(gradient)
        divisor = clip_divisor(norm, settings.grad_clip) if settings.grad_clip else None
        mean, mean_square = self._adam.values()
        weights = self.networks.weights
        adamw_steps([weights], [gradient], [mean], [mean_square], [self._steps], self._adam_settings, divisor)
        return norm

    def take_gradient(self, features: Tensor, batch: Batch, settings: StepSettings) -> tuple[PolicyTerms, Tensor]:
        """Write the gradient of a minibatch's mean loss to `networks.gradient`.

        Return its terms, and its values, [rows].
        `features` is [rows, features], and the columns of `batch` are [rows, ...].
        """
        blocks = math.ceil(len(features) * self.networks.bytes_per_row / CACHED_BYTES) if features.is_cpu else 1
        if blocks <= 1:
            return self._block_gradient(features, batch, settings)
        gradient = torch.zeros_like(self.networks.gradient)
        parts = {name: column.tensor_split(blocks) for name, column in batch.items()}
        outputs = []
        for index, block in enumerate(features.tensor_split(blocks)):
            terms, values = self._block_gradient(block, {name: part[index] for name, part in parts.items()}, settings)
            gradient.add_(self.networks.gradient, alpha=len(block) / len(features))
            outputs.append((*terms, values))
        self.networks.gradient.copy_(gradient)
        log_ratios, entropy, barriers, all_values = zip(*outputs, strict=True)
        barrier = None if terms.barrier is None else torch.cat(barriers)
        return PolicyTerms(torch.cat(log_ratios), torch.cat(entropy), barrier), torch.cat(all_values)

    def _block_gradient(self, features: Tensor, batch: Batch, settings: StepSettings) -> tuple[PolicyTerms, Tensor]:
        """Do as `take_gradient` does, in one pass."""
        coefficients = settings.coefficients
        networks = self.networks
        outputs, values = networks.forward(features)
        imitation = (
            imitation_adjoint(outputs, networks.log_std, batch, self.counts) if TEACHER_ACTIONS in batch else None
        )
        if networks.log_std is not None:
            adjoint, terms = loss_gradients.gaussian_adjoint(outputs, networks.log_std, batch, coefficients)
        elif self.counts:
            adjoint, terms = loss_gradients.multi_categorical_adjoint(outputs, batch, coefficients, self.counts)
        else:
            adjoint, terms = loss_gradients.categorical_adjoint(outputs, batch, coefficients)
        if imitation is not None:
            adjoint = imitation.add_(adjoint)
        adjoint = clip_unpadded_rows(adjoint.T, settings.adjoint_limit, settings.adjoint_stats).T
        if networks.log_std is not None:
            adjoint, log_std_adjoint = adjoint.chunk(2)
            torch.mean(log_std_adjoint, dim=1, keepdim=True, out=networks.log_std_gradient)
        networks.backward(adjoint, loss_gradients.value_adjoint(values, batch, coefficients))
        return terms, values.clone()
