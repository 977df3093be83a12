"""Small models of each family: a stem, a body and a head of dense layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from runsleuth.cases.datasets import DATASETS, VOCABULARY
from runsleuth.cases.recipe import Recipe

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "selu": nn.SELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
EMBEDDING = 6


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function(inputs)


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return torch.add(input, super().forward(input))


class Positions(nn.Module):
    def __init__(self, positions: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.3 * torch.randn(positions, width))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.weight


# A body's layers and its output width, from the recipe and the inputs' positions and channels.
Body = tuple[list[nn.Module], int]


def _unit(recipe: Recipe, layer: nn.Linear | nn.Conv1d | nn.Conv2d) -> list[nn.Module]:
    if recipe.he_init:
        nn.init.kaiming_normal_(layer.weight)
    norm = nn.BatchNorm2d if isinstance(layer, nn.Conv2d) else nn.BatchNorm1d
    return [layer, *([norm(len(layer.weight))] if recipe.batchnorm else []), ACTIVATIONS[recipe.activation]()]


def _mlp(recipe: Recipe, positions: int, channels: int) -> Body:
    return [nn.Flatten(), *_unit(recipe, nn.Linear(positions * channels, recipe.width))], recipe.width


def _residual_mlp(recipe: Recipe, positions: int, channels: int) -> Body:
    width = recipe.width
    block = Residual(nn.LayerNorm(width), nn.Linear(width, width), ACTIVATIONS[recipe.activation]())
    return [nn.Flatten(), nn.Linear(positions * channels, width), block], width


def _cnn(recipe: Recipe, positions: int, channels: int) -> Body:
    filters = recipe.width // 4
    if DATASETS[recipe.dataset].image:
        layers = [Apply(lambda x: x.unsqueeze(1)), *_unit(recipe, nn.Conv2d(1, filters, 4, stride=2)), nn.Flatten()]
        return layers, filters * (positions // 2 - 1) * (channels // 2 - 1)
    layers = [Apply(lambda x: x.mT), *_unit(recipe, nn.Conv1d(channels, filters, 3)), nn.Flatten()]
    return layers, filters * (positions - 2)


def _transformer(recipe: Recipe, positions: int, channels: int) -> Body:
    width = 16
    block = nn.TransformerEncoderLayer(width, 1, recipe.width, dropout=0.0, batch_first=True, norm_first=True)
    return [nn.Linear(channels, width), Positions(positions, width), block, nn.Flatten()], positions * width


def _recurrent(cell: type[nn.GRU | nn.LSTM], recipe: Recipe, _: int, channels: int) -> Body:
    return [cell(channels, recipe.width, batch_first=True), Apply(lambda x: x[0].mean(1))], recipe.width


@dataclass(frozen=True)
class Architecture:
    body: Callable[[Recipe, int, int], Body]
    family: str
    share: float  # of the workloads drawn for a split; costlier families get less
    longest_run: int


ARCHITECTURES = {
    "mlp": Architecture(_mlp, "mlp", 3.0, 200),
    "residual_mlp": Architecture(_residual_mlp, "mlp", 1.5, 150),
    "cnn": Architecture(_cnn, "cnn", 2.5, 130),
    "transformer": Architecture(_transformer, "transformer", 1.5, 90),
    "gru": Architecture(partial(_recurrent, nn.GRU), "recurrent", 1.0, 100),
    "lstm": Architecture(partial(_recurrent, nn.LSTM), "recurrent", 1.0, 100),
}


class Network(nn.Module):
    def __init__(self, recipe: Recipe, shape: torch.Size, outputs: int) -> None:
        super().__init__()
        tokens = DATASETS[recipe.dataset].tokens
        layers, width = ARCHITECTURES[recipe.architecture].body(recipe, shape[0], EMBEDDING if tokens else shape[1])
        self.body = nn.Sequential(*([nn.Embedding(VOCABULARY, EMBEDDING)] if tokens else []), *layers)
        self.hidden = nn.Sequential()
        for _ in range(recipe.depth):
            self.hidden.extend(nn.Sequential(*_unit(recipe, nn.Linear(width, recipe.width))))
            width = recipe.width
        if recipe.dropout:
            self.hidden.append(nn.Dropout(recipe.dropout))
        self.head = nn.Linear(width, outputs)
        self.detach_at = ("body", "hidden")[recipe.seed % 2] if recipe.bug == "detached_graph" else None
        self.softmax = recipe.bug == "softmax_before_cross_entropy"
        if recipe.frozen_stem:
            next(layer for layer in self.body if list(layer.parameters())).requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.body(inputs)
        features = self.hidden(features.detach() if self.detach_at == "body" else features)
        scores: Tensor = self.head(features.detach() if self.detach_at == "hidden" else features)
        return scores.softmax(dim=1) if self.softmax else scores
