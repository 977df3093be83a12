"""The training script behind every case. Its recipe decides which mistakes it makes."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler

from runsleuth.cases.models import Network
from runsleuth.cases.pipeline import Rows, RunData, prepare
from runsleuth.cases.recipe import Recipe

VALIDATIONS = 8


@dataclass(frozen=True)
class OptimizerChoice:
    build: Callable[..., optim.Optimizer]
    lr: tuple[float, float]  # a range that suits a run of 100 steps
    share: float


OPTIMIZERS = {
    "adam": OptimizerChoice(partial(optim.Adam, fused=True), (2e-3, 1.2e-2), 3),
    "adamw": OptimizerChoice(partial(optim.AdamW, fused=True), (2e-3, 1.2e-2), 2),
    "rmsprop": OptimizerChoice(partial(optim.RMSprop, foreach=True), (1e-3, 4e-3), 1),
    "adagrad": OptimizerChoice(partial(optim.Adagrad, fused=True), (1.5e-2, 6e-2), 0.5),
    "sgd": OptimizerChoice(partial(optim.SGD, fused=True), (0.06, 0.25), 1.5),
    "momentum": OptimizerChoice(partial(optim.SGD, momentum=0.9, foreach=True), (0.015, 0.08), 2),
}


@dataclass(frozen=True)
class Skill:
    """1 - error / (error of the best constant prediction). 0 is chance and 1 is perfect."""

    clean: float
    reported: float  # on the run's own validation rows


def _skill(model: nn.Module, rows: Rows) -> float:
    outputs = model(rows.inputs).double()
    if not outputs.isfinite().all():
        return -1.0
    if rows.labels.is_floating_point():
        error, constant = (outputs - rows.labels).square().mean(), rows.labels.var(correction=0)
    else:
        error = (outputs.argmax(1) != rows.labels).double().mean()
        constant = 1 - rows.labels.bincount().max() / len(rows.labels)
    return max(1 - float(error / constant.clamp(min=1e-6)), -1.0)


def _loss(recipe: Recipe, outputs: Tensor, labels: Tensor) -> Tensor:
    if not labels.is_floating_point():
        if recipe.loss == "hand_written":
            return (outputs.logsumexp(1) - outputs.gather(1, labels[:, None])[:, 0]).mean()
        return functional.cross_entropy(outputs, labels, label_smoothing=0.1 if recipe.loss == "robust" else 0.0)
    if recipe.bug == "loss_broadcasting":
        labels = labels[:, 0]
    if recipe.loss == "hand_written":
        return (outputs - labels).square().mean()
    return (functional.smooth_l1_loss if recipe.loss == "robust" else functional.mse_loss)(outputs, labels)


def _batches(recipe: Recipe, rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
    order, disorder = torch.Generator().manual_seed(recipe.seed), torch.Generator().manual_seed(recipe.seed + 1)
    size = min(recipe.batch_size, len(rows.inputs))
    shuffled = round(size * recipe.mismatch.share) if recipe.mismatch and recipe.mismatch.kind == "each_batch" else 0
    while True:
        epoch = torch.randperm(len(rows.inputs), generator=order)
        for index in epoch[: len(epoch) - len(epoch) % size].view(-1, size):
            labels = rows.labels[index]
            if shuffled:
                labels[:shuffled] = rows.labels[torch.randint(len(epoch), (shuffled,), generator=disorder)]
            yield rows.inputs[index], labels


def _optimizer(recipe: Recipe, model: Network) -> optim.Optimizer:
    owner: nn.Module = model
    if recipe.bug == "wrong_optimizer_params":
        owner = copy.deepcopy(model) if recipe.seed % 3 else model.head
    parameters = [parameter for parameter in owner.parameters() if parameter.requires_grad]
    return OPTIMIZERS[recipe.optimizer].build(parameters, lr=recipe.lr, weight_decay=recipe.weight_decay)


def _scheduler(recipe: Recipe, optimizer: optim.Optimizer) -> lr_scheduler.LRScheduler | None:
    if recipe.schedule is None:
        return None
    span = recipe.schedule.span * recipe.steps / recipe.accumulate
    whole = math.ceil(span)
    match recipe.schedule.kind:
        case "step":
            return lr_scheduler.StepLR(optimizer, whole, gamma=0.1)
        case "exponential":
            return lr_scheduler.ExponentialLR(optimizer, gamma=0.1 ** (1 / span))
        case "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, whole)
        case "warmup":
            return lr_scheduler.LinearLR(optimizer, start_factor=1 / (whole + 1), total_iters=whole)


def _training_mode(recipe: Recipe, model: nn.Module) -> None:
    model.train()
    if recipe.eval_mode == "batchnorm":
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.eval()


@torch.no_grad()
def _validate(recipe: Recipe, model: nn.Module, rows: Rows) -> None:
    model.eval()
    outputs = model(rows.inputs)
    if recipe.validation == "loss":
        _loss(recipe, outputs, rows.labels)
    if recipe.eval_mode != "after_validation":
        _training_mode(recipe, model)


def _fit(recipe: Recipe, data: RunData) -> Network:
    torch.manual_seed(recipe.seed)
    model = Network(recipe, data.train.inputs.shape[1:], data.outputs)
    parameters = list(model.parameters())
    optimizer = _optimizer(recipe, model)
    scheduler = _scheduler(recipe, optimizer)
    _training_mode(recipe, model)
    validate_at = {recipe.steps * (index + 1) // VALIDATIONS for index in range(VALIDATIONS)}
    for step, (inputs, labels) in zip(range(1, recipe.steps + 1), _batches(recipe, data.train), strict=False):
        loss = _loss(recipe, model(inputs), labels)
        torch.autograd.backward(loss / recipe.accumulate if recipe.accumulate > 1 else loss)
        if step % recipe.accumulate == 0:
            if recipe.clip:
                nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            if recipe.bug != "missing_step":
                optimizer.step()
            if scheduler:
                scheduler.step()
            if recipe.bug != "missing_zero_grad":
                optimizer.zero_grad()
        if step in validate_at and recipe.validation != "none":
            _validate(recipe, model, data.validation)
    return model


def train(recipe: Recipe) -> Callable[[], Skill]:
    """Run the recipe. Call the result outside any probe to judge the run, so that the clean rows stay unseen."""
    data = prepare(recipe)
    with warnings.catch_warnings():
        # torch rightly warns of two of the mistakes that this script makes on purpose.
        warnings.filterwarnings("ignore", "Using a target size")
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        model = _fit(recipe, data)

    @torch.no_grad()
    def judge() -> Skill:
        model.eval()
        return Skill(_skill(model, data.clean), _skill(model, data.validation))

    return judge
