"""The maths of SAC and DQN, against values that were worked out by hand."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runsleuth.adjoint import clip_rows
from runsleuth.algorithms.dqn import loss as dqn
from runsleuth.algorithms.sac import loss as sac


def test_the_squashed_log_probability_is_the_one_worked_out_by_hand():
    # First entry: u = ln 2 - 2 * 0 = ln 2, tanh u = 3/5, and the slope is 16/25. The density is 1 / (2 sqrt(2 pi)).
    # Second entry: u = -1 + 1 * 1 = 0, tanh u = 0, and the slope is 1. The density is exp(-1/2) / sqrt(2 pi).
    outputs = torch.tensor([[math.log(2), -1, math.log(2), 0]])
    sample = sac.squashed_sample(outputs, noise=torch.tensor([[0.0, 1.0]]))
    assert sample.actions.tolist() == [pytest.approx([0.6, 0])]
    assert sample.log_probabilities.item() == pytest.approx(math.log(25 / 16 / (4 * math.pi)) - 0.5)


def test_the_log_probability_stays_right_where_tanh_rounds_to_one():
    sample = sac.squashed_sample(torch.tensor([[30.0, 0], [-30.0, 0]]), noise=torch.zeros(2, 1))
    assert sample.actions.tolist() == [[1], [-1]]
    expected = -0.5 * math.log(2 * math.pi) - math.log(4) + 60  # The slope is 4 exp(-2 |u|) out there.
    assert sample.log_probabilities.tolist() == pytest.approx([expected, expected])


@given(mean=st.floats(-2, 2), log_std=st.floats(-2, 0.5))
def test_the_squashed_density_adds_up_to_one(mean, log_std):
    noise = torch.linspace(-7, 7, 4001, dtype=torch.float64)[:, None]
    sample = sac.squashed_sample(torch.tensor([mean, log_std], dtype=torch.float64).expand(len(noise), 2), noise)
    assert torch.trapezoid(sample.log_probabilities.exp(), sample.actions[:, 0]) == pytest.approx(1, abs=1e-3)


def test_sacs_losses_are_the_ones_worked_out_by_hand():
    q_values = torch.tensor([[1.0, 5.0], [2.0, 3.0]])
    log_probabilities = torch.tensor([-2.0, 4.0])
    temperature = torch.tensor(0.5)
    assert sac.soft_values(q_values, log_probabilities, temperature).tolist() == [1 + 1, 3 - 2]
    assert sac.critic_loss(q_values - torch.tensor([0.0, 1.0])) == (1 + 4 + 16 + 4) / 2 / 2
    assert sac.temperature_gradient(entropy=torch.tensor(-1.0), target_entropy=-3) == 2  # So it falls.


@given(seed=st.integers(0, 10**6))
def test_the_actors_adjoints_are_autograds_even_where_the_deviation_is_clamped(seed):
    generator = torch.Generator().manual_seed(seed)
    outputs, noise, slopes = (
        torch.randn(shape, generator=generator, dtype=torch.float64) for shape in ((5, 4), (5, 2), (2, 2))
    )
    outputs[0, 2:] = torch.tensor([-25, 3])
    temperature = torch.tensor(0.3, dtype=torch.float64)
    sample = sac.squashed_sample(outputs.requires_grad_(), noise)
    q_values = slopes @ sample.actions.T  # two linear critics
    [expected] = torch.autograd.grad(-sac.soft_values(q_values, sample.log_probabilities, temperature).sum(), outputs)
    found = sac.output_adjoint(sample, sac.q_value_adjoint(q_values).double().T @ slopes, temperature)
    torch.testing.assert_close(found, expected)


def test_dqns_target_and_loss_are_the_ones_worked_out_by_hand():
    online = torch.tensor([[1.0, 9.0, 5.0], [7.0, 0.0, 3.0]])
    target = torch.tensor([[30.0, 10.0, 20.0], [-4.0, 8.0, 6.0]])
    assert dqn.double_q_values(online, target, None).tolist() == [10, -4]  # Plain DQN would take 30 and 8.
    mask = torch.tensor([[True, False, True], [False, True, False]])
    assert dqn.double_q_values(online, target, mask).tolist() == [20, 8]

    actions = torch.tensor([2, 0])
    errors = dqn.chosen_values(online, actions) - torch.tensor([8.0, 6.0])
    assert dqn.td_loss(errors) == (9 + 1) / 2 / 2
    assert dqn.q_value_adjoint(online, actions, errors).tolist() == [[0, 0, -3], [1, 0, 0]]


@pytest.mark.parametrize("limit", [0, 2])
def test_dqns_clipped_errors_are_what_the_adjoint_clip_gives(limit):
    errors = torch.tensor([-1e30, -3, -0.5, 0, 2, 7, math.inf, -math.inf, math.nan])
    expected = clip_rows(errors[:, None], limit)[:, 0]
    for given_errors in (errors, errors.numpy()):
        torch.testing.assert_close(torch.as_tensor(dqn.clipped_errors(given_errors, limit)), expected, equal_nan=True)


def test_dueling_heads_give_the_state_value_as_the_mean():
    assert dqn.dueling_q_values(torch.tensor([[1.0, 2.0, 6.0]]), torch.tensor([[10.0]])).tolist() == [[8, 9, 13]]
