"""Defines the distributions of actions, as plain tensor functions of a network's outputs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from runsleuth.small_ops import exp

ILLEGAL_LOGIT = -1e9  # It is finite, so that an illegal action's p * log p is 0 and not NaN.


def masked(logits: Tensor, mask: Tensor) -> Tensor:
    """Return the logits with zero probability where the mask is 0. Both tensors are [..., logits].

    Huang and Ontañón (2020), "A Closer Look at Invalid Action Masking in Policy Gradient Algorithms".
    """
    illegal_logit = max(ILLEGAL_LOGIT, torch.finfo(logits.dtype).min)  # float16 cannot hold ours
    return logits.masked_fill(mask == 0, illegal_logit)


def categorical(logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's log-probability of its action, and its entropy, under a categorical distribution.

        p = softmax(logits)
        entropy = -sum(p * log p)

    `logits` is [rows, choices]. `actions` and both results are [rows].
    """
    log_probabilities = logits.log_softmax(dim=1)
    # Not `log_probabilities.exp()`: on a CPU that is several times slower where masked logits underflow.
    probabilities = logits.softmax(dim=1)
    entropy = -(probabilities * log_probabilities).sum(dim=1)
    chosen = log_probabilities.gather(1, actions[:, None])[:, 0]
    return chosen, entropy


def logits_per_choice(logits: Tensor, counts: Sequence[int]) -> Tensor:
    """Turn the logits of several choices, [rows, sum(counts)], into [rows * choices, max(counts)].

    A choice with fewer values than the largest is padded with illegal ones.
    """
    most = max(counts)
    if min(counts) == most:
        return logits.reshape(-1, most)
    each_choice = logits.split(list(counts), dim=1)
    filled = [pad(choice, (0, most - choice.shape[1]), value=ILLEGAL_LOGIT) for choice in each_choice]
    return torch.stack(filled, dim=1).flatten(0, 1)


def multi_categorical(logits: Tensor, actions: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return each row's log-probability and entropy over independent choices, each a sum over them.

    `logits` is [rows, sum(counts)], and `actions` is [rows, choices].
    """
    chosen, entropy = categorical(logits_per_choice(logits, counts), actions.flatten())
    return chosen.view_as(actions).sum(dim=1), entropy.view_as(actions).sum(dim=1)


def sample_categorical(logits: Tensor, uniform: Tensor) -> Tensor:
    """Draw an action for each row, as [rows]. `logits` is [rows, choices], and `uniform` is [rows, 1], in (0, 1]."""
    cumulative = logits.softmax(dim=1).cumsum(dim=1)
    # A draw in (0, total] never lands on an action of probability 0.
    return (cumulative < uniform * cumulative[:, -1:]).sum(dim=1)


def sample_gaussian(inputs: Tensor, noise: Tensor) -> Tensor:
    """Draw an action for each row, as [rows, dimensions].

    Args:
        inputs: [rows, 2 * dimensions], the means and then the log deviations.
        noise: [rows, dimensions], standard normal.
    """
    mean, log_std = inputs.chunk(2, dim=1)
    return mean.addcmul(exp(log_std), noise)


def mean_deviation(inputs: Tensor) -> Tensor:
    """Return the mean standard deviation of Gaussian actions, as a scalar. `inputs` is [..., 2 * dimensions]."""
    _, log_std = inputs.detach().chunk(2, dim=-1)
    return log_std.exp().mean()


def gaussian(inputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's log-density of its action, and its entropy, under a diagonal Gaussian.

        log_normaliser = sum(log std + log(2 pi) / 2)
        log density = -sum(((action - mean) / std)^2) / 2 - log_normaliser
        entropy = log_normaliser + dimensions / 2

    `actions` is [rows, dimensions]. `inputs` is twice as wide: the means, and then the log deviations.
    """
    mean, log_std = inputs.chunk(2, dim=1)
    log_normaliser = (log_std + math.log(2 * math.pi) / 2).sum(dim=1)
    squared_distance = ((actions - mean) * (-log_std).exp()).square().sum(dim=1)
    log_density = -squared_distance / 2 - log_normaliser
    entropy = log_normaliser + mean.shape[1] / 2
    return log_density, entropy


def log_probability_and_entropy(inputs: Tensor, actions: Tensor, counts: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and entropies, each [rows]: Gaussian for float actions, categorical for integers.

    Args:
        inputs: [rows, input width], of the action distribution.
        actions: [rows] for a Discrete space, and [rows, dimensions] otherwise.
        counts: for MultiDiscrete actions, the number of values of each choice.
    """
    if counts:
        return multi_categorical(inputs, actions, counts)
    if actions.is_floating_point():
        return gaussian(inputs, actions)
    return categorical(inputs, actions)


def log_barrier(logits: Tensor, legal: Tensor | None) -> Tensor:
    """Return, for each row, minus the mean log-probability of its legal actions.

        barrier = logsumexp(logits) - mean(legal logits)

    Agarwal, Kakade, Lee and Mahajan (2021), "On the Theory of Policy Gradient Methods: Optimality, Approximation,
    and Distribution Shift".

    Entropy's pull on an action fades with that action's probability, so an action that is right only in rare
    states can die out before it is ever tried there. This pull stays the same however unlikely the action is.

    `logits` and the mask `legal` are [rows, choices]. The result is [rows].
    """
    if legal is None:
        return logits.logsumexp(dim=1) - logits.mean(dim=1)
    return logits.logsumexp(dim=1) - (logits * legal).sum(dim=1) / legal.sum(dim=1)


def order_log_probabilities(logits: Tensor, order: Tensor) -> Tensor:
    """Return the log-probability of each slate's order.

        log p(order) = sum over steps t of log softmax(logits[t])[order[t]]

    Bello et al. (2018), "Seq2Slate: Re-ranking and Slate Optimization with RNNs".

    `logits` is [slates, steps, candidates]. `order` is [slates, steps], and a negative entry in it is padding.
    """
    log_probabilities = logits.log_softmax(dim=2)
    picked = log_probabilities.gather(2, order.clamp(min=0)[..., None])[..., 0]
    return picked.where(order >= 0, 0).sum(dim=1)
