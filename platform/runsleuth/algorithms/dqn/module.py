"""DQN's RLModule."""

from typing import Any, cast

import numpy as np
from ray.rllib.core.columns import Columns
from torch import nn

from runsleuth.algorithms.replay.module import ReplayModule
from runsleuth.models.backprop import Backprop, Forward
from runsleuth.models.dense import Dense, initialized
from runsleuth.runners.acting import Array

DROWNING_SCALE = 1e36  # far above any Q-value whose square is finite in float32


class DQNModule(ReplayModule):
    """Its `policy` gives Q-values. With dueling heads it gives advantages, which rank the actions in the same way."""

    def build_value_networks(self) -> list[str]:
        """Make the dueling head, if there is one. It reads the policy's last hidden layer."""
        if not self.model_config.get("dueling"):
            return ["policy"]
        head = nn.Linear(self.policy.linears[-1].in_features, 1)
        self.state_value = initialized(head, gain=1.0, orthogonal=self.is_orthogonal)
        return ["policy", "state_value"]

    def passes(self, rows: int) -> tuple[Backprop, Forward]:
        """Return the online network's, which also cover the next observations, and the target's.

        Their heads are the policy's outputs, and any state value.
        """
        is_dueling = "state_value" in self.target
        online, target = ([cast(nn.Linear, side.state_value)] if is_dueling else [] for side in (self, self.target))
        target_policy = cast(Dense, self.target["policy"])
        return Backprop.of(self.policy, rows, online, further_rows=rows), Forward.of(target_policy, rows, target)

    def exploration_noise(self, rows: int, random_share: float, rng: np.random.Generator) -> Array:
        """Return what to add to the Q-values, [rows, actions]: zeros, or random numbers that drown them."""
        draws = rng.random((rows, 1 + self.input_width))
        return ((draws[:, :1] < random_share) * draws[:, 1:] * DROWNING_SCALE).astype(np.float32)

    def explore(self, outputs: Array, mask: Array | None, noise: Array) -> Array:
        """Take the legal action that is best with the noise. All are [envs, actions], and the result is [envs]."""
        scores = outputs + noise
        if mask is not None:
            scores[~mask] = -np.inf
        actions: Array = scores.argmax(1)
        return actions

    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        """Act greedily. RLlib's evaluation would otherwise sample from the Q-values as if they were logits."""
        return {Columns.ACTIONS: self._forward(batch)[Columns.ACTION_DIST_INPUTS].argmax(dim=1)}
