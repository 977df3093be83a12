"""Wraps a user's RLModule, so that it trains with our runners, our normalisers and the env's action mask."""

import math
from typing import Any

import torch
import tree
from gymnasium import spaces
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import (
    TorchCategorical,
    TorchDiagGaussian,
    TorchMultiCategorical,
    TorchMultiDistribution,
)
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor

from runsleuth.envs.parts import blaming, find_part
from runsleuth.envs.spaces import MASK, OBSERVATIONS, is_masked, unmasked
from runsleuth.errors import InputError
from runsleuth.models.base import PolicyModule, PolicyOutput
from runsleuth.models.distributions import masked
from runsleuth.models.encoders import TRIAL_ROWS, shown, structured
from runsleuth.models.recurrent import Sequences
from runsleuth.variables import with_variables

# Runners, evaluation and export all read a module's outputs as the inputs of these.
DISTRIBUTIONS = {
    spaces.Discrete: TorchCategorical,
    spaces.Box: TorchDiagGaussian,
    spaces.MultiDiscrete: TorchMultiCategorical,
    spaces.Tuple: TorchMultiDistribution,
}


class UserModule(PolicyModule):
    """Holds the user's module as `network`, and passes it observations in the env's own form.

    Its `model_config` has the `module` that the experiment names, and the keys about observations that `ActorCritic`
    has. The user's state may be any tree of arrays, and is one vector outside this class.
    """

    def build_networks(self) -> Tensor | None:
        """Make the user's module, and try it on a few rows."""
        part = self.model_config["module"]
        # A mask from `action_masks()` or `info` is applied to the logits, but not passed to the user's module.
        self._shows_mask = is_masked(self.model_config["env_observation_space"])
        module_class = find_part("module", part["id"])
        with blaming(f'the module "{part["id"]}"'):
            if not (isinstance(module_class, type) and issubclass(module_class, TorchRLModule)):
                raise InputError("it must be a subclass of RLlib's TorchRLModule. A plain network is a model.encoder.")
            if self.has_critic and not issubclass(module_class, ValueFunctionAPI):
                raise InputError("it must also extend RLlib's ValueFunctionAPI, and have compute_values")
            self.network: Any = module_class(
                observation_space=self._space_shown(),
                action_space=self.action_space,
                inference_only=False,
                model_config=with_variables(part["config"]),
            )
            self._check_distribution()
            self._first_state = self.network.get_initial_state()
            leaves = [torch.as_tensor(leaf).detach().float().flatten() for leaf in tree.flatten(self._first_state)]
            initial_state = torch.cat(leaves) if leaves else None
            self._check_outputs(initial_state)
        return initial_state

    def _space_shown(self) -> spaces.Space[Any]:
        """Return the env's own space, with any mask in the flat form that the module is given."""
        space: spaces.Space[Any] = unmasked(self.model_config["env_observation_space"])
        if self._shows_mask:
            return spaces.Dict({MASK: spaces.Box(0, 1, (self.input_width,)), OBSERVATIONS: space})
        return space

    def _check_distribution(self) -> None:
        expected = DISTRIBUTIONS[type(self.action_space)]
        if self.network.action_dist_cls is None:
            self.network.action_dist_cls = self.action_dist_cls  # RLlib has a default for only two kinds of action.
        for phase in ("train", "exploration", "inference"):
            chosen = getattr(self.network, f"get_{phase}_action_dist_cls")()
            # RLlib binds a distribution to a space in a subclass of its own making.
            written = next(
                base for base in chosen.__mro__ if "<locals>" not in base.__qualname__ or _is_user_class(base)
            )
            if written is not expected:
                raise InputError(f"its actions come from {written.__name__}, and only {expected.__name__} works")

    @torch.no_grad()
    def _check_outputs(self, initial_state: Tensor | None) -> None:
        """Run the user's module on a few rows, from `initial_state`, [state width], to check its outputs.

        This also sizes any lazy layers, so the critic is run even if the algorithm uses none.
        """
        uses_critic = self.has_critic
        self.has_critic = isinstance(self.network, ValueFunctionAPI)
        self.eval()
        for rows in TRIAL_ROWS:
            mask = torch.ones(rows, self.input_width) if self.masked else None
            state = None if initial_state is None else initial_state.expand(rows, -1)
            self.run(torch.zeros(rows, self.entries), mask, state)
        self.train()
        self.has_critic = uses_critic

    def run(
        self, observations: Tensor, mask: Tensor | None, state: Tensor | None = None, sequences: Sequences | None = None
    ) -> PolicyOutput:
        """Run the user's module. `PolicyModule.run` gives the shapes.

        A recurrent module gets its rows as [sequences, steps, ...], as in RLlib.
        """
        raw, standardized = self.flat(observations)
        rows = raw.shape[0]
        grid = None if state is None else sequences or Sequences(count=rows, steps=1)
        copied = raw.to(torch.float32, copy=True)  # It may change its input in place.
        batch = self._batch(copied, standardized, mask if self._shows_mask else None, grid)
        if state is not None:
            batch[Columns.STATE_IN] = self._state_tree(state)
        outputs = self.network.forward_train(batch) if self.training else self.network.forward_exploration(batch)

        leading = (rows,) if grid is None else (grid.count, grid.steps)
        inputs = _checked(outputs, Columns.ACTION_DIST_INPUTS, (*leading, self.input_width))
        values = self._values(batch, outputs, leading) if self.has_critic else inputs.new_zeros(leading)
        next_state = None
        if grid is not None:
            inputs = grid.unpadded(inputs)
            values = grid.unpadded(values)
            next_state = None if self.training else self._state_vector(outputs, grid.count)
        return PolicyOutput(inputs if mask is None else masked(inputs, mask), values[:, None], next_state)

    def _batch(
        self, raw: Tensor, standardized: Tensor | None, mask: Tensor | None, grid: Sequences | None
    ) -> dict[str, Any]:
        """Return the user's input dict, from observations, [rows, entries], and a mask, [rows, logits]."""
        if grid is not None:
            raw = grid.padded(raw)
            standardized = None if standardized is None else grid.padded(standardized)
            mask = None if mask is None else grid.padded(mask)
        seen = structured(self.split.policy, raw, standardized)
        return {Columns.OBS: seen if mask is None else {MASK: mask.float(), OBSERVATIONS: seen}}

    def _values(self, batch: dict[str, Any], outputs: dict[str, Any], shape: tuple[int, ...]) -> Tensor:
        values = self.network.compute_values(batch, outputs.get(Columns.EMBEDDINGS))
        if not isinstance(values, Tensor) or values.shape != shape:
            raise InputError(f"compute_values must return a tensor of shape {list(shape)}, and gave {shown(values)}")
        return values

    def _state_tree(self, state: Tensor) -> Any:
        """Split [sequences, state width] into the user's tree of state tensors."""
        shapes = [tuple(leaf.shape) for leaf in tree.flatten(self._first_state)]
        parts = state.split([math.prod(shape) for shape in shapes], dim=1)
        leaves = [part.reshape(-1, *shape).contiguous() for part, shape in zip(parts, shapes, strict=True)]
        return tree.unflatten_as(self._first_state, leaves)

    def _state_vector(self, outputs: dict[str, Any], count: int) -> Tensor:
        """Concatenate the state tensors that the user's module returned into [count, state width]."""
        expected = [(count, *leaf.shape) for leaf in tree.flatten(self._first_state)]
        leaves = tree.flatten(outputs.get(Columns.STATE_OUT, []))
        if [tuple(leaf.shape) for leaf in leaves] != expected:
            raise InputError(
                f'its "{Columns.STATE_OUT}" must be like its initial state, with one row for each sequence'
            )
        return torch.cat([leaf.reshape(count, -1).float() for leaf in leaves], dim=1)

    def values_from(self, value_features: Tensor) -> Tensor:
        """Return the values, [rows]. `value_features` is [rows, 1], and already holds the user's module's values."""
        return value_features[:, 0]


def _is_user_class(distribution: type) -> bool:
    return not distribution.__module__.startswith("ray.")


def _checked(outputs: object, key: str, shape: tuple[int, ...]) -> Tensor:
    value = outputs.get(key) if isinstance(outputs, dict) else None
    if not isinstance(value, Tensor) or value.shape != shape:
        raise InputError(
            f'it must return a dict whose "{key}" has the shape {list(shape)}, and that was {shown(value)}'
        )
    return value
