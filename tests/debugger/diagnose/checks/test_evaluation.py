"""Tests how a script's own measurements are checked: their rows, their mode and the figures that it prints."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from debugger.diagnose.checks.cases import broken, diagnose, faults_in, look_alike
from debugger.diagnose.checks.workloads import CLASSES, batches, blobs, descend, fit, measure, mlp
from runsleuth.debugger.probe.figures.printed import figures_in


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Epoch 3/10 | train loss: 0.52, val_acc=91.5%", [("train loss", "loss", 0.52), ("val acc", "accuracy", 91.5)]),
        ("{'eval_loss': '3.1e-02', 'epoch': 1.0}", [("loss", "loss", 0.031)]),
        ("Accuracy: 98 %", [("accuracy", "accuracy", 98)]),
        ("top5 acc 0.9 val acc 0.8", [("top acc", None, 0.9), ("val acc", None, 0.8)]),
        ("test set of 200 rows, nanoseconds 0.5.1", []),
    ],
)
def test_figures_are_read_with_their_labels(line, expected):
    assert [(figure.label, figure.metric, figure.value) for figure in figures_in(line)] == expected


def report(words, *, sort=False, score_training_rows=False):
    """Train for four epochs of 9 batches, score 5 batches after each, and print `words(totals)`."""
    inputs, labels = blobs(288, distance=0.6)
    order = labels.argsort() if sort else slice(None)
    loader = DataLoader(TensorDataset(inputs[order], labels[order]), 8 if sort else 32, shuffle=not sort)
    other = loader if score_training_rows else DataLoader(TensorDataset(*blobs(150, distance=0.6)), 32)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    so_far = []
    for _ in range(4):
        trained = []
        for inputs, labels in loader:
            trained.append(functional.cross_entropy(model(inputs), labels))
            descend(optimizer, trained[-1])
        losses, right = [], []
        with torch.no_grad():
            for inputs, labels in other:
                logits = model(inputs)
                losses.append(functional.cross_entropy(logits, labels).item())
                right.append((logits.argmax(1) == labels).sum().item())
        so_far += losses
        print(words(SimpleNamespace(trained=sum(trained).item(), losses=losses, right=right, so_far=so_far)))


MISTAKES = {
    "divides by the number of training rows": lambda sums: f"val acc {sum(sums.right) / 288:.3f}",
    "over only the last validation batch": lambda sums: f"val loss {sums.losses[-1]:.4f}",
    "with no reset": lambda sums: f"val loss {sum(sums.so_far) / 5:.4f}",
    "over the training epoch": lambda sums: f"val loss {sums.trained / 9:.5f}",
    "validation rows": lambda sums: f"loss {sums.trained / 9:.4f} val loss {sum(sums.losses) / 150:.5f}",
    "where its batches give": lambda sums: "test accuracy 25.0%",
    "prints NaN": lambda sums: "val dice nan",
}


@broken("wrong_metric", blames="print(words(", says="{mistake}")
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_printed_figure_is_wrong(mistake):
    report(MISTAKES[mistake])


@look_alike("wrong_metric")
@pytest.mark.parametrize(
    "words",
    [
        lambda sums: f"loss {sums.trained / 9:.4f} val loss {sum(sums.losses) / 5:.4f} acc {sum(sums.right) / 1.5:.1f}",
        lambda sums: f"loss {sums.trained:.4f} val loss {sum(sums.losses):.4f}",
        lambda sums: "baseline accuracy 0.250",
    ],
    ids=["means", "totals", "another meaning"],
)
def test_a_printed_figure_is_right(words):
    report(words)


def test_a_loss_in_another_unit_is_a_finding_while_none_is_in_the_usual_unit():
    diagnosis = diagnose(report, lambda sums: f"val loss {sum(sums.losses) / 150:.5f}")
    assert diagnosis.cause is None
    assert "divides by the number of validation rows" in diagnosis.summary


@broken("wrong_metric", blames="accuracy = right /", says="over only the last training batch")
def test_one_batchs_count_is_divided_by_the_size_of_the_data_set():
    model, data = mlp(), blobs(distance=0.5)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(5):
        for inputs, labels in batches(data, 16):
            logits = model(inputs)
            descend(optimizer, functional.cross_entropy(logits, labels))
        right = (logits.argmax(1) == labels).sum()
        accuracy = right / 512
        print(f"accuracy {accuracy:.3f}")


@broken("wrong_metric", blames="(model(inputs).argmax(1, keepdim", says="== is given [64, 1] and [64]")
def test_predictions_are_compared_with_every_label():
    model = mlp()
    fit(model, blobs())
    inputs, labels = blobs(64)
    with torch.no_grad():
        (model(inputs).argmax(1, keepdim=True) == labels).sum()


@broken("wrong_metric", blames='print(f"test accuracy', says="where its batches give")
def test_shuffled_predictions_are_scored_outside_torch():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for inputs, labels in DataLoader(TensorDataset(*blobs(1024)), 32):
        descend(optimizer, functional.cross_entropy(model(inputs), labels))
    rows = TensorDataset(*blobs(128))
    with torch.no_grad():
        guesses = torch.cat([model(inputs).argmax(1) for inputs, _ in DataLoader(rows, 32, shuffle=True)])
    print(f"test accuracy {(guesses.numpy() == rows.tensors[1].numpy()).mean():.3f}")


@broken("data_leakage", blames="logits = model(inputs)", says="100% of the 288")
def test_what_is_printed_as_validation_is_the_training_set():
    report(lambda sums: f"val f1 {sums.losses[0]:.3f}", score_training_rows=True)


@look_alike("data_leakage")
def test_the_training_set_is_scored_under_its_own_name():
    report(lambda sums: f"train loss {sum(sums.losses) / 9:.3f}", score_training_rows=True)


def with_dropout():
    return nn.Sequential(nn.Dropout(0.1), mlp())


class AlwaysDrops(nn.Module):
    def forward(self, inputs):
        return functional.dropout(inputs, 0.1)


@broken("wrong_mode", blames="functional.cross_entropy(model(", says="is in training mode during validation")
@pytest.mark.parametrize("first", [nn.Dropout(0.1), nn.BatchNorm1d(16)], ids=["dropout", "batch norm"])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_validation_runs_in_training_mode(first, with_gradients):
    model = nn.Sequential(copy.deepcopy(first), mlp())
    fit(model, blobs())
    inputs, val_labels = blobs(128)
    with torch.set_grad_enabled(with_gradients):
        functional.cross_entropy(model(inputs), val_labels)


@broken("wrong_mode", blames="return functional.dropout(", says="dropout is in training mode")
def test_functional_dropout_ignores_the_mode():
    fit(nn.Sequential(AlwaysDrops(), mlp()), blobs(), validation=blobs(128))


@broken("wrong_mode", blames="model.eval()", says="stays in eval mode after validation")
def test_training_goes_on_in_eval_mode():
    model = with_dropout()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(2):
        fit(model, blobs(), steps=18, optimizer=optimizer)
        measure(model, blobs(128))
        model.eval()


@look_alike("wrong_mode")
def test_monte_carlo_dropout():
    model = with_dropout()
    fit(model, blobs())
    inputs, labels = blobs(128)
    with torch.no_grad():
        loss = functional.cross_entropy(torch.stack([model(inputs) for _ in range(5)]).mean(0), labels)
    print(f"val loss {loss:.4f}")


def test_a_wrong_mode_does_not_hide_why_a_run_fails():
    def train():
        model = nn.Sequential(AlwaysDrops(), mlp())
        fit(model, blobs(), optimizer=torch.optim.SGD(model.parameters(), 1e-6), validation=blobs(128))

    assert faults_in(diagnose(train)) == ["lr_too_low", "wrong_mode"]


def score_a_second_model(*, loads):
    model, second = mlp(), mlp()
    fit(model, blobs())
    if loads:
        second.load_state_dict(model.state_dict())
    else:
        nn.init.zeros_(second[-1].weight)  # Random weights score well above chance on some seeds.
    val_inputs, labels = blobs(128)
    functional.cross_entropy(second.eval()(val_inputs), labels)


@broken("weights_not_loaded", blames="functional.cross_entropy(second", says="has unrelated weights")
def test_a_new_model_is_scored_in_place_of_the_trained_one():
    score_a_second_model(loads=False)


@look_alike("weights_not_loaded")
def test_a_new_model_is_scored_with_the_trained_weights():
    score_a_second_model(loads=True)


@broken("label_mismatch", blames="total += criterion(", says="numbered in another order")
def test_validation_numbers_its_classes_differently():
    inputs, labels = blobs(128)
    fit(mlp(), blobs(), validation=(inputs, (labels + 1) % CLASSES))


@broken("sorted_batches", blames="loader = DataLoader(", says="hold only the class")
def test_the_rows_are_sorted_by_class():
    report(lambda sums: "", sort=True)


@look_alike("sorted_batches")
def test_one_full_batch_is_sorted_by_class():
    inputs, labels = blobs(128, distance=0.3)
    order = labels.argsort()
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(24):
        descend(optimizer, functional.cross_entropy(model(inputs[order]), labels[order]))


@broken("missing_step", blames=("loss.backward()", "loss = functional"), says="reached {epochs} of them")
@pytest.mark.parametrize("epochs", [0, 3])
def test_backward_is_missing_from_the_loop_over_the_batches(epochs):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(3):
        for inputs, labels in batches(blobs(), 8):
            loss = functional.cross_entropy(model(inputs), labels)
        if epochs:
            descend(optimizer, loss)


@look_alike("missing_step")
def test_the_losses_of_many_batches_are_added_before_backward():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(24):
        descend(optimizer, sum(functional.cross_entropy(model(rows), labels) for rows, labels in batches(blobs(), 6)))
