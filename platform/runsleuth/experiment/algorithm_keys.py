"""The keys of `model` and `training`, for each algorithm. docs/algorithms.md describes them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from runsleuth.agents.architecture import NATURE_CNN
from runsleuth.experiment.fields import (
    Count,
    CountFromZero,
    NonNegative,
    Part,
    Positive,
    PositiveSchedule,
    Schedule,
    Section,
    Share,
)


def _known_encoder_settings(encoder: Part) -> Part:
    features = encoder.config.get("features", 1)
    is_count = type(features) is int and features > 0
    if encoder.id == NATURE_CNN and not (is_count and encoder.config.keys() <= {"features"}):
        raise ValueError(f'takes one setting for {NATURE_CNN}, a whole number of "features", not {encoder.config}')
    return encoder


class Model(Section):
    """The keys of `model` for the algorithms that act in an env."""

    hidden: list[Count] = [128, 128]
    activation: Literal["tanh", "relu"] = "tanh"
    initialization: Literal["orthogonal", "uniform"] = "orthogonal"
    log_std_init: Annotated[float, Field(ge=-20, le=20)] = 0.0
    encoder: Annotated[Part, AfterValidator(_known_encoder_settings)] | None = None
    memory: Literal["lstm", "gru"] | None = None
    memory_size: Count = 128
    module: Part | None = None

    @property
    def implied(self) -> dict[str, Any]:
        """What the algorithm fixes of the network. No key can change it, and a stored policy must still say it."""
        return {}

    @model_validator(mode="after")
    def _each_key_is_read(self) -> Self:
        changed = [key for key in self.model_dump(exclude_defaults=True) if key != "module"]
        if self.module and changed:
            raise ValueError(f'has a module, which takes the place of "{changed[0]}". Give it settings in its config.')
        if "memory_size" in changed and "memory" not in self.model_fields_set:
            raise ValueError("has a memory_size and no memory. Add memory: lstm, or memory: gru.")
        return self


class PPOTraining(Section):
    """The keys of `training` for `ppo`. Those that RLlib has too keep RLlib's names."""

    lr: Schedule = 3e-4
    gamma: Share = 0.99
    lambda_: Share = 0.95
    train_batch_size_per_learner: Count = 4096
    minibatch_size: Count = 512
    num_epochs: Count = 4
    max_seq_len: Count | None = None
    clip_param: PositiveSchedule = 0.2
    target_kl: Positive | None = None
    standardize_advantages: Literal["batch", "minibatch", "none"] = "batch"
    entropy_coeff: Schedule = 0.0
    log_barrier_coeff: Schedule = 0.0
    vf_loss_coeff: NonNegative = 0.5
    vf_clip_param: Positive = 1e6
    vf_clip_range: PositiveSchedule | None = None
    grad_clip: Positive | None = None
    weight_decay: NonNegative = 0.0
    adam_epsilon: Positive = 1e-8
    overlap_sampling: bool = False
    normalize_observations: bool = False
    normalize_rewards: bool = False

    @model_validator(mode="after")
    def _minibatch_fits(self) -> Self:
        """Shrink the default minibatch to a small batch, and refuse a larger one that the user wrote."""
        if self.minibatch_size <= self.train_batch_size_per_learner:
            return self
        if "minibatch_size" in self.model_fields_set:
            raise ValueError("has a minibatch_size larger than its train_batch_size_per_learner")
        return self.model_copy(update={"minibatch_size": self.train_batch_size_per_learner})


class APPOTraining(Section):
    """The keys of `training` for `appo`, under RLlib's names."""

    lr: Schedule = 5e-4
    gamma: Share = 0.99
    train_batch_size_per_learner: Count = 512
    rollout_fragment_length: Count = 32
    clip_param: Positive = 0.4
    entropy_coeff: Schedule = 0.01
    vf_loss_coeff: NonNegative = 0.5
    grad_clip: Positive | None = 40.0
    target_network_update_freq: Count = 2


class ReinforceTraining(Section):
    """The keys of `training` for `reinforce`."""

    lr: Schedule = 1e-3
    gamma: Share = 0.99
    batch_size: Count = 32
    restart_count: Count = 1
    terminal_reward: bool = False
    tracking_window: Count = 250


class SlateModel(Section):
    """The keys of `model` for `seq2slate`."""

    width: Count = 32
    layers: Count = 2
    heads: Count = 2
    hidden: Annotated[list[Count], Field(min_length=1)] = [64, 64]

    @property
    def implied(self) -> dict[str, Any]:
        """Nothing, since its keys say all."""
        return {}

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("needs a width that is a multiple of its heads")
        return self


class SlateTraining(Section):
    """The keys of `training` for `seq2slate`."""

    lr: Schedule = 1e-3
    batch_size: Count = 1024
    baseline: bool = True
    baseline_lr: Schedule = 1e-3
    baseline_warmup_num_batches: CountFromZero = 0
    policy_gradient_interval: Count = 1
    clamp: Literal["none", "universal", "aggressive"] = "none"
    clamp_limit: Positive = 10.0

    @model_validator(mode="after")
    def _warm_up_has_a_baseline(self) -> Self:
        if self.baseline_warmup_num_batches > 1 and not self.baseline:
            raise ValueError("has a baseline_warmup_num_batches, and no baseline to warm up")
        return self
