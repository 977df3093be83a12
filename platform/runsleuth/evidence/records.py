"""Raw evidence: what the probe measured, as plain JSON values.

`None` means that the run gave no chance to measure it. Series are evenly spaced over the run.
"""

from typing import TypedDict


class Curves(TypedDict):
    steps: int  # backward passes
    first_loss: float
    train_loss: list[float]  # means over equal stretches of the run
    val_loss: list[float]
    val_error: list[float]  # share of wrong classes; empty unless the loss is a classifier's
    constant_loss: float | None  # the loss of the best constant prediction
    constant_error: float | None


class OptimizerSettings(TypedDict):
    name: str | None
    lr: list[float]
    momentum: float
    adaptive: bool
    weight_decay: float
    scheduler: str | None


class LayerGradient(TypedDict):
    name: str
    norms: list[float]  # 0 where backward left no gradient
    zero_share: float  # of the entries, at the last sample


class LayerWeights(TypedDict):
    name: str
    kind: str
    trainable: bool
    first_norm: float
    last_norm: float
    travel: float  # distance from the first weights to the last


class Weights(TypedDict):
    layers: list[LayerWeights]
    update_ratios: list[float]  # the median layer's step length over its norm
    output_spreads: list[float]  # how much the model's output varies from row to row


class LabelSignal(TypedDict):
    """How well simple leave-one-out models predict labels from inputs. 0 is chance, 1 is perfect."""

    neighbours: float
    linear: float


class Data(TypedDict):
    tokens: bool
    input_mean: float
    input_std: float
    input_max: float
    column_spread: float  # the widest column's standard deviation over the median column's
    nonfinite_share: float
    rows_seen: int
    distinct_rows: int
    overlap: float | None  # share of validation rows that were also trained on
    classes: int | None
    label_std: float | None
    label_conflicts: float | None  # share of repeated rows that came back with another label
    train_signal: LabelSignal | None
    val_signal: LabelSignal | None


class Modes(TypedDict):
    """Shares of the sampled passes in which such a layer was in the wrong mode."""

    batchnorm_eval_in_training: float | None
    dropout_eval_in_training: float | None
    train_mode_in_validation: float | None


class Call(TypedDict):
    name: str
    file: str
    line: int


class Code(TypedDict):
    calls: list[Call]  # the loop, in order of first appearance
    counts: dict[str, int]
    stale_share: float  # of optimizer steps whose gradients were still there at the next backward
    discarded_share: float  # of backward passes whose gradients were zeroed before any step
    unreached: list[str]  # trainable layers that the loss does not depend on
    unoptimized: list[str]  # trainable layers that no optimizer holds
    trainable_layers: int
    frozen_layers: int
    foreign_share: float  # of the optimizers' parameters that are not the model's
    loss: str | None
    prediction_shape: list[int] | None
    target_shape: list[int] | None
    broadcast: bool
    squashed_twice: bool  # a softmax or sigmoid feeds a loss that applies its own
    activations: dict[str, int]  # nonlinearities in the autograd graph


class Evidence(TypedDict):
    curves: Curves
    optimizer: OptimizerSettings
    gradients: list[LayerGradient]  # trainable layers, from input to output
    data: Data | None
    modes: Modes
    weights: Weights
    code: Code


class Observed(TypedDict):
    """Of a user's script: the evidence, and what else the probe saw directly."""

    evidence: Evidence
    steps: int  # optimizer steps
    lines: dict[str, tuple[str, int]]  # where each kind of call was first made
    unused_layers: list[str]
    nonfinite_batches: int
    never_shuffled: bool
    several_losses: bool  # optimizers take turns, each after a backward pass of its own, as a GAN's do
