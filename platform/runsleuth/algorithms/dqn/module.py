"""DQN's RLModule."""

from typing import Any, cast

import numpy as np
from ray.rllib.core.columns import Columns
from torch import nn

from runsleuth.algorithms.replay.module import ReplayModule
from runsleuth.models.backprop import Backprop
from runsleuth.models.dense import Dense, initialized
from runsleuth.runners.acting import Array


class DQNModule(ReplayModule):
    """Its `policy` gives Q-values. With dueling heads it gives advantages, which rank the actions in the same way."""

    def build_value_networks(self) -> list[str]:
        """Make the dueling head, if there is one. It reads the policy's last hidden layer."""
        if not self.model_config.get("dueling"):
            return ["policy"]
        head = nn.Linear(self.policy.linears[-1].in_features, 1)
        self.state_value = initialized(head, gain=1.0, orthogonal=self.is_orthogonal)
        return ["policy", "state_value"]

    def backprop(self, rows: int, further_rows: int = 0, *, of_target: bool = False) -> Backprop:
        """Return a `Backprop` for the dense layers. Its heads are the policy's outputs, and any state value."""
        networks = self.target if of_target else self
        other_heads = [cast(nn.Linear, networks.state_value)] if "state_value" in self.target else []
        return Backprop.of(cast(Dense, networks.policy), rows, other_heads, further_rows=further_rows)

    def explore(self, outputs: Array, mask: Array | None, random_share: float, rng: np.random.Generator) -> Array:
        """Take the best legal action, or with probability `random_share` a random legal one.

        `outputs` and `mask` are [envs, actions]. The result is [envs].
        """
        draws = rng.random((len(outputs), 1 + self.input_width))
        scores = np.where(draws[:, :1] < random_share, draws[:, 1:], outputs)
        if mask is not None:
            scores[~mask] = -np.inf
        actions: Array = scores.argmax(axis=1)
        return actions

    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        """Act greedily. RLlib's evaluation would otherwise sample from the Q-values as if they were logits."""
        return {Columns.ACTIONS: self._forward(batch)[Columns.ACTION_DIST_INPUTS].argmax(dim=1)}
