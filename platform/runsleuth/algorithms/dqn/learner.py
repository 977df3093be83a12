"""Double DQN's update. The adjoint clip applies to each row of Q-values, and `dqn.loss` has the maths."""

from typing import cast

from runsleuth.algorithms.dqn import loss
from runsleuth.algorithms.dqn.module import DQNModule
from runsleuth.algorithms.replay.buffer import ACTIONS, DISCOUNTS, NEXT, RETURNS
from runsleuth.algorithms.replay.learner import Arrays, Metrics, ReplayLearner, Update
from runsleuth.arrays import Array, as_array, as_tensor, library_of
from runsleuth.envs.spaces import MASK
from runsleuth.learners.base import Batch
from runsleuth.models.backprop import Forward


class DQNLearner(ReplayLearner):
    """Trains the Q-network with one optimizer."""

    def new_update(self) -> Update:
        """Return a function that takes one step."""
        return _DQNUpdate(self)

    def means_of(self, recorded: Batch) -> Metrics:
        """Return the loss and the mean Q-value. Take the clip's statistics too, for all the updates at once."""
        self.clip_adjoint(as_array(recorded["errors"].reshape(-1, 1)))
        return {"td_loss": loss.td_loss(recorded["errors"]), "q_value": recorded["values"].mean()}


class _DQNUpdate:
    """Moves the value of each row's action towards its double Q-learning target."""

    def __init__(self, learner: DQNLearner) -> None:
        self._network = cast(DQNModule, learner.network)
        self._limit = learner.adjoint_limit
        self._rows = learner.config.batch_size
        self._optimizer = learner.flat_optimizer()
        self._online, self._target = self._network.passes(self._rows)

    def __call__(self, batch: Arrays) -> Arrays:
        online, target, rows = self._online, self._target, self._rows
        features = self._network.features_of(batch)
        both = _q_values(online, features.current, features.next)
        q_values, next_q_values = both[:rows], both[rows:]
        target_q_values = _q_values(target, features.next_of_target)
        next_values = loss.double_q_values(next_q_values, target_q_values, batch.get(NEXT + MASK))
        values = loss.chosen_values(q_values, batch[ACTIONS])
        errors = values - (batch[RETURNS] + batch[DISCOUNTS] * next_values)

        adjoint = loss.q_value_adjoint(q_values, batch[ACTIONS], loss.clipped_errors(errors, self._limit) / rows)
        head_adjoints = loss.dueling_adjoints(adjoint) if len(online.outputs) > 1 else [adjoint]
        adjoints = map(as_tensor, head_adjoints)
        feature_adjoint = online.backward(*adjoints, to_inputs=features.with_graph is not None)
        if feature_adjoint is not None:
            self._network.write_encoder_gradients(features, feature_adjoint)
        self._optimizer.step()
        return {"errors": errors, "values": values}


def _q_values(network: Forward, *features: Array) -> Array:
    """Return [rows, actions], for all the rows of `features`, each [some rows, features]."""
    library_of(features[0]).concatenate(features, out=as_array(network.inputs))
    heads = [as_array(outputs) for outputs in network.forward()]
    return loss.dueling_q_values(*heads) if len(heads) > 1 else heads[0]
