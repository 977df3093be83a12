"""The figures that show why a run is stuck, and the settings that act on them."""

import math

import numpy as np
import pytest
import torch

from commands import running, toy
from own_parts import own
from runsleuth.algorithms.run_state import result_row, weights_of

APPO = {"algorithm": "appo"}
STOCK = {"callbacks": [own("CountsEpisodes")]}


@pytest.mark.parametrize(
    "keys", [{}, STOCK, {"algorithm": "reinforce"}, pytest.param(APPO, marks=pytest.mark.slow)], ids=str
)
def test_every_path_reports_the_deviation_that_the_file_starts_from_and_a_gradient(tmp_path, keys, request):
    if keys == APPO:
        request.getfixturevalue("cluster")
    settings = {"observations": "vector", "actions": "bounded"}
    with running(
        tmp_path, toy("Shapes"), settings, model={"log_std_init": -1}, training={"lr": 0}, **keys
    ) as algorithm:
        row = result_row(algorithm.train())
    assert row["learner/action_std"] == pytest.approx(math.exp(-1))
    assert row["learner/grad_norm"] > 0
    if keys.get("algorithm") != "reinforce":
        assert (row["learner/approx_kl"], row["learner/clip_fraction"]) == pytest.approx((0, 0), abs=1e-9)


@pytest.mark.parametrize("keys", [{}, STOCK], ids=["array", "stock"])
def test_large_steps_show_as_kl_and_clipped_ratios_and_values_that_fit_as_explained_variance(tmp_path, keys):
    training = {"lr": 0.03, "num_epochs": 8, "gamma": 1.0, "lambda_": 1.0}
    with running(tmp_path, toy("Ledger"), {"length": 4}, training=training, **keys) as algorithm:
        rows = [result_row(algorithm.train()) for _ in range(8)]
    assert rows[0]["learner/approx_kl"] > 1e-3
    assert 0 < rows[0]["learner/clip_fraction"] < 1
    assert rows[-1]["learner/explained_variance"] > 0.9
    assert "learner/action_std" not in rows[0]


@pytest.mark.parametrize("grad_clip", [None, 1e-3])
def test_the_gradient_norm_is_the_one_before_its_clip(tmp_path, grad_clip):
    training = {"lr": 0, "minibatch_size": 128, "grad_clip": grad_clip}
    with running(tmp_path, "CartPole-v1", training=training) as algorithm:
        reported = result_row(algorithm.train())["learner/grad_norm"]
        [reply] = algorithm.learner_group.foreach_learner(lambda learner: learner.get_optimizer().state)
    # After one step, Adam's running mean is a tenth of the gradient that it was given.
    left = 10 * torch.cat([slots["exp_avg"].flatten() for slots in reply.get().values()]).norm().item()
    assert left == pytest.approx(grad_clip or reported, rel=1e-3)
    assert reported > 1


def test_target_kl_ends_the_epochs_after_the_first_that_exceeds_it(tmp_path):
    def trained(**training):
        with running(tmp_path, "CartPole-v1", training={"lr": 0.01, "num_epochs": 9} | training) as algorithm:
            return result_row(algorithm.train())["learner/epochs"], weights_of(algorithm)

    epochs, weights = trained(target_kl=0.003)
    assert 1 < epochs < trained(target_kl=100)[0] == 9
    np.testing.assert_equal(weights, trained(num_epochs=int(epochs))[1])


def test_the_ratio_clip_follows_its_schedule(tmp_path):
    with running(tmp_path, toy("Ledger"), training={"clip_param": [[0, 0.4], [256, 0]]}) as algorithm:
        clips = [result_row(algorithm.train())["learner/clip_param"] for _ in range(4)]
    assert clips == pytest.approx([0.4, 0.2, 0, 0])


def test_uniform_initialization_is_torchs_own_and_orthogonal_is_not(tmp_path):
    def first_layer(initialization):
        with running(tmp_path, "CartPole-v1", model={"hidden": [64], "initialization": initialization}) as algorithm:
            return weights_of(algorithm)["policy.0.weight"]

    orthogonal, uniform = first_layer("orthogonal"), first_layer("uniform")
    np.testing.assert_allclose(orthogonal.T @ orthogonal, 2 * np.eye(4), atol=1e-5)
    assert 0.45 < np.abs(uniform).max() <= 1 / math.sqrt(4)
    assert np.diag(uniform.T @ uniform).min() > 3
