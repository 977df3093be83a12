"""The policy and value networks. `agents.policy` is the same forward pass in numpy."""

import math
from typing import Any

import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from runsleuth.agents.policy import CONVOLUTION_STRIDE, NORMALIZED_LIMIT, VARIANCE_FLOOR
from runsleuth.agents.spaces import MASK, OBSERVATIONS, channel_axis, is_masked, unmasked
from runsleuth.dense import Dense, initialized
from runsleuth.objectives import Moments
from runsleuth.ray_private import silence_notices

silence_notices()  # here, since every process that builds a module imports this file

ILLEGAL_LOGIT = -1e9  # finite, so that an illegal action's p * log p is 0 and not NaN
FINAL_IMAGE_SIDE = 7  # convolutions halve an image until it is no larger than this


class RunningMoments(nn.Module):
    """Buffers, so that they travel with the weights: to runners, into checkpoints and into exports."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def including(self, new: Moments) -> Moments:
        moved = Moments(*(value.to(self.mean.device) for value in vars(new).values()))
        return Moments(self.count, self.mean, self.variance).merged(moved)

    def update(self, new: Moments) -> None:
        for name, value in vars(self.including(new)).items():
            getattr(self, name).copy_(value)

    def forward(self, values: Tensor) -> Tensor:
        scaled = (values - self.mean.float()) * (self.variance + VARIANCE_FLOOR).rsqrt().float()
        return scaled.clamp(-NORMALIZED_LIMIT, NORMALIZED_LIMIT)


def _convolutions(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    layers: list[nn.Module] = []
    while min(height, width) > FINAL_IMAGE_SIDE:
        filters = min(16 * 2 ** (len(layers) // 2), 64)
        layers += [initialized(nn.Conv2d(channels, filters, 4, CONVOLUTION_STRIDE), math.sqrt(2)), nn.ReLU()]
        channels, (height, width) = filters, ((side - 4) // CONVOLUTION_STRIDE + 1 for side in (height, width))
    return nn.Sequential(*layers, nn.Flatten()), channels * height * width


class ActorCritic(TorchRLModule, ValueFunctionAPI):
    """Separate dense policy and value networks, over a shared CNN for images. It honours an action mask.

    `model_config`: `hidden`, `activation`, and optionally `critic`, `normalize_observations` and `normalize_rewards`.
    """

    def setup(self) -> None:
        config: Any = self.model_config
        assert self.observation_space is not None
        assert self.action_space is not None
        space = unmasked(self.observation_space)
        self.masked = is_masked(self.observation_space)
        self._shape = tuple(space.shape or ())
        self._channel_axis = channel_axis(space)
        self._pixels = self._channel_axis is not None and space.dtype == "uint8"
        width = math.prod(self._shape)
        self.observation_moments = RunningMoments(width) if config.get("normalize_observations") else None
        self.return_moments = RunningMoments() if config.get("normalize_rewards") else None
        if self._channel_axis is not None:
            sides = [side for axis, side in enumerate(self._shape) if axis != self._channel_axis]
            self.encoder, width = _convolutions(self._shape[self._channel_axis], *sides)

        catalog = PPOCatalog(spaces.Box(-1, 1, (1,)), self.action_space, {})
        self.action_dist_cls = catalog.get_action_dist_cls("torch")
        outputs = int(self.action_dist_cls.required_input_dim(self.action_space))
        self.log_std = None
        if isinstance(self.action_space, spaces.Box):
            outputs //= 2
            self.log_std = nn.Parameter(torch.zeros(outputs))
        widths = [width, *config["hidden"]]
        self.policy = Dense([*widths, outputs], config["activation"], last_gain=0.01)  # start near uniform
        if config.get("critic", True):
            self.value = Dense([*widths, 1], config["activation"], last_gain=1.0)

    def set_state(self, state: dict[str, Any]) -> None:
        """RLlib's own would round the normalisers' float64 sums to float32."""
        self.load_state_dict({name: torch.tensor(value) for name, value in state.items()})

    def encode(self, observations: Tensor) -> Tensor:
        values = observations.reshape(len(observations), -1).float()
        if self.observation_moments is not None:
            values = self.observation_moments(values)
        elif self._pixels:
            values = values / 255
        if self._channel_axis is not None:
            values = self.encoder(values.view(-1, *self._shape).movedim(self._channel_axis + 1, 1))
        return values

    def distribution_inputs(self, features: Tensor, mask: Tensor | None) -> Tensor:
        inputs: Tensor = self.policy(features)
        if mask is not None:
            return inputs.masked_fill(mask == 0, max(ILLEGAL_LOGIT, torch.finfo(inputs.dtype).min))
        return inputs if self.log_std is None else torch.cat([inputs, self.log_std.expand_as(inputs)], dim=1)

    def _split(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        observations = batch[Columns.OBS]
        return (observations[OBSERVATIONS], observations[MASK]) if self.masked else (observations, None)

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        observations, mask = self._split(batch)
        return {Columns.ACTION_DIST_INPUTS: self.distribution_inputs(self.encode(observations), mask)}

    def _forward_inference(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        outputs = self._forward(batch)
        if isinstance(self.action_space, spaces.Tuple):
            # Left to choose, RLlib would also add up the parts' greedy log-probabilities, whose shapes differ.
            distribution = self.get_inference_action_dist_cls().from_logits(outputs[Columns.ACTION_DIST_INPUTS])
            outputs[Columns.ACTIONS] = distribution.to_deterministic().sample()
        return outputs

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        observations, mask = self._split(batch)
        features = self.encode(observations)
        return {Columns.ACTION_DIST_INPUTS: self.distribution_inputs(features, mask), Columns.EMBEDDINGS: features}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Any:
        return self.value(self.encode(self._split(batch)[0]) if embeddings is None else embeddings)[:, 0]
