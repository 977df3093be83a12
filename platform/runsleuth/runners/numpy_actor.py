"""Samples the built-in dense policy's actions in numpy, whose calls cost a fraction of torch's."""

import numpy as np
import torch

from runsleuth.models.actor_critic import ActorCritic
from runsleuth.models.architecture import NORMALIZED_LIMIT, VARIANCE_FLOOR
from runsleuth.models.backprop import Forward
from runsleuth.models.base import PolicyModule
from runsleuth.models.dense import Dense
from runsleuth.models.distributions import ILLEGAL_LOGIT
from runsleuth.runners.acting import ActionSample, Array, ObservationBatch


class NumpyDense:
    """Runs a `Dense` network, which must be on the CPU, on numpy arrays. It shares the network's weights.

    Each pass covers all the envs, since a product's rounding depends on its shape. So a seeded run is the same whether
    or not its envs are stepped in groups.
    """

    def __init__(self, network: Dense, num_envs: int) -> None:
        self._passes = Forward.of(network, num_envs)
        self._inputs: Array = self._passes.inputs.zero_().numpy()
        self._outputs: Array = self._passes.outputs[0].numpy()

    def __call__(self, features: Array, group: slice) -> Array:
        """Map a group's [rows, features] to [rows, outputs], laid out by output for quick sums over the actions."""
        self._inputs[group] = features
        self._passes.forward()
        return self._outputs[group].copy(order="F")


class NumpyActor:
    """Samples like `acting.sample_actions`, from the same random draws. Make a new one when the weights change."""

    def __init__(self, module: ActorCritic, num_envs: int) -> None:
        self._policy = NumpyDense(module.policy, num_envs)
        self._log_std = None if module.log_std is None else module.log_std.detach().numpy()
        split = module.split
        self._order = np.r_[*split.policy_entries, *split.critic_entries] if split.critic else None
        self._policy_width = module.policy_width
        self._mean = None
        moments = module.observation_moments
        if moments is not None:
            sides = [moments] if moments.critic is None else [moments, moments.critic]
            self._mean = torch.cat([side.mean for side in sides]).float().numpy()
            self._scale = torch.cat([side.variance + VARIANCE_FLOOR for side in sides]).rsqrt().float().numpy()

    @staticmethod
    def of(module: PolicyModule, num_envs: int) -> "NumpyActor | None":
        """Return the actor, or None if the module needs torch."""
        if type(module) is ActorCritic and module.is_dense and not module.counts:
            return NumpyActor(module, num_envs)
        return None

    def sample(self, batch: ObservationBatch, group: slice, rng: np.random.Generator) -> ActionSample:
        """Sample an action for each env of a group."""
        rows = len(batch.observations)
        features = batch.observations.reshape(rows, -1).astype(np.float32, copy=False)
        if self._order is not None:
            features = features[:, self._order]
        if self._mean is not None:
            features = ((features - self._mean) * self._scale).clip(-NORMALIZED_LIMIT, NORMALIZED_LIMIT)
        inputs = self._policy(features[:, : self._policy_width], group)

        if self._log_std is not None:
            actions = np.exp(self._log_std) * rng.standard_normal(inputs.shape, np.float32)
            actions += inputs  # in place, so that envs get them laid out by row
            inputs = np.concatenate([inputs, self._log_std[None].repeat(rows, axis=0)], axis=1)
        else:
            if batch.mask is not None:
                inputs += ~batch.mask * np.float32(ILLEGAL_LOGIT)
            cumulative = np.exp(inputs - inputs.max(axis=1, keepdims=True)).cumsum(axis=1)
            uniform = 1 - rng.random((rows, 1), np.float32)
            actions = (cumulative < uniform * cumulative[:, -1:]).sum(axis=1)
        return ActionSample(actions, inputs, features, None)
