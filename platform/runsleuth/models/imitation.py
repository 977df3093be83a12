"""The loss by which a policy imitates given actions: a teacher's under PPO, or logged ones under `bc`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runsleuth.models.distributions import log_probability_and_entropy

# PPO's columns, while it has a teacher.
TEACHER_ACTIONS = "teacher_actions"  # shaped as the student's
TEACHER_WEIGHTS = "teacher_weights"  # [rows], of the imitation loss. 0 where the teacher's action is illegal.

# A Box action stands for a Gaussian of this deviation around it, where the bounds are -1 and 1. Fitted to bare actions,
# the policy's deviation would shrink with its error, until PPO could neither explore nor take a small step.
TARGET_DEVIATION = 0.2


def imitation_loss(inputs: Tensor, actions: Tensor, counts: Sequence[int] = ()) -> Tensor:
    """Return each row's cross-entropy from the given action to the policy, [rows].

        loss = -log p(action)                                           for discrete actions
        loss = -log p(action) + sum((TARGET_DEVIATION / std)^2) / 2     for Gaussian ones

    Args:
        inputs: [rows, input width], of the action distribution.
        actions: [rows] for a Discrete space, and [rows, dimensions] otherwise.
        counts: for MultiDiscrete actions, the number of values of each choice.
    """
    log_probabilities, _ = log_probability_and_entropy(inputs, actions, counts)
    if not actions.is_floating_point():
        return -log_probabilities
    _, log_std = inputs.chunk(2, dim=1)
    return (-2 * log_std).exp().sum(dim=1) * (TARGET_DEVIATION**2 / 2) - log_probabilities


def are_legal(actions: Tensor, masks: Tensor, counts: Sequence[int] = ()) -> Tensor:
    """Say of each row whether its mask, [rows, logits], allows its action, [rows] or [rows, choices]."""
    first_logits = torch.tensor([0, *counts[:-1]], device=actions.device).cumsum(dim=0)
    return masks.gather(1, actions.view(len(actions), -1) + first_logits).bool().all(dim=1)
