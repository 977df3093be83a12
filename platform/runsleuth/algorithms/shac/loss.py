"""The maths of one window of SHAC. Nothing here waits for the device.

Xu et al. (2022), "Accelerated Policy Learning with Parallel Differentiable Simulation".
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from runsleuth.runners.advantages import generalized_advantages


class Steps(NamedTuple):
    """What happened in a window. Each tensor is [steps, envs], and the first two are in the reward's units."""

    rewards: Tensor
    next_values: Tensor  # of what each step led to, before any reset. NaN where that observation was not finite.
    live: Tensor  # false on a step that only resets its env
    terminated: Tensor
    ended: Tensor  # terminated or truncated


def window_returns(steps: Steps, gamma: float) -> Tensor:
    """Return each env's sum of returns, [envs], which the policy climbs.

    A window holds one or more stretches of episodes. One that begins at step s and whose last step is e returns

        sum over t from s to e of gamma^(t - s) * reward[t]  +  gamma^(e + 1 - s) * next_value[e]

    without the last term if step e terminated. A term that is not finite counts as 0.
    """
    time = torch.arange(len(steps.rewards), device=steps.rewards.device)[:, None]
    is_last = steps.ended | ~steps.live | (time == len(time) - 1)
    starts = (time * is_last.roll(1, dims=0)).cummax(dim=0).values
    terminal_values = steps.next_values.where(is_last & ~steps.terminated, 0)
    terms = gamma ** (time - starts) * (steps.rewards + gamma * terminal_values)
    return terms.where(steps.live & terms.isfinite(), 0).sum(dim=0)


def centered_rewards(steps: Steps, gamma: float, means: Tensor) -> Tensor:
    """Return rewards, [steps, envs], under which every state's value is lower by one baseline, b.

        reward - b + gamma * b      without the last term if the step terminated

    This is shaping with a constant potential (Ng, Harada and Russell, 1999), so the best policy stays the same. b is
    the value on which a constant critic would settle, given `means`, [2]: the mean reward, and the share of steps that
    terminate. While no step has, the result is the reward minus its mean.
    """
    mean_reward, termination_rate = means
    shares = (1 - gamma * (1 - steps.terminated.double())) / (1 - gamma * (1 - termination_rate))
    subtracted: Tensor = mean_reward * shares.nan_to_num(1, 1)  # 0 / 0 needs a gamma of 1.
    return (steps.rewards.double() - subtracted).float()


@torch.no_grad()
def value_targets(steps: Steps, gamma: float, lambda_: float) -> Tensor:
    """Return each step's TD(lambda) return, [steps, envs], or NaN where its reward or next value is not finite."""
    # A step's own value cancels out of its return. So at the start of a stretch, where this is another step's value,
    # any finite number will do.
    values = steps.next_values.roll(1, dims=0).nan_to_num(0, 0, 0)
    advantages = generalized_advantages(
        steps.rewards, values, steps.next_values, steps.terminated, steps.ended, gamma, lambda_
    )
    return (advantages + values).masked_fill(~steps.live, math.nan)


def without_outward_pulls(adjoints: Tensor, overshoots: Tensor) -> Tensor:
    """Zero each entry of the adjoints that would move an action further beyond its bound.

    The bound's own gradient is 0 in both directions, and with that a policy that had strayed there would never come
    back. Both tensors are [..., entries]: the loss's gradient at the bounded action, and the action minus that one.
    """
    return adjoints.masked_fill(adjoints * overshoots < 0, 0)
