"""SAC's policy and losses as plain tensor functions, each with its analytic gradient.

Haarnoja et al. (2018), "Soft Actor-Critic Algorithms and Applications".

The Q-values of both critics come as one tensor, [2, rows]. Log-probabilities are [rows], and the temperature is a
scalar. An adjoint here is that of one row's loss, so it is `rows` times that of the mean loss.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from runsleuth.small_ops import exp, scalar

LOG_STD_RANGE = (-20.0, 2.0)  # Beyond it, the deviation would vanish or push every action to a bound.
LOG_NORMAL_PEAK = -0.5 * math.log(2 * math.pi)


class Sample(NamedTuple):
    """Sampled actions, and the intermediate values that their gradient needs."""

    actions: Tensor  # [rows, actions], in [-1, 1]
    log_probabilities: Tensor  # [rows]
    offsets: Tensor  # [rows, actions], from the means, before tanh
    is_clamped: Tensor  # [rows, actions], true where the log deviation lay outside its range


def squashed_sample(outputs: Tensor, noise: Tensor) -> Sample:
    """Sample actions from a Gaussian through tanh.

        u = mean + std * noise
        action = tanh(u)
        log p = sum(log N(u; mean, std) - log(1 - tanh(u)^2))

    `outputs` is [rows, 2 * actions], the means and then the log deviations. `noise` is [rows, actions], and is
    standard normal.
    """
    means, raw_log_std = outputs.chunk(2, dim=1)
    log_std = raw_log_std.clamp(*LOG_STD_RANGE)
    offsets = exp(log_std) * noise
    unsquashed = means + offsets
    doubled = unsquashed + unsquashed
    # log(1 - tanh(u)^2) = log 4 + 2u - 2 softplus(2u). The left side is log(0) once tanh(u) rounds to 1, near u = 9.
    log_slope = doubled.sub(softplus(doubled), alpha=2)
    log_densities = scalar(LOG_NORMAL_PEAK - math.log(4)) - log_std.addcmul(noise, noise, value=0.5) - log_slope
    actions = torch.add(scalar(-1), doubled.sigmoid(), alpha=2)  # `tanh` would wake all torch's threads.
    return Sample(actions, log_densities.sum(dim=1), offsets, log_std != raw_log_std)


def soft_values(q_values: Tensor, log_probabilities: Tensor, temperature: Tensor) -> Tensor:
    """Return min(Q1, Q2) - temperature * log p, the value with its entropy bonus: [rows], from [2, rows] and [rows]."""
    return q_values.amin(dim=0).addcmul(temperature, log_probabilities, value=-1)


def critic_loss(errors: Tensor) -> Tensor:
    """Return the mean over rows of half the squared error, summed over both critics.

    `errors` is [2, rows], the Q-values minus their targets. It is also the adjoint of the Q-values.
    """
    return 0.5 * errors.square().sum(dim=0).mean()


def actor_loss(q_values: Tensor, log_probabilities: Tensor, temperature: Tensor) -> Tensor:
    """Return minus the mean soft value of newly sampled actions, from Q-values, [2, rows], and log p, [rows]."""
    return -soft_values(q_values, log_probabilities, temperature).mean()


def q_value_adjoint(q_values: Tensor) -> Tensor:
    """Return the adjoint of the Q-values under the actor loss, [2, rows]: -1 at the lower of each pair, else 0."""
    first_is_lower = (q_values[0] <= q_values[1]).to(q_values.dtype)
    return torch.stack([-first_is_lower, first_is_lower - scalar(1)])


def output_adjoint(sample: Sample, action_adjoint: Tensor, temperature: Tensor) -> Tensor:
    """Return the adjoint of the policy's outputs under the actor loss, as [rows, 2 * actions].

        d loss / d u = action_adjoint * (1 - action^2) + temperature * 2 * action
        d loss / d mean = d loss / d u
        d loss / d log std = d loss / d u * (u - mean) - temperature

    `action_adjoint`, [rows, actions], is the critics' gradient. The terms with the temperature come from log p.
    """
    actions = sample.actions
    through_tanh = action_adjoint.addcmul(action_adjoint * actions, actions, value=-1)
    mean_adjoint = through_tanh.addcmul(temperature, actions, value=2)
    log_std_adjoint = (mean_adjoint * sample.offsets - temperature).masked_fill(sample.is_clamped, 0)
    return torch.cat([mean_adjoint, log_std_adjoint], dim=1)


def temperature_gradient(entropy: Tensor, target_entropy: float) -> Tensor:
    """Return the log temperature's gradient, from the scalar mean `entropy`. Above the target, the temperature falls.

        loss = log(temperature) * (entropy - target)

    The paper has the temperature itself in place of its log. That gradient would fade as the temperature falls.
    """
    return entropy - scalar(target_entropy)
