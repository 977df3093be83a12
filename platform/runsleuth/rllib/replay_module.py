"""The modules of SAC and DQN share this base class, which adds target networks and exploration to the policy.

Their policy has the names and the layout of `ActorCritic`'s, so evaluation and export need nothing of this file.
"""

import copy
from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from runsleuth.environments.layout import byte_stretches
from runsleuth.environments.spaces import Description
from runsleuth.errors import InputError
from runsleuth.nn.torch_private import copy_each, lerp_each
from runsleuth.rllib.acting import Array
from runsleuth.rllib.module import ActorCritic

# These are the columns in which observations are stored.
BYTES = "observation_bytes"
FLOATS = "observation_floats"


class Packing:
    """Stores the entries of a Box of uint8 as bytes, even inside a Dict or Tuple, and all others as float32."""

    def __init__(self, description: Description, entries: int) -> None:
        is_byte = np.zeros(entries, bool)
        for stretch in byte_stretches(description):
            is_byte[stretch] = True
        self._is_byte = is_byte
        self._stretches = _runs_of(is_byte)

    def packed(self, observations: Array) -> dict[str, Array]:
        """Return the columns of [steps, envs, ...] observations, each as [steps, envs, entries]."""
        flat = observations.reshape(*observations.shape[:2], -1)
        if flat.dtype == np.uint8:
            return {BYTES: flat}
        if not self._is_byte.any():
            return {FLOATS: flat}
        pixels = flat[..., self._is_byte]
        as_bytes = pixels.astype(np.uint8)
        if not np.array_equal(pixels, as_bytes):
            raise InputError("a part of the observation space is of uint8, and holds other numbers than 0 to 255")
        return {BYTES: as_bytes, FLOATS: flat[..., ~self._is_byte]}

    def unpacked(self, batch: Mapping[str, Tensor], prefix: str = "") -> Tensor:
        """Return [rows, entries] from the columns of a batch whose names begin with `prefix`."""
        columns = {name: batch[prefix + name] for name in (BYTES, FLOATS) if prefix + name in batch}
        if len(columns) == 1:
            return next(iter(columns.values()))
        return torch.cat([columns[name][:, stretch].float() for name, stretch in self._stretches], dim=1)


def _runs_of(is_byte: Array) -> list[tuple[str, slice]]:
    """Return the column of each run of like entries, and the run's place in that column."""
    stored = {BYTES: 0, FLOATS: 0}
    runs = []
    for run in np.split(is_byte, np.flatnonzero(np.diff(is_byte)) + 1):
        name = BYTES if run[0] else FLOATS
        runs.append((name, slice(stored[name], stored[name] + len(run))))
        stored[name] += len(run)
    return runs


class ReplayModule(ActorCritic):
    """Has a `target`, which holds a lagging copy of the encoder and of the networks that a subclass names."""

    def build_networks(self) -> None:
        """Make the policy, the subclass's networks, and the copies."""
        super().build_networks()
        self.packing = Packing(self.observation_description, self.entries)
        self.target = nn.ModuleDict({name: copy.deepcopy(getattr(self, name)) for name in self.build_values()})
        if self.encoder is not None:  # A user's network may hold what cannot be copied.
            self.target["encoder"] = self.new_encoder() or self.encoder
            self.target["encoder"].load_state_dict(self.encoder.state_dict())
        self.target.requires_grad_(False)

    def build_values(self) -> list[str]:
        """Make the layers that only training needs, and return the names of the networks that have a target."""
        raise NotImplementedError

    def explore(self, outputs: Array, mask: Array | None, random_share: float, rng: np.random.Generator) -> Array:
        """Return each env's action, from the policy's outputs. It is uniform with the probability `random_share`.

        Groups of envs that choose in turn must draw what they would have drawn together.
        """
        raise NotImplementedError

    def trained_features(self, observations: Tensor) -> Tensor:
        """Return what `encode` does. If they have a gradient, `write_encoder_gradients` must follow."""
        with torch.enable_grad():
            return self.encode(observations)

    def write_encoder_gradients(self, features: Tensor, adjoint: Tensor) -> None:
        """Fill the gradient buffers of the encoder's weights, from the adjoint of its features."""
        assert self.encoder is not None
        weights = [weight for weight in self.encoder.parameters() if weight.grad is not None and weight.requires_grad]
        gradients = torch.autograd.grad(features, weights, adjoint, materialize_grads=True)
        copy_each([cast(Tensor, weight.grad) for weight in weights], list(gradients))

    def target_features(self, observations: Tensor) -> Tensor:
        """Return what `encode` does, by the target's encoder."""
        if self.encoder is None:
            return observations.float()
        features: Tensor = self.target["encoder"](observations, None)
        return features

    def target_pairs(self) -> "TargetPairs":
        """Return the target's tensors, each beside the one that it follows."""
        return TargetPairs(self.target, nn.ModuleDict({name: getattr(self, name) for name in self.target}))


class TargetPairs:
    """Moves a target towards its online networks."""

    def __init__(self, target: nn.Module, online: nn.Module) -> None:
        self._weights: tuple[list[Tensor], list[Tensor]] = (list(target.parameters()), list(online.parameters()))
        self._buffers = list(zip(target.buffers(), online.buffers(), strict=True))

    @torch.no_grad()
    def move(self, tau: float) -> None:
        """Move each weight a share `tau` of the way. Buffers, such as batch statistics, lag already and are copied."""
        lerp_each(*self._weights, tau)
        for target, online in self._buffers:
            target.copy_(online)
