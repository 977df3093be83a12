import pytest
import torch
from torch import nn
from torch.nn import functional

from debugger.diagnose.checks import workloads
from debugger.diagnose.checks.cases import broken, look_alike
from debugger.diagnose.checks.workloads import (
    CLASSES,
    FEATURES,
    HIDDEN,
    Transformer,
    batches,
    blobs,
    convnet,
    descend,
    fit,
    images,
    measure,
    mlp,
    plane,
    sentences,
    shifted,
    token_loss,
)

MEASURING_LINE = "total += criterion(model(inputs), targets)"
FORWARD_LINE = "outputs = model(inputs)"
LOSS_LINE = "loss = criterion(outputs, targets)"
RARE = [0.95, 0.05]


def part(data, rows):
    return data[0][rows], data[1][rows]


@broken("data_leakage", blames=MEASURING_LINE, says="83% of the 120 distinct validation rows are exact copies")
def test_most_validation_rows_are_training_rows():
    data = blobs(532)
    fit(mlp(), part(data, slice(512)), validation=part(data, 412 + torch.randperm(120)))


@broken("data_leakage", blames=MEASURING_LINE, says="40% of the 640 distinct validation rows are exact copies")
@pytest.mark.parametrize("end", ["first", "last"])
def test_the_copies_lie_together_at_one_end_of_the_validation_rows(end):
    data = blobs(896)
    rows = torch.arange(256, 896)
    fit(mlp(), part(data, slice(512)), validation=part(data, rows if end == "first" else rows.flip(0)))


@broken("data_leakage", blames=MEASURING_LINE, says="100% of the 128 distinct validation rows are exact copies")
def test_the_validation_rows_are_a_slice_of_the_training_rows():
    data = blobs()
    fit(mlp(), data, validation=part(data, slice(128)))


@broken("data_leakage", blames=MEASURING_LINE, says="~89% of the ~115 distinct validation rows are exact copies")
def test_rows_are_duplicated_before_the_split():
    """Of 320 pairs of rows, 32% are split across the two sets and 4% lie wholly in validation: 102 of 115."""
    data = part(blobs(320), torch.randperm(640) % 320)
    fit(mlp(), part(data, slice(512)), validation=part(data, slice(512, None)))


@broken("data_leakage", blames=MEASURING_LINE, says="~67% of the ~96 distinct validation rows are exact copies")
def test_a_language_model_is_judged_on_sentences_that_it_has_read():
    tokens = sentences(288)
    fit(Transformer(), shifted(tokens[:256]), token_loss, steps=32, validation=shifted(tokens[192:]))


@broken("data_leakage", blames="right = (model(", says="56% of the 200 distinct validation rows are exact copies")
def test_only_the_accuracy_is_measured_and_only_at_the_end():
    inputs, labels = blobs(600)
    model = mlp()
    fit(model, (inputs[:512], labels[:512]))
    with torch.no_grad():
        right = (model(inputs[400:]).argmax(1) == labels[400:]).sum()
    assert right > 100


@look_alike("data_leakage")
def test_the_split_is_clean():
    workloads.train_classifier()


@look_alike("data_leakage")
@pytest.mark.parametrize("rows", [512, 128], ids=["all", "a sample"])
@pytest.mark.parametrize("validates", [True, False], ids=["beside validation", "alone"])
def test_the_training_set_is_scored(validates, rows):
    train_data = blobs()
    held_out = blobs(128)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(3):
        fit(model, train_data, optimizer=optimizer, steps=16)
        measure(model, part(train_data, slice(rows)))
        if validates:
            measure(model, held_out)


@look_alike("data_leakage")
def test_the_training_set_is_scored_before_all_of_it_has_been_drawn():
    train_data = blobs(2048)
    model = mlp()
    fit(model, train_data, steps=40)
    measure(model, train_data)
    measure(model, blobs(128))


@look_alike("data_leakage")
def test_one_line_scores_each_split_in_turn():
    splits = [blobs(), blobs(128)]
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(3):
        fit(model, splits[0], optimizer=optimizer, steps=16)
        for split in splits:
            measure(model, split)


@look_alike("data_leakage")
def test_each_fold_trains_on_what_another_held_out():
    data = blobs(384)
    folds = torch.arange(384) % 3
    for fold in range(3):
        fit(mlp(), part(data, folds != fold), steps=32, validation=part(data, folds == fold))


@look_alike("data_leakage")
def test_the_model_is_refitted_on_all_rows_after_its_last_validation():
    data = blobs(640)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    fit(model, part(data, slice(512)), optimizer=optimizer, steps=24, validation=part(data, slice(512, None)))
    fit(model, data, optimizer=optimizer, steps=24)


@look_alike("data_leakage")
def test_a_small_discrete_domain_repeats_its_rows_by_chance():
    def draw(rows):
        bits = torch.randint(2, (rows, 5)).float()
        return bits, (bits.sum(1) > 2).long()

    fit(mlp(2, inputs=5), draw(512), validation=draw(128))


@look_alike("data_leakage", may_abstain=True)
def test_a_policy_learns_from_its_own_rollouts():
    workloads.train_policy()


@look_alike("data_leakage")
def test_the_nodes_of_one_graph_are_split_by_a_mask():
    workloads.train_graph_network()


@broken(
    "preprocessing_mismatch",
    blames=MEASURING_LINE,
    says=("standard deviation ~1.28, but validation inputs have", "{seen}"),
)
@pytest.mark.parametrize(
    ("scale", "offset", "seen"),
    [
        (60, 120, "mean ~120 and standard deviation ~77"),
        (0.1, 0, "and standard deviation ~0.128"),
        (1, 3, "mean differs by ~2.34 standard deviations"),
    ],
    ids=["raw", "scaled twice", "not centred"],
)
def test_validation_rows_are_prepared_in_another_way(scale, offset, seen):
    inputs, labels = blobs(128)
    fit(mlp(), blobs(), validation=(scale * inputs + offset, labels))


@broken(
    "preprocessing_mismatch",
    blames=MEASURING_LINE,
    says="deviation ~1.1, but validation inputs have mean ~0.5 and standard deviation ~0.22",
)
def test_validation_pictures_are_not_normalised():
    pictures, labels = images(128)
    fit(convnet(), images(), steps=32, validation=(0.2 * pictures + 0.5, labels))


@look_alike("preprocessing_mismatch")
def test_only_training_rows_get_noise():
    inputs, labels = blobs(distance=1.5)
    fit(mlp(), (inputs + torch.randn_like(inputs), labels), validation=blobs(128, distance=1.5))


@look_alike("preprocessing_mismatch")
def test_validation_rows_are_sorted_by_class():
    held_out = blobs(1024, distance=2)
    fit(mlp(), blobs(distance=2), steps=32, validation=part(held_out, held_out[1].argsort()))


@broken(
    "class_imbalance",
    blames=LOSS_LINE,
    says=("~95% of the training labels are of one class", "~100% of the validation rows of other classes"),
)
def test_every_row_is_given_the_common_class():
    options = {"classes": 2, "distance": 0.15, "shares": RARE}
    fit(mlp(2), blobs(2048, **options), steps=64, validation=blobs(512, **options))


@broken(
    "class_imbalance",
    blames=LOSS_LINE,
    says=("~95% of the training labels are of one class", "~100% of the training rows of other classes"),
)
def test_a_binary_model_never_says_yes():
    inputs, labels = blobs(2048, classes=2, distance=0.15, shares=RARE)
    fit(mlp(1), (inputs, labels[:, None].float()), nn.BCEWithLogitsLoss(), steps=64)


@look_alike("class_imbalance")
def test_a_rare_class_is_easy_to_tell():
    options = {"classes": 2, "distance": 1.2, "shares": RARE}
    fit(mlp(2), blobs(2048, **options), steps=64, validation=blobs(512, **options))


@look_alike("class_imbalance")
def test_a_rare_class_is_weighted():
    inputs, labels = blobs(2048, classes=2, distance=0.5, shares=RARE)
    fit(mlp(2), (inputs, labels), nn.CrossEntropyLoss(weight=1 / torch.tensor(RARE)), steps=64)


def as_pixels(data):
    inputs, targets = data
    return 40 * inputs + 128, targets


@broken(
    "unnormalized_inputs",
    blames=FORWARD_LINE,
    says="the first layer's inputs have mean ~128 and standard deviation ~51",
)
def test_pixels_run_from_0_to_255():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    fit(model, as_pixels(blobs()), optimizer=optimizer, validation=as_pixels(blobs(128)))


@broken(
    "unnormalized_inputs",
    blames=FORWARD_LINE,
    says="the first layer's inputs have mean ~312 and standard deviation ~1240",
)
def test_one_column_is_in_thousands():
    inputs, targets = plane()
    inputs[:, 0] = 1000 * inputs[:, 0] + 5000
    fit(mlp(1), (inputs, targets), nn.MSELoss())


@broken(
    "unnormalized_inputs",
    blames=FORWARD_LINE,
    says="the first layer's inputs have mean ~128 and standard deviation ~40",
)
def test_raw_inputs_make_a_usual_rate_diverge():
    model = mlp(1)
    fit(model, as_pixels(plane()), nn.MSELoss(), optimizer=torch.optim.SGD(model.parameters(), 0.01))


@look_alike("unnormalized_inputs")
def test_the_model_scales_its_own_inputs():
    class Scaling(nn.Module):
        def forward(self, pixels):
            return (pixels - 128) / 40

    fit(nn.Sequential(Scaling(), mlp()), as_pixels(blobs()))


@look_alike("unnormalized_inputs")
def test_batch_norm_comes_first():
    fit(nn.Sequential(nn.BatchNorm1d(FEATURES), mlp()), as_pixels(blobs()))


@look_alike("unnormalized_inputs")
def test_large_ids_are_looked_up():
    ids = torch.randint(900, 1000, (512,))
    fit(nn.Sequential(nn.Embedding(1000, HIDDEN), nn.Linear(HIDDEN, CLASSES)), (ids, ids % CLASSES))


@broken(
    "label_mismatch",
    blames=LOSS_LINE,
    says=("a correlation of 0.0", "with the training labels, but ~0.95 with the validation labels"),
)
def test_training_rows_are_shuffled_without_their_labels():
    inputs, labels = blobs(2048)
    fit(mlp(), (inputs[torch.randperm(2048)], labels), steps=64, validation=blobs(256))


@broken("label_mismatch", blames=LOSS_LINE, says=("a correlation of only 0.0", "with the training labels"))
def test_all_rows_are_shuffled_without_their_labels_before_the_split():
    inputs, labels = blobs(2304)
    data = (inputs[torch.randperm(2304)], labels)
    fit(mlp(), part(data, slice(2048)), steps=128, validation=part(data, slice(2048, None)))


@broken(
    "label_mismatch",
    blames="descend(optimizer, functional.mse_loss(",
    says="100% of the training rows that were seen again had a different label",
)
def test_inputs_and_targets_have_a_shuffling_loader_each():
    data = plane(256)
    model = mlp(1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for (inputs, _), (_, targets) in zip(batches(data, 48), batches(data, 48), strict=True):
        descend(optimizer, functional.mse_loss(model(inputs), targets))


@look_alike("label_mismatch")
def test_no_simple_model_can_tell_the_labels():
    inputs = torch.randn(4352, FEATURES)
    data = (inputs, (inputs[:, 0] * inputs[:, 1] > 0).long())
    fit(mlp(2), part(data, slice(4096)), steps=128, validation=part(data, slice(4096, None)))


@look_alike("label_mismatch")
def test_mixup_gives_each_row_two_labels():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for inputs, labels in batches(blobs(distance=1.5), 64):
        share = torch.distributions.Beta(0.4, 0.4).sample()
        logits = model(share * inputs + (1 - share) * inputs.flip(0))
        first, second = (functional.cross_entropy(logits, targets) for targets in (labels, labels.flip(0)))
        descend(optimizer, share * first + (1 - share) * second)


@look_alike("label_mismatch")
@pytest.mark.parametrize("train", [workloads.train_autoencoder, workloads.train_diffusion, workloads.train_contrastive])
def test_the_targets_are_no_labels(train):
    train()


@look_alike("label_mismatch", may_abstain=True)
def test_the_targets_of_dqn_move():
    workloads.train_dqn()


@broken("constant_inputs", blames="outputs = model(", says="all 1,280 rows")
def test_a_cast_turns_every_input_to_zero():
    inputs, labels = blobs()
    fit(mlp(), ((inputs / 255).long().float(), labels))


@look_alike("constant_inputs", may_abstain=True)
def test_one_sample_is_fitted_on_purpose():
    fit(mlp(3), (torch.randn(1, workloads.FEATURES), torch.randn(1, 3)), nn.MSELoss())


@broken("unnormalized_inputs", blames="loss = criterion(", says="the targets have a standard deviation of ~1000")
def test_the_targets_are_prices():
    inputs, targets = workloads.plane()
    fit(mlp(1), (inputs, 1000 * targets / targets.std() + 50_000), nn.MSELoss(), steps=80)
