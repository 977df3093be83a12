"""Lets the module of a run in progress play an env, whatever its layers are."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core import COMPONENT_RL_MODULE
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import RLModule

from runsleuth.environments.adapter import SpaceAdapter


def live_module(algorithm: Any) -> Any:
    """Return the driver's module, with the learner's latest weights."""
    algorithm.env_runner.set_state({COMPONENT_RL_MODULE: algorithm.learner_group.get_weights()})
    return algorithm.env_runner.module


def _one_row(values: np.ndarray) -> torch.Tensor:
    """Return a batch of one, with 0 in place of NaN and infinity, as in training."""
    return torch.from_numpy(np.nan_to_num(values[None], posinf=0, neginf=0))


class ModuleAgent:
    """Takes a module's likeliest action, through the same adapter as the runners and the export."""

    def __init__(self, module: RLModule, interface: Mapping[str, Any]) -> None:
        self._module = module
        self._adapter = SpaceAdapter(interface)
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far."""
        self._state = tree.map_structure(_one_row, self._module.get_initial_state())

    @torch.no_grad()
    def act(self, observation: Any) -> Any:
        """Return the action for one observation, ready for the env's `step`."""
        seen = self._adapter.observations.for_network(observation)
        batch = {Columns.OBS: tree.map_structure(_one_row, seen)}
        if self._state:  # A module with memory takes sequences, here of one step.
            batch = tree.map_structure(lambda rows: rows[:, None], batch) | {Columns.STATE_IN: self._state}
        outputs = self._module.forward_inference(batch)
        self._state = outputs.get(Columns.STATE_OUT)
        return self._adapter.actions.greedy(outputs[Columns.ACTION_DIST_INPUTS].flatten().numpy())
