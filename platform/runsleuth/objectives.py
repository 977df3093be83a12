"""Advantages and losses, as plain tensor functions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


def generalized_advantages(
    rewards: Tensor, values: Tensor, terminated: Tensor, ended: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """GAE over a fragment. Shapes: `values` [steps + 1, envs], the rest and the result [steps, envs].

    `values[t + 1]` is the value of what step `t` led to, which for a truncated episode is its last
    observation. A step with a non-finite TD error comes back as NaN. The steps before it bootstrap there,
    as at a truncation, so it costs no other row.
    """
    if values.shape != (len(rewards) + 1, *rewards.shape[1:]):
        raise ValueError(f"values {list(values.shape)} must be one step longer than rewards {list(rewards.shape)}")
    errors = rewards + gamma * values[1:].masked_fill(terminated, 0) - values[:-1]
    bad = ~errors.isfinite()
    advantages = errors.masked_fill(bad, 0)
    decay = (~(ended | bad)).to(advantages.dtype) * (gamma * lambda_)
    # A scan by doubling: after each round, a step holds the sum over twice as many later steps.
    reach = 1
    while reach < len(advantages):
        advantages[:-reach] += decay[:-reach] * advantages[reach:]
        decay[:-reach] = decay[:-reach] * decay[reach:]
        reach *= 2
    return advantages.masked_fill(bad, math.nan)


def standardized(values: Tensor) -> Tensor:
    """Zero mean and unit deviation, with RLlib's floor on the deviation. float64, as squares may overflow."""
    wide = values.double()
    return ((wide - wide.mean()) / wide.std(correction=0).clamp(min=1e-4)).to(values.dtype)


def categorical(logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of its action, and its entropy. Shapes: [rows, choices] and [rows]."""
    log_probabilities = logits.log_softmax(dim=1)
    # Not `log_probabilities.exp()`: on a CPU that is several times slower where masked logits underflow.
    entropy = -(logits.softmax(dim=1) * log_probabilities).sum(dim=1)
    return log_probabilities.gather(1, actions[:, None])[:, 0], entropy


def gaussian(inputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """The same for a diagonal Gaussian. `inputs` holds the means, then the log deviations."""
    mean, log_std = inputs.chunk(2, dim=1)
    log_normaliser = (log_std + math.log(2 * math.pi) / 2).sum(dim=1)
    distance = ((actions - mean) * (-log_std).exp()).square().sum(dim=1)
    return -distance / 2 - log_normaliser, log_normaliser + mean.shape[1] / 2


def log_barrier(logits: Tensor, legal: Tensor | None) -> Tensor:
    """For each row, minus the mean log-probability of its legal actions.

    Entropy's pull on an action fades with that action's probability, so an action that is right only in rare
    states can die out before it is ever tried there. This pull stays the same however unlikely the action is.
    """
    if legal is None:
        return logits.logsumexp(dim=1) - logits.mean(dim=1)
    return logits.logsumexp(dim=1) - (logits * legal).sum(dim=1) / legal.sum(dim=1)


def surrogate_loss(log_probabilities: Tensor, old_log_probabilities: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's clipped policy loss for each row."""
    ratio = (log_probabilities - old_log_probabilities).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_loss(values: Tensor, targets: Tensor, limit: float) -> Tensor:
    """Each row's squared error, capped at `limit`."""
    # Cap before squaring: a square that overflows would send 0 * inf back.
    return (values - targets).clamp(-math.sqrt(limit), math.sqrt(limit)).square()


@dataclass(frozen=True)
class PPOCoefficients:
    ratio_clip: float
    value_clip: float
    value: float
    entropy: float
    log_barrier: float = 0.0


PPO_LOSS_NAMES = ("total_loss", "policy_loss", "vf_loss", "entropy")


def ppo_losses(inputs: Tensor, values: Tensor, batch: Mapping[str, Tensor], coefficients: PPOCoefficients) -> Tensor:
    """The means named in `PPO_LOSS_NAMES`. `inputs` are the action distribution's, and `batch` has RLlib's columns."""
    actions = batch["actions"]
    log_probabilities, entropy = (gaussian if actions.is_floating_point() else categorical)(inputs, actions)
    policy = surrogate_loss(log_probabilities, batch["action_logp"], batch["advantages"], coefficients.ratio_clip)
    value = value_loss(values, batch["value_targets"], coefficients.value_clip)
    total = policy.add(value, alpha=coefficients.value)
    if coefficients.entropy:  # without it, the backward pass skips the entropy
        total = total.sub(entropy, alpha=coefficients.entropy)
    if coefficients.log_barrier:
        total = total.add(log_barrier(inputs, batch.get("action_mask")), alpha=coefficients.log_barrier)
    return torch.stack([total, policy.detach(), value.detach(), entropy.detach()]).mean(dim=1)


@dataclass(frozen=True)
class Moments:
    """Count, mean and variance along the first axis, in float64."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    @staticmethod
    def of(values: Tensor) -> "Moments":
        variance, mean = torch.var_mean(values.double(), dim=0, correction=0)
        return Moments(mean.new_tensor(len(values)), mean, variance)

    def merged(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        share, shift = other.count / count, other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * shift.square()
        return Moments(count, self.mean + share * shift, variance)
