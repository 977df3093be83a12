"""Tests that common ways of measuring a sound model raise no alarm."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from debugger.diagnose.checks.cases import broken, diagnose, look_alike
from debugger.diagnose.checks.workloads import CLASSES, batches, blobs, descend, fit, mlp


class WithAverage(nn.Module):
    def __init__(self, *, consults):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.1), mlp())
        self.average = copy.deepcopy(self.net).eval()
        self.consults = consults

    def forward(self, inputs):
        if self.consults:
            with torch.no_grad():
                self.average(inputs)
        return self.net(inputs)


def accuracy(model, data):
    with torch.no_grad():
        return torch.cat([model(rows).argmax(1) == labels for rows, labels in batches(data, 32)]).float().mean()


@pytest.mark.parametrize("consults", [False, True], ids=["idle", "as a teacher"])
def test_the_model_holds_a_copy_in_eval_mode(consults):
    model = WithAverage(consults=consults)

    def train():
        optimizer = torch.optim.Adam(model.net.parameters(), 1e-2)
        for _ in range(3):
            for inputs, labels in batches(blobs(), 32):
                descend(optimizer, functional.cross_entropy(model(inputs), labels))
        accuracy(model.net.eval(), blobs(128))

    diagnosis = diagnose(train)
    assert diagnosis.cause == "healthy"
    assert "eval mode" not in str(diagnosis)
    if not consults:
        assert f"weights of {sum(map(torch.numel, model.net.parameters())):,}" in str(diagnosis)
        assert "validation accuracy" in str(diagnosis)


@look_alike("data_leakage")
@pytest.mark.parametrize("style", ["two calls", "a sample", "a loop"])
def test_one_line_scores_both_splits(style):
    model, known, new = mlp(), blobs(), blobs(128)
    fit(model, known)
    if style == "a loop":
        print("train and val", [accuracy(model, split) for split in (known, new)])
    else:
        known = known if style == "two calls" else (known[0][:128], known[1][:128])
        print(f"train acc {accuracy(model, known):.3f} val acc {accuracy(model, new):.3f}")


@broken("data_leakage", blames="return torch.cat(", says="80% of the 640")
def test_validation_draws_on_all_rows():
    model, (inputs, labels) = mlp(), blobs(640)
    is_trained = torch.arange(640) % 5 > 0
    fit(model, (inputs[is_trained], labels[is_trained]))
    print(f"val acc {accuracy(model, (inputs, labels)):.3f}")


@look_alike("data_leakage")
def test_a_model_is_refitted_on_all_rows_and_scored_on_them():
    inputs, labels = blobs(640)
    fit(mlp(), (inputs[:512], labels[:512]), validation=(inputs[512:], labels[512:]))
    final = mlp()
    fit(final, (inputs, labels))
    with torch.no_grad():
        print(f"fit {(final(inputs).argmax(1) == labels).float().mean():.3f}")


@look_alike("data_leakage")
def test_a_training_score_is_printed_just_below_the_word_validation():
    model, (inputs, labels) = mlp(), blobs()
    fit(model, (inputs, labels), validation=None)
    with torch.no_grad():
        print(f"train accuracy {(model(inputs).argmax(1) == labels).float().mean():.3f}")


@look_alike("wrong_metric")
@pytest.mark.parametrize("validated", [(), (0,), (1, 4)], ids=str)
def test_nan_stands_for_a_validation_that_is_skipped(validated):
    model, data = mlp(), blobs()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(8):
        fit(model, data, optimizer=optimizer, steps=8)
        print(f"val acc {accuracy(model, blobs(128)) if epoch in validated else math.nan:.3f}")


@look_alike("wrong_metric")
@pytest.mark.parametrize(
    "lines",
    [
        ["train acc 0.610"],
        ["val acc 0.700"],
        [f"test accuracy of {each}: {90 - 25 * each}%" for each in range(CLASSES)],
    ],
    ids=["mixed labels", "another threshold", "by class"],
)
def test_an_accuracy_has_another_definition(lines):
    model = mlp()
    fit(model, blobs())
    accuracy(model, blobs(128))
    for line in lines:
        print(line)


@look_alike("loss_broadcasting", may_abstain=True)
@pytest.mark.parametrize(
    "log_total",
    [lambda risks, pairs: (pairs * risks.exp()).sum(0).log(), lambda risks, pairs: (risks - 1e4 * ~pairs).logsumexp(0)],
    ids=["a product", "a mask"],
)
def test_a_survival_loss_sums_over_risk_sets(log_total):
    def partial_likelihood(risks, times):
        return (log_total(risks, times >= times.T) - risks.flatten()).mean()

    inputs = torch.randn(512, 16)
    fit(mlp(1), (inputs, inputs[:, :1].exp()), partial_likelihood)


@broken("loss_broadcasting", blames="return functional.softplus(", says="[32, 32]")
def test_a_row_of_signs_multiplies_a_column_of_scores():
    def logistic_loss(scores, signs):
        return functional.softplus(-(signs * scores)).mean()

    inputs = torch.randn(512, 16)
    fit(mlp(1), (inputs, inputs[:, 0].sign()), logistic_loss)


def test_batches_of_nan_are_not_taken_for_unshuffled_data():
    inputs, labels = blobs()
    assert "never shuffled" not in str(diagnose(lambda: fit(mlp(), (inputs * math.nan, labels))))


@pytest.mark.parametrize("converts", [True, False])
def test_validation_is_in_the_targets_own_units(converts):
    def train():
        inputs = torch.randn(640, 16)
        targets = inputs[:, :1].abs() + inputs[:, 1:2]
        model = mlp(1)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(6):
            for rows, wanted in batches((inputs[:512], targets[:512]), 32):
                descend(optimizer, functional.mse_loss(model(rows), wanted))
            with torch.no_grad():
                outputs = model(inputs[512:])
                functional.mse_loss(30 * outputs + 200 if converts else outputs, 30 * targets[512:] + 200)

    assert (diagnose(train).cause == "healthy") == converts
