"""The built-in RLModule, with policy and value networks. `agents.policy` has the same forward pass in numpy.

Checkpoints and exports store weights under the attribute names here, so those must not change.
"""

import torch
from torch import Tensor, nn

from runsleuth.envs.layout import images_in
from runsleuth.envs.observations import flat_width
from runsleuth.envs.spaces import unmasked
from runsleuth.models.architecture import cnn_for, has_user_encoder, images_with_cnn
from runsleuth.models.base import PolicyModule, PolicyOutput, columns_of
from runsleuth.models.dense import Dense
from runsleuth.models.distributions import masked
from runsleuth.models.encoders import ImageEncoder, PartsEncoder, UserEncoder
from runsleuth.models.recurrent import Memory, Sequences


class ActorCritic(PolicyModule):
    """Separate policy and value networks, each with an optional recurrent layer, over one shared encoder.

    Its `model_config` has `hidden` and `activation`. The other keys are optional: the rest of an experiment's `model`,
    `critic`, `normalize_observations`, `normalize_rewards`, and these.

    - `squashed` gives each state its own deviations, and passes actions through tanh.
    - `observation` describes the env's own observations, which the module is given flat.
    - `env_observation_space` is the space of the policy's side of them, for a user's encoder.
    - `separate_images`, `stacked_images` and `square_images` say how images are read, as in `images_with_cnn`.
    """

    def build_networks(self) -> Tensor | None:
        """Make the encoder, the recurrent layers and the dense networks. Return the initial recurrent state, if any."""
        config = self.model_config
        orthogonal = self.is_orthogonal
        self.encoder = self.new_encoder()
        self.value_encoder = self._new_value_encoder()
        self.policy_width = policy_features = self.encoder.features if self.encoder else flat_width(self.split.policy)
        critic_entries = self.entries - flat_width(self.split.policy)
        features = policy_features + (self.value_encoder.features if self.value_encoder else critic_entries)
        self.features = features

        # A shared recurrent layer would mostly serve the value loss, whose scale is that of the returns.
        self.policy_memory: Memory | None = None
        self.value_memory: Memory | None = None
        if config.get("memory"):
            kind, size = config["memory"], config["memory_size"]
            self.policy_memory = Memory(kind, policy_features, size, orthogonal=orthogonal)
            self.value_memory = Memory(kind, features, size, orthogonal=orthogonal) if self.has_critic else None
            policy_features = features = size

        outputs = self.input_width
        self.log_std = None
        self.is_squashed: bool = config.get("squashed", False)
        if self.is_gaussian and not self.is_squashed:
            outputs //= 2  # The network gives the means. The log deviations are the same in every state.
            self.log_std = nn.Parameter(torch.full((outputs,), float(config.get("log_std_init", 0))))
        hidden, activation = config["hidden"], config["activation"]
        # A small last layer starts the policy near uniform.
        self.policy = Dense([policy_features, *hidden, outputs], activation, last_gain=0.01, orthogonal=orthogonal)
        if self.has_critic:
            self.value = Dense([features, *hidden, 1], activation, last_gain=1.0, orthogonal=orthogonal)

        memories = [memory for memory in (self.policy_memory, self.value_memory) if memory is not None]
        return torch.zeros(sum(memory.state_width for memory in memories)) if memories else None

    @property
    def is_orthogonal(self) -> bool:
        """Say whether weights are initialised orthogonally, instead of by torch's uniform default."""
        return bool(self.model_config.get("initialization", "orthogonal") == "orthogonal")

    @property
    def is_dense(self) -> bool:
        """Say whether the networks have only dense layers, with no encoder or memory."""
        return self.encoder is None and self.value_encoder is None and self.policy_memory is None

    def new_encoder(self) -> ImageEncoder | PartsEncoder | UserEncoder | None:
        """Return an encoder with new weights, or None if the dense layers read the observations themselves."""
        config = self.model_config
        description = self.split.policy
        orthogonal = self.is_orthogonal
        if has_user_encoder(config):
            return UserEncoder(config["encoder"], unmasked(config["env_observation_space"]), description)
        cnns = [cnn_for(image, config.get("encoder")) for image in images_with_cnn(description, config)]
        if not cnns:
            return None
        if "parts" in description:
            return PartsEncoder(cnns, flat_width(description), orthogonal=orthogonal)
        return ImageEncoder(cnns[0], orthogonal=orthogonal)

    def _new_value_encoder(self) -> PartsEncoder | None:
        """Return the built-in CNNs for the images that only the critic sees, if there are any."""
        config, description = self.model_config, self.split.critic
        if not (self.has_critic and description and images_in(description)):
            return None
        named = None if has_user_encoder(config) else config.get("encoder")
        cnns = [cnn_for(image, named) for image in images_in(description)]
        return PartsEncoder(cnns, flat_width(description), orthogonal=self.is_orthogonal)

    def encode(self, observations: Tensor, encoder: nn.Module | None = None) -> Tensor:
        """Turn observations, [rows, ...], into [rows, features]. `encoder` takes the place of the module's own.

        The value network reads all the features, and the policy the first `policy_width`.
        """
        features = _encoded(self.encoder if encoder is None else encoder, *self.flat(observations))
        if not self.split.critic:
            return features
        raw = columns_of(observations.reshape(-1, self.entries), self.split.critic_entries)
        moments = self.observation_moments and self.observation_moments.critic
        return torch.cat(
            [features, _encoded(self.value_encoder, raw, moments(raw.float()) if moments else None)], dim=1
        )

    def for_policy(self, features: Tensor) -> Tensor:
        """Return the part of [rows, features] that the policy reads, [rows, policy width]."""
        return features[:, : self.policy_width] if self.split.critic else features

    def run(
        self, observations: Tensor, mask: Tensor | None, state: Tensor | None = None, sequences: Sequences | None = None
    ) -> PolicyOutput:
        """Run everything but the value network's dense layers. `PolicyModule.run` gives the shapes.

        `state` is the policy's recurrent state and then the value's, concatenated along dimension 1.
        """
        features = self.encode(observations)
        if self.policy_memory is None:
            return PolicyOutput(self._distribution_inputs(self.for_policy(features), mask), features, None)
        assert state is not None
        width = self.policy_memory.state_width
        policy_features, next_state = self.policy_memory(self.for_policy(features), state[:, :width], sequences)
        if self.value_memory is not None:
            features, value_state = self.value_memory(features, state[:, width:], sequences)
            next_state = torch.cat([next_state, value_state], dim=1)
        return PolicyOutput(self._distribution_inputs(policy_features, mask), features, next_state)

    def _distribution_inputs(self, features: Tensor, mask: Tensor | None) -> Tensor:
        """Return [rows, input width], from `features`, [rows, features], and `mask`, [rows, logits]."""
        outputs: Tensor = self.policy(features)
        if mask is not None:
            return masked(outputs, mask)
        if self.is_squashed:  # The means are squashed here, so that they are the greedy action.
            means, log_std = outputs.chunk(2, dim=1)
            return torch.cat([means.tanh(), log_std], dim=1)
        if self.log_std is not None:
            return torch.cat([outputs, self.log_std.expand_as(outputs)], dim=1)
        return outputs

    def values_from(self, value_features: Tensor) -> Tensor:
        """Return the values, [rows], from `value_features`, [rows, features]."""
        values: Tensor = self.value(value_features)
        return values[:, 0]


def _encoded(encoder: nn.Module | None, raw: Tensor, standardized: Tensor | None) -> Tensor:
    """Return [rows, features], from the raw and the standardised entries, both [rows, entries]."""
    if encoder is None:
        return raw.float() if standardized is None else standardized
    features: Tensor = encoder(raw, standardized)
    return features
