"""Sorts torch's calls into training and validation passes, and assembles the evidence."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from runsleuth.evidence.records import Curves, Evidence, OptimizerSettings
from runsleuth.probe.data import describe_data
from runsleuth.probe.hooks import listening, tensors_in
from runsleuth.probe.layers import Layers
from runsleuth.probe.loop import Loop
from runsleuth.probe.losses import MULTICLASS, REGRESSION, LossCall, constant_prediction
from runsleuth.probe.rows import MAX_COLUMNS, TrainingRows, as_rows, fingerprints
from runsleuth.probe.series import Curve
from runsleuth.probe.validation import ScoredBatch, Validation


class NoTrainingError(RuntimeError):
    """The code under the probe made no backward pass."""


@dataclass
class Pass:
    """One batch on its way through the model. A script may call several modules in a row."""

    models: list[nn.Module]
    with_gradients: bool
    eval_mode: bool
    inputs: NDArray[np.float32]
    tokens: bool
    loss: LossCall | None = None
    output: Tensor | None = None
    hashes: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.hashes = fingerprints(self.inputs)

    def labels(self) -> NDArray[np.float32] | None:
        if self.loss is None:
            return None
        labels = self.loss.labels()
        return None if labels.numel() % len(self.inputs) else as_rows(labels, len(self.inputs), MAX_COLUMNS)


class CurveProbe:
    """Records the loss and validation curves of whatever trains inside its `with` block."""

    tracing = False

    def __init__(self) -> None:
        self._hooks = ExitStack()
        self._is_model: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
        self._trained: dict[int, nn.Module] = {}
        self._open: Pass | None = None  # the latest pass
        self._learning: Pass | None = None  # the latest that a backward pass could follow
        self._training = TrainingRows()
        self._validation = Validation()
        self._losses = Curve()
        self._first_loss = 0.0
        self._loss_name: str | None = None
        self._tokens = False
        self._steps = 0
        self._scale = 1.0  # GradScaler's
        self._outputs_are_logits = False

    def __enter__(self) -> Self:
        self._hooks.enter_context(listening(self))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()
        self.close_last_pass()

    def failed(self, error: Exception) -> None:
        """Take an error in the probe's own code. A bank must hold no case with gaps, so here it ends the run."""
        raise error

    def close_last_pass(self) -> None:
        """Count the pass that no other follows."""
        try:
            self._close_pass()
        except Exception as error:
            self.failed(error)

    def forward(self, module: nn.Module, inputs: list[Tensor]) -> None:
        if module not in self._is_model:
            self._is_model[module] = any(True for _ in module.parameters())
        dense = [tensor for tensor in inputs if tensor.layout == torch.strided and not tensor.is_nested]
        batches = [tensor for tensor in dense if tensor.ndim and tensor.numel()]
        if not self._is_model[module] or not batches:
            return
        batch, current, with_gradients = batches[0], self._open, torch.is_grad_enabled()
        continues = current and not current.loss and current.with_gradients == with_gradients
        if current and continues and (module not in current.models or batch.grad_fn is not None):
            current.models.append(module)
            return
        self._close_pass()
        rows = as_rows(batch, len(batch))
        self._open = Pass([module], with_gradients, not module.training, rows, not batch.is_floating_point())
        if with_gradients:
            self._learning = self._open

    def output(self, module: nn.Module, output: object) -> None:
        if self._open and module is self._open.models[-1]:
            self._open.output = max(tensors_in(output), key=torch.numel, default=None)

    def compared(self, first: object, second: object) -> None:
        """A validation that only counts right answers shows its labels here, so its loss can be worked out."""
        scored, name = self._open, self._loss_name
        if not (scored and scored.output is not None and name and self._outputs_are_logits) or scored.loss:
            return
        output, sides = scored.output, [side for side in (first, second) if isinstance(side, Tensor)]
        if scored is self._learning and not scored.eval_mode:
            return
        if output.ndim != 2 or [(side.numel(), side.dtype) for side in sides] != [(len(output), torch.int64)] * 2:
            return
        guess, *others = sorted(
            (side.flatten().to(output.device) for side in sides), key=lambda side: not side.equal(output.argmax(1))
        )
        if guess.equal(output.argmax(1)) and 0 <= others[0].min() <= others[0].max() < output.shape[1]:
            scores = output.detach().float()
            chances = scores.log_softmax(1) if name == "cross_entropy" else scores
            scored.loss = LossCall(name, scores, others[0], -chances.gather(1, others[0][:, None]).mean(), "mean")

    def scaled(self, scale: float) -> None:
        self._scale = scale

    def inner(self, module: nn.Module, inputs: list[Tensor]) -> None: ...

    def loss(self, call: LossCall) -> None:
        owner = self._learning if call.value.requires_grad else self._open
        if owner and not owner.loss:
            owner.loss = call

    def _close_pass(self) -> None:
        """A pass that no backward followed is validation, if it ran in eval mode or without gradients."""
        done, self._open = self._open, None
        if done is None or (done.with_gradients and not done.eval_mode):
            return
        # A metric such as PSNR calls a loss function too, but its value says nothing beside the training loss.
        call = done.loss if done.loss and self._loss_name in (None, done.loss.name) else None
        loss, error = (call.mean(), call.error()) if call else (None, None)
        self._validation.add(self._steps, ScoredBatch(id(done.models[0]), done.hashes, loss, error))
        if id(done.models[0]) in self._trained:
            self._validation.sample.add(done.hashes, done.inputs, done.labels())

    def before_backward(self, loss: Tensor) -> None:
        learning, self._learning = self._learning, None
        if self._open is learning:
            self._open = None
        self._close_pass()
        # A known loss is read at its source, before any division for accumulation or loss scaling.
        value = (
            learning.loss.mean() if learning and learning.loss else loss.detach().float().mean().item() / self._scale
        )
        self._losses.add(value)
        if not self._steps:
            self._first_loss = value
        if learning:
            self._training.add(learning.hashes, learning.inputs, learning.labels())
            self._tokens = learning.tokens
            self._loss_name = learning.loss.name if learning.loss else None
            self._outputs_are_logits = (
                self._loss_name in MULTICLASS and getattr(learning.loss, "prediction", None) is learning.output
            )
            self._trained.update({id(model): model for model in learning.models})

    def inner_backward(self, outputs: list[Tensor]) -> None: ...

    def after_backward(self) -> None:
        self._steps += 1

    def optimizer(self, optimizer: Optimizer) -> None:
        """Curves need nothing from the optimizer, here or below."""

    def before_step(self, optimizer: Optimizer) -> None: ...

    def after_step(self, optimizer: Optimizer) -> None: ...

    def called(self, name: str, owner: object) -> None: ...

    def curves(self) -> Curves:
        if not self._steps:
            raise NoTrainingError("no backward pass ran under the probe")
        validation = self._validation.summarize(self._training, set(self._trained))
        labelled = self._training.sample.labelled()
        constant = constant_prediction(self._loss_name, labelled[1]) if labelled and self._loss_name else (None, None)
        return {
            "steps": self._steps,
            "first_loss": self._first_loss,
            "train_loss": self._losses.values(),
            "val_loss": validation.loss,
            "val_error": validation.error,
            "constant_loss": constant[0],
            "constant_error": constant[1],
        }


class Probe(CurveProbe):
    """Records all the evidence of whatever trains inside its `with` block. It is told nothing of the run."""

    def __init__(self) -> None:
        super().__init__()
        self._layers = Layers()
        self._loop = Loop(self._layers)
        self._optimizers: list[Optimizer] = []
        self._scheduler: str | None = None
        self._lr = Curve()
        self._sampled = False
        self._output: Tensor | None = None
        self.tracing = True

    def inner(self, module: nn.Module, inputs: list[Tensor]) -> None:
        self._loop.entered(module, inputs)

    def forward(self, module: nn.Module, inputs: list[Tensor]) -> None:
        before = self._open
        super().forward(module, inputs)
        if self._open is before:
            return
        if torch.is_grad_enabled():
            self._loop.called("forward")
        elif id(module) in self._trained:
            self._layers.validating()

    def loss(self, call: LossCall) -> None:
        super().loss(call)
        if call.value.requires_grad:
            self._loop.called("loss")

    def before_backward(self, loss: Tensor) -> None:
        learning = self._learning
        for model in learning.models if learning else []:
            if id(model) not in self._trained:
                self._layers.adopt(model)
        if not self._layers.layers and self._optimizers:  # its model is bare tensors
            self._layers.adopt_tensors([own for group in self._optimizers[-1].param_groups for own in group["params"]])
        self.tracing = False
        super().before_backward(loss)
        self._sampled = self._layers.samples.due(self._steps)
        self._output = learning.output if learning and self._sampled else None
        self._loop.before_backward(loss, learning.loss if learning else None, self._sampled)
        if self._optimizers:
            self._lr.add(max(float(group.get("lr") or 0) for group in self._optimizers[-1].param_groups))

    def inner_backward(self, outputs: list[Tensor]) -> None:
        self._loop.inner_backward(outputs)

    def after_backward(self) -> None:
        super().after_backward()
        if self._sampled:
            self._layers.sample(self._output, self._scale)
            self._output = None

    def optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)

    def before_step(self, optimizer: Optimizer) -> None:
        self.optimizer(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        """A step counts from its end: one that is given a closure begins before its own backward pass."""
        self._loop.stepped(optimizer)
        self._layers.after_step()

    def called(self, name: str, owner: object) -> None:
        if isinstance(owner, Optimizer):
            self.optimizer(owner)
        if name == "scheduler":
            return
        if name == "scheduler_step":
            self._scheduler = type(owner).__name__
        self._loop.called(name)

    def _settings(self) -> OptimizerSettings:
        optimizer = self._optimizers[-1] if self._optimizers else None
        group = optimizer.param_groups[0] if optimizer else {}
        return {
            "name": type(optimizer).__name__ if optimizer else None,
            "lr": self._lr.values(),
            "momentum": float(group["betas"][0] if "betas" in group else group.get("momentum", 0)),
            "adaptive": "eps" in group,  # only optimizers that divide by a gradient's size need one
            "weight_decay": float(group.get("weight_decay", 0)),
            "scheduler": self._scheduler,
        }

    def evidence(self) -> Evidence:
        curves = self.curves()
        overlap = self._validation.summarize(self._training, set(self._trained)).overlap
        classes = self._loss_name not in REGRESSION
        return {
            "curves": curves,
            "optimizer": self._settings(),
            "gradients": self._layers.gradients(),
            "data": describe_data(self._training, self._validation.sample, overlap, self._tokens, classes),
            "modes": self._layers.modes(),
            "weights": self._layers.weights(),
            "code": self._loop.describe(self._optimizers),
        }
