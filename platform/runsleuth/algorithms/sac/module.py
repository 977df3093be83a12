"""SAC's RLModule."""

import math
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from scipy.special import ndtri
from torch import Tensor, nn

from runsleuth.algorithms.replay.module import ReplayModule
from runsleuth.algorithms.sac import loss
from runsleuth.algorithms.sac.twin_critics import TwinCritics
from runsleuth.runners.acting import Array

SMALLEST_DRAW = 1e-12  # A uniform draw of 0 would be normal noise of minus infinity.


class SACModule(ReplayModule):
    """Has a squashed policy, twin critics and a temperature. Only the critics' loss trains the encoder.

    That is the scheme of Yarats et al. (2021), "Improving Sample Efficiency in Model-Free Reinforcement Learning
    from Images".
    """

    def build_value_networks(self) -> list[str]:
        """Make the critics, which read the features and then the action, and the temperature."""
        config = self.model_config
        self.action_width = self.input_width // 2
        widths = [self.features + self.action_width, *config["hidden"]]
        self.critics = TwinCritics(widths, config["activation"], orthogonal=self.is_orthogonal)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.get("initial_temperature", 1.0))))
        return ["critics"]

    def noise_for(self, rows: int) -> Tensor:
        """Return standard normal noise, [rows, actions]. It is drawn on the host, to be the same on any device."""
        return torch.randn(rows, self.action_width).to(self.log_temperature.device, non_blocking=True)

    def explore(self, outputs: Array, mask: Array | None, random_share: float, rng: np.random.Generator) -> Array:
        """Sample from the policy, or with probability `random_share` uniformly between the bounds.

        `outputs` is [envs, 2 * actions], and the result is [envs, actions]. There is no `mask`.
        """
        draws = rng.uniform(SMALLEST_DRAW, 1, (len(outputs), 1 + self.action_width))
        uniform = draws[:, 1:]
        means = outputs[:, : self.action_width]
        deviations = np.exp(outputs[:, self.action_width :].clip(*loss.LOG_STD_RANGE))
        sampled = np.tanh(means + deviations * ndtri(uniform))  # `ndtri` turns uniform draws into normal ones.
        return np.where(draws[:, :1] < random_share, 2 * uniform - 1, sampled).astype(np.float32)

    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        features = self.for_policy(self.encode(batch[Columns.OBS]))
        return {Columns.ACTIONS: loss.squashed_sample(self.policy(features), self.noise_for(len(features))).actions}
