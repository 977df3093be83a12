"""SHAC's RLModule. It has PPO's policy under PPO's names, so evaluation and export need nothing of this file."""

import copy
from typing import cast

import torch
from torch import Tensor, nn

from runsleuth.models.actor_critic import ActorCritic
from runsleuth.models.base import RunningMoments
from runsleuth.models.dense import Dense
from runsleuth.models.statistics import Moments


class SHACModule(ActorCritic):
    """Adds a `critic`, and a `target` that lags behind it. Only the policy's gradient trains the encoder.

    The critic's values are those of `loss.centered_rewards`, so they and their moments have other names than PPO's.
    """

    value_unit: Tensor  # what a value of 1 is worth in the env's rewards

    def build_networks(self) -> None:
        """Make the policy, the critic and its target, and the moments that centre and scale the values."""
        self.has_critic = False
        super().build_networks()
        widths = [self.features, *self.model_config["hidden"], 1]
        self.critic = Dense(widths, self.model_config["activation"], last_gain=1.0, orthogonal=self.is_orthogonal)
        # The policy follows the critic's slope from the first window on, and a random slope would mislead it.
        nn.init.zeros_(self.critic.linears[-1].weight)
        nn.init.zeros_(self.critic.linears[-1].bias)
        # `init_from` leaves out a source's `target`. So a run measures its own env's rewards, whatever it starts from.
        self.target = nn.ModuleDict({"critic": copy.deepcopy(self.critic), "step_moments": RunningMoments(2)})
        self.target.requires_grad_(False)
        self.value_moments, self.return_moments = self.return_moments, None
        self.register_buffer("value_unit", torch.ones(()))

    @property
    def step_moments(self) -> RunningMoments:
        """Return the moments of two entries over the run so far: a step's reward, and whether it terminated."""
        return cast(RunningMoments, self.target["step_moments"])

    def target_values(self, observations: Tensor) -> Tensor:
        """Return the target's values in the reward's units, [steps, envs], from [steps, envs, ...] observations."""
        values: Tensor = self.target["critic"](self.encode(observations))
        return self.value_unit * values.view(observations.shape[:2])

    @torch.no_grad()
    def rescale_values(self, targets: Moments) -> None:
        """Make the deviation of all value targets so far the unit, and change the last layers so that no value moves.

        Van Hasselt et al. (2016), "Learning Values Across Many Orders of Magnitude".
        """
        unit = torch.ones_like(self.value_unit)
        if self.value_moments is not None:
            self.value_moments.update(targets)
            deviation = self.value_moments.variance.sqrt().float()
            unit = deviation.where(deviation > 0, self.value_unit)
        for network in (self.critic, cast(Dense, self.target["critic"])):
            for weight in network.linears[-1].parameters():
                weight.mul_(self.value_unit / unit)
        self.value_unit.copy_(unit)
