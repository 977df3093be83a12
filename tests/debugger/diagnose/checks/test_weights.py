import pytest
import torch
from torch import nn

from debugger.diagnose.checks import workloads
from debugger.diagnose.checks.cases import broken, look_alike
from debugger.diagnose.checks.workloads import (
    CLASSES,
    FEATURES,
    HIDDEN,
    Lora,
    Transformer,
    blobs,
    fit,
    mlp,
    plane,
    sentences,
    shifted,
    token_loss,
)

# These keep their decorators on one line, which the search for the line to blame skips. It would find "sigmoid".
FADES_FROM_16 = ("in the first layer (0)", "in the last (16)", "The activations are: 8 sigmoid")
FADES_FROM_HEAD = ("in the first layer (layers.0)", "in the last (head)", "The activations are: 8 sigmoid")


@pytest.fixture
def body():
    return workloads.pretrained_body()


def linear_layers(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)]


def filled(model, value):
    for layer in linear_layers(model):
        nn.init.constant_(layer.weight, value)
        nn.init.zeros_(layer.bias)
    return model


def drawn(model, std):
    for layer in linear_layers(model):
        nn.init.normal_(layer.weight, std=std)
    return model


def deep(depth=8):
    return mlp(hidden=(FEATURES,) * depth, activation=nn.Sigmoid)


def fit_by_sgd(model, rate=0.05, steps=48):
    fit(model, blobs(), optimizer=torch.optim.SGD(model.parameters(), rate), steps=steps)


@broken(
    "bad_initialization",
    blames="nn.init.constant_",
    says=("in Sequential.0, Sequential.2,", "all units began with the same weights, and are still identical"),
)
@pytest.mark.parametrize("value", [0.0, 0.05, 1.0])
@pytest.mark.parametrize("train", [fit_by_sgd, lambda model: fit(model, blobs())], ids=["SGD", "Adam"])
def test_all_weights_begin_at_one_value(train, value):
    train(filled(mlp(hidden=(HIDDEN, HIDDEN)), value))


@broken("bad_initialization", blames="nn.init.normal_", says="scale a layer's input by about ~{gain}, where 1 is usual")
@pytest.mark.parametrize(("std", "gain"), [(1.0, 8), (10.0, 80)])  # The gain is std * sqrt(fan-in).
def test_first_weights_are_huge(std, gain):
    model = drawn(mlp(hidden=(64, 64, 64)), std)
    fit(model, blobs(), optimizer=torch.optim.Adam(model.parameters(), 1e-3))


@broken("bad_initialization", blames="nn.init.normal_", says="scale a layer's input by about ~24, where 1 is usual")
def test_first_weights_are_so_huge_that_the_loss_overflows():
    model = drawn(mlp(1, hidden=(64, 64, 64)), std=3)
    fit(model, plane(), nn.MSELoss(), optimizer=torch.optim.SGD(model.parameters(), 0.01))


@broken(
    "bad_initialization",
    blames="nn.init.normal_",
    says=("scale a layer's input by about ~0.00057, where 1 is usual", "the initial loss is ~1.39"),
)
def test_first_weights_are_tiny():
    fit_by_sgd(drawn(mlp(hidden=(HIDDEN, HIDDEN, HIDDEN)), std=1e-4))


@look_alike("bad_initialization")
def test_lora_begins_at_zero(body):
    body.requires_grad_(False)
    adapted = [Lora(layer) if isinstance(layer, nn.Linear) else layer for layer in body]
    fit(nn.Sequential(*adapted, nn.Linear(HIDDEN, CLASSES)), blobs())


@look_alike("bad_initialization")
def test_an_adapters_first_matrix_begins_large(body):
    body.requires_grad_(False)
    adapted = [Lora(layer) if isinstance(layer, nn.Linear) else layer for layer in body]
    for adapter in adapted[::2]:
        nn.init.normal_(adapter.down.weight, std=5)
    model = nn.Sequential(*adapted, nn.Linear(HIDDEN, CLASSES))
    fit(model, blobs(distance=0.4), optimizer=torch.optim.Adam(model.parameters(), 1e-3), steps=80)


@look_alike("bad_initialization")
def test_the_head_alone_begins_at_zero():
    model = mlp()
    filled(model[-1], 0)
    fit(model, blobs())


@look_alike("bad_initialization")
def test_logistic_regression_begins_at_zero():
    fit_by_sgd(filled(nn.Linear(FEATURES, CLASSES), 0))


@look_alike("bad_initialization")
def test_each_residual_branch_ends_in_zeros():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = mlp(FEATURES)
            filled(self.branch[-1], 0)

        def forward(self, hidden):
            return hidden + self.branch(hidden)

    fit(nn.Sequential(Residual(), Residual(), Residual(), nn.Linear(FEATURES, CLASSES)), blobs())


@look_alike("bad_initialization")
def test_a_language_model_begins_with_the_small_weights_of_gpt_2():
    fit(drawn(Transformer(), std=0.02), shifted(sentences()), token_loss)


@broken("vanishing_gradients", blames="return mlp(hidden=(FEATURES,) * depth, activation=", says=FADES_FROM_16)
def test_many_saturating_layers_starve_the_first():
    fit_by_sgd(deep())


@broken("vanishing_gradients", blames="hidden = layer(hidden).sigmoid()", says=FADES_FROM_HEAD)
def test_the_saturating_function_in_the_forward_pass_is_blamed():
    class Squashing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(8))
            self.head = nn.Linear(FEATURES, CLASSES)

        def forward(self, hidden):
            for layer in self.layers:
                hidden = layer(hidden).sigmoid()
            return self.head(hidden)

    fit_by_sgd(Squashing())


@look_alike("vanishing_gradients")
def test_two_saturating_layers_learn():
    fit(deep(2), blobs(), steps=120)


@look_alike("vanishing_gradients")
def test_many_saturating_layers_learn_with_batch_norm():
    blocks = [nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.BatchNorm1d(FEATURES), nn.Tanh()) for _ in range(6)]
    fit(nn.Sequential(*blocks, nn.Linear(FEATURES, CLASSES)), blobs())


@broken("missing_activation", blames="model = nn.Sequential(nn.Linear(2", says="together they are one linear map")
def test_linear_layers_cannot_tell_a_ring_from_its_middle():
    points = torch.randn(512, 2)
    model = nn.Sequential(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.Linear(16, 2))
    fit(model, (points, (points.norm(dim=1) > 1.2).long()))


@look_alike("missing_activation")
def test_linear_layers_fit_noisy_linear_targets():
    inputs, targets = workloads.plane()
    fit(mlp(1, activation=nn.Identity), (inputs, targets + 0.5 * torch.randn_like(targets)), nn.MSELoss())
