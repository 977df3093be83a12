"""The base of every RLModule that acts in an env. It has the normalisers, the action mask and RLlib's interface.

A subclass defines one forward pass over flat rows, `run`. Our runners and learners call that directly, and the methods
here build RLlib's forward methods on it.
"""

import math
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from runsleuth.cluster.ray_private import seed_without_compiler, silence_notices
from runsleuth.envs.critic_only import CRITIC_ONLY, ObservationSplit
from runsleuth.envs.observations import flat_width
from runsleuth.envs.spaces import MASK, OBSERVATIONS, Description, describe, is_masked, unmasked
from runsleuth.models.architecture import NORMALIZED_LIMIT, VARIANCE_FLOOR
from runsleuth.models.recurrent import Sequences
from runsleuth.models.statistics import Moments

# These are called here because every process that builds a module imports this file.
silence_notices()
seed_without_compiler()

STATE = "memory"  # the one entry of RLlib's state, and the column that holds each row's state
SEQUENCES = "sequences"  # the key of a flat batch's `Sequences`, for a recurrent module
CACHED_ROWS = 1024  # A CPU estimates values for this many rows at a time, so that the activations stay in its cache.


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
        return Moments(count=self.count, mean=self.mean, variance=self.variance).merged(new.to(self.mean.device))

    def update(self, new: Moments) -> None:
        """Merge in the moments of new values."""
        merged = self.including(new)
        self.count.copy_(merged.count)
        self.mean.copy_(merged.mean)
        self.variance.copy_(merged.variance)

    def forward(self, values: Tensor) -> Tensor:
        """Standardise `values`, [rows, *shape], and clip them to `NORMALIZED_LIMIT` standard deviations."""
        scaled = (values - self.mean.float()) * (self.variance + VARIANCE_FLOOR).rsqrt().float()
        return scaled.clamp(-NORMALIZED_LIMIT, NORMALIZED_LIMIT)


def columns_of(values: Tensor, entries: list[slice]) -> Tensor:
    """Join these slices of the last axis of `values`, [..., entries]. A single slice is not copied."""
    return values[..., entries[0]] if len(entries) == 1 else torch.cat([values[..., part] for part in entries], dim=-1)


class ObservationMoments(RunningMoments):
    """Normalises the policy's entries. Those that only the critic sees have their own `critic`, which no export has."""

    def __init__(self, split: ObservationSplit) -> None:
        super().__init__(flat_width(split.policy))
        self.critic = RunningMoments(flat_width(split.critic)) if split.critic else None
        self._split = split

    def update(self, new: Moments) -> None:
        """Merge in the moments of whole observations, [entries]."""

        def side(entries: list[slice]) -> Moments:
            return Moments(new.count, columns_of(new.mean, entries), columns_of(new.variance, entries))

        super().update(side(self._split.policy_entries))
        if self.critic is not None:
            self.critic.update(side(self._split.critic_entries))


class PolicyOutput(NamedTuple):
    """The outputs of one forward pass."""

    inputs: Tensor  # [rows, input width], of the action distribution: logits, or means and then log deviations
    value_features: Tensor  # [rows, features], which `values_from` turns into values
    state: Tensor | None  # [sequences, state width], after each sequence. None if the module is not recurrent.


class PolicyModule(TorchRLModule, ValueFunctionAPI):
    """The base of our built-in networks, and of the wrapper around a user's RLModule.

    Attributes:
        masked: whether observations come with an action mask.
        entries: the size of a flattened observation.
        split: which of those entries are the policy's, and which only the critic's.
        input_width: the number of inputs of the action distribution.
        counts: for MultiDiscrete actions, the number of values of each choice. Otherwise it is empty.
        initial_state: the recurrent state at an episode's start, [state width]. None if the module is not recurrent.
    """

    model_config: dict[str, Any]
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    initial_state: Tensor | None

    def setup(self) -> None:
        """Build the normalisers, and then the subclass's networks."""
        config = self.model_config
        self.masked = is_masked(self.observation_space)
        self.entries = math.prod(unmasked(self.observation_space).shape or ())
        self.has_critic: bool = config.get("critic", True)
        self.split = ObservationSplit.of(self.observation_description, config.get(CRITIC_ONLY, ()))
        self.observation_moments = ObservationMoments(self.split) if config.get("normalize_observations") else None
        self.return_moments = RunningMoments() if config.get("normalize_rewards") else None

        # The catalog only picks the action distribution here, so any observation space will do for it.
        catalog = PPOCatalog(spaces.Box(-1, 1, (1,)), self.action_space, {})
        self.action_dist_cls = catalog.get_action_dist_cls("torch")
        self.input_width = int(self.action_dist_cls.required_input_dim(self.action_space))
        self.is_gaussian = isinstance(self.action_space, spaces.Box)
        self.counts: list[int] = []
        if isinstance(self.action_space, spaces.MultiDiscrete):
            self.counts = self.action_space.nvec.tolist()
        initial_state = self.build_networks()
        # A user's initial state may be random, and must then be stored with the weights.
        is_stored = initial_state is not None and bool(initial_state.any())
        self.register_buffer("initial_state", initial_state, persistent=is_stored)

    @property
    def observation_description(self) -> Description:
        """Return the description of the env's own observations."""
        return self.model_config.get("observation") or describe(unmasked(self.observation_space))

    def build_networks(self) -> Tensor | None:
        """Make the layers. Return the initial recurrent state, [state width], or None if there is none."""
        raise NotImplementedError

    def run(
        self, observations: Tensor, mask: Tensor | None, state: Tensor | None = None, sequences: Sequences | None = None
    ) -> PolicyOutput:
        """Run the policy and value networks.

        Args:
            observations: [rows, ...].
            mask: [rows, logits], nonzero for the legal actions.
            state: the recurrent state, [sequences, state width]. Without `sequences` it is [rows, state width].
            sequences: how the rows make up sequences. None means that each row is a separate step.
        """
        raise NotImplementedError

    def values_from(self, value_features: Tensor) -> Tensor:
        """Return the values, [rows], from the `value_features`, [rows, features], that `run` returned."""
        raise NotImplementedError

    def values_in_parts(self, value_features: Tensor) -> Tensor:
        """Do as `values_from` does, for many rows."""
        parts = value_features.split(CACHED_ROWS) if value_features.is_cpu else [value_features]
        return torch.cat([self.values_from(part) for part in parts])

    def flat(self, observations: Tensor) -> tuple[Tensor, Tensor | None]:
        """Flatten [rows, ...] observations to the policy's side of them, [rows, the policy's entries].

        Return them raw, and standardised if the run does that.
        """
        raw = observations.reshape(-1, self.entries)
        if self.split.critic:
            raw = columns_of(raw, self.split.policy_entries)
        return raw, None if self.observation_moments is None else self.observation_moments(raw.float())

    def set_state(self, state: dict[str, Any]) -> None:
        """Load weights in their own dtypes. RLlib's method would round the normalisers' float64 sums to float32."""
        self.load_state_dict({name: torch.tensor(value) for name, value in state.items()})

    def get_initial_state(self) -> dict[str, Any]:
        """Return the state at an episode's start, in RLlib's form."""
        return {} if self.initial_state is None else {STATE: self.initial_state.cpu().numpy()}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Tensor:
        """Return the values, [rows] or [sequences, steps]. `embeddings` are the batch's value features, if known."""
        if embeddings is None:
            embeddings = self._outputs(batch)[Columns.EMBEDDINGS]
        return self.values_from(embeddings.flatten(0, -2)).view(embeddings.shape[:-1])

    def _outputs(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Run an RLlib batch. A recurrent module's is [sequences, steps, ...], or [rows, ...] if it has `SEQUENCES`."""
        observations = batch[Columns.OBS][OBSERVATIONS] if self.masked else batch[Columns.OBS]
        mask = batch[Columns.OBS][MASK] if self.masked else None
        if self.initial_state is None:
            inputs, value_features, _ = self.run(observations, mask)
            return {Columns.ACTION_DIST_INPUTS: inputs, Columns.EMBEDDINGS: value_features}

        state = batch[Columns.STATE_IN][STATE]
        if SEQUENCES in batch:
            inputs, value_features, _ = self.run(observations, mask, state, batch[SEQUENCES])
            return {Columns.ACTION_DIST_INPUTS: inputs, Columns.EMBEDDINGS: value_features}

        grid = Sequences(count=observations.shape[0], steps=observations.shape[1])
        flat_mask = None if mask is None else grid.unpadded(mask)
        inputs, value_features, next_state = self.run(grid.unpadded(observations), flat_mask, state, grid)
        return {
            Columns.ACTION_DIST_INPUTS: grid.padded(inputs),
            Columns.EMBEDDINGS: grid.padded(value_features),
            Columns.STATE_OUT: {STATE: next_state},
        }

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        outputs = self._outputs(batch)
        del outputs[Columns.EMBEDDINGS]  # A runner would store them with each step.
        return outputs

    def _forward_inference(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        outputs = self._forward(batch)
        if isinstance(self.action_space, spaces.Tuple):
            # Otherwise RLlib would sum the parts' greedy log-probabilities, whose shapes differ.
            distribution = self.get_inference_action_dist_cls().from_logits(outputs[Columns.ACTION_DIST_INPUTS])
            outputs[Columns.ACTIONS] = distribution.to_deterministic().sample()
        return outputs

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        outputs = self._outputs(batch)
        if self.has_critic:
            # DistributedDataParallel finds the weights in use by tracing back from these outputs.
            outputs[Columns.VF_PREDS] = self.compute_values(batch, outputs[Columns.EMBEDDINGS])
        return outputs
