"""This RLlib module holds the policy and value networks. `agents.policy` is the same forward pass in numpy.

Checkpoints and exports store weights under the attribute names here, so those must not change.
"""

import math
from typing import Any

import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from runsleuth.agents.policy import CONVOLUTION_STRIDE, FINAL_IMAGE_SIDE, NORMALIZED_LIMIT, VARIANCE_FLOOR
from runsleuth.cluster.ray_private import silence_notices
from runsleuth.environments.spaces import MASK, OBSERVATIONS, channel_axis, is_masked, unmasked
from runsleuth.nn.dense import Dense, initialized
from runsleuth.nn.objectives import Moments

silence_notices()  # This is called here because every process that builds a module imports this file.

ILLEGAL_LOGIT = -1e9  # It is finite, so that an illegal action's p * log p is 0 and not NaN.
KERNEL_SIDE = 4
FIRST_FILTERS = 16  # Each further convolution has twice as many, up to the next number.
MOST_FILTERS = 64


class RunningMoments(nn.Module):
    """Keeps the running mean and variance of some values, and normalises by them.

    They are buffers, so that they travel with the weights: to runners, into checkpoints and into exports.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def including(self, new: Moments) -> Moments:
        """Return what the moments would be with the new values among them, and change nothing."""
        device = self.mean.device
        on_device = Moments(count=new.count.to(device), mean=new.mean.to(device), variance=new.variance.to(device))
        return Moments(count=self.count, mean=self.mean, variance=self.variance).merged(on_device)

    def update(self, new: Moments) -> None:
        """Take in the moments of new values."""
        merged = self.including(new)
        self.count.copy_(merged.count)
        self.mean.copy_(merged.mean)
        self.variance.copy_(merged.variance)

    def forward(self, values: Tensor) -> Tensor:
        """Return the values less the mean, over the deviation, and within `NORMALIZED_LIMIT` of 0."""
        scaled = (values - self.mean.float()) * (self.variance + VARIANCE_FLOOR).rsqrt().float()
        return scaled.clamp(-NORMALIZED_LIMIT, NORMALIZED_LIMIT)


def _image_encoder(shape: tuple[int, ...], channel_axis: int) -> tuple[nn.Sequential, int]:
    """Return a CNN for images of this shape, and the number of features that it gives."""
    channels = shape[channel_axis]
    sides = [side for axis, side in enumerate(shape) if axis != channel_axis]
    filters = FIRST_FILTERS
    layers: list[nn.Module] = []
    while min(sides) > FINAL_IMAGE_SIDE:
        convolution = nn.Conv2d(channels, filters, kernel_size=KERNEL_SIDE, stride=CONVOLUTION_STRIDE)
        layers += [initialized(convolution, math.sqrt(2)), nn.ReLU()]
        channels = filters
        filters = min(2 * filters, MOST_FILTERS)
        sides = [(side - KERNEL_SIDE) // CONVOLUTION_STRIDE + 1 for side in sides]
    return nn.Sequential(*layers, nn.Flatten()), channels * math.prod(sides)


class ActorCritic(TorchRLModule, ValueFunctionAPI):
    """Has separate dense policy and value networks, over a shared CNN for images. It honours an action mask.

    Its `model_config` has `hidden` and `activation`, and optionally `critic`, `normalize_observations` and
    `normalize_rewards`.
    """

    def setup(self) -> None:
        """Build the normalisers and the networks."""
        config = self.model_config
        assert isinstance(config, dict)
        assert self.observation_space is not None
        assert self.action_space is not None

        space = unmasked(self.observation_space)
        self.masked = is_masked(self.observation_space)
        self._shape = tuple(space.shape or ())
        self._channel_axis = channel_axis(space)  # None unless the observation is an image
        self._has_byte_pixels = self._channel_axis is not None and space.dtype == "uint8"
        features = math.prod(self._shape)
        self.observation_moments = RunningMoments(features) if config.get("normalize_observations") else None
        self.return_moments = RunningMoments() if config.get("normalize_rewards") else None
        if self._channel_axis is not None:
            self.encoder, features = _image_encoder(self._shape, self._channel_axis)

        # The catalog only picks the action distribution here, so any observation space will do for it.
        catalog = PPOCatalog(spaces.Box(-1, 1, (1,)), self.action_space, {})
        self.action_dist_cls = catalog.get_action_dist_cls("torch")
        outputs = int(self.action_dist_cls.required_input_dim(self.action_space))
        self.log_std = None
        if isinstance(self.action_space, spaces.Box):
            outputs //= 2  # The network gives the means. The log deviations are the same in every state.
            self.log_std = nn.Parameter(torch.zeros(outputs))

        widths = [features, *config["hidden"]]
        # A small last layer starts the policy near uniform.
        self.policy = Dense([*widths, outputs], config["activation"], last_gain=0.01)
        if config.get("critic", True):
            self.value = Dense([*widths, 1], config["activation"], last_gain=1.0)

    def set_state(self, state: dict[str, Any]) -> None:
        """Load weights in their own dtypes. RLlib's method would round the normalisers' float64 sums to float32."""
        self.load_state_dict({name: torch.tensor(value) for name, value in state.items()})

    def encode(self, observations: Tensor) -> Tensor:
        """Return the features that both networks read, as [rows, features]."""
        values = observations.reshape(len(observations), -1).float()
        if self.observation_moments is not None:
            values = self.observation_moments(values)
        elif self._has_byte_pixels:
            values = values / 255
        if self._channel_axis is not None:
            channels_first = values.view(-1, *self._shape).movedim(self._channel_axis + 1, 1)
            values = self.encoder(channels_first)
        return values

    def distribution_inputs(self, features: Tensor, mask: Tensor | None) -> Tensor:
        """Return the logits, or for Box actions the means and then the log deviations.

        For the mask, see Huang and Ontañón (2020), "A Closer Look at Invalid Action Masking in Policy Gradient
        Algorithms".
        """
        outputs: Tensor = self.policy(features)
        if mask is not None:
            illegal_logit = max(ILLEGAL_LOGIT, torch.finfo(outputs.dtype).min)  # float16 cannot hold ours
            return outputs.masked_fill(mask == 0, illegal_logit)
        if self.log_std is not None:
            return torch.cat([outputs, self.log_std.expand_as(outputs)], dim=1)
        return outputs

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Tensor:
        """Return each row's value. `embeddings` are the batch's features, if they have been computed already."""
        if embeddings is None:
            observations, _ = self._observations_and_mask(batch)
            embeddings = self.encode(observations)
        values: Tensor = self.value(embeddings)
        return values[:, 0]

    def _observations_and_mask(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        observations = batch[Columns.OBS]
        if self.masked:
            return observations[OBSERVATIONS], observations[MASK]
        return observations, None

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        observations, mask = self._observations_and_mask(batch)
        return {Columns.ACTION_DIST_INPUTS: self.distribution_inputs(self.encode(observations), mask)}

    def _forward_inference(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        outputs = self._forward(batch)
        if isinstance(self.action_space, spaces.Tuple):
            # Left to choose, RLlib would also add up the parts' greedy log-probabilities, whose shapes differ.
            distribution = self.get_inference_action_dist_cls().from_logits(outputs[Columns.ACTION_DIST_INPUTS])
            outputs[Columns.ACTIONS] = distribution.to_deterministic().sample()
        return outputs

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        observations, mask = self._observations_and_mask(batch)
        features = self.encode(observations)
        return {Columns.ACTION_DIST_INPUTS: self.distribution_inputs(features, mask), Columns.EMBEDDINGS: features}
