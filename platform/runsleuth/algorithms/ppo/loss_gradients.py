"""The derivatives of PPO's loss with respect to the networks' outputs, without autograd. `ppo.loss` defines the loss.

Each adjoint is that of one sample's loss. Outputs and adjoints are laid out as [outputs, rows], so that a reduction
over a few actions runs along whole vectors of rows. The columns of `batch` are [rows, ...]. Tests compare the adjoints
with autograd's.

In the equations, `weight` is what `_surrogate_weights` returns: ratio * advantage, or 0 where the ratio is clipped.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from runsleuth.algorithms.ppo.loss import PolicyTerms, PPOCoefficients
from runsleuth.arrays import Array, library_of
from runsleuth.models.distributions import ILLEGAL_LOGIT
from runsleuth.models.imitation import TARGET_DEVIATION, TEACHER_ACTIONS, TEACHER_WEIGHTS

Batch = Mapping[str, Array]


def _surrogate_weights(log_ratios: Array, advantages: Array, clip: float) -> Array:
    """Return minus the derivative of the surrogate loss with respect to the log-probability.

    That is ratio * advantage, or 0 where the ratio is clipped. All the arrays are [rows].
    """
    ratio = library_of(log_ratios).exp(log_ratios)
    unclipped = ratio * advantages
    return unclipped * (unclipped - advantages <= clip * abs(advantages))


class _Choice:
    """A categorical distribution for each row, from `logits`, [actions, rows]."""

    def __init__(self, logits: Array) -> None:
        xp = self._xp = library_of(logits)
        shifted = logits - xp.amax(logits, 0)
        odds = xp.exp(shifted)
        total = odds.sum(0)
        self.probabilities = odds / total
        self.log_probabilities = shifted - xp.log(total)
        self.entropy = -(self.probabilities * self.log_probabilities).sum(0)

    def log_probability(self, actions: Array) -> Array:
        """Return that of each row's action. Both are [rows]."""
        return self.log_probabilities[actions, self._xp.arange(len(actions), device=actions.device)]

    def cross_entropy_adjoint(self, actions: Array) -> Array:
        """Return `p - one hot`, [actions, rows]. `actions` is [rows]."""
        one_hot = self._xp.empty_like(self.probabilities)
        one_hot[...] = self._xp.arange(len(one_hot), device=actions.device)[:, None] == actions
        return self.probabilities - one_hot


def categorical_adjoint(
    logits: Array, batch: Batch, coefficients: PPOCoefficients, counts: Sequence[int]
) -> tuple[Array, PolicyTerms]:
    """Return the adjoint of a Discrete or MultiDiscrete action's logits, and each row's terms of the loss.

        adjoint = weight * (p - one hot) + c_entropy * p * (log p + entropy)
                  + c_log_barrier * (p - legal / sum(legal)) + teacher's weight * (p - teacher's one hot)

    `logits` and the adjoint are [actions, rows]. With `counts`, the equation holds for each choice's part of them.
    """
    xp, rows = library_of(logits), logits.shape[1]
    legal = None
    if "action_mask" in batch:
        legal = xp.empty_like(logits)
        legal[...] = batch["action_mask"].T
        logits = logits + (1 - legal) * ILLEGAL_LOGIT
    choices = [_Choice(logits[start:end]) for start, end in pairwise(accumulate([0, *(counts or [len(logits)])]))]
    actions = batch["actions"].reshape(rows, -1).T
    log_ratios = sum(map(_Choice.log_probability, choices, actions), -batch["action_logp"])
    weight = _surrogate_weights(log_ratios, batch["advantages"], coefficients.ratio_clip)

    adjoints = []
    for index, choice in enumerate(choices):
        adjoint = weight * choice.cross_entropy_adjoint(actions[index])
        if coefficients.entropy:
            adjoint += coefficients.entropy * choice.probabilities * (choice.log_probabilities + choice.entropy)
        if TEACHER_ACTIONS in batch:
            taught = batch[TEACHER_ACTIONS].reshape(rows, -1)[:, index]
            adjoint += batch[TEACHER_WEIGHTS] * choice.cross_entropy_adjoint(taught)
        adjoints.append(adjoint)
    barrier = None
    if coefficients.log_barrier:
        (choice,) = choices
        uniform = 1 / len(logits) if legal is None else legal / legal.sum(0)
        adjoint += coefficients.log_barrier * (choice.probabilities - uniform)
        barrier = -(choice.log_probabilities * uniform).sum(0)
    entropy = sum((choice.entropy for choice in choices[1:]), choices[0].entropy)
    return xp.concatenate(adjoints) if counts else adjoint, PolicyTerms(log_ratios, entropy, barrier)


def gaussian_adjoint(
    means: Array, log_std: Array, batch: Batch, coefficients: PPOCoefficients
) -> tuple[Array, PolicyTerms]:
    """Return the adjoint of the means and then of the log deviations, and each row's terms of the loss.

        distance = (mean - action) / std
        adjoint = [weight * distance / std,  weight * (1 - distance^2) - c_entropy]

    A teacher adds the same for its own action and weight, with `TARGET_DEVIATION^2` added to the squared error.
    `means` is [dimensions, rows], `log_std` is [dimensions, 1], and the adjoint is [2 * dimensions, rows].
    """
    xp = library_of(means)
    precision = xp.exp(-log_std)
    distances = (means - batch["actions"].T) * precision
    squares = distances * distances
    log_normaliser = log_std.sum() + len(means) * math.log(2 * math.pi) / 2
    log_ratios = -0.5 * squares.sum(0) - log_normaliser - batch["action_logp"]
    weight = _surrogate_weights(log_ratios, batch["advantages"], coefficients.ratio_clip)

    mean_adjoint = distances * precision * weight
    log_std_adjoint = (weight - coefficients.entropy) - squares * weight
    if TEACHER_ACTIONS in batch:
        errors = means - batch[TEACHER_ACTIONS].T
        mean_adjoint += batch[TEACHER_WEIGHTS] * errors * precision**2
        log_std_adjoint += batch[TEACHER_WEIGHTS] * (1 - (errors**2 + TARGET_DEVIATION**2) * precision**2)
    entropy = xp.zeros_like(log_ratios) + (log_normaliser + len(means) / 2)
    return xp.concatenate([mean_adjoint, log_std_adjoint]), PolicyTerms(log_ratios, entropy, barrier=None)


def value_adjoint(values: Array, batch: Batch, coefficients: PPOCoefficients) -> Array:
    """Return the adjoint of `values`, [rows]: 2 * c_value * error, or 0 where either value clip is active."""
    errors = values - batch["value_targets"]
    is_clipped = abs(errors) > math.sqrt(coefficients.value_clip)
    if coefficients.value_range is not None:
        changes = values - batch["vf_preds"]
        excess = changes - changes.clip(-coefficients.value_range, coefficients.value_range)
        is_clipped |= abs(errors - excess) > abs(errors)  # The clipped value's loss is the larger.
    return library_of(values).where(is_clipped, 0, errors * (2 * coefficients.value))
