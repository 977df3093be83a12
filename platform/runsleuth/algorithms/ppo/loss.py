"""PPO's loss, and the metrics that show how far an update has moved the policy.

A `batch` has RLlib's columns. `action_logp`, `advantages`, `value_targets` and `vf_preds` are [rows], `actions` is
[rows] or [rows, dimensions], and any `action_mask` is [rows, logits].
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from runsleuth.models.distributions import log_barrier, log_probability_and_entropy
from runsleuth.models.imitation import TEACHER_ACTIONS, TEACHER_WEIGHTS, imitation_loss

PPO_LOSS_NAMES = ("total_loss", "policy_loss", "vf_loss", "entropy")


@dataclass(frozen=True)
class PPOCoefficients:
    """The clip ranges in PPO's loss, and the weights of its terms."""

    ratio_clip: float  # how far the probability ratio may move from 1
    value_clip: float  # the cap on a squared value error
    value: float
    entropy: float
    log_barrier: float = 0.0
    value_range: float | None = None  # how far a value may move from its estimate at sampling


class PPOLosses(NamedTuple):
    """The losses of one minibatch. Only the total has a gradient."""

    total: Tensor  # a scalar
    means: Tensor  # [4], in the order of `PPO_LOSS_NAMES`
    log_ratios: Tensor  # [rows], log(probability now / probability at sampling)
    inputs: Tensor  # [rows, input width], of the action distribution


class PolicyTerms(NamedTuple):
    """The terms of the loss that depend on the action distribution. Each is [rows]."""

    log_ratios: Tensor
    entropy: Tensor
    barrier: Tensor | None  # None where the loss has no log barrier


class EpochRecord(NamedTuple):
    """The metrics of one epoch, still on the device."""

    means: Tensor  # [4], in the order of `PPO_LOSS_NAMES`
    log_ratios: Tensor  # [rows]
    gradient_norms: Tensor  # [measured minibatches], before the global clip
    action_std: Tensor | None  # a scalar, for Gaussian actions


def surrogate_loss(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return PPO's clipped policy loss. `log_ratios`, `advantages` and the result are [rows].

        ratio = probability / old probability
        loss = -min(ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage)

    Schulman et al. (2017), "Proximal Policy Optimization Algorithms", equation 7.
    """
    ratio = log_ratios.exp()
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - clip, 1 + clip) * advantages
    return -torch.minimum(unclipped, clipped)


def value_loss(values: Tensor, targets: Tensor, limit: float) -> Tensor:
    """Return `min((value - target)^2, limit)`, as RLlib's PPO does. The tensors and the result are [rows]."""
    # Cap before squaring: a square that overflows would send 0 * inf back.
    largest_error = math.sqrt(limit)
    return (values - targets).clamp(-largest_error, largest_error).square()


def clipped_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip_range: float, limit: float) -> Tensor:
    """Return the larger of two value losses, so that nothing is gained by moving a value beyond `clip_range`.

        loss = max(value_loss(value), value_loss(old value + clamp(value - old value, -clip_range, clip_range)))

    Engstrom et al. (2020), "Implementation Matters in Deep Policy Gradients: A Case Study on PPO and TRPO".

    The tensors and the result are [rows].
    """
    clipped = old_values + (values - old_values).clamp(-clip_range, clip_range)
    return torch.maximum(value_loss(values, targets, limit), value_loss(clipped, targets, limit))


def policy_terms(
    inputs: Tensor, batch: Mapping[str, Tensor], coefficients: PPOCoefficients, counts: Sequence[int] = ()
) -> PolicyTerms:
    """Return the terms of the loss that depend on the action distribution, from its `inputs`, [rows, input width]."""
    log_probabilities, entropy = log_probability_and_entropy(inputs, batch["actions"], counts)
    barrier = log_barrier(inputs, legal=batch.get("action_mask")) if coefficients.log_barrier else None
    return PolicyTerms(log_probabilities - batch["action_logp"], entropy, barrier)


def row_losses(
    terms: PolicyTerms, values: Tensor, batch: Mapping[str, Tensor], coefficients: PPOCoefficients
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's total loss, policy loss and value loss. `values` and the three results are [rows].

        total = policy loss + c_value * value loss - c_entropy * entropy + c_log_barrier * log barrier

    Schulman et al. (2017), "Proximal Policy Optimization Algorithms", equation 9, with the log barrier added.
    """
    policy = surrogate_loss(terms.log_ratios, batch["advantages"], clip=coefficients.ratio_clip)
    targets = batch["value_targets"]
    if coefficients.value_range is None:
        value = value_loss(values, targets, limit=coefficients.value_clip)
    else:
        value = clipped_value_loss(
            values, batch["vf_preds"], targets, clip_range=coefficients.value_range, limit=coefficients.value_clip
        )
    total = policy.add(value, alpha=coefficients.value)
    if coefficients.entropy:  # without it, the backward pass skips the entropy
        total = total.sub(terms.entropy, alpha=coefficients.entropy)
    if terms.barrier is not None:
        total = total.add(terms.barrier, alpha=coefficients.log_barrier)
    return total, policy, value


def mean_losses(total: Tensor, policy: Tensor, value: Tensor, entropy: Tensor) -> Tensor:
    """Return the means of four [rows] tensors, in the order of `PPO_LOSS_NAMES`. Only the total keeps its gradient."""
    return torch.stack([total, policy.detach(), value.detach(), entropy.detach()]).mean(dim=1)


def ppo_losses(
    inputs: Tensor,
    values: Tensor,
    batch: Mapping[str, Tensor],
    coefficients: PPOCoefficients,
    counts: Sequence[int] = (),
) -> PPOLosses:
    """Return a minibatch's mean losses.

    Args:
        inputs: [rows, input width], of the action distribution.
        values: [rows].
        counts: for MultiDiscrete actions, the number of values of each choice.
    """
    terms = policy_terms(inputs, batch, coefficients, counts)
    means = mean_losses(*row_losses(terms, values, batch, coefficients), terms.entropy)
    total = means[0]
    if TEACHER_ACTIONS in batch:  # The runners report this term, so it is not among the means.
        total = total + (batch[TEACHER_WEIGHTS] * imitation_loss(inputs, batch[TEACHER_ACTIONS], counts)).mean()
    log_ratios = terms.log_ratios.detach()
    return PPOLosses(total=total, means=means.detach(), log_ratios=log_ratios, inputs=inputs.detach())


def ratio_metrics(log_ratios: Tensor, clip: float, valid: Tensor | None = None) -> dict[str, Tensor]:
    """Return the approximate KL divergence of the policy from the one that sampled, and the share of clipped ratios.

        approx_kl = mean(ratio - 1 - log ratio)

    That estimate is unbiased and never negative: Schulman (2020), "Approximating KL Divergence".

    `log_ratios` is [rows] or [sequences, steps]. `valid` has the same shape, and marks the rows that count.
    """
    if valid is not None:
        log_ratios = log_ratios.where(valid, 0)  # Such a row adds nothing to either sum.
    rows = log_ratios.numel() if valid is None else valid.sum().clamp(min=1)
    excess = log_ratios.expm1()
    return {"approx_kl": (excess - log_ratios).sum() / rows, "clip_fraction": (excess.abs() > clip).sum() / rows}


def update_metrics(epochs: Sequence[EpochRecord], ratio_clip: float) -> dict[str, Tensor]:
    """Return an update's metrics, each a mean over its epochs. They stay on the device."""
    means = torch.stack([epoch.means for epoch in epochs]).mean(dim=0)
    metrics = dict(zip(PPO_LOSS_NAMES, means, strict=True))
    metrics |= ratio_metrics(torch.cat([epoch.log_ratios for epoch in epochs]), ratio_clip)
    metrics["grad_norm"] = torch.cat([epoch.gradient_norms for epoch in epochs]).mean()
    deviations = [epoch.action_std for epoch in epochs if epoch.action_std is not None]
    if deviations:
        metrics["action_std"] = torch.stack(deviations).mean()
    return metrics
