"""The base of SAC's and DQN's modules, which adds target networks and exploration to the policy.

Their policy has the names and the layout of `ActorCritic`'s, so evaluation and export need nothing of this file.
"""

import copy
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from runsleuth.algorithms.replay.buffer import NEXT
from runsleuth.algorithms.replay.packing import ObservationPacking
from runsleuth.models.actor_critic import ActorCritic
from runsleuth.runners.acting import Array
from runsleuth.torch_private import copy_each, lerp_each


class ReplayModule(ActorCritic):
    """Has a `target`, which holds a lagging copy of the encoder and of the networks that a subclass names."""

    def build_networks(self) -> None:
        """Make the policy, the subclass's networks, and the copies."""
        super().build_networks()
        self.packing = ObservationPacking(self.observation_description, self.entries)
        self.target = nn.ModuleDict({name: copy.deepcopy(getattr(self, name)) for name in self.build_value_networks()})
        target_encoder = self.new_encoder()  # A user's network may hold what cannot be copied.
        if self.encoder is not None and target_encoder is not None:
            target_encoder.load_state_dict(self.encoder.state_dict())
            self.target["encoder"] = target_encoder
        self.target.requires_grad_(False)

    def build_value_networks(self) -> list[str]:
        """Make the layers that only training needs, and return the names of the networks that have a target."""
        raise NotImplementedError

    def explore(self, outputs: Array, mask: Array | None, random_share: float, rng: np.random.Generator) -> Array:
        """Return each env's exploratory action, [envs, ...]. It is uniformly random with probability `random_share`.

        Calls for several groups of envs in turn must give the same actions as one call for all of them.

        Args:
            outputs: the policy's, [envs, input width].
            mask: [envs, actions], true for the legal ones.
        """
        raise NotImplementedError

    def features_of(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Encode a batch of the buffer's [rows, ...] columns.

        Returns:
            The observations' features, [rows, features]. If they need a gradient, call `write_encoder_gradients`.
            The same and then the next observations', [2 * rows, features], for one pass of the policy over both.
            The next observations' features from the target's encoder, [rows, features].
        """
        next_observations = self.packing.unpacked(batch, NEXT)
        next_features = self.encode(next_observations)
        with torch.enable_grad():
            features = self.encode(self.packing.unpacked(batch))
        of_target = next_features if self.encoder is None else self.encode(next_observations, self.target["encoder"])
        return features, torch.cat([features, next_features]), of_target

    def write_encoder_gradients(self, features: Tensor, adjoint: Tensor) -> None:
        """Write the encoder's gradients, from its `features` and their `adjoint`, both [rows, features]."""
        assert self.encoder is not None
        weights = [weight for weight in self.encoder.parameters() if weight.grad is not None and weight.requires_grad]
        gradients = torch.autograd.grad(features, weights, adjoint, materialize_grads=True)
        copy_each([cast(Tensor, weight.grad) for weight in weights], list(gradients))

    def target_updater(self, tau: float) -> Callable[[], None]:
        """Return a function that moves each of the target's weights a fraction `tau` of the way to the online one."""
        online = nn.ModuleDict({name: getattr(self, name) for name in self.target})
        targets, sources = ([weight.detach() for weight in side.parameters()] for side in (self.target, online))
        buffers = list(zip(self.target.buffers(), online.buffers(), strict=True))

        def update() -> None:
            lerp_each(targets, sources, tau)
            for target, source in buffers:  # These, such as batch statistics, lag already.
                target.copy_(source)

        return update
