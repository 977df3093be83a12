"""Defines PPO's loss, and the figures that show how far an update has moved the policy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from runsleuth.nn.distributions import log_barrier, log_probability_and_entropy

PPO_LOSS_NAMES = ("total_loss", "policy_loss", "vf_loss", "entropy")


@dataclass(frozen=True)
class PPOCoefficients:
    """Holds the limits in PPO's loss, and the weights of its terms."""

    ratio_clip: float  # how far the probability ratio may move from 1
    value_clip: float  # the cap on a squared value error
    value: float
    entropy: float
    log_barrier: float = 0.0
    value_range: float | None = None  # how far a value may move from its estimate at sampling


class PPOLosses(NamedTuple):
    """Holds what one minibatch gives. Only the total has a gradient."""

    total: Tensor
    means: Tensor  # in the order of `PPO_LOSS_NAMES`
    log_ratios: Tensor  # for each row, of its action's probability now to that at sampling
    inputs: Tensor  # of the action distribution


def surrogate_loss(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return PPO's clipped policy loss for each row.

        ratio = probability / old probability
        loss = -min(ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage)

    Schulman et al. (2017), "Proximal Policy Optimization Algorithms", equation 7.
    """
    ratio = log_ratios.exp()
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - clip, 1 + clip) * advantages
    return -torch.minimum(unclipped, clipped)


def value_loss(values: Tensor, targets: Tensor, limit: float) -> Tensor:
    """Return `min((value - target)^2, limit)` for each row, as RLlib's PPO does."""
    # Cap before squaring: a square that overflows would send 0 * inf back.
    largest_error = math.sqrt(limit)
    return (values - targets).clamp(-largest_error, largest_error).square()


def clipped_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, reach: float, limit: float) -> Tensor:
    """Return the larger of two value losses for each row, so that nothing is gained by moving beyond `reach`.

        loss = max(value_loss(value), value_loss(old value + clamp(value - old value, -reach, reach)))

    Engstrom et al. (2020), "Implementation Matters in Deep Policy Gradients: A Case Study on PPO and TRPO".
    """
    near = old_values + (values - old_values).clamp(-reach, reach)
    return torch.maximum(value_loss(values, targets, limit), value_loss(near, targets, limit))


def ppo_losses(
    inputs: Tensor,
    values: Tensor,
    batch: Mapping[str, Tensor],
    coefficients: PPOCoefficients,
    counts: Sequence[int] = (),
) -> PPOLosses:
    """Return the batch's mean losses.

        total = policy loss + c_value * value loss - c_entropy * entropy + c_log_barrier * log barrier

    Schulman et al. (2017), "Proximal Policy Optimization Algorithms", equation 9, with the log barrier added.

    `inputs` and `counts` are the action distribution's, and `batch` has RLlib's columns.
    """
    log_probabilities, entropy = log_probability_and_entropy(inputs, batch["actions"], counts)
    log_ratios = log_probabilities - batch["action_logp"]
    policy = surrogate_loss(log_ratios, batch["advantages"], clip=coefficients.ratio_clip)
    targets = batch["value_targets"]
    if coefficients.value_range is None:
        value = value_loss(values, targets, limit=coefficients.value_clip)
    else:
        value = clipped_value_loss(
            values, batch["vf_preds"], targets, reach=coefficients.value_range, limit=coefficients.value_clip
        )
    total = policy.add(value, alpha=coefficients.value)
    if coefficients.entropy:  # without it, the backward pass skips the entropy
        total = total.sub(entropy, alpha=coefficients.entropy)
    if coefficients.log_barrier:
        barrier = log_barrier(inputs, legal=batch.get("action_mask"))
        total = total.add(barrier, alpha=coefficients.log_barrier)
    means = torch.stack([total, policy.detach(), value.detach(), entropy.detach()]).mean(dim=1)
    return PPOLosses(total=means[0], means=means.detach(), log_ratios=log_ratios.detach(), inputs=inputs.detach())


def ratio_figures(log_ratios: Tensor, clip: float, valid: Tensor | None = None) -> dict[str, Tensor]:
    """Return the approximate KL divergence of the policy from the one that sampled, and the share of clipped ratios.

        approx_kl = mean(ratio - 1 - log ratio)

    That estimate is unbiased and never negative: Schulman (2020), "Approximating KL Divergence". `valid` marks the
    rows that count.
    """
    if valid is not None:
        log_ratios = log_ratios.where(valid, 0)  # Such a row adds nothing to either sum.
    rows = log_ratios.numel() if valid is None else valid.sum().clamp(min=1)
    excess = log_ratios.expm1()
    return {"approx_kl": (excess - log_ratios).sum() / rows, "clip_fraction": (excess.abs() > clip).sum() / rows}
