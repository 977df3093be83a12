"""This is the training script behind every case. Its recipe decides which mistakes it makes.

The evidence of a format 1 case names this file, with the lines that its calls were on when the bank was built.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice

import torch
from torch import Tensor, nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler

from runsleuth.debugger.cases.datasets import VOCABULARY
from runsleuth.debugger.cases.models import Network, Weights
from runsleuth.debugger.cases.pipeline import Rows, RunData, prepare
from runsleuth.debugger.cases.recipe import Recipe
from runsleuth.debugger.cases.skill import Skill, measure_skill

VALIDATIONS = 8  # in each run, evenly spaced
PENALTY_WEIGHT = 1e-3
PRETRAINING_STEPS = 120


@dataclass(frozen=True)
class OptimizerChoice:
    """This is an optimizer that a workload may use."""

    build: Callable[..., optim.Optimizer]
    lr_range: tuple[float, float]  # suits a run of 100 steps
    share: float  # its weight among the workloads


OPTIMIZERS = {
    "adam": OptimizerChoice(partial(optim.Adam, fused=True), lr_range=(2e-3, 1.2e-2), share=3),
    "adamw": OptimizerChoice(partial(optim.AdamW, fused=True), lr_range=(2e-3, 1.2e-2), share=2),
    "rmsprop": OptimizerChoice(partial(optim.RMSprop, foreach=True), lr_range=(1e-3, 4e-3), share=1),
    "adagrad": OptimizerChoice(partial(optim.Adagrad, fused=True), lr_range=(1.5e-2, 6e-2), share=0.5),
    "sgd": OptimizerChoice(partial(optim.SGD, fused=True), lr_range=(0.06, 0.25), share=1.5),
    "momentum": OptimizerChoice(partial(optim.SGD, momentum=0.9, foreach=True), lr_range=(0.015, 0.08), share=2),
}


def train(recipe: Recipe, pretrained: Weights | None = None) -> Callable[[], Skill]:
    """Train the recipe's run, and return a function that measures its skill.

    Call that function outside any probe, so that the probe never sees the clean rows. A recipe with adapters
    needs the weights from `pretrain`.
    """
    if recipe.adapter_rank and not pretrained:
        raise ValueError("a recipe with adapters needs pretrained weights")
    data = prepare(recipe)
    with warnings.catch_warnings():
        # torch rightly warns of two of the mistakes that this script makes on purpose.
        warnings.filterwarnings("ignore", "Using a target size")
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        model = _fit(recipe, data, pretrained)
    return partial(measure_skill, model, data, sees_later_tokens=recipe.bug == "missing_causal_mask")


def pretrain(recipe: Recipe) -> Weights | None:
    """Return the weights that a recipe with adapters starts from, or None for any other. Call it outside any probe."""
    if not recipe.adapter_rank:
        return None
    of_the_model = ("reconstructs", "seed", "scaling", "width", "depth", "activation", "he_init", "batchnorm")
    sound = Recipe(recipe.dataset, recipe.architecture, steps=PRETRAINING_STEPS, lr=8e-3, validation="none")
    return _pretrained_weights(replace(sound, **{name: getattr(recipe, name) for name in of_the_model}))


@lru_cache(maxsize=2)
def _pretrained_weights(recipe: Recipe) -> Weights:
    """Train on a related task, whose inputs are mirrored, so that adapters have something to learn."""
    data = prepare(recipe)
    inputs = data.train.inputs
    if inputs.is_floating_point():
        mirrored = inputs.flip(-1)
    else:
        mirrored = torch.where(inputs % 2 == 1, VOCABULARY - inputs, inputs)  # Odd ids trade places.
    return _fit(recipe, replace(data, train=Rows(mirrored, data.train.labels)), pretrained=None).state_dict()


def _fit(recipe: Recipe, data: RunData, pretrained: Weights | None) -> Network:
    torch.manual_seed(recipe.seed)
    model = Network(recipe, data.train.inputs.shape[1:], data.outputs, pretrained)
    parameters = list(model.parameters())
    optimizer = _optimizer(recipe, model)
    scheduler = _scheduler(recipe, optimizer)
    _set_training_mode(recipe, model)
    validation_steps = {recipe.steps * (index + 1) // VALIDATIONS for index in range(VALIDATIONS)}
    batches = islice(_endless_batches(recipe, data.train), recipe.steps)

    for step, (inputs, labels) in enumerate(batches, start=1):
        outputs = model(inputs)
        loss = _loss(recipe, outputs, labels)
        if recipe.bug == "unstable_operation":
            loss = loss + PENALTY_WEIGHT * _unguarded_roots(recipe, outputs).mean()
        if recipe.accumulate > 1:
            loss = loss / recipe.accumulate
        torch.autograd.backward(loss)
        if step % recipe.accumulate == 0:
            if recipe.clip:
                nn.utils.clip_grad_norm_(parameters, max_norm=1.0, foreach=True)
            if recipe.bug != "missing_step":
                optimizer.step()
            if scheduler:
                scheduler.step()
            if recipe.bug != "missing_zero_grad":
                optimizer.zero_grad()
        if step in validation_steps and recipe.validation != "none":
            _validate(recipe, model, data.validation)
    return model


def _endless_batches(recipe: Recipe, rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield shuffled batches of inputs and labels for ever. Each epoch drops the rows that fill no whole batch."""
    order_generator = torch.Generator().manual_seed(recipe.seed)
    mismatch_generator = torch.Generator().manual_seed(recipe.seed + 1)
    row_count = len(rows.inputs)
    batch_size = min(recipe.batch_size, row_count)
    rows_per_epoch = row_count - row_count % batch_size
    wrong_labels = 0
    if recipe.mismatch and recipe.mismatch.kind == "each_batch":
        wrong_labels = round(batch_size * recipe.mismatch.share)

    while True:
        order = torch.randperm(row_count, generator=order_generator)
        for batch in order[:rows_per_epoch].view(-1, batch_size):
            labels = rows.labels[batch]
            if wrong_labels:
                other_rows = torch.randint(row_count, (wrong_labels,), generator=mismatch_generator)
                labels[:wrong_labels] = rows.labels[other_rows]
            yield rows.inputs[batch], labels


def _loss(recipe: Recipe, outputs: Tensor, labels: Tensor) -> Tensor:
    if labels.is_floating_point():
        return _regression_loss(recipe, outputs, labels)
    if labels.ndim > 1:  # Each position of a text is scored.
        return _classification_loss(recipe, outputs.flatten(0, 1), labels.flatten())
    return _classification_loss(recipe, outputs, labels)


def _unguarded_roots(recipe: Recipe, outputs: Tensor) -> Tensor:
    """Return a penalty that takes the root of a negative number: at once in its derivative, or once outputs grow."""
    if recipe.seed % 3 == 0:
        return torch.where(outputs > 0, outputs.sqrt(), 0.0)
    return (outputs + recipe.seed % 3).sqrt()


def _classification_loss(recipe: Recipe, outputs: Tensor, labels: Tensor) -> Tensor:
    if recipe.loss == "hand_written":
        log_normalizers = outputs.logsumexp(1)
        true_class_scores = outputs.gather(1, labels[:, None])[:, 0]
        return (log_normalizers - true_class_scores).mean()
    if recipe.loss == "two_step":
        return functional.nll_loss(outputs if recipe.bug == "wrong_loss_input" else outputs.log_softmax(1), labels)
    return functional.cross_entropy(outputs, labels, label_smoothing=0.1 if recipe.loss == "robust" else 0.0)


def _regression_loss(recipe: Recipe, outputs: Tensor, labels: Tensor) -> Tensor:
    if recipe.bug == "loss_broadcasting":
        labels = labels[:, 0]  # [rows] against outputs of [rows, 1] compares every row with every other
    if recipe.loss == "hand_written":
        return (outputs - labels).square().mean()
    loss_function = functional.smooth_l1_loss if recipe.loss == "robust" else functional.mse_loss
    return loss_function(outputs, labels)


def _optimizer(recipe: Recipe, model: Network) -> optim.Optimizer:
    optimized: nn.Module = model
    if recipe.bug == "wrong_optimizer_params":
        optimized = model.head if recipe.seed % 3 == 0 else copy.deepcopy(model)
    parameters = [parameter for parameter in optimized.parameters() if parameter.requires_grad]
    return OPTIMIZERS[recipe.optimizer].build(parameters, lr=recipe.lr, weight_decay=recipe.weight_decay)


def _scheduler(recipe: Recipe, optimizer: optim.Optimizer) -> lr_scheduler.LRScheduler | None:
    if recipe.schedule is None:
        return None
    span = recipe.schedule.span * recipe.steps / recipe.accumulate  # in optimizer steps
    whole_span = math.ceil(span)
    match recipe.schedule.kind:
        case "step":
            return lr_scheduler.StepLR(optimizer, step_size=whole_span, gamma=0.1)
        case "exponential":
            return lr_scheduler.ExponentialLR(optimizer, gamma=0.1 ** (1 / span))
        case "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, T_max=whole_span)
        case "warmup":
            return lr_scheduler.LinearLR(optimizer, start_factor=1 / (whole_span + 1), total_iters=whole_span)


def _set_training_mode(recipe: Recipe, model: nn.Module) -> None:
    model.train()
    if recipe.eval_mode == "batchnorm":
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.eval()


@torch.no_grad()
def _validate(recipe: Recipe, model: nn.Module, rows: Rows) -> None:
    """Make a validation pass for the probe to record. The script itself has no use for the result."""
    model.eval()
    outputs = model(rows.inputs)
    if recipe.validation == "loss":
        _loss(recipe, outputs, rows.labels)
    if recipe.eval_mode != "after_validation":
        _set_training_mode(recipe, model)
