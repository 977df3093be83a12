"""Everything that determines one training run."""

from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

T = TypeVar("T")


@dataclass(frozen=True)
class Schedule:
    kind: Literal["step", "exponential", "cosine", "warmup"]
    span: float  # share of the run between tenfold decays, or that the cosine or the warm-up takes


@dataclass(frozen=True)
class Mismatch:
    kind: Literal["training_set", "before_split", "each_batch"]  # where the labels get shuffled
    share: float


@dataclass(frozen=True)
class Recipe:
    """Equal recipes give equal runs, so a fix that leaves the recipe as it is needs no retraining."""

    dataset: str
    architecture: str
    seed: int = 0
    steps: int = 100
    batch_size: int = 32

    rows: int | None = None  # None trains on the whole pool
    label_noise: float = 0.0
    scaling: Literal["standard", "unit"] = "standard"
    input_scale: float = 1.0
    input_offset: float = 0.0
    leak: float = 0.0  # share of the validation rows that are training rows
    mismatch: Mismatch | None = None

    width: int = 32
    depth: int = 1  # hidden layers in the head
    activation: str = "relu"
    he_init: bool = False
    batchnorm: bool = False
    dropout: float = 0.0
    frozen_stem: bool = False
    eval_mode: Literal["never", "batchnorm", "after_validation"] = "never"  # while training

    optimizer: str = "adam"
    lr: float = 3e-3
    weight_decay: float = 0.0
    schedule: Schedule | None = None
    accumulate: int = 1
    clip: bool = False

    loss: Literal["standard", "robust", "hand_written"] = "standard"  # robust: label smoothing, or Huber
    validation: Literal["loss", "metric", "none"] = "loss"
    bug: str | None = None


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return between(low, high, rng.random())


def between(low: float, high: float, position: float) -> float:
    """Geometric interpolation: `low` at 0 and `high` at 1."""
    return float(low * (high / low) ** position)


def pick(rng: np.random.Generator, weights: dict[T, float]) -> T:
    options = list(weights)
    return options[rng.choice(len(options), p=np.array(list(weights.values())) / sum(weights.values()))]
