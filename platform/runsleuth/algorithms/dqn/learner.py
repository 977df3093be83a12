"""Double DQN's update. The adjoint clip applies to each row of Q-values, and `dqn.loss` has the maths."""

from typing import cast

from torch import Tensor

from runsleuth.algorithms.dqn import loss
from runsleuth.algorithms.dqn.module import DQNModule
from runsleuth.algorithms.replay.buffer import ACTIONS, DISCOUNTS, NEXT, RETURNS
from runsleuth.algorithms.replay.learner import Metrics, ReplayLearner, Update
from runsleuth.envs.spaces import MASK
from runsleuth.learners.base import Batch
from runsleuth.small_ops import scalar


class DQNLearner(ReplayLearner):
    """Trains the Q-network with one optimizer."""

    def new_update(self) -> Update:
        """Return a function that takes one step."""
        return _DQNUpdate(self)

    def means_of(self, recorded: Batch) -> Metrics:
        """Return the loss and the mean Q-value."""
        return {"td_loss": loss.td_loss(recorded["errors"]), "q_value": recorded["values"].mean()}


class _DQNUpdate:
    """Moves the value of each row's action towards its double Q-learning target."""

    def __init__(self, learner: DQNLearner) -> None:
        self._network = cast(DQNModule, learner.network)
        self._clip_adjoint = learner.clip_adjoint
        self._rows = learner.config.batch_size
        self._optimizer = learner.flat_optimizer()
        self._online = self._network.backprop(self._rows, further_rows=self._rows)  # the next observations
        self._target = self._network.backprop(self._rows, of_target=True)

    def __call__(self, batch: Batch) -> Batch:
        network = self._network
        features, both, target_features = network.features_of(batch)
        heads = self._online.forward(both)
        q_values, next_q_values = _q_values(heads).chunk(2)
        target_q_values = _q_values(self._target.forward(target_features))
        next_values = loss.double_q_values(next_q_values, target_q_values, batch.get(NEXT + MASK))
        actions = batch[ACTIONS].long()
        values = loss.chosen_values(q_values, actions)
        errors = values - batch[RETURNS].addcmul(batch[DISCOUNTS], next_values)

        adjoint = self._clip_adjoint(loss.q_value_adjoint(q_values, actions, errors)) / scalar(self._rows)
        head_adjoints = loss.dueling_adjoints(adjoint) if len(heads) > 1 else [adjoint]
        feature_adjoint = self._online.backward(*head_adjoints, to_inputs=features.requires_grad)
        if feature_adjoint is not None:
            network.write_encoder_gradients(features, feature_adjoint)
        self._optimizer.step()
        return {"errors": errors, "values": values}


def _q_values(heads: list[Tensor]) -> Tensor:
    """Return [rows, actions], from either that one head or the advantage and [rows, 1] state-value heads."""
    return loss.dueling_q_values(*heads) if len(heads) > 1 else heads[0]
