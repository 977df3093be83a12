"""Measures the gradients, weights and modes of each layer, on a few evenly spaced steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from runsleuth.debugger.evidence.records import LayerGradient, LayerWeights, Modes, Weights
from runsleuth.debugger.probe.series import Samples

BATCHNORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
MAX_COPIED = 4096  # entries of each parameter: a full copy would double a large model's memory


class Gradient(NamedTuple):
    """This sums up one layer's gradient at one step."""

    norm: float
    zero_share: float  # of its entries that are exactly zero


class Layer:
    """A layer is a module that owns parameters.

    Its weight and bias count together, because a bias before batch norm has no gradient.
    """

    def __init__(self, name: str, kind: str, parameters: Sequence[Tensor]) -> None:
        self.name = name
        self.kind = kind
        self.parameters = parameters
        self._initial_entries = self.entries()

    @property
    def trainable(self) -> bool:
        """Return whether any of its parameters takes a gradient."""
        return any(parameter.requires_grad for parameter in self.parameters)

    def is_among(self, parameter_ids: set[int]) -> bool:
        """Return whether any of its parameters has one of these ids."""
        return any(id(parameter) in parameter_ids for parameter in self.parameters)

    def entries(self) -> Tensor:
        """Return evenly spaced weights as [entries], scaled so that their norm estimates the whole layer's."""
        parts = []
        for parameter in self.parameters:
            stride = math.ceil(parameter.numel() / MAX_COPIED)
            flat = parameter.detach().reshape(-1)
            parts.append(flat[::stride] * stride**0.5 if stride > 1 else flat)
        return torch.cat(parts).to("cpu", torch.float64)

    def gradient(self) -> Gradient:
        """Measure the gradient that it holds now. A missing gradient counts as all zeros."""
        parts = [parameter.grad.detach().to_dense() for parameter in self.parameters if parameter.grad is not None]
        if not parts:
            return Gradient(norm=0.0, zero_share=1.0)
        norms = [torch.linalg.vector_norm(part.float()).item() for part in parts]
        nonzero = sum(int(part.count_nonzero()) for part in parts)
        total = sum(part.numel() for part in parts)
        return Gradient(norm=float(np.linalg.norm(norms)), zero_share=1 - nonzero / total)

    def describe_weights(self) -> LayerWeights:
        """Compare its weights now with those that it had when it was first seen."""
        entries = self.entries()
        return {
            "name": self.name,
            "kind": self.kind,
            "trainable": self.trainable,
            "first_norm": float(self._initial_entries.norm()),
            "last_norm": float(entries.norm()),
            "travel": float((entries - self._initial_entries).norm()),
        }


@dataclass
class StepSample:
    """A sample holds the measurements of one training step. None means that there was nothing to measure."""

    gradients: dict[str, Gradient]  # by the layer's name
    batchnorm_in_eval_mode: bool | None
    dropout_in_eval_mode: bool | None
    output_spread: float | None  # how much the model's output varies from row to row
    update_ratio: float | None = None  # the median layer's step length over its norm, once the optimizer has stepped


class LayerMonitor:
    """This follows every layer of the models that a run trains."""

    def __init__(self) -> None:
        self.by_id: dict[int, Layer] = {}  # the key is the id of the module, or of a bare tensor
        self.samples: Samples[StepSample] = Samples(capacity=16, stride=5)
        self.in_training: set[nn.Module] | None = None  # if it is given, the modes of other modules do not count
        self._batchnorms: list[nn.Module] = []
        self._dropouts: list[nn.Module] = []
        self._validation_passes = 0
        self._validation_passes_in_train_mode = 0
        self._awaiting_step: StepSample | None = None
        self._entries_before_step: list[tuple[Layer, Tensor]] = []

    def add_model(self, model: nn.Module) -> None:
        """Follow a model's layers. Those of any model after the first get a prefix, to keep their names apart."""
        prefix = f"{type(model).__name__}{len(self.by_id)}." if self.by_id else ""
        for name, module in model.named_modules():
            if isinstance(module, BATCHNORMS) and not _is_frozen_on_purpose(module):
                self._batchnorms.append(module)
            elif isinstance(module, DROPOUTS) and module.p > 0:
                self._dropouts.append(module)
            parameters = [parameter for parameter in module.parameters(recurse=False) if has_values(parameter)]
            if parameters and id(module) not in self.by_id:
                kind = type(module).__name__
                self.by_id[id(module)] = Layer(prefix + (name or kind), kind, parameters)

    def add_tensors(self, tensors: list[Tensor]) -> None:
        """Follow a model that is written without modules. Each tensor counts as a layer."""
        for index, tensor in enumerate(tensors):
            self.by_id[id(tensor)] = Layer(f"parameter {index}", "Tensor", [tensor])

    def trainable(self) -> list[Layer]:
        """Return the layers that take gradients, in the order in which their models define them."""
        return [layer for layer in self.by_id.values() if layer.trainable]

    def sample(self, output: Tensor | None, loss_scale: float) -> None:
        """Measure the step whose backward pass has just ended.

        Args:
            output: the model's, [rows, ...].
            loss_scale: that of GradScaler, or 1.
        """
        output_spread = None
        if output is not None and output.ndim and len(output) > 1:
            output_spread = output.detach().float().std(dim=0).mean().item()
        scaled = {layer.name: layer.gradient() for layer in self.trainable()}
        overflowed = not all(math.isfinite(gradient.norm) for gradient in scaled.values())
        if loss_scale != 1 and overflowed:
            return  # GradScaler is still searching for its scale, and will skip this step
        self._entries_before_step = [(layer, layer.entries()) for layer in self.trainable()]
        self._awaiting_step = StepSample(
            gradients={name: Gradient(norm / loss_scale, zero_share) for name, (norm, zero_share) in scaled.items()},
            batchnorm_in_eval_mode=self._any_in_eval_mode(self._batchnorms),
            dropout_in_eval_mode=self._any_in_eval_mode(self._dropouts),
            output_spread=output_spread,
        )
        self.samples.add(self._awaiting_step)

    def _any_in_eval_mode(self, modules: list[nn.Module]) -> bool | None:
        modes = [module.training for module in modules if self.in_training is None or module in self.in_training]
        return not all(modes) if modes else None

    def after_step(self) -> None:
        """Complete the latest sample with how far the optimizer moved the layers."""
        if self._awaiting_step is not None and self._entries_before_step:
            ratios = [
                float((layer.entries() - before).norm() / (before.norm() + 1e-12))
                for layer, before in self._entries_before_step
            ]
            self._awaiting_step.update_ratio = float(np.median(ratios))
        self._awaiting_step = None
        self._entries_before_step = []

    def count_validation_pass(self) -> None:
        """Note whether any dropout or batch norm is in training mode as a validation pass begins."""
        modules = self._batchnorms + self._dropouts
        if modules:
            self._validation_passes += 1
        if any(module.training for module in modules):
            self._validation_passes_in_train_mode += 1

    def gradients(self) -> list[LayerGradient]:
        """Return the `gradients` section of the evidence."""
        described: list[LayerGradient] = []
        for layer in self.trainable():
            history = [sample.gradients[layer.name] for sample in self.samples.items if layer.name in sample.gradients]
            if history:
                norms = [gradient.norm for gradient in history]
                described.append({"name": layer.name, "norms": norms, "zero_share": history[-1].zero_share})
        return described

    def weights(self) -> Weights:
        """Return the `weights` section of the evidence."""
        samples = self.samples.items
        return {
            "layers": [layer.describe_weights() for layer in self.by_id.values()],
            "update_ratios": [sample.update_ratio for sample in samples if sample.update_ratio is not None],
            "output_spreads": [sample.output_spread for sample in samples if sample.output_spread is not None],
        }

    def modes(self) -> Modes:
        """Return the `modes` section of the evidence."""
        samples = self.samples.items
        passes = self._validation_passes
        return {
            "batchnorm_eval_in_training": _share_true([sample.batchnorm_in_eval_mode for sample in samples]),
            "dropout_eval_in_training": _share_true([sample.dropout_in_eval_mode for sample in samples]),
            "train_mode_in_validation": self._validation_passes_in_train_mode / passes if passes else None,
        }


def has_values(parameter: Tensor) -> bool:
    """Return False for a lazy layer that never ran, and for a model on `meta` that `functional_call` fills."""
    return not nn.parameter.is_lazy(parameter) and not parameter.is_meta


def _is_frozen_on_purpose(batchnorm: nn.Module) -> bool:
    """Return whether a batch norm is in eval mode with learned statistics, as in a pretrained backbone."""
    mean = getattr(batchnorm, "running_mean", None)
    return not batchnorm.training and mean is not None and has_values(mean) and bool(mean.any())


def _share_true(flags: list[bool | None]) -> float | None:
    known = [flag for flag in flags if flag is not None]
    return known.count(True) / len(known) if known else None
