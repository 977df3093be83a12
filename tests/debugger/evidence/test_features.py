import copy
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runsleuth.debugger.evidence.curve_features import curve_features, restart_features
from runsleuth.debugger.evidence.features import features, gradients_are_normal
from runsleuth.debugger.evidence.scales import LIMIT


@pytest.fixture(scope="module")
def samples(bank):
    return [bank.case(index)["evidence"] for index in range(0, 220, 5)]


def test_the_losses_unit_does_not_matter(samples):
    for curves in (evidence["curves"] for evidence in samples):
        scaled = curves | {name: [value * 128 for value in curves[name]] for name in ("train_loss", "val_loss")}
        scaled |= {name: curves[name] and curves[name] * 128 for name in ("first_loss", "constant_loss")}
        assert curve_features(scaled) == pytest.approx(curve_features(curves))


def test_the_same_shapes_over_a_longer_run_and_a_deeper_model_give_the_same_features(samples):
    def twice(values):
        return [value for value in values for _ in range(2)]

    for evidence in samples:
        larger = copy.deepcopy(evidence)
        curves = larger["curves"]
        code = larger["code"]
        curves |= {"steps": 2 * curves["steps"], "train_loss": twice(curves["train_loss"])}
        larger["optimizer"]["lr"] = twice(larger["optimizer"]["lr"])
        larger["gradients"] = [layer | {"norms": twice(layer["norms"])} for layer in twice(larger["gradients"])]
        larger["weights"]["layers"] = twice(larger["weights"]["layers"])
        larger["data"]["rows_seen"] *= 2
        code |= {"trainable_layers": 2 * code["trainable_layers"], "unreached": twice(code["unreached"])}
        code |= {name: {key: 2 * count for key, count in code[name].items()} for name in ("counts", "activations")}
        assert features(larger) == pytest.approx(features(evidence), abs=1e-6)


@given(
    st.lists(st.floats(), min_size=1, max_size=32),
    st.lists(st.floats(), max_size=16),
    st.floats(),
    st.none() | st.floats(),
)
def test_any_curve_gives_finite_bounded_features(samples, train, validation, first, constant):
    original = samples[0]["curves"]
    curves = original | {"train_loss": train, "val_loss": validation, "first_loss": first, "constant_loss": constant}
    values = [*features(samples[0] | {"curves": curves}).values(), *restart_features(curves, original).values()]
    assert np.all(np.abs(values) <= LIMIT)


def test_a_run_that_showed_no_model_and_no_data_has_the_same_features_reading_zero(samples):
    blind = samples[0] | {
        "data": None,
        "gradients": [],
        "weights": {"layers": [], "update_ratios": [], "output_spreads": []},
    }
    values = features(blind)
    assert list(values) == list(features(samples[0]))
    assert not any(value for name, value in values.items() if name.startswith(("data/", "gradients/", "weights/")))


@pytest.mark.parametrize(
    ("norms", "normal"),
    [([10, 10], True), ([1e-6], True), ([19, 0.5], True), ([10.1], False), ([9e-7], False), ([1, math.nan], False)],
)
def test_gradients_are_normal_by_each_layers_mean_norm(norms, normal):
    assert gradients_are_normal([{"norms": [1.0]}, {"norms": norms}]) is normal
