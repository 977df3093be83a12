"""The derivatives of PPO's loss with respect to the networks' outputs, without autograd. `ppo.loss` defines the loss.

Each adjoint is that of one sample's loss. Outputs and adjoints are laid out as [outputs, rows], and the columns of
`batch` as [rows, ...]. Tests compare the adjoints with autograd's.

In the equations, `weight` is what `_surrogate_weights` returns: ratio * advantage, or 0 where the ratio is clipped.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from runsleuth.algorithms.ppo.loss import PolicyTerms, PPOCoefficients, policy_terms, row_losses, value_loss
from runsleuth.models.distributions import ILLEGAL_LOGIT, masked
from runsleuth.small_ops import exp, scalar

Batch = Mapping[str, Tensor]


def _surrogate_weights(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return minus the derivative of the surrogate loss with respect to the log-probability.

    That is ratio * advantage, or 0 where the ratio is clipped. All the tensors are [rows].
    """
    ratio = exp(log_ratios)
    unclipped = ratio * advantages
    clipped = ratio.clamp_(1 - clip, 1 + clip).mul_(advantages)
    return unclipped.mul_(unclipped <= clipped)


def categorical_adjoint(logits: Tensor, batch: Batch, coefficients: PPOCoefficients) -> tuple[Tensor, PolicyTerms]:
    """Return the adjoint of a Discrete action's logits, and each row's terms of the loss.

        adjoint = weight * (p - one hot) + c_entropy * p * (log p + entropy)
                  + c_log_barrier * (p - legal / sum(legal))

    `logits` is [actions, rows], and is overwritten. The adjoint has the same shape.
    """
    legal = None
    if "action_mask" in batch:
        legal = batch["action_mask"].T.to(logits.dtype, memory_format=torch.contiguous_format)
        logits.add_(scalar(1) - legal, alpha=ILLEGAL_LOGIT)
    log_probabilities = logits.log_softmax(dim=0)
    probabilities = exp(log_probabilities)
    entropy = (probabilities * log_probabilities).sum(dim=0).neg_()
    actions = batch["actions"][None]
    log_ratios = log_probabilities.gather(0, actions)[0].sub_(batch["action_logp"])
    weight = _surrogate_weights(log_ratios, batch["advantages"], coefficients.ratio_clip)

    factor = weight
    if coefficients.entropy:
        factor = weight.add(log_probabilities + entropy, alpha=coefficients.entropy)
    adjoint = (probabilities * factor).scatter_add_(0, actions, weight.neg_()[None])
    barrier = None
    if coefficients.log_barrier:
        uniform = 1 / len(logits) if legal is None else legal.div_(legal.sum(dim=0))
        adjoint.add_(probabilities.sub_(uniform), alpha=coefficients.log_barrier)
        barrier = log_probabilities.mul_(uniform).sum(dim=0).neg_()
    return adjoint, PolicyTerms(log_ratios, entropy, barrier)


def gaussian_adjoint(
    means: Tensor, log_std: Tensor, batch: Batch, coefficients: PPOCoefficients
) -> tuple[Tensor, PolicyTerms]:
    """Return the adjoint of the means and then of the log deviations, and each row's terms of the loss.

        distance = (mean - action) / std
        adjoint = [weight * distance / std,  weight * (1 - distance^2) - c_entropy]

    `means` is [dimensions, rows], and is overwritten. `log_std` is [dimensions, 1], and the adjoint is
    [2 * dimensions, rows].
    """
    precision = exp(log_std).reciprocal_()
    distances = means.sub_(batch["actions"].T).mul_(precision)
    squares = distances * distances
    log_normaliser = log_std.sum() + scalar(len(means) * math.log(2 * math.pi) / 2)
    log_ratios = log_normaliser.neg().sub(squares.sum(dim=0), alpha=0.5).sub_(batch["action_logp"])
    weight = _surrogate_weights(log_ratios, batch["advantages"], coefficients.ratio_clip)

    mean_adjoint = distances.mul_(precision).mul_(weight)
    log_std_adjoint = torch.addcmul(weight - scalar(coefficients.entropy), squares, weight, value=-1)
    entropy = (log_normaliser + scalar(len(means) / 2)).expand_as(log_ratios)
    return torch.cat([mean_adjoint, log_std_adjoint]), PolicyTerms(log_ratios, entropy, barrier=None)


def multi_categorical_adjoint(
    logits: Tensor, batch: Batch, coefficients: PPOCoefficients, counts: Sequence[int]
) -> tuple[Tensor, PolicyTerms]:
    """Return the adjoint of MultiDiscrete logits, [sum(counts), rows], and each row's terms of the loss.

    This one uses autograd, since the choices differ in size.
    """
    with torch.inference_mode(False), torch.enable_grad():
        # Autograd rejects tensors that were made in inference mode, but accepts copies of them.
        batch = {name: column.clone() for name, column in batch.items()}
        rows = logits.T.clone().requires_grad_()
        inputs = masked(rows, batch["action_mask"]) if "action_mask" in batch else rows
        terms = policy_terms(inputs, batch, coefficients, counts)
        # The value loss has no part in this adjoint, so any values will do.
        total, _, _ = row_losses(terms, batch["value_targets"], batch, coefficients)
        (adjoint,) = torch.autograd.grad(total.sum(), rows)
    return adjoint.T, terms


def value_adjoint(values: Tensor, batch: Batch, coefficients: PPOCoefficients) -> Tensor:
    """Return the adjoint of `values`, [rows]: 2 * c_value * error, or 0 where either value clip is active."""
    targets = batch["value_targets"]
    errors = values - targets
    is_clipped = errors.abs() > scalar(math.sqrt(coefficients.value_clip))
    if coefficients.value_range is not None:
        changes = values - batch["vf_preds"]
        clipped_values = batch["vf_preds"] + changes.clamp(-coefficients.value_range, coefficients.value_range)
        clipped_is_worse = value_loss(clipped_values, targets, coefficients.value_clip) > errors.square()
        is_clipped |= clipped_is_worse & (changes.abs() > coefficients.value_range)
    return errors.masked_fill_(is_clipped, 0).mul_(scalar(2 * coefficients.value))
