"""Defines DQN's values and its loss, as plain functions of arrays or tensors. Q-values are [rows, actions].

Mnih et al. (2015), "Human-level Control through Deep Reinforcement Learning".
"""

import math

from runsleuth.arrays import Array, library_of


def dueling_q_values(advantages: Array, state_values: Array) -> Array:
    """Combine `advantages`, [rows, actions], and `state_values`, [rows, 1], into Q-values.

        Q = V + A - mean(A)

    Wang et al. (2016), "Dueling Network Architectures for Deep Reinforcement Learning".
    """
    return advantages + (state_values - advantages.mean(1)[:, None])


def dueling_adjoints(q_adjoint: Array) -> tuple[Array, Array]:
    """Turn the Q-values' adjoint into those of the advantages, [rows, actions], and the state values, [rows, 1]."""
    state_adjoint = q_adjoint.sum(1)[:, None]
    return q_adjoint - state_adjoint / q_adjoint.shape[1], state_adjoint


def chosen_values(q_values: Array, actions: Array) -> Array:
    """Return the Q-value of each row's action. `actions` and the result are [rows]."""
    return q_values[library_of(actions).arange(len(actions), device=actions.device), actions]


def double_q_values(online: Array, target: Array, mask: Array | None) -> Array:
    """Return the target network's value of the online network's best legal action, as [rows].

    van Hasselt, Guez and Silver (2016), "Deep Reinforcement Learning with Double Q-learning".

    All three arguments are [rows, actions].
    """
    legal = online if mask is None else library_of(online).where(mask, online, -math.inf)
    return chosen_values(target, legal.argmax(1))


def td_loss(errors: Array) -> Array:
    """Return the mean of half the squared error. `errors` is [rows, ...]: each action's Q-value minus its target."""
    return 0.5 * (errors * errors).mean()


def clipped_errors(errors: Array, limit: float) -> Array:
    """Apply the adjoint clip to `errors`, [rows], each of which is the only entry of its row's adjoint that is not 0.

    So the gradient is that of the Huber loss with delta `limit`. A limit of 0 turns the clip off.
    """
    library = library_of(errors)
    return library.where(library.isfinite(errors), errors.clip(-limit, limit), 0) if limit else errors


def q_value_adjoint(q_values: Array, actions: Array, errors: Array) -> Array:
    """Return the adjoint of the Q-values under each row's own loss: the row's error at its action, and 0 elsewhere.

    `actions` and `errors` are [rows].
    """
    each_action = library_of(actions).arange(q_values.shape[1], device=actions.device)
    return ((each_action[:, None] == actions) * errors).T
