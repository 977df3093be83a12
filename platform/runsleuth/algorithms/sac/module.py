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

    def exploration_noise(self, rows: int, random_share: float, rng: np.random.Generator) -> Array:
        """Return [rows, 1 + actions]: a 1 and then a uniform action, or a 0 and then standard normal noise."""
        draws = rng.uniform(SMALLEST_DRAW, 1, (rows, 1 + self.action_width))
        is_random, uniform = draws[:, :1] < random_share, draws[:, 1:]
        return np.hstack([is_random, np.where(is_random, 2 * uniform - 1, ndtri(uniform))], dtype=np.float32)

    def explore(self, outputs: Array, mask: Array | None, noise: Array) -> Array:
        """Sample [envs, actions] from `outputs`, [envs, 2 * actions], or take the noise's own. There is no `mask`."""
        means, log_std = outputs[:, : self.action_width], outputs[:, self.action_width :]
        sampled = np.tanh(means + np.exp(log_std.clip(*loss.LOG_STD_RANGE)) * noise[:, 1:])
        return np.where(noise[:, :1], noise[:, 1:], sampled)

    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        features = self.for_policy(self.encode(batch[Columns.OBS]))
        return {Columns.ACTIONS: loss.squashed_sample(self.policy(features), self.noise_for(len(features))).actions}
