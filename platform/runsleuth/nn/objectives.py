"""Defines the maths of training, as plain tensor functions that know nothing of RLlib's classes.

The sections are advantages and returns, REINFORCE's loss, Seq2Slate's, and running moments. PPO's loss is in `ppo`.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

# Advantages and returns -----------------------------------------------------------------------------------------------

SMALLEST_DEVIATION = 1e-4  # RLlib's floor


def generalized_advantages(
    rewards: Tensor, values: Tensor, terminated: Tensor, ended: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """Return each step's generalized advantage estimate (GAE) over a fragment of experience.

        error[t] = reward[t] + gamma * value[t + 1] - value[t]      with value[t + 1] as 0 if step t terminated
        advantage[t] = error[t] + gamma * lambda * advantage[t + 1]      without the last term if step t ended

    Schulman et al. (2016), "High-Dimensional Continuous Control Using Generalized Advantage Estimation".

    `values` is [steps + 1, envs]. The other tensors and the result are [steps, envs]. `values[t + 1]` is the value of
    what step `t` led to, which for a truncated episode is its last observation.

    A step with a non-finite TD error comes back as NaN. The steps before it bootstrap there, as at a truncation,
    so it costs no other row.
    """
    if values.shape != (len(rewards) + 1, *rewards.shape[1:]):
        raise ValueError(f"values {list(values.shape)} must be one step longer than rewards {list(rewards.shape)}")
    next_values = values[1:].masked_fill(terminated, 0)
    td_errors = rewards + gamma * next_values - values[:-1]
    nonfinite = ~td_errors.isfinite()
    advantages = td_errors.masked_fill(nonfinite, 0)
    continues = ~(ended | nonfinite)
    decay = continues.to(advantages.dtype) * (gamma * lambda_)

    # This is a scan by doubling: after each round, a step holds the sum over twice as many later steps.
    # Hillis and Steele (1986), "Data Parallel Algorithms".
    reach = 1
    while reach < len(advantages):
        advantages[:-reach] += decay[:-reach] * advantages[reach:]
        decay[:-reach] = decay[:-reach] * decay[reach:]
        reach *= 2
    return advantages.masked_fill(nonfinite, math.nan)


def discounted_returns(rewards: Tensor, gamma: float) -> Tensor:
    """Return each step's discounted return. `rewards` is [steps, episodes]: whole episodes, padded with zeros.

        return[t] = reward[t] + gamma * return[t + 1]

    Sutton and Barto (2018), "Reinforcement Learning: An Introduction". A NaN reward reaches only the steps up to it.
    """
    returns = rewards.clone()
    if gamma == 0:  # 0 * NaN would still carry a NaN to the earlier steps
        return returns
    for step in reversed(range(len(returns) - 1)):
        returns[step] += gamma * returns[step + 1]
    return returns


def standardized(values: Tensor) -> Tensor:
    """Return `(values - mean) / deviation`, over all the values and with a floor on the deviation."""
    wide = values.double()  # float32 squares may overflow
    deviation = wide.std(correction=0).clamp(min=SMALLEST_DEVIATION)
    return ((wide - wide.mean()) / deviation).to(values.dtype)


def explained_variance(errors: Tensor, targets: Tensor) -> float:
    """Return `1 - var(errors) / var(targets)`. It is 1 for perfect estimates, 0 for a constant.

    Where the targets do not vary, it is NaN.
    """
    spread = targets.double().var(correction=0).item()
    return 1 - errors.double().var(correction=0).item() / spread if spread > 0 else math.nan


# REINFORCE's reward and loss ------------------------------------------------------------------------------------------


def search_reward(solved: Tensor, length: Tensor, distinct_actions: Tensor) -> Tensor:
    """Return one reward for each whole attempt, which values success first, then brevity, then variety.

    A solved attempt earns `1 + length^-0.1 + 0.01 * sqrt(distinct actions)`, and any other earns -0.01.
    """
    brevity = length.double() ** -0.1
    variety = 0.01 * distinct_actions.double().sqrt()
    return torch.where(solved, 1 + brevity + variety, -0.01)


def reinforce_loss(log_probabilities: Tensor, returns: Tensor) -> Tensor:
    """Return REINFORCE's loss, which is a sum over steps and not a mean.

        loss = -sum(log probability[t] * return[t])

    Williams (1992), "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning".

    The caller has standardised `returns` over the whole batch.
    """
    return -(log_probabilities * returns).sum()


# Seq2Slate's loss -----------------------------------------------------------------------------------------------------

ClampMode = Literal["none", "universal", "aggressive"]


def order_log_probabilities(logits: Tensor, order: Tensor) -> Tensor:
    """Return the log-probability of each slate's order.

        log p(order) = sum over steps t of log softmax(logits[t])[order[t]]

    Bello et al. (2018), "Seq2Slate: Re-ranking and Slate Optimization with RNNs".

    `logits` is [slates, steps, candidates]. `order` is [slates, steps], and a negative entry in it is padding.
    """
    log_probabilities = logits.log_softmax(dim=2)
    picked = log_probabilities.gather(2, order.clamp(min=0)[..., None])[..., 0]
    return picked.where(order >= 0, 0).sum(dim=1)


def clamp_weights(log_weights: Tensor, limit: float, mode: ClampMode) -> Tensor:
    """Return importance weights that are bounded, which lowers their variance at the price of some bias.

    `universal` gives min(weight, limit): Ionides (2008), "Truncated Importance Sampling".
    `aggressive` gives 0 for a weight above the limit: Bottou et al. (2013), "Counterfactual Reasoning and Learning
    Systems: The Example of Computational Advertising".
    """
    if mode == "none":
        return log_weights.exp()
    # Cap before the exponential: a weight that overflows would send 0 * inf back.
    log_limit = math.log(limit)
    capped = log_weights.clamp(max=log_limit).exp()
    if mode == "universal":
        return capped
    return capped.where(log_weights <= log_limit, 0)


def ips_loss(
    log_probabilities: Tensor, logged: Tensor, rewards: Tensor, baseline: Tensor, mode: ClampMode, limit: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return Seq2Slate's loss by inverse propensity scoring (IPS), and the metrics that describe it.

        weight = probability of the order / its probability under the logging policy
        loss = -mean(clamp_weights(weight) * (reward - baseline))

    Swaminathan and Joachims (2015), "Counterfactual Risk Minimization: Learning from Logged Bandit Feedback", without
    its penalty on the variance, and with a baseline.

    Every tensor is [slates]. `logged` holds the logging policy's log-probabilities.
    """
    log_weights = log_probabilities - logged
    advantages = rewards - baseline.detach()
    clamped = clamp_weights(log_weights, limit, mode)
    loss = -(clamped * advantages).mean()
    with torch.no_grad():
        weights = log_weights.exp()
        metrics = {
            "policy_loss": loss.detach(),
            "ips_loss": -(weights * rewards).mean(),
            "clamped_ips_loss": -(clamped * rewards).mean(),
            "mean_weight": weights.mean(),
            "max_weight": weights.max(),
            # This is sum(weight)^2 / sum(weight^2), in a form that cannot overflow.
            "effective_sample_size": 1 / log_weights.softmax(dim=0).square().sum(),
            "mean_advantage": advantages.mean(),
            "logged_slate_probability": log_probabilities.exp().mean(),
        }
    return loss, metrics


# Running moments ------------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Moments:
    """Holds the count, the mean and the variance of some rows, in float64."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    @staticmethod
    def of(values: Tensor) -> "Moments":
        """Return the moments along the first axis."""
        variance, mean = torch.var_mean(values.double(), dim=0, correction=0)
        return Moments(count=mean.new_tensor(len(values)), mean=mean, variance=variance)

    def flattened(self) -> "Moments":
        """Return the same moments for rows that are flat."""
        return Moments(count=self.count, mean=self.mean.flatten(), variance=self.variance.flatten())

    def standardize(self, values: Tensor) -> Tensor:
        """Do as `standardized` does, with these moments in place of the values' own."""
        deviation = self.variance.sqrt().clamp(min=SMALLEST_DEVIATION)
        return ((values.double() - self.mean) / deviation).to(values.dtype)

    def merged(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of rows together.

        Chan, Golub and LeVeque (1979), "Updating Formulae and a Pairwise Algorithm for Computing Sample Variances".
        """
        count = self.count + other.count
        share = other.count / count
        shift = other.mean - self.mean
        variance_within = (1 - share) * self.variance + share * other.variance
        variance_between = share * (1 - share) * shift.square()
        return Moments(count=count, mean=self.mean + share * shift, variance=variance_within + variance_between)
