"""Gradients, weights and modes of each layer, measured on sampled steps."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runsleuth.evidence.records import LayerGradient, Modes, Weights
from runsleuth.probe.series import Samples

BATCHNORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
MAX_COPIED = 4096  # entries of each parameter: a full copy would double a large model's memory


class Layer:
    """A module that owns parameters. Weight and bias count together: a bias before batch norm has no gradient."""

    def __init__(self, name: str, kind: str, parameters: list[Any]) -> None:
        self.name, self.kind, self.parameters = name, kind, parameters
        self.first = self.entries()

    @property
    def trainable(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters)

    def entries(self) -> Tensor:
        """A copy of evenly spaced entries, scaled so that its norm estimates the whole layer's."""
        parts = []
        for parameter in self.parameters:
            stride = -(-parameter.numel() // MAX_COPIED)
            flat = parameter.detach().reshape(-1)
            parts.append(flat[::stride] * stride**0.5 if stride > 1 else flat)
        return torch.cat(parts).to("cpu", torch.float64)

    def gradient(self) -> tuple[float, float]:
        """Its norm, and the share of its entries that are exactly zero."""
        parts = [p.grad.detach().to_dense() for p in self.parameters if p.grad is not None]
        if not parts:
            return 0.0, 1.0
        norm = float(np.linalg.norm([torch.linalg.vector_norm(part.float()).item() for part in parts]))
        return norm, 1 - sum(int(part.count_nonzero()) for part in parts) / sum(part.numel() for part in parts)


@dataclass
class Sample:
    gradients: dict[str, tuple[float, float]]
    batchnorm_eval: bool | None
    dropout_eval: bool | None
    output_spread: float | None
    update_ratio: float | None = None


@dataclass
class Layers:
    """Follows every layer of the models that a run trains."""

    layers: dict[int, Layer] = field(default_factory=dict)
    samples: Samples[Sample] = field(default_factory=lambda: Samples(capacity=16, stride=5))
    _batchnorms: list[nn.Module] = field(default_factory=list)
    _dropouts: list[nn.Module] = field(default_factory=list)
    _validation_passes: int = 0
    _validation_in_train_mode: int = 0
    _awaiting_step: Sample | None = None
    _before_step: list[tuple[Layer, Tensor]] = field(default_factory=list)

    def adopt(self, model: nn.Module) -> None:
        prefix = f"{type(model).__name__}{len(self.layers)}." if self.layers else ""
        for name, module in model.named_modules():
            kind = type(module).__name__
            own = [parameter for parameter in module.parameters(recurse=False) if _has_values(parameter)]
            if isinstance(module, BATCHNORMS) and not _is_frozen_on_purpose(module):
                self._batchnorms.append(module)
            elif isinstance(module, DROPOUTS) and module.p > 0:
                self._dropouts.append(module)
            if id(module) not in self.layers and own:
                self.layers[id(module)] = Layer(prefix + (name or kind), kind, own)

    def adopt_tensors(self, tensors: list[Tensor]) -> None:
        self.layers |= {id(own): Layer(f"parameter {index}", "Tensor", [own]) for index, own in enumerate(tensors)}

    def trainable(self) -> list[Layer]:
        return [layer for layer in self.layers.values() if layer.trainable]

    def sample(self, output: Tensor | None, scale: float) -> None:
        spread = None
        if output is not None and output.ndim and len(output) > 1:
            spread = output.detach().float().std(dim=0).mean().item()
        gradients = {layer.name: layer.gradient() for layer in self.trainable()}
        if scale != 1 and not all(np.isfinite(norm) for norm, _ in gradients.values()):
            return  # GradScaler is feeling for its scale, and will skip this step
        gradients = {name: (norm / scale, zeros) for name, (norm, zeros) in gradients.items()}
        self._before_step = [(layer, layer.entries()) for layer in self.trainable()]
        self._awaiting_step = Sample(gradients, _any_eval(self._batchnorms), _any_eval(self._dropouts), spread)
        self.samples.add(self._awaiting_step)

    def validating(self) -> None:
        if modules := self._batchnorms + self._dropouts:
            self._validation_passes += 1
            self._validation_in_train_mode += any(module.training for module in modules)

    def after_step(self) -> None:
        if self._awaiting_step is not None and self._before_step:
            ratios = [float((layer.entries() - old).norm() / (old.norm() + 1e-12)) for layer, old in self._before_step]
            self._awaiting_step.update_ratio = float(np.median(ratios))
        self._awaiting_step, self._before_step = None, []

    def gradients(self) -> list[LayerGradient]:
        described: list[LayerGradient] = []
        for layer in self.trainable():
            if seen := [s.gradients[layer.name] for s in self.samples.items if layer.name in s.gradients]:
                described.append({"name": layer.name, "norms": [norm for norm, _ in seen], "zero_share": seen[-1][1]})
        return described

    def weights(self) -> Weights:
        samples = self.samples.items
        return {
            "layers": [
                {
                    "name": layer.name,
                    "kind": layer.kind,
                    "trainable": layer.trainable,
                    "first_norm": float(layer.first.norm()),
                    "last_norm": float(layer.entries().norm()),
                    "travel": float((layer.entries() - layer.first).norm()),
                }
                for layer in self.layers.values()
            ],
            "update_ratios": [s.update_ratio for s in samples if s.update_ratio is not None],
            "output_spreads": [s.output_spread for s in samples if s.output_spread is not None],
        }

    def modes(self) -> Modes:
        passes = self._validation_passes
        return {
            "batchnorm_eval_in_training": _share([sample.batchnorm_eval for sample in self.samples.items]),
            "dropout_eval_in_training": _share([sample.dropout_eval for sample in self.samples.items]),
            "train_mode_in_validation": self._validation_in_train_mode / passes if passes else None,
        }


def _has_values(parameter: Tensor) -> bool:
    """A lazy layer that never ran has none, nor has a model on `meta` that `functional_call` fills."""
    return not nn.parameter.is_lazy(parameter) and not parameter.is_meta


def _is_frozen_on_purpose(batchnorm: nn.Module) -> bool:
    """In eval mode with statistics that it has learned before, as a pretrained backbone's is."""
    mean = getattr(batchnorm, "running_mean", None)
    return not batchnorm.training and mean is not None and _has_values(mean) and bool(mean.any())


def _any_eval(modules: list[nn.Module]) -> bool | None:
    return any(not module.training for module in modules) if modules else None


def _share(flags: list[bool | None]) -> float | None:
    known = [flag for flag in flags if flag is not None]
    return sum(known) / len(known) if known else None
