import pytest
import torch
from torch import nn
from torch.nn import functional

from debugger.diagnose.checks.cases import broken, diagnose, faults_in, look_alike
from debugger.diagnose.checks.workloads import CLASSES, FEATURES, batches, blobs, descend, fit, mlp, plane


def two_classes():
    inputs, labels = blobs(classes=2)
    return inputs, labels[:, None].float()


class Ending(nn.Module):
    """This is a perceptron whose last operation is given."""

    def __init__(self, last_operation, outputs=CLASSES):
        super().__init__()
        self.layers = mlp(outputs)
        self.last_operation = last_operation

    def forward(self, inputs):
        return self.last_operation(self.layers(inputs))


def softmax(logits):
    return functional.softmax(logits, dim=1)


@broken(
    "softmax_before_cross_entropy",
    blames="return functional.softmax(logits, dim=1)",
    says="this softmax feeds cross_entropy, which expects raw logits",
)
def test_a_softmax_feeds_cross_entropy():
    fit(Ending(softmax), blobs(), nn.CrossEntropyLoss())


@broken(
    "softmax_before_cross_entropy",
    blames="model.append(nn.Softmax(dim=1))",
    says="this softmax feeds cross_entropy, which expects raw logits",
)
def test_a_softmax_layer_ends_a_sequential_model():
    model = mlp()
    model.append(nn.Softmax(dim=1))
    fit(model, blobs())


@broken(
    "softmax_before_cross_entropy",
    blames="return torch.sigmoid(logits)",
    says="this sigmoid feeds binary_cross_entropy_with_logits, which expects raw logits",
)
def test_a_sigmoid_feeds_the_binary_loss_of_logits():
    def squash(logits):
        return torch.sigmoid(logits)

    fit(Ending(squash, outputs=1), two_classes(), nn.BCEWithLogitsLoss())


@look_alike("softmax_before_cross_entropy")
def test_log_softmax_before_cross_entropy_changes_nothing():
    fit(Ending(nn.LogSoftmax(dim=1)), blobs())


@look_alike("softmax_before_cross_entropy")
def test_a_sigmoid_feeds_the_binary_loss_of_probabilities():
    fit(Ending(torch.sigmoid, outputs=1), two_classes(), nn.BCELoss())


@look_alike("softmax_before_cross_entropy")
def test_a_softmax_gates_a_mixture_of_experts():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(FEATURES, 3)
            self.experts = nn.ModuleList(nn.Linear(FEATURES, CLASSES) for _ in range(3))

        def forward(self, inputs):
            opinions = torch.stack([expert(inputs) for expert in self.experts], dim=1)
            return (self.gate(inputs).softmax(1)[..., None] * opinions).sum(1)

    fit(Mixture(), blobs())


@broken(
    "wrong_loss_input",
    blames="descend(optimizer, functional.nll_loss(",
    says=("nll_loss is given logits from -", "it expects log-probabilities"),
)
def test_nll_loss_is_given_logits():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for inputs, labels in batches(blobs(), 48):
        descend(optimizer, functional.nll_loss(model(inputs), labels))


@broken(
    "wrong_loss_input",
    blames="return functional.softmax(logits, dim=1)",
    says=("nll_loss is given probabilities from 0.", "it expects log-probabilities"),
)
def test_nll_loss_is_given_probabilities():
    fit(Ending(softmax), blobs(), nn.NLLLoss())


@broken(
    "wrong_loss_input",
    blames="return functional.softmax(logits, dim=1)",
    says=("kl_div is given probabilities from 0.", "it expects log-probabilities"),
)
def test_kl_div_is_given_probabilities():
    inputs, labels = blobs()
    soft_labels = 0.9 * functional.one_hot(labels) + 0.1 / CLASSES
    fit(Ending(softmax), (inputs, soft_labels), nn.KLDivLoss(reduction="batchmean"))


@broken("wrong_loss_input", blames="return functional.relu(logits)", says="the logits pass through a relu")
def test_the_logits_are_rectified():
    def rectify(logits):
        return functional.relu(logits)

    fit(Ending(rectify), blobs())


@broken("wrong_loss_input", blames="loss = criterion(outputs, targets)", says="targets from -1 to 1")
def test_a_binary_loss_is_given_labels_of_minus_one():
    inputs, labels = two_classes()
    fit(mlp(1), (inputs, 2 * labels - 1), nn.BCEWithLogitsLoss())


@look_alike("wrong_loss_input")
def test_nll_loss_is_given_log_probabilities():
    fit(Ending(nn.LogSoftmax(dim=1)), blobs(), nn.NLLLoss())


@look_alike("wrong_loss_input")
def test_nll_loss_is_given_the_logarithm_of_a_softmax():
    fit(Ending(lambda logits: (softmax(logits) + 1e-8).log()), blobs(), nn.NLLLoss())


@look_alike("wrong_loss_input")
def test_a_relu_ends_a_regression_on_positive_targets():
    inputs, targets = plane()
    fit(Ending(lambda outputs: (outputs + 1).relu(), outputs=1), (inputs, targets.add(2).relu()), nn.MSELoss())


@broken("loss_broadcasting", blames="loss = criterion(outputs, targets)", says="[32, 1] and [32]")
@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("criterion", [nn.MSELoss(), nn.SmoothL1Loss()], ids=str)
def test_a_column_of_predictions_meets_a_flat_target(criterion):
    inputs, targets = plane()
    fit(mlp(1), (inputs, targets.flatten()), criterion)


@broken("loss_broadcasting", blames="errors = predictions - targets", says=("32 predictions", "[32, 32]"))
def test_a_hand_written_loss_broadcasts():
    def squared_error(predictions, targets):
        errors = predictions - targets
        return errors.pow(2).mean()

    inputs, targets = plane()
    fit(mlp(1), (inputs, targets.flatten()), squared_error)


@look_alike("loss_broadcasting")
def test_a_column_of_predictions_is_squeezed():
    inputs, targets = plane()
    fit(Ending(torch.squeeze, outputs=1), (inputs, targets.flatten()), nn.MSELoss())


@look_alike("loss_broadcasting", may_abstain=True)
def test_a_ranking_loss_compares_all_pairs_on_purpose():
    def pairwise_loss(scores, targets):
        is_better = targets > targets.T
        return functional.softplus(scores.T - scores)[is_better].mean()

    fit(mlp(1), plane(), pairwise_loss)


@look_alike("loss_broadcasting", may_abstain=True)
def test_several_quantiles_share_one_target():
    def pinball_loss(quantiles, targets):
        levels = torch.tensor([0.1, 0.5, 0.9])
        errors = targets - quantiles
        return torch.maximum(levels * errors, (levels - 1) * errors).mean()

    fit(mlp(3), plane(), pinball_loss)


@broken("unstable_operation", blames="misses = (1 - labels) * torch.log(", says="log made NaN or infinity")
def test_a_confident_model_takes_the_logarithm_of_zero():
    def binary_cross_entropy(probabilities, labels):
        hits = labels * probabilities.clamp(min=1e-12).log()
        misses = (1 - labels) * torch.log(1 - probabilities)
        return -(hits + misses).mean()

    inputs, labels = blobs(classes=2, distance=2)
    model = nn.Sequential(mlp(1, hidden=(128, 128)), nn.Sigmoid())
    fit(model, (inputs, labels[:, None].float()), binary_cross_entropy)


@broken("softmax_before_cross_entropy", blames="return powers / powers.sum(", says="hand-written softmax")
def test_a_hand_written_softmax_feeds_the_cross_entropy():
    def shares(outputs):
        powers = (outputs - outputs.amax(1, keepdim=True)).exp()
        return powers / powers.sum(1, keepdim=True)

    fit(Ending(shares), blobs())


@broken("unstable_operation", blames="return torch.sqrt(", says="at step 1, sqrt made NaN")
def test_the_root_of_a_negative_number_is_taken():
    def root(outputs):
        return torch.sqrt(outputs)

    fit(Ending(root, outputs=1), plane(), nn.MSELoss(), steps=24)


@broken("unstable_operation", blames="return torch.sqrt(", says="at step 1, sqrt made NaN")
def test_the_loss_refuses_the_nan_before_any_backward_pass():
    def squashed_root(outputs):
        return torch.sqrt(outputs).sigmoid()

    inputs, labels = blobs(classes=2)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        fit(Ending(squashed_root, outputs=1), (inputs, labels[:, None].float()), nn.BCELoss())


@broken("unstable_operation", blames="distances = squares.sqrt()", says="the derivative of sqrt")
def test_a_distance_of_zero_has_a_finite_value_and_no_derivative():
    def pull_together(embeddings, labels):
        squares = (embeddings[:, None] - embeddings[None]).square().sum(2)
        distances = squares.sqrt()
        return torch.where(labels[:, None] == labels, distances, (1 - distances).relu()).mean()

    fit(mlp(8), blobs(), pull_together, steps=24)


@broken("unstable_operation", blames="return hidden / hidden.sum(", says="div made NaN or infinity")
def test_a_row_of_zeros_is_divided_by_its_sum():
    class Shares(nn.Module):
        def forward(self, hidden):
            return hidden / hidden.sum(1, keepdim=True)

    fit(nn.Sequential(nn.Linear(FEATURES, 4), nn.ReLU(), Shares(), nn.Linear(4, CLASSES)), blobs(), steps=24)


@look_alike("unstable_operation", may_abstain=True)
def test_a_root_is_kept_away_from_zero():
    fit(mlp(1), plane(), lambda outputs, targets: ((outputs - targets).square() + 1e-8).sqrt().mean())


@look_alike("unstable_operation")
def test_logits_are_masked_with_minus_infinity():
    forbidden = torch.arange(CLASSES + 2) >= CLASSES
    fit(Ending(lambda logits: logits.masked_fill(forbidden, -torch.inf), outputs=CLASSES + 2), blobs())


@broken("nonfinite_data", blames=("outputs = model(", "fit(mlp(1), data"), says="the batch's {part} held NaN")
@pytest.mark.parametrize("part", ["inputs", "targets"])
def test_nan_in_the_data_is_not_blamed_on_an_operation(part):
    data = plane()
    data[part == "targets"][7, 0] = torch.nan
    fit(mlp(1), data, lambda outputs, targets: functional.mse_loss(outputs, targets).sqrt())


@look_alike("nonfinite_data")
def test_missing_targets_are_masked():
    inputs, targets = plane()
    targets[::9] = torch.nan
    fit(mlp(1), (inputs, targets), lambda out, true: functional.mse_loss(out[~true.isnan()], true[~true.isnan()]))


@broken("unstable_operation", blames="loss = loss + functional.cross_entropy(", says="cross_entropy over no targets")
def test_a_loss_over_an_empty_selection_is_printed_as_nan():
    steps = iter(range(99, 0, -1))

    def criterion(logits, labels):
        loss = functional.cross_entropy(logits, labels)
        if next(steps) == 90:
            loss = loss + functional.cross_entropy(logits[:0], labels[:0])
        print(f"loss {loss.item():.3f}")
        return loss

    fit(mlp(), blobs(), criterion, steps=96)


@broken("unreachable_targets", blames="model = nn.Sequential(mlp(1), last", says="outside its range")
@pytest.mark.parametrize("last", [nn.ReLU, nn.Sigmoid])
def test_a_regression_ends_in_a_bounded_activation(last):
    model = nn.Sequential(mlp(1), last())
    fit(model, plane(), functional.mse_loss)


@look_alike("unreachable_targets")
def test_a_bounded_activation_is_scaled_to_the_targets():
    fit(Ending(lambda outputs: 4 * outputs.tanh(), outputs=1), plane(), functional.mse_loss)


@broken("detached_graph", blames="@pytest.mark.parametrize", says="every gradient is exactly 0")
@pytest.mark.parametrize("last", [lambda scores: scores.round(), lambda scores: scores.softmax(1)])
def test_the_last_operation_has_no_slope(last):
    inputs, targets = plane()
    fit(Ending(last, outputs=1), (inputs, targets.sigmoid()), functional.mse_loss)


def test_an_overflow_after_wild_steps_is_blamed_on_the_rate():
    def train():
        model = Ending(torch.exp, outputs=1)
        inputs, targets = plane()
        fit(model, (inputs, targets.exp()), nn.MSELoss(), optimizer=torch.optim.SGD(model.parameters(), 5))

    assert faults_in(diagnose(train)) == ["lr_too_high"]
