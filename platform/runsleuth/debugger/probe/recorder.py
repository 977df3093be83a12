"""Sorts torch's calls into training and validation passes, and assembles the evidence.

`CurveProbe` records only the curves, which is all that trying out a fix needs. `Probe` adds the rest.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from runsleuth.debugger.evidence.records import Curves, Evidence, OptimizerSettings
from runsleuth.debugger.probe.batches.rows import MAX_COLUMNS, TrainingRows, as_rows, fingerprints
from runsleuth.debugger.probe.batches.statistics import describe_data
from runsleuth.debugger.probe.batches.validation import ScoredBatch, ValidationRounds
from runsleuth.debugger.probe.hooks import Listener, has_parameters, listening, parameters_of, tensors_in
from runsleuth.debugger.probe.loss.calls import (
    MULTICLASS,
    REGRESSION,
    LossCall,
    best_constant_prediction,
    loss_from_comparison,
)
from runsleuth.debugger.probe.model.layers import LayerMonitor
from runsleuth.debugger.probe.optimization.loop import LoopTracer
from runsleuth.debugger.probe.series import Curve


class NoTrainingError(RuntimeError):
    """The code under the probe made no backward pass."""


@dataclass
class ForwardPass:
    """This is the forward pass of one batch. It may span several modules that the script calls in a row."""

    models: list[nn.Module]
    with_gradients: bool
    may_validate: bool  # it is validation, unless a backward pass follows
    inputs: NDArray[np.float32]  # [rows, columns]
    tokens: bool  # whether the inputs are integers
    loss: LossCall | None = None
    output: Tensor | None = None
    hashes: list[int] = field(init=False)  # one for each row

    def __post_init__(self) -> None:
        self.hashes = fingerprints(self.inputs)

    def labels(self) -> NDArray[np.float32] | None:
        """Return the labels as [rows, columns], or None if no loss call was seen or they do not split by row."""
        if self.loss is None:
            return None
        labels = self.loss.labels()
        rows = len(self.inputs)
        return None if labels.numel() % rows else as_rows(labels, rows, MAX_COLUMNS)

    def is_continued_by(self, module: nn.Module, batch: Tensor) -> bool:
        """Return whether a call is this pass's next stage, as a decoder's is after an encoder's."""
        if self.loss or self.with_gradients != torch.is_grad_enabled():
            return False
        is_computed = batch.grad_fn is not None  # so it is not a new batch, even if the module has run already
        return is_computed or module not in self.models


class CurveProbe(Listener):
    """This records the loss and validation curves of whatever trains inside its `with` block.

    An error in the probe's own code ends the run, so that a bank never stores a case with missing measurements.
    """

    def __init__(self) -> None:
        self._hooks = ExitStack()
        self._has_parameters: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
        self._start_recording()

    def _start_recording(self) -> None:
        """Begin with nothing recorded."""
        self.backward_passes = 0
        self._trained_models: dict[int, nn.Module] = {}  # by id
        self._latest_pass: ForwardPass | None = None
        self._training_pass: ForwardPass | None = None  # the latest that a backward pass could follow
        self._training_rows = TrainingRows()
        self._validation = ValidationRounds()
        self._losses = Curve()
        self._first_loss = 0.0
        self._scaler: GradScaler | None = None
        # These three describe the latest pass that was trained on.
        self._loss_name: str | None = None
        self._inputs_are_tokens = False
        self._outputs_are_class_scores = False

    def __enter__(self) -> Self:
        self._hooks.enter_context(listening(self))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()
        self.close_last_pass()

    def close_last_pass(self) -> None:
        """Record the final forward pass. Every other pass is recorded when the next one begins."""
        try:
            self._close_pass()
        except Exception as error:
            self.on_error(error)

    def before_forward(self, module: nn.Module, inputs: list[Tensor]) -> None:
        """Begin a pass, or add this module to the pass that is under way."""
        if module not in self._has_parameters:
            self._has_parameters[module] = has_parameters(module)
        batch = next(filter(_is_dense_batch, inputs), None)
        if not self._has_parameters[module] or batch is None:
            return
        if self._latest_pass and self._latest_pass.is_continued_by(module, batch):
            self._latest_pass.models.append(module)
            return
        self._close_pass()
        self._latest_pass = ForwardPass(
            models=[module],
            with_gradients=torch.is_grad_enabled(),
            may_validate=not (module.training and torch.is_grad_enabled()),
            inputs=as_rows(batch, len(batch)),
            tokens=not batch.is_floating_point(),
        )
        if self._latest_pass.with_gradients:
            self._training_pass = self._latest_pass
        self._on_new_pass(self._latest_pass)

    def _on_new_pass(self, forward: ForwardPass) -> None:
        """Handle the start of a forward pass. The curves do not need it, but subclasses do."""

    def after_forward(self, module: nn.Module, output: object) -> None:
        """Take the largest tensor that the model returned as its output."""
        if self._latest_pass and module is self._latest_pass.models[-1]:
            self._latest_pass.output = max(tensors_in(output), key=torch.numel, default=None)

    def on_loss(self, call: LossCall) -> None:
        """Attach a loss call to its forward pass. Only the first loss of a pass counts."""
        forward = self._training_pass if call.value.requires_grad else self._latest_pass
        if forward and not forward.loss:
            forward.loss = call

    def on_comparison(self, first: object, second: object) -> None:
        """Compute the loss of a validation that only measures accuracy, whose labels are seen only here."""
        forward = self._latest_pass
        if forward is None or forward.loss or forward.output is None or not forward.may_validate:
            return
        if self._loss_name and self._outputs_are_class_scores:
            forward.loss = loss_from_comparison(self._loss_name, forward.output, compared=(first, second))

    def on_scaling(self, scaler: GradScaler) -> None:
        """Keep the scaler. Reading its scale waits for the GPU, so that is left to the steps that need it."""
        self._scaler = scaler

    def _loss_scale(self) -> float:
        return 1.0 if self._scaler is None else self._scaler.get_scale()

    def _close_pass(self) -> None:
        """End a pass that no backward pass followed. It was validation if it ran in eval mode or without gradients."""
        forward = self._latest_pass
        self._latest_pass = None
        if forward is None or not forward.may_validate:
            return
        call = forward.loss
        if call and self._loss_name not in (None, call.name):
            call = None  # a metric such as PSNR calls a loss function too, but is not comparable with the training loss
        batch = ScoredBatch(
            model_id=id(forward.models[0]),
            hashes=forward.hashes,
            loss=call.mean() if call else None,
            error_rate=call.error_rate() if call else None,
        )
        self._validation.add(self.backward_passes, batch)
        if batch.model_id in self._trained_models:
            self._on_validation_pass(forward)

    def _on_validation_pass(self, forward: ForwardPass) -> None:
        """Handle a batch that a trained model ran on with no backward pass."""
        self._validation.sample.add(forward.hashes, forward.inputs, forward.labels())

    def before_backward(self, loss: Tensor) -> None:
        """Record the training loss, and the rows that it came from."""
        forward = self._training_pass
        self._training_pass = None
        if self._latest_pass is forward:
            self._latest_pass = None
        self._close_pass()

        if forward and forward.loss:
            value = forward.loss.mean()  # as it was before any division for accumulation, or any loss scaling
        else:
            value = loss.detach().float().mean().item() / self._loss_scale()
        self._losses.add(value)
        if self.backward_passes == 0:
            self._first_loss = value
        if forward:
            self._record_training_pass(forward)

    def _record_training_pass(self, forward: ForwardPass) -> None:
        call = forward.loss
        self._training_rows.add(forward.hashes, forward.inputs, forward.labels())
        self._inputs_are_tokens = forward.tokens
        self._loss_name = call.name if call else None
        self._outputs_are_class_scores = (
            call is not None and call.name in MULTICLASS and call.prediction is forward.output
        )
        for model in forward.models:
            self._trained_models[id(model)] = model

    def after_backward(self) -> None:
        """Count the backward pass."""
        self.backward_passes += 1

    def curves(self) -> Curves:
        """Return the curves of the run so far. Raise `NoTrainingError` if it has made no backward pass."""
        if self.backward_passes == 0:
            raise NoTrainingError("no backward pass ran under the probe")
        validation = self._validation.summarize(self._training_rows, set(self._trained_models))
        labelled = self._training_rows.sample.labelled()
        constant = None
        if labelled and self._loss_name:
            constant = best_constant_prediction(self._loss_name, labelled.labels)
        return {
            "steps": self.backward_passes,
            "first_loss": self._first_loss,
            "train_loss": self._losses.values(),
            "val_loss": validation.losses,
            "val_error": validation.error_rates,
            "constant_loss": constant.loss if constant else None,
            "constant_error": constant.error_rate if constant else None,
        }


def _is_dense_batch(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.ndim > 0 and tensor.numel() > 0


class Probe(CurveProbe):
    """This records all the evidence of whatever trains inside its `with` block, with no configuration."""

    def _start_recording(self) -> None:
        super()._start_recording()
        self.wants_every_module = True  # until the first backward pass
        self._layers = LayerMonitor()
        self._loop = LoopTracer(self._layers)
        self._optimizers: list[Optimizer] = []
        self._scheduler_name: str | None = None
        self._learning_rates = Curve()
        self._is_sampled_step = False  # whether the layers are measured after this backward pass
        self._sampled_output: Tensor | None = None

    def on_any_module(self, module: nn.Module, inputs: list[Tensor], is_outermost: bool) -> None:
        """Note which layers run, so that an unused one can be told from one that is cut off."""
        self._loop.record_module(module, inputs)

    def _on_new_pass(self, forward: ForwardPass) -> None:
        if forward.with_gradients:
            self._loop.record_call("forward")
        elif id(forward.models[0]) in self._trained_models:
            self._layers.count_validation_pass()

    def on_loss(self, call: LossCall) -> None:
        """Also trace the call, if it is a training loss."""
        super().on_loss(call)
        if call.value.requires_grad:
            self._loop.record_call("loss")

    def before_backward(self, loss: Tensor) -> None:
        """Also follow any new model, trace the call, and record the learning rate."""
        forward = self._training_pass
        if forward:
            for model in forward.models:
                if id(model) not in self._trained_models:
                    self._layers.add_model(model)
        if not self._layers.by_id and self._optimizers:  # the model is bare tensors
            self._layers.add_tensors(list(parameters_of(self._optimizers[-1])))
        self.wants_every_module = False

        super().before_backward(loss)

        self._is_sampled_step = self._layers.samples.due(self.backward_passes)
        self._sampled_output = forward.output if forward and self._is_sampled_step else None
        self._loop.record_backward(loss, forward.loss if forward else None, is_sampled=self._is_sampled_step)
        if self._optimizers:
            rates = [float(group.get("lr") or 0) for group in self._optimizers[-1].param_groups]
            self._learning_rates.add(max(rates))

    def on_nested_backward(self, outputs: list[Tensor]) -> None:
        """Count the layers of a checkpointed block as reached."""
        self._loop.record_nested_backward(outputs)

    def after_backward(self) -> None:
        """Also measure the layers, if this step is sampled."""
        super().after_backward()
        if self._is_sampled_step:
            self._layers.sample(self._sampled_output, self._loss_scale())
            self._sampled_output = None

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """Remember an optimizer. The evidence gives the settings of the newest."""
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        """Count a step at its end, because one that is given a closure begins before its own backward pass."""
        self._loop.record_step(optimizer)
        self._layers.after_step()

    def on_call(self, kind: str, owner: object) -> None:
        """Trace the call, and remember the optimizer or the scheduler that made it."""
        if isinstance(owner, Optimizer):
            self.on_optimizer(owner)
        if kind == "scheduler_step":
            self._scheduler_name = type(owner).__name__
        self._loop.record_call(kind)

    def _optimizer_settings(self) -> OptimizerSettings:
        optimizer = self._optimizers[-1] if self._optimizers else None
        group = optimizer.param_groups[0] if optimizer else {}
        return {
            "name": type(optimizer).__name__ if optimizer else None,
            "lr": self._learning_rates.values(),
            "momentum": float(group["betas"][0] if "betas" in group else group.get("momentum", 0)),
            "adaptive": "eps" in group,  # only optimizers that divide by a gradient's size need one
            "weight_decay": float(group.get("weight_decay", 0)),
            "scheduler": self._scheduler_name,
        }

    def evidence(self) -> Evidence:
        """Return the evidence of the run so far. Raise `NoTrainingError` if it has made no backward pass."""
        curves = self.curves()
        data = describe_data(
            self._training_rows,
            self._validation.sample,
            overlap=self._validation.summarize(self._training_rows, set(self._trained_models)).overlap,
            tokens=self._inputs_are_tokens,
            classification=self._loss_name not in REGRESSION,
        )
        return {
            "curves": curves,
            "optimizer": self._optimizer_settings(),
            "gradients": self._layers.gradients(),
            "data": data,
            "modes": self._layers.modes(),
            "weights": self._layers.weights(),
            "code": self._loop.describe(self._optimizers),
        }
