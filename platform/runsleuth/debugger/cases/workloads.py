"""This module draws healthy workloads. They come from one distribution, whatever fault they will get."""

from collections.abc import Callable
from dataclasses import replace

from numpy.random import Generator

from runsleuth.debugger.cases.datasets import DATASETS
from runsleuth.debugger.cases.models import ARCHITECTURES
from runsleuth.debugger.cases.recipe import Recipe, Schedule, log_uniform, pick
from runsleuth.debugger.cases.training import OPTIMIZERS

UNSEEN_FAMILY = "recurrent"
HELD_OUT_DIAGONALS = {0: "test", 2: "validation"}  # of five; the other three are for training

# These habits look odd to a rule, and are usually fine.
HABITS: dict[str, Callable[[Recipe, Generator], Recipe]] = {
    "gradient_accumulation": lambda recipe, rng: replace(recipe, accumulate=int(rng.integers(2, 5))),
    "frozen_backbone": lambda recipe, _: replace(recipe, frozen_stem=True),
    "warm_up": lambda recipe, rng: replace(recipe, schedule=Schedule("warmup", rng.uniform(0.1, 0.5))),
}


def split_of(dataset: str, architecture: str) -> str:
    """Return the split to which a pair of a data set and an architecture belongs.

    The table of pairs is dealt out along diagonals, so that each split has classification and regression, and every
    family but the unseen one.
    """
    if ARCHITECTURES[architecture].family == UNSEEN_FAMILY:
        return "unseen"
    row = list(DATASETS).index(dataset)
    column = list(ARCHITECTURES).index(architecture)
    return HELD_OUT_DIAGONALS.get((row + 3 * column) % 5, "train")


def draw_setting(rng: Generator, split: str) -> Recipe:
    """Draw a data set, an architecture, a run length and a style of script.

    A case keeps these through several attempts. Otherwise each cause would end up with the settings on which it most
    easily does harm, and they would give it away.
    """
    pair_weights = {
        (dataset, name): architecture.share
        for dataset in DATASETS
        for name, architecture in ARCHITECTURES.items()
        if split_of(dataset, name) == split
    }
    dataset, architecture = pick(rng, pair_weights)
    return Recipe(
        dataset,
        architecture,
        steps=round(log_uniform(rng, 50, ARCHITECTURES[architecture].longest_run)),
        batch_size=pick(rng, {16: 1, 32: 2, 48: 1}),
        loss=pick(rng, {"standard": 0.77, "robust": 0.15, "hand_written": 0.08}),
        validation=pick(rng, {"loss": 0.82, "metric": 0.10, "none": 0.08}),
    )


def draw_workload(rng: Generator, setting: Recipe) -> Recipe:
    """Draw the rest of a healthy recipe: its data, its model and its optimizer."""
    optimizer = pick(rng, {name: choice.share for name, choice in OPTIMIZERS.items()})
    schedules = {None: 7, Schedule("cosine", 1.0): 1.5, Schedule("step", 0.7): 1, Schedule("exponential", 1.0): 0.5}
    return replace(
        setting,
        seed=int(rng.integers(1 << 31)),
        rows=pick(rng, {None: 3, round(log_uniform(rng, 80, 230)): 1}),
        label_noise=pick(rng, {0.0: 1, rng.uniform(0, 0.2): 1}),
        scaling="standard" if DATASETS[setting.dataset].tokens else pick(rng, {"standard": 3, "unit": 1}),
        width=pick(rng, {24: 1, 32: 1, 48: 1, 64: 1}),
        depth=pick(rng, {0: 3, 1: 4, 2: 2, 3: 1}),
        activation=pick(rng, {"relu": 5, "gelu": 2, "selu": 1, "tanh": 2}),
        he_init=rng.random() < 0.3,
        batchnorm=rng.random() < 0.2,
        dropout=pick(rng, {0.0: 3, 0.1: 1}),
        optimizer=optimizer,
        lr=log_uniform(rng, *OPTIMIZERS[optimizer].lr_range) * (100 / setting.steps) ** 0.5,  # lower in a longer run
        weight_decay=pick(rng, {0.0: 2, 1e-2 if optimizer == "adamw" else 1e-4: 1}),
        schedule=pick(rng, schedules),
    )


def missing_evidence(recipe: Recipe) -> list[str]:
    """Return the kinds of evidence that the probe cannot see, because of how the recipe's script is written."""
    hidden = {
        "labels": recipe.loss == "hand_written",
        "val_loss": recipe.loss == "hand_written" or recipe.validation != "loss",
        "val_rows": recipe.validation == "none",
    }
    return [name for name, missing in hidden.items() if missing]
