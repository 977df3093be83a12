"""Advantages and losses, as plain tensor functions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

ClampMode = Literal["none", "universal", "aggressive"]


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


def action_terms(inputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    return (gaussian if actions.is_floating_point() else categorical)(inputs, actions)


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
    log_probabilities, entropy = action_terms(inputs, actions)
    policy = surrogate_loss(log_probabilities, batch["action_logp"], batch["advantages"], coefficients.ratio_clip)
    value = value_loss(values, batch["value_targets"], coefficients.value_clip)
    total = policy.add(value, alpha=coefficients.value)
    if coefficients.entropy:  # without it, the backward pass skips the entropy
        total = total.sub(entropy, alpha=coefficients.entropy)
    if coefficients.log_barrier:
        total = total.add(log_barrier(inputs, batch.get("action_mask")), alpha=coefficients.log_barrier)
    return torch.stack([total, policy.detach(), value.detach(), entropy.detach()]).mean(dim=1)


def discounted_returns(rewards: Tensor, gamma: float) -> Tensor:
    """Of whole episodes, each followed by zeros. Shape: [steps, episodes]. A NaN spoils only the steps up to it."""
    returns = rewards.clone()
    for step in reversed(range(len(returns) - 1 if gamma else 0)):
        returns[step] += gamma * returns[step + 1]
    return returns


def search_reward(solved: Tensor, length: Tensor, distinct_actions: Tensor) -> Tensor:
    """One reward for a whole attempt: success first, then brevity, then variety."""
    return torch.where(solved, 1 + length.double() ** -0.1 + 0.01 * distinct_actions.double().sqrt(), -0.01)


def reinforce_loss(log_probabilities: Tensor, returns: Tensor) -> Tensor:
    """A sum over steps, and not a mean. `returns` are standardised over the whole batch."""
    return -(log_probabilities * returns).sum()


def order_log_probabilities(logits: Tensor, order: Tensor) -> Tensor:
    """Shapes: [slates, steps, candidates] and [slates, steps], in which a negative entry is padding."""
    picks = logits.log_softmax(dim=2).gather(2, order.clamp(min=0)[..., None])[..., 0]
    return picks.where(order >= 0, 0).sum(dim=1)


def clamp_weights(log_weights: Tensor, limit: float, mode: ClampMode) -> Tensor:
    """Importance weights, bounded to trade bias for variance: `universal` caps them, and `aggressive` drops them."""
    if mode == "none":
        return log_weights.exp()
    # Cap before the exponential: a weight that overflows would send 0 * inf back.
    capped = log_weights.clamp(max=math.log(limit)).exp()
    return capped if mode == "universal" else capped.where(log_weights <= math.log(limit), 0)


def ips_loss(
    log_probabilities: Tensor, logged: Tensor, rewards: Tensor, baseline: Tensor, mode: ClampMode, limit: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Seq2Slate's loss, and the figures that describe it. `logged` holds the logging policy's log-probabilities."""
    log_weights, advantages = log_probabilities - logged, rewards - baseline.detach()
    clamped = clamp_weights(log_weights, limit, mode)
    loss = -(clamped * advantages).mean()
    with torch.no_grad():
        weights = log_weights.exp()
        return loss, {
            "policy_loss": loss.detach(),
            "ips_loss": -(weights * rewards).mean(),
            "clamped_ips_loss": -(clamped * rewards).mean(),
            "mean_weight": weights.mean(),
            "max_weight": weights.max(),
            "effective_sample_size": 1 / log_weights.softmax(dim=0).square().sum(),
            "mean_advantage": advantages.mean(),
            "logged_slate_probability": log_probabilities.exp().mean(),
        }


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
