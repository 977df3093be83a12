"""The base of SAC's and DQN's modules, which adds target networks and exploration to the policy.

Their policy has the names and the layout of `ActorCritic`'s, so evaluation and export need nothing of this file.
"""

import copy
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from runsleuth.algorithms.replay.buffer import NEXT
from runsleuth.algorithms.replay.packing import BYTES, FLOATS, ObservationPacking
from runsleuth.arrays import Array, as_array, as_tensor
from runsleuth.envs.spaces import OBSERVATIONS
from runsleuth.models.actor_critic import ActorCritic
from runsleuth.torch_private import copy_each, lerp_each


class Features(NamedTuple):
    """What the dense layers read of a batch, each [rows, features]."""

    current: Array
    next: Array
    next_of_target: Array  # from the target's encoder
    with_graph: Tensor | None = None  # `current`, if it needs a gradient. Then call `write_encoder_gradients`.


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

    def exploration_noise(self, rows: int, random_share: float, rng: np.random.Generator) -> Array:
        """Return [rows, ...] for `explore`. With probability `random_share`, a row makes its action uniformly random.

        Calls for several parts of the rows in turn must give the same noise as one call for all of them.
        """
        raise NotImplementedError

    def explore(self, outputs: Array, mask: Array | None, noise: Array) -> Array:
        """Return each env's exploratory action, [envs, ...].

        Args:
            outputs: the policy's, [envs, input width].
            mask: [envs, actions], true for the legal ones.
            noise: [envs, ...], from `exploration_noise`.
        """
        raise NotImplementedError

    def unpacked(self, table: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the buffer's [rows, ...] columns, with those of each observation joined into one.

        With no encoder that holds the features already, so they are made once for all the table's batches.
        """
        columns = {name: column for name, column in table.items() if name.removeprefix(NEXT) not in (BYTES, FLOATS)}
        for prefix in ("", NEXT):
            observations = self.packing.unpacked(table, prefix)
            columns[prefix + OBSERVATIONS] = self.encode(observations) if self.encoder is None else observations
        return columns

    def features_of(self, batch: Mapping[str, Array]) -> Features:
        """Encode a batch of the [rows, ...] columns that `unpacked` returns."""
        current, later = batch[OBSERVATIONS], batch[NEXT + OBSERVATIONS]
        if self.encoder is None:
            return Features(current, later, later)
        later = as_tensor(later)
        next_features = self.encode(later)
        with torch.enable_grad():
            features = self.encode(as_tensor(current))
        of_target = self.encode(later, self.target["encoder"])
        with_graph = features if features.requires_grad else None
        return Features(
            as_array(features.detach()), as_array(next_features.detach()), as_array(of_target.detach()), with_graph
        )

    def write_encoder_gradients(self, features: Features, adjoint: Tensor) -> None:
        """Write the encoder's gradients, from the `adjoint` of the current features, [rows, features]."""
        assert self.encoder is not None
        assert features.with_graph is not None
        weights = [weight for weight in self.encoder.parameters() if weight.grad is not None and weight.requires_grad]
        gradients = torch.autograd.grad(features.with_graph, weights, adjoint, materialize_grads=True)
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
