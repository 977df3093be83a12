"""SAC's policy and losses as plain functions of arrays or tensors, each with its analytic gradient.

Haarnoja et al. (2018), "Soft Actor-Critic Algorithms and Applications".

The Q-values of both critics come as one array, [2, rows]. Log-probabilities are [rows], and the temperature is a
scalar. An adjoint here is that of one row's loss, so it is `rows` times that of the mean loss.
"""

import math
from typing import NamedTuple

from runsleuth.arrays import Array, as_dtype, library_of

LOG_STD_RANGE = (-20.0, 2.0)  # Beyond it, the deviation would vanish or push every action to a bound.
LOG_NORMAL_PEAK = -0.5 * math.log(2 * math.pi)


class Sample(NamedTuple):
    """Sampled actions, and the intermediate values that their gradient needs."""

    actions: Array  # [rows, actions], in [-1, 1]
    log_probabilities: Array  # [rows]
    offsets: Array  # [rows, actions], from the means, before tanh
    is_clamped: Array  # [rows, actions], true where the log deviation lay outside its range


def squashed_sample(outputs: Array, noise: Array) -> Sample:
    """Sample actions from a Gaussian through tanh.

        u = mean + std * noise
        action = tanh(u)
        log p = sum(log N(u; mean, std) - log(1 - tanh(u)^2))

    `outputs` is [rows, 2 * actions], the means and then the log deviations. `noise` is [rows, actions], and is
    standard normal.
    """
    library = library_of(outputs)
    means, raw_log_std = outputs[:, : noise.shape[1]], outputs[:, noise.shape[1] :]
    log_std = raw_log_std.clip(*LOG_STD_RANGE)
    offsets = library.exp(log_std) * noise
    unsquashed = means + offsets
    # log(1 - tanh(u)^2) = log 4 + d - 2 log(1 + exp(d)), with d = -2 |u|. The left side is log(0) from near u = 9.
    doubled = -2 * abs(unsquashed)
    log_slope = doubled - 2 * library.log(1 + library.exp(doubled))
    log_densities = (LOG_NORMAL_PEAK - math.log(4)) - 0.5 * noise * noise - log_std - log_slope
    return Sample(library.tanh(unsquashed), log_densities.sum(1), offsets, log_std != raw_log_std)


def soft_values(q_values: Array, log_probabilities: Array, temperature: Array) -> Array:
    """Return min(Q1, Q2) - temperature * log p, the value with its entropy bonus: [rows], from [2, rows] and [rows].

    The actor's loss is minus its mean, for newly sampled actions.
    """
    return library_of(q_values).minimum(q_values[0], q_values[1]) - temperature * log_probabilities


def critic_loss(errors: Array) -> Array:
    """Return the mean over rows of half the squared error, summed over both critics.

    `errors` is [2, rows, ...], the Q-values minus their targets. It is also the adjoint of the Q-values.
    """
    return 0.5 * (errors * errors).sum(0).mean()


def q_value_adjoint(q_values: Array) -> Array:
    """Return the adjoint of the Q-values under the actor loss, [2, rows]: -1 at the lower of each pair, else 0."""
    first_is_lower = as_dtype(q_values[0] <= q_values[1], "float32")
    return library_of(q_values).stack([-first_is_lower, first_is_lower - 1])


def output_adjoint(sample: Sample, action_adjoint: Array, temperature: Array) -> Array:
    """Return the adjoint of the policy's outputs under the actor loss, as [rows, 2 * actions].

        d loss / d u = action_adjoint * (1 - action^2) + temperature * 2 * action
        d loss / d mean = d loss / d u
        d loss / d log std = d loss / d u * (u - mean) - temperature

    `action_adjoint`, [rows, actions], is the critics' gradient. The terms with the temperature come from log p.
    """
    actions, library = sample.actions, library_of(action_adjoint)
    mean_adjoint = action_adjoint * (1 - actions * actions) + 2 * temperature * actions
    log_std_adjoint = library.where(sample.is_clamped, 0, mean_adjoint * sample.offsets - temperature)
    return library.concatenate([mean_adjoint, log_std_adjoint], 1)


def temperature_gradient(entropy: Array, target_entropy: float) -> Array:
    """Return the log temperature's gradient, from the scalar mean `entropy`. Above the target, the temperature falls.

        loss = log(temperature) * (entropy - target)

    The paper has the temperature itself in place of its log. That gradient would fade as the temperature falls.
    """
    return entropy - target_entropy
