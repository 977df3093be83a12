"""Wraps the RLModule of a run in progress as an agent, for evaluation during training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from ray.rllib.core import COMPONENT_RL_MODULE

from runsleuth.envs.adapter import SpaceAdapter
from runsleuth.envs.arrays import map_leaves
from runsleuth.envs.spaces import MASK, OBSERVATIONS
from runsleuth.models.base import PolicyModule


def live_module(algorithm: Any) -> Any:
    """Return the driver's module, with the learner's latest weights."""
    algorithm.env_runner.set_state({COMPONENT_RL_MODULE: algorithm.learner_group.get_weights()})
    return algorithm.env_runner.module


class ModuleAgent:
    """Takes a module's greedy action, through the same adapter as the runners and the export."""

    def __init__(self, module: PolicyModule, interface: Mapping[str, Any]) -> None:
        self._module = module.eval()
        self._adapter = SpaceAdapter(interface)
        self.takes_action_mask = module.masked
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far."""
        initial_state = self._module.initial_state
        self._state = None if initial_state is None else initial_state[None]

    @torch.no_grad()
    def _distribution_inputs(self, seen: Any) -> NDArray[Any]:
        """Return [envs, input width] for the network's observations, [envs, ...]. NaN and infinity count as 0."""
        values = seen[OBSERVATIONS] if self._module.masked else seen
        values = np.nan_to_num(values if values.dtype == np.uint8 else values.astype(np.float32), posinf=0, neginf=0)
        mask = torch.from_numpy(seen[MASK]) if self._module.masked else None
        state = None if self._state is None else self._state.expand(len(values), -1)
        inputs, _, self._state = self._module.run(torch.from_numpy(values), mask, state)
        return np.asarray(inputs)

    def act(self, observation: Any) -> Any:
        """Return the action for one observation, ready for the env's `step`."""
        return self._adapter.actions.greedy(self.outputs(observation))

    def outputs(self, observation: Any) -> NDArray[Any]:
        """Take one step, and return the inputs of the action's distribution, [input width]."""
        adapter = self._adapter.observations
        seen = map_leaves(lambda _, values: values[None], adapter.space, adapter.for_network(observation))
        return self._distribution_inputs(seen).ravel()

    def act_batch(self, observations: Any) -> Any:
        """Return the actions for a vector env's observations, [envs, ...]."""
        seen = self._adapter.observations.for_network_batch(observations)
        return self._adapter.actions.greedy_for_envs(self._distribution_inputs(seen))
