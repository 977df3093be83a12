import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal

from runsleuth import objectives


def advantages_by_definition(rewards, values, terminated, ended, gamma, lambda_):
    expected = torch.zeros_like(rewards)
    for env in range(rewards.shape[1]):
        for start in range(len(rewards)):
            for step in range(start, len(rewards)):
                following = 0 if terminated[step, env] else values[step + 1, env]
                error = rewards[step, env] + gamma * following - values[step, env]
                expected[start, env] += (gamma * lambda_) ** (step - start) * error
                if ended[step, env]:
                    break
    return expected


@given(st.integers(1, 19), st.integers(0, 1000), st.floats(0, 1), st.floats(0, 1))
def test_advantages_match_their_definition(steps, seed, gamma, lambda_):
    torch.manual_seed(seed)
    rewards, values = torch.randn(steps, 3).double(), torch.randn(steps + 1, 3).double()
    ended = torch.rand(steps, 3) < 0.2
    arguments = (rewards, values, ended & (torch.rand(steps, 3) < 0.5), ended, gamma, lambda_)
    torch.testing.assert_close(objectives.generalized_advantages(*arguments), advantages_by_definition(*arguments))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_reward_costs_its_own_row_and_no_other(bad):
    never = torch.zeros(4, 1, dtype=torch.bool)
    rewards = torch.tensor([[1.0], [1.0], [bad], [1.0]])
    advantages = objectives.generalized_advantages(rewards, torch.zeros(5, 1), never, never, 1.0, 1.0)
    torch.testing.assert_close(advantages[:, 0], torch.tensor([2, 1, math.nan, 1]), equal_nan=True)


def test_distributions_agree_with_torchs():
    torch.manual_seed(0)
    inputs, choices, actions = torch.randn(6, 4), torch.randint(4, (6,)), torch.randn(6, 2)
    categorical, normal = Categorical(logits=inputs), Normal(inputs[:, :2], inputs[:, 2:].exp())
    torch.testing.assert_close(
        objectives.categorical(inputs, choices), (categorical.log_prob(choices), categorical.entropy())
    )
    torch.testing.assert_close(
        objectives.gaussian(inputs, actions), (normal.log_prob(actions).sum(1), normal.entropy().sum(1))
    )


def test_a_huge_value_target_leaves_a_finite_gradient():
    values = torch.zeros(2, requires_grad=True)
    objectives.value_loss(values, torch.tensor([3e38, 2.0]), 100.0).sum().backward()
    assert values.grad.tolist() == [0, -4]


def test_standardizing_survives_huge_and_equal_values():
    assert objectives.standardized(torch.tensor([3e38, -3e38])).tolist() == [1, -1]
    assert objectives.standardized(torch.full((3,), 7.0)).tolist() == [0, 0, 0]


@given(st.integers(1, 9))
def test_merged_moments_are_those_of_all_the_values(cut):
    values = torch.randn(10, 3, generator=torch.Generator().manual_seed(cut)) * 5 + 100
    merged = objectives.Moments.of(values[:cut]).merged(objectives.Moments.of(values[cut:]))
    torch.testing.assert_close(vars(merged), vars(objectives.Moments.of(values)))


def test_the_log_barrier_pulls_as_hard_on_a_dead_action_and_ignores_illegal_ones():
    logits = torch.tensor([[30.0, 0.0, -1e9]], requires_grad=True)
    barrier = objectives.log_barrier(logits, torch.tensor([[True, True, False]]))
    assert barrier.item() == pytest.approx(15)
    assert torch.autograd.grad(barrier, logits)[0][0].tolist() == pytest.approx([0.5, -0.5, 0])
    assert objectives.log_barrier(torch.zeros(1, 4), None).item() == pytest.approx(math.log(4))
