"""The fused update against autograd, on the same weights and rows."""

import copy
import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from runsleuth.adjoint import AdjointStats, clip_sample_adjoints
from runsleuth.algorithms.ppo import fused_update
from runsleuth.algorithms.ppo import stacked_networks as stacked
from runsleuth.algorithms.ppo.fused_update import FusedPPO, StepSettings
from runsleuth.algorithms.ppo.loss import PPOCoefficients, ppo_losses
from runsleuth.models import backprop, distributions
from runsleuth.models.dense import Dense
from runsleuth.models.imitation import TEACHER_ACTIONS, TEACHER_WEIGHTS
from runsleuth.models.kernels import NumpyKernels, TorchKernels
from runsleuth.models.statistics import standardized

FEATURES = 5
OUTPUTS = 5
COUNTS = [2, 3]
KINDS = ["categorical", "masked", "several", "several, masked", "gaussian"]


class Networks(nn.Module):
    def __init__(self, kind, hidden, activation, policy_features=FEATURES):
        super().__init__()
        self.kind = kind
        self.counts = COUNTS if "several" in kind else []
        self.policy = Dense([policy_features, *hidden, OUTPUTS], activation, last_gain=1)
        self.value = Dense([FEATURES, *hidden, 1], activation, last_gain=1)
        self.log_std = nn.Parameter(torch.zeros(OUTPUTS)) if kind == "gaussian" else None
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def inputs(self, features, batch):
        outputs = self.policy(features[:, : self.policy[0].in_features])
        if self.log_std is not None:
            return torch.cat([outputs, self.log_std.expand_as(outputs)], dim=1)
        return distributions.masked(outputs, batch["action_mask"]) if "action_mask" in batch else outputs

    def losses(self, features, batch, settings):
        inputs = clip_sample_adjoints(self.inputs(features, batch), settings.adjoint_limit, settings.adjoint_stats)
        return ppo_losses(inputs, self.value(features)[:, 0], batch, settings.coefficients, self.counts)

    def fused(self, optimizer):
        return FusedPPO(self.policy, self.value, self.log_std, self.counts, optimizer)

    @torch.no_grad()
    def sample(self, rows):
        """Return rows of an earlier policy, far enough away for each of the loss's clips to hold some of them."""
        features = torch.randn(rows, FEATURES)
        if self.kind == "gaussian":
            batch = {"actions": torch.randn(rows, OUTPUTS)}
        else:
            batch = {"actions": torch.randint(2, (rows, 2) if self.counts else (rows,))}
        if "masked" in self.kind:
            batch["action_mask"] = torch.ones(rows, OUTPUTS, dtype=torch.bool)
            batch["action_mask"][:, -1] = torch.rand(rows) < 0.5
        inputs = self.inputs(features, batch)
        present, _ = distributions.log_probability_and_entropy(inputs, batch["actions"], self.counts)
        values = self.value(features)[:, 0]
        batch["action_logp"] = present + 0.3 * torch.randn(rows)
        batch["vf_preds"] = values + 0.3 * torch.randn(rows)
        batch["value_targets"] = values + torch.randn(rows)
        batch["advantages"] = torch.randn(rows)
        return features, batch


def gradients_both_ways(networks, features, batch, coefficients, limit):
    plain = StepSettings(coefficients, limit, AdjointStats())
    expected = torch.autograd.grad(networks.losses(features, batch, plain).total, list(networks.parameters()))
    fused = networks.fused(torch.optim.AdamW(networks.parameters()))
    settings = StepSettings(coefficients, limit, AdjointStats())
    with fused.updating():
        fused.take_gradient(
            {name: column.numpy() for name, column in (batch | {"features": features}).items()}, settings
        )
    by_parameter = dict(zip(fused.networks.parameters, fused.networks.split(fused.networks.gradient), strict=True))
    assert settings.adjoint_stats.metrics() == pytest.approx(plain.adjoint_stats.metrics(), rel=1e-4, abs=1e-6)
    return [by_parameter[parameter] for parameter in networks.parameters()], list(expected), settings.adjoint_stats


@pytest.mark.parametrize("kind", KINDS)
@given(
    hidden=st.lists(st.sampled_from([1, 7, 16]), max_size=3),
    activation=st.sampled_from(["tanh", "relu"]),
    rows=st.sampled_from([1, 33]),
    limit=st.sampled_from([0, 0.3, math.inf]),
    terms=st.tuples(st.sampled_from([0, 0.1]), st.sampled_from([0, 0.2]), st.sampled_from([None, 0.2])),
    most_padded=st.sampled_from([OUTPUTS - 1, OUTPUTS]),
    kernels=st.sampled_from([NumpyKernels, TorchKernels]),
)
def test_the_gradient_and_the_clips_statistics_are_autograds(
    kind, hidden, activation, rows, limit, terms, most_padded, kernels
):
    torch.manual_seed(0)
    entropy, barrier, value_range = terms
    barrier = barrier if kind in ("categorical", "masked") else 0
    coefficients = PPOCoefficients(0.2, 1.5, 0.7, entropy, barrier, value_range)
    networks = Networks(kind, hidden, activation)
    with (
        mock.patch.object(stacked, "MAX_PADDED_OUTPUTS", most_padded),
        mock.patch.object(backprop, "kernels_for", return_value=kernels()),
    ):
        found, expected, _ = gradients_both_ways(networks, *networks.sample(rows), coefficients, limit)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("limit", [0.3, math.inf])
def test_so_are_they_with_a_teacher(kind, limit):
    torch.manual_seed(0)
    networks = Networks(kind, [7], "tanh")
    features, batch = networks.sample(33)
    taught = {TEACHER_ACTIONS: networks.sample(33)[1]["actions"], TEACHER_WEIGHTS: torch.rand(33).round() * 2}
    coefficients = PPOCoefficients(0.2, 1.5, 0.7, 0.1)
    found, expected, _ = gradients_both_ways(networks, features, batch | taught, coefficients, limit)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    untaught, _, _ = gradients_both_ways(networks, features, batch, coefficients, limit)
    assert not all(map(torch.allclose, found, untaught))


@pytest.mark.parametrize("kind", KINDS)
def test_a_minibatch_that_is_taken_in_uneven_blocks_trains_as_a_whole_one(kind, monkeypatch):
    def trained():
        torch.manual_seed(0)
        networks = Networks(kind, [8], "tanh")
        fused = networks.fused(torch.optim.AdamW(networks.parameters(), eps=1e-3))
        barrier = 0.2 if kind == "masked" else 0
        settings = StepSettings(PPOCoefficients(0.2, 1.5, 0.7, 0.1, barrier), 0.3, AdjointStats())
        features, batch = networks.sample(33)
        with fused.updating():
            record = fused.epoch(features, batch, 1, settings)
        return set(fused.networks._passes), (networks.state_dict(), record, settings.adjoint_stats.metrics())

    _, expected = trained()
    monkeypatch.setattr(fused_update, "CACHED_BYTES", 10 * 128)
    block_sizes, found = trained()
    assert block_sizes == {8, 9}
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_huge_row_is_clipped_and_one_that_overflows_is_dropped(kind):
    torch.manual_seed(0)
    networks = Networks(kind, [8], "tanh")
    features, batch = networks.sample(8)
    batch["advantages"][:2] = -1e30
    batch["action_logp"][0] -= 5
    batch["action_logp"][1] -= 500
    found, expected, stats = gradients_both_ways(networks, features, batch, PPOCoefficients(0.2, 10, 0.5, 0.01), 1.0)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    assert stats.totals().nonfinite == 1
    assert stats.totals().norm_max > 1e29


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("grad_clip", "hidden", "policy_features"),
    [(None, [8, 6], FEATURES), (0.3, [8, 6], FEATURES), (0.3, [8, 8, 8], 2), (0.3, [], 2)],
)
def test_fused_epochs_and_torchs_optimizer_can_take_turns(kind, grad_clip, hidden, policy_features):
    torch.manual_seed(0)
    ours = Networks(kind, hidden, "tanh", policy_features)
    plain = copy.deepcopy(ours)
    features, batch = ours.sample(50)
    options = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.3, "fused": True}
    optimizers = {networks: torch.optim.AdamW(networks.parameters(), **options) for networks in (ours, plain)}
    coefficients = PPOCoefficients(0.2, 1.5, 0.7, 0.1)
    settings = StepSettings(coefficients, 0.5, AdjointStats(), standardizes=True, grad_clip=grad_clip)

    def autograd_epoch(networks):
        means = []
        norms = []
        for rows in torch.randperm(50).tensor_split(3):
            minibatch = {name: column[rows] for name, column in batch.items()}
            minibatch["advantages"] = standardized(minibatch["advantages"])
            optimizers[networks].zero_grad()
            losses = networks.losses(features[rows], minibatch, settings)
            losses.total.backward()
            norms.append(nn.utils.clip_grad_norm_(networks.parameters(), grad_clip or math.inf))
            means.append(losses.means * len(rows) / 50)
            optimizers[networks].step()
        return sum(means), torch.stack(norms)

    fused = ours.fused(optimizers[ours])
    for epoch in range(3):
        torch.manual_seed(epoch)
        expected = autograd_epoch(plain)
        torch.manual_seed(epoch)
        if epoch == 1:
            autograd_epoch(ours)
        else:
            with fused.updating():
                record = fused.epoch(features, batch, 3, settings)
            torch.testing.assert_close((record.means, record.gradient_norms), expected, atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers.values()))
