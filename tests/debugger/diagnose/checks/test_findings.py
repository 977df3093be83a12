import pytest
import torch
from torch import nn
from torch.nn import functional

from debugger.diagnose.checks import workloads
from debugger.diagnose.checks.cases import diagnose
from debugger.diagnose.checks.workloads import blobs, descend, fit, mlp


def messages(train):
    return [finding.message for finding in diagnose(train).findings]


def with_dropout():
    return nn.Sequential(nn.Dropout(0.1), mlp())


def never_shuffle():
    inputs, labels = blobs(256)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for rows in torch.arange(256).split(32) * 6:
        descend(optimizer, functional.cross_entropy(model(inputs[rows]), labels[rows]))


def train_in_eval_mode():
    fit(with_dropout().eval(), blobs())


@pytest.mark.parametrize(
    ("train", "fact"),
    [
        (never_shuffle, "never shuffled"),
        (train_in_eval_mode, "dropout is in eval mode during training"),
    ],
)
def test_a_bad_habit_is_the_one_finding(train, fact):
    (message,) = messages(train)
    assert fact in message


def switch_dropout_off_half_way():
    model = with_dropout()
    data = blobs()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(2):
        fit(model, data, steps=18, optimizer=optimizer)
        model.eval()


def label_every_row_alike():
    inputs, labels = blobs()
    fit(mlp(), (inputs, labels // 255))


def leave_out_a_temperature():
    temperature = nn.Parameter(torch.ones(()))
    fit(mlp(), blobs(), lambda logits, labels: functional.cross_entropy(logits / temperature, labels))


@pytest.mark.parametrize("train", [label_every_row_alike, switch_dropout_off_half_way, leave_out_a_temperature])
def test_a_run_is_not_called_healthy_beside_a_finding_that_contradicts_it(train):
    diagnosis = diagnose(train)
    assert diagnosis.cause is None
    assert diagnosis.findings[0].message in diagnosis.summary


def train_by_lbfgs():
    inputs, labels = blobs(256, distance=0.4)
    model = nn.Linear(workloads.FEATURES, workloads.CLASSES)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=10, history_size=5)

    def closure():
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
        return loss

    for _ in range(4):
        optimizer.step(closure)


def train_with_dropout():
    fit(with_dropout(), blobs(), validation=blobs(128))


@pytest.mark.parametrize(
    "train",
    [
        train_with_dropout,
        train_by_lbfgs,
        workloads.train_stateful_rnn,
        workloads.train_graph_network,
        workloads.train_gan,
        workloads.train_dqn,
        workloads.train_policy,
    ],
)
def test_a_sound_run_has_no_findings(train):
    assert messages(train) == []
