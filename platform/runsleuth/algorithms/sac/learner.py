"""SAC's update. The adjoint clip applies to the critics' gradient at the action, and `sac.loss` has the maths."""

from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from runsleuth.algorithms.replay.backprop import Backprop
from runsleuth.algorithms.replay.buffer import ACTIONS, DISCOUNTS, NEXT, RETURNS
from runsleuth.algorithms.replay.learner import Metrics, ReplayLearner, ReplayLearnerConfig, Update
from runsleuth.algorithms.sac import loss
from runsleuth.algorithms.sac.module import SACModule
from runsleuth.algorithms.sac.twin_critics import TwinCritics
from runsleuth.learners.base import Batch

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

    def noise(self) -> Batch:
        """Return the noise of the actions at each row's next observation, and at its own."""
        network = cast(SACModule, self.network)
        return {name: network.noise_for(self.config.batch_size) for name in (NEXT + NOISE, NOISE)}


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
        self._actor = Backprop.of(network.policy, self._rows)
        self._critics = network.critics.backprop(self._rows)
        self._target_critics = cast(TwinCritics, network.target["critics"]).backprop(self._rows)

    def __call__(self, batch: Batch) -> Metrics:
        network = self._network
        temperature = network.log_temperature.exp()
        targets = self._targets(batch, temperature)
        features = network.encode_with_grad(network.packing.unpacked(batch))
        metrics = self._train_critics(features, batch[ACTIONS], targets)
        metrics |= self._train_actor(features.detach(), batch[NOISE], temperature)
        gradient = loss.temperature_gradient(metrics["entropy"], self._target_entropy)
        cast(Tensor, network.log_temperature.grad).copy_(gradient)
        self._temperature_optimizer.step()
        return metrics | {"temperature": temperature}

    def _sample(self, features: Tensor, noise: Tensor) -> loss.Sample:
        """Sample actions from the actor. `features` is [rows, features], and `noise` is [rows, actions]."""
        [outputs] = self._actor.forward(self._network.for_policy(features))
        return loss.squashed_sample(outputs, noise)

    def _targets(self, batch: Batch, temperature: Tensor) -> Tensor:
        """Return the TD targets, [rows]: the n-step return plus the discounted soft value of the next observation."""
        network = self._network
        observations = network.packing.unpacked(batch, NEXT)
        sample = self._sample(network.encode(observations), batch[NEXT + NOISE])
        q_values = _q_values(self._target_critics, network.target_features(observations), sample.actions)
        return batch[RETURNS] + batch[DISCOUNTS] * loss.soft_values(q_values, sample.log_probabilities, temperature)

    def _train_critics(self, features: Tensor, actions: Tensor, targets: Tensor) -> Metrics:
        """Take one critic step. `features` is [rows, features], `actions` [rows, actions] and `targets` [rows]."""
        q_values = _q_values(self._critics, features, actions)
        errors = q_values - targets
        input_gradient = self._critics.backward((errors / self._rows).unsqueeze(2), to_inputs=features.requires_grad)
        if input_gradient is not None:
            self._network.write_encoder_gradients(features, input_gradient[:, : features.shape[1]])
        self._critic_optimizer.step()
        return {"critic_loss": loss.critic_loss(errors), "q_value": q_values.mean()}

    def _train_actor(self, features: Tensor, noise: Tensor, temperature: Tensor) -> Metrics:
        """Take one actor step. `features` is [rows, features], `noise` [rows, actions] and `temperature` a scalar."""
        sample = self._sample(features, noise)
        q_values = _q_values(self._critics, features, sample.actions)
        input_gradient = self._critics.backward(
            loss.q_value_adjoint(q_values).unsqueeze(2), to_weights=False, to_inputs=True
        )
        assert input_gradient is not None
        # Only the critics' gradient is clipped. The entropy bonus's is added afterwards.
        action_adjoint = self._clip_adjoint(input_gradient[:, features.shape[1] :])
        self._actor.backward(loss.output_adjoint(sample, action_adjoint, temperature) / self._rows)
        self._actor_optimizer.step()
        return {
            "policy_loss": loss.actor_loss(q_values, sample.log_probabilities, temperature),
            "entropy": -sample.log_probabilities.mean(),
        }


def _q_values(critics: Backprop, features: Tensor, actions: Tensor) -> Tensor:
    """Return both critics' Q-values, [2, rows], from `features`, [rows, features], and `actions`, [rows, actions]."""
    [outputs] = critics.forward(torch.cat([features, actions], dim=1))
    return outputs.squeeze(2)
