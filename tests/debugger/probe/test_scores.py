import pytest
import torch
from torch.nn import functional

from runsleuth.debugger.probe.loss.calls import read_loss_call
from runsleuth.debugger.probe.loss.scores import ConstantBaseline, RecentPredictions

SEEDS = range(8)
BATCH_SIZES = [32, 32, 17]
ROWS = sum(BATCH_SIZES)


def loss_call(name, prediction, target, **options):
    return read_loss_call(name, (prediction, target), options, getattr(functional, name)(prediction, target, **options))


def baseline(name, columns, targets, **options):
    """Return the baseline of a run that is given these targets in uneven batches."""
    counted = ConstantBaseline()
    for batch in targets.split(BATCH_SIZES):
        counted.add(loss_call(name, torch.rand(len(batch), columns), batch, **options))
    return counted.loss()


def lowest_constant_loss(name, columns, targets, **options):
    """Return the least loss that torch gives when every row gets the same prediction, found by optimisation."""
    constant = torch.zeros(columns, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([constant], max_iter=100, line_search_fn="strong_wolfe")
    targets = targets.double() if targets.is_floating_point() else targets
    options = {key: value.double() if torch.is_tensor(value) else value for key, value in options.items()}

    def closure():
        optimizer.zero_grad()
        loss = getattr(functional, name)(constant.expand(ROWS, columns), targets, **options)
        loss.backward()
        return loss

    optimizer.step(closure)
    return closure().item()


def assert_baseline_is_the_lowest_constant_loss(name, columns, targets, **options):
    expected = lowest_constant_loss(name, columns, targets, **options)
    assert baseline(name, columns, targets, **options) == pytest.approx(expected, rel=1e-4)


def uneven_labels():
    classes = int(torch.randint(3, 8, ()))
    return classes, torch.multinomial(0.2 + torch.rand(classes).square(), ROWS, replacement=True)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("ignore_index", [None, -100, 0])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_baseline_of_cross_entropy(is_weighted, ignore_index, smoothing):
    for seed in SEEDS:
        torch.manual_seed(seed)
        classes, labels = uneven_labels()
        options = {"label_smoothing": smoothing}
        if is_weighted:
            options["weight"] = 0.1 + 5 * torch.rand(classes)
        if ignore_index is not None:
            options["ignore_index"] = ignore_index
            labels[torch.rand(ROWS) < 0.4] = ignore_index
        assert_baseline_is_the_lowest_constant_loss("cross_entropy", classes, labels, **options)


def test_the_baseline_of_cross_entropy_with_soft_targets():
    for seed in SEEDS:
        torch.manual_seed(seed)
        targets = (torch.randn(ROWS, 4) + torch.randn(4)).softmax(1)
        assert_baseline_is_the_lowest_constant_loss("cross_entropy", 4, targets)


@pytest.mark.parametrize("weights", [[], ["pos_weight"], ["weight"], ["weight", "pos_weight"]], ids=str)
@pytest.mark.parametrize("columns", [1, 3])
def test_the_baseline_of_binary_cross_entropy(columns, weights):
    for seed in SEEDS:
        torch.manual_seed(seed)
        targets = (torch.rand(ROWS, columns) < 0.1 + 0.8 * torch.rand(columns)).float()
        options = {name: 0.2 + 8 * torch.rand(columns) for name in weights}
        assert_baseline_is_the_lowest_constant_loss("binary_cross_entropy_with_logits", columns, targets, **options)


@pytest.mark.parametrize("offset", [1, 1e4], ids=["near zero", "far from zero"])
@pytest.mark.parametrize("columns", [1, 3])
def test_the_baseline_of_the_squared_error(columns, offset):
    for seed in SEEDS:
        torch.manual_seed(seed)
        targets = torch.randn(ROWS, columns) * (0.5 + torch.rand(columns)) + offset * torch.randn(columns)
        assert_baseline_is_the_lowest_constant_loss("mse_loss", columns, targets)


def test_a_summed_loss_has_the_baseline_of_its_mean():
    torch.manual_seed(0)
    classes, labels = uneven_labels()
    expected = lowest_constant_loss("cross_entropy", classes, labels, ignore_index=0)
    assert baseline("cross_entropy", classes, labels, ignore_index=0, reduction="sum") == pytest.approx(expected)


def test_there_is_no_baseline_when_every_target_is_ignored():
    assert baseline("cross_entropy", 3, torch.full((ROWS,), -100)) is None


def test_classes_are_scored_on_the_latest_batches_without_the_ignored_rows():
    counts = RecentPredictions(batches=2)
    for predicted, labels in [([2, 2], [2, 2]), ([0, 0, 0], [0, 0, 1]), ([0, 1, 2], [0, 1, -100])]:
        logits = functional.one_hot(torch.tensor(predicted), 3).float()
        counts.add(loss_call("cross_entropy", logits, torch.tensor(labels)))
    assert counts.commonest_label() == 0
    assert counts.scores(0) == {
        "accuracy": 0.8,
        "renamed_accuracy": 0,
        "commonest_prediction": 0.8,
        "commonest_label": 0.6,
        "absorbed": 0.5,
    }
