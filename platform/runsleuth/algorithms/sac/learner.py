"""SAC's update. The adjoint clip applies to the critics' gradient at the action, and `sac.loss` has the maths."""

from typing import Any, Protocol, cast

from torch import Tensor, nn

from runsleuth.algorithms.replay.buffer import ACTIONS, DISCOUNTS, RETURNS
from runsleuth.algorithms.replay.learner import Arrays, Metrics, ReplayLearner, ReplayLearnerConfig, Update
from runsleuth.algorithms.replay.module import Features
from runsleuth.algorithms.sac import loss
from runsleuth.algorithms.sac.module import SACModule
from runsleuth.algorithms.sac.twin_critics import TwinCritics
from runsleuth.arrays import Array, as_array, as_tensor, library_of
from runsleuth.learners.base import Batch
from runsleuth.models.backprop import Backprop

# These name the optimizers beside the default one, which is the actor's.
CRITICS = "critics"
TEMPERATURE = "temperature"
NOISE = "noise"  # a column of a batch, for the actions that the policy samples


class SACLearnerConfig(ReplayLearnerConfig, Protocol):
    """The settings that SAC's learner reads, in addition to `ReplayLearnerConfig`."""

    target_entropy: float | None


class SACLearner(ReplayLearner):
    """Has an optimizer each for the actor, the critics and the temperature."""

    config: SACLearnerConfig

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """Make the optimizers. The encoder belongs to that of the critics."""
        network = cast(SACModule, self.network)
        temperature_lr = config.lr if config.temperature_lr is None else config.temperature_lr
        encoders = [] if network.encoder is None else [network.encoder]
        self.add_optimizer(network.policy, config.lr)
        self.add_optimizer(nn.ModuleList([network.critics, *encoders]), config.lr, CRITICS)
        self.add_optimizer(nn.ParameterList([network.log_temperature]), temperature_lr, TEMPERATURE)

    def new_update(self) -> Update:
        """Return a function that takes one step with each optimizer."""
        return _SACUpdate(self)

    def noise(self, rows: int) -> Batch:
        """Return the noise of two actions for each row, [rows, 2, actions]."""
        return {NOISE: cast(SACModule, self.network).noise_for(2 * rows).unflatten(0, (rows, 2))}

    def means_of(self, recorded: Batch) -> Metrics:
        """Return the losses, and the means of the Q-values, the entropy and the temperature."""
        return {
            "critic_loss": loss.critic_loss(recorded["errors"]),
            "q_value": (recorded["errors"] + recorded["targets"]).mean(),
            "policy_loss": -recorded["values"].mean(),
            "entropy": recorded["entropy"].mean(),
            "temperature": recorded["temperature"].mean(),
        }


class _SACUpdate:
    """Updates the critics, then the actor through the new critics, and then the temperature."""

    def __init__(self, learner: SACLearner) -> None:
        config = learner.config
        network = cast(SACModule, learner.network)
        self._network = network
        self._clip_adjoint = learner.clip_adjoint
        self._rows = config.batch_size
        self._target_entropy = -network.action_width if config.target_entropy is None else config.target_entropy
        self._actor_optimizer = learner.flat_optimizer()
        self._critic_optimizer = learner.flat_optimizer(CRITICS)
        self._temperature_optimizer = learner.flat_optimizer(TEMPERATURE)
        self._actor = Backprop.of(network.policy, self._rows, further_rows=self._rows)  # the next observations
        self._critics = network.critics.backprop(self._rows)
        self._target_critics = cast(TwinCritics, network.target["critics"]).backprop(self._rows)

    def __call__(self, batch: Arrays) -> Arrays:
        network, rows, library = self._network, self._rows, library_of(batch[NOISE])
        temperature = library.exp(as_array(network.log_temperature.detach()))
        features = network.features_of(batch)
        library.concatenate([*map(network.for_policy, features[:2])], out=as_array(self._actor.inputs))
        [outputs] = self._actor.forward()
        samples = loss.squashed_sample(as_array(outputs), batch[NOISE].reshape(2 * rows, -1))
        sample = loss.Sample(*(column[:rows] for column in samples))

        next_q_values = _q_values(self._target_critics, features.next_of_target, samples.actions[rows:])
        next_values = loss.soft_values(next_q_values, samples.log_probabilities[rows:], temperature)
        targets = batch[RETURNS] + batch[DISCOUNTS] * next_values
        errors = self._train_critics(features, batch[ACTIONS], targets)
        values = self._train_actor(features.current, sample, temperature)
        entropy = -sample.log_probabilities.mean()
        gradient = as_array(cast(Tensor, network.log_temperature.grad))
        gradient[...] = loss.temperature_gradient(entropy, self._target_entropy)
        self._temperature_optimizer.step()
        return {"targets": targets, "errors": errors, "values": values, "entropy": entropy, "temperature": temperature}

    def _train_critics(self, features: Features, actions: Array, targets: Array) -> Array:
        """Take a step on `actions`, [rows, actions], and the TD targets, [rows]. Return the errors, [2, rows]."""
        errors = _q_values(self._critics, features.current, actions) - targets
        adjoint = as_tensor(errors[..., None] / self._rows)
        input_gradient = self._critics.backward(adjoint, to_inputs=features.with_graph is not None)
        if input_gradient is not None:
            self._network.write_encoder_gradients(features, input_gradient[:, : -actions.shape[1]])
        self._critic_optimizer.step()
        return errors

    def _train_actor(self, features: Array, sample: loss.Sample, temperature: Array) -> Array:
        """Take a step on [rows, features] and the actions sampled there. Return their soft values, [rows]."""
        q_values = _q_values(self._critics, features, sample.actions)
        adjoint = as_tensor(loss.q_value_adjoint(q_values)[..., None])
        input_gradient = self._critics.backward(adjoint, to_weights=False, to_inputs=True)
        assert input_gradient is not None
        # Only the critics' gradient is clipped. The entropy bonus's is added afterwards.
        action_adjoint = self._clip_adjoint(as_array(input_gradient)[:, features.shape[1] :])
        self._actor.backward(as_tensor(loss.output_adjoint(sample, action_adjoint, temperature) / self._rows))
        self._actor_optimizer.step()
        return loss.soft_values(q_values, sample.log_probabilities, temperature)


def _q_values(critics: Backprop, features: Array, actions: Array) -> Array:
    """Return both critics' Q-values, [2, rows], from `features`, [rows, features], and `actions`, [rows, actions]."""
    library_of(actions).concatenate([features, actions], 1, out=as_array(critics.inputs))
    [outputs] = critics.forward()
    return as_array(outputs)[..., 0]
