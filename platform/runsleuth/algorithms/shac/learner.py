"""SHAC's learner. It differentiates a window down to the actions, clips those rows, and then goes on to the weights.

The backward pass through the window is exact, including the path from each observation through the policy. So the
clip bounds what one step of one env can do to the weights, and hides nothing from the steps before it.
"""

import functools
import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from ray.rllib.core.learner.learner import DEFAULT_OPTIMIZER
from torch import Tensor, nn

from runsleuth.adjoint import clip_rows
from runsleuth.algorithms.shac import loss
from runsleuth.algorithms.shac.module import SHACModule
from runsleuth.envs.actions import BoxActionAdapter
from runsleuth.envs.spaces import describe
from runsleuth.learners.adjoint_clip import LIMIT_KEY
from runsleuth.learners.base import ArrayOnlyLearner
from runsleuth.learners.flat_adamw import FlatAdamW
from runsleuth.learners.tensor_env import TensorEnvLearner
from runsleuth.models.backprop import Backprop
from runsleuth.models.dense import Dense
from runsleuth.models.distributions import sample_gaussian
from runsleuth.models.statistics import Moments
from runsleuth.runners import nonfinite
from runsleuth.runners.base import runner_options
from runsleuth.runners.tensor_runner import Observed
from runsleuth.schema.fields import AUTO
from runsleuth.torch_private import lerp_each

CRITIC = "critic"  # names the optimizer beside the default one, which is the policy's
ADAM_BETAS = (0.5, 0.9)  # short memories, since the size of the gradient changes quickly
AUTO_DEVIATIONS = 0.3  # `adjoint_clip: auto` is this many standard deviations of a step's reward.
LARGEST_ADJOINT = 1e15  # in value units, the limit where there is none. Beyond it, squares could overflow float32.
BOUND_MARGIN = 1e-4  # so that rounding never takes a bounded action to where the env's own bound has no gradient


class SHACLearnerConfig(Protocol):
    """The settings that SHAC's learner reads."""

    horizon: int
    windows_per_iteration: int
    gamma: float
    lambda_: float
    tau: float
    grad_clip: float | None
    critic_updates: int
    critic_windows: int
    num_learners: int
    num_envs_per_env_runner: int
    learner_config_dict: dict[str, Any]


class Window(NamedTuple):
    """What an update needs of a window. Each tensor is [steps, envs, ...], in the reward's units and with no graph."""

    observations: Tensor
    noise: Tensor  # standard normal, from which the actions were drawn
    adjoints: Tensor  # the gradient of minus the env's return with respect to each action
    kept: Tensor  # false on a step that is not to be learned from
    rewards: Tensor  # From here on, these are the fields of `loss.Steps`.
    next_values: Tensor
    live: Tensor
    terminated: Tensor
    ended: Tensor


class SHACLearner(TensorEnvLearner, ArrayOnlyLearner):
    """For each window, takes one step with the policy and a few with the critic."""

    config: SHACLearnerConfig  # type: ignore[assignment]

    def build(self) -> None:
        """Build the learner. Its module is always in evaluation mode, so that both passes of the policy agree."""
        super().build()
        self._shac = cast(SHACModule, self.network).eval()
        self._history: deque[Tensor] = deque(maxlen=self.config.critic_windows)  # each [rows, entries + the target]
        self._window_metrics: list[dict[str, Tensor]] = []

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """Make the optimizers. The encoder belongs to the policy's."""
        module = cast(SHACModule, self.network)
        self.add_optimizer(nn.ParameterList(_policy_weights(module)), config.lr)
        self.add_optimizer(module.critic, config.critic_lr, CRITIC)
        for _, optimizer in self.get_optimizers_for_module(module_id):
            optimizer.param_groups[0]["betas"] = ADAM_BETAS

    @property
    def adjoint_limit(self) -> float:
        """Return the largest norm of one action's adjoint, in the reward's units. Under `auto` it reads the device."""
        if self.config.learner_config_dict.get(LIMIT_KEY, AUTO) != AUTO:
            return super().adjoint_limit
        return AUTO_DEVIATIONS * math.sqrt(cast(SHACModule, self.network).step_moments.variance[0])

    @functools.cached_property
    def _action_bounds(self) -> list[Tensor]:
        """Return the lowest and the highest action that the env takes, each [entries], on the network's scale."""
        stored = runner_options(self.env_runner.config)["actions"]
        box = BoxActionAdapter(stored or describe(self.env_runner.env.unwrapped.single_action_space, actions=True))
        bounds = (torch.tensor(np.stack([box.low, box.high]) - box.origin) / torch.tensor(box.radius)).nan_to_num(0)
        low, high = (bounds.float() - torch.tensor(box.shift)).to(self.device)
        return [low + BOUND_MARGIN, high - BOUND_MARGIN]

    @torch.enable_grad()
    def sample(self) -> None:
        """Step the envs for one window, and find the adjoint of each action."""
        config, module = self.config, self._shac
        assert module.log_std is not None
        means, deviations = _frozen(module.policy), module.log_std.exp()
        noise: list[Tensor] = []
        drawn: list[Tensor] = []
        actions: list[Tensor] = []

        def act(observed: Observed) -> Tensor:
            mean = means(module.for_policy(module.encode(observed.observations)))
            noise.append(torch.randn_like(mean))
            drawn.append(mean.addcmul(deviations, noise[-1]))
            actions.append(drawn[-1].clamp(*self._action_bounds))
            return actions[-1]

        rollout = self.env_runner.collect(act, config.horizon)
        rewards = rollout.rewards.float()
        next_values = torch.zeros_like(rewards)
        if config.critic_updates:
            next_values = module.target_values(rollout.next_observations)
        next_values = next_values.masked_fill(rollout.next_nonfinite, math.nan)
        steps = loss.Steps(rewards, next_values, rollout.live, rollout.terminated, rollout.ended)
        # Asked for the actions alone, autograd leaves out the weights' gradients. No sum is taken over envs on the
        # way, so a NaN stays in its own row.
        cost = -loss.window_returns(steps, config.gamma).sum()
        cost.requires_grad_()  # It may have no graph, where no action has had an effect yet.
        adjoints = torch.stack(torch.autograd.grad(cost, actions, materialize_grads=True))
        adjoints = loss.without_outward_pulls(adjoints, torch.stack(drawn) - torch.stack(actions))

        steps = loss.Steps(*(column.detach() for column in steps))
        kept = steps.live & ~rollout.nonfinite & rewards.isfinite() & (next_values.isfinite() | steps.terminated)
        spoilt_observations = rollout.nonfinite | rollout.next_nonfinite
        nonfinite.report_fates(self.env_runner.metrics, steps.live, kept, rewards, spoilt_observations)
        adjoints = adjoints.masked_fill(~kept[..., None], math.nan)
        self._window = Window(rollout.observations.detach(), torch.stack(noise), adjoints, kept, *steps)

    def learn(self, timesteps: dict[str, Any]) -> dict[str, Any]:
        """Train on the latest window. After an iteration's last window, return the means of their metrics."""
        module = self._shac
        rows = Window(*(column.flatten(0, 1) for column in self._window))
        outcomes = torch.stack([rows.rewards, rows.terminated.float()], dim=1)
        module.step_moments.update(self.pooled(Moments.of(outcomes, rows.kept)))
        targets = self._value_targets().flatten()
        module.rescale_values(self.pooled(Moments.of(targets, targets.isfinite())))
        self.begin_tensors(len(targets), timesteps)

        metrics = self._train_critic(rows.observations, targets) if self.config.critic_updates else {}
        self._window_metrics.append(metrics | self._train_policy(rows))
        # Update this normaliser last. The policy's second pass must see observations scaled as in the first.
        if module.observation_moments is not None:
            module.observation_moments.update(self.pooled(Moments.of(rows.observations, rows.kept).flattened()))

        if len(self._window_metrics) < self.config.windows_per_iteration:
            return {}
        each, self._window_metrics = self._window_metrics, []
        return self.end_arrays({name: torch.stack([one[name] for one in each]).mean() for name in each[0]}, timesteps)

    def _value_targets(self) -> Tensor:
        """Return the window's TD(lambda) returns of the centred rewards, [steps, envs], with NaN where not kept."""
        config, window = self.config, self._window
        steps = loss.Steps(window.rewards, window.next_values, window.live, window.terminated, window.ended)
        steps = steps._replace(rewards=loss.centered_rewards(steps, config.gamma, self._shac.step_moments.mean))
        return loss.value_targets(steps, config.gamma, config.lambda_).masked_fill(~window.kept, math.nan)

    def _new_gradients(self, optimizer_name: str) -> FlatAdamW:
        """Give an optimizer's weights gradients of zero, and return the object that takes its steps."""
        optimizer = cast(torch.optim.AdamW, self.get_optimizer(optimizer_name=optimizer_name))
        return FlatAdamW(optimizer, self.config.grad_clip, self.config.num_learners)

    def _train_policy(self, rows: Window) -> dict[str, Tensor]:
        """Clip the adjoints of all the rows, and pass them through the policy in one batch."""
        module = self._shac
        limit = self.adjoint_limit or LARGEST_ADJOINT * module.value_unit.item()
        adjoints = clip_rows(rows.adjoints, limit, self.adjoint_stats, rows.live)
        optimizer = self._new_gradients(DEFAULT_OPTIMIZER)
        actions = sample_gaussian(module.run(rows.observations, None).inputs, rows.noise)
        actions.backward(adjoints / (len(adjoints) * module.value_unit))
        norm = self.gradient_norm()
        optimizer.step()
        assert module.log_std is not None
        return {"grad_norm": norm, "action_std": module.log_std.detach().exp().mean()}

    @torch.no_grad()
    def _train_critic(self, observations: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Fit the critic to the recent windows' targets, and move its target towards it.

        One window would not do: where all episodes have one length, it shows only one stretch of them. The
        arguments are the latest window's: [rows, ...], and [rows] in the reward's units.
        """
        module, size = self._shac, len(targets)
        self._history.append(torch.cat([observations.reshape(size, -1), targets[:, None]], dim=1))
        history = torch.cat(list(self._history))
        observations, targets = history[:, :-1], history[:, -1:] / module.value_unit

        # With its bias at the highest target, the critic learns how far short of that each state falls. So its values
        # fall away from the data, whatever the rewards' sign. Values that rose there would lure the policy away.
        highest = max(self.from_all_learners(targets.nan_to_num(-math.inf).amax().item()))
        if highest > -math.inf:
            module.critic.linears[-1].bias.fill_(highest)

        optimizer = self._new_gradients(CRITIC)
        critic = Backprop.of(module.critic, size)
        shuffled = torch.randperm(len(history), device=self.device).view(-1, size)
        errors = []
        for update in range(self.config.critic_updates):
            minibatch = shuffled[update % len(shuffled)]
            [values] = critic.forward(module.encode(observations[minibatch]))
            errors.append((values - targets[minibatch]).nan_to_num_(0, 0, 0))
            critic.backward(errors[-1] * (2 / size))
            optimizer.step()
        lerp_each(list(module.target.parameters()), list(module.critic.parameters()), self.config.tau)
        return {"critic_loss": torch.cat(errors).square().mean()}


def _frozen(network: Dense) -> Callable[[Tensor], Tensor]:
    """Return the network as a function of [rows, features] alone. That makes each step's graph smaller."""
    *hidden, last = (
        functools.partial(torch.addmm, layer.bias.detach(), mat2=layer.weight.detach().T) for layer in network.linears
    )
    activation = torch.tanh_ if network.activation == "tanh" else torch.relu_

    def outputs(features: Tensor) -> Tensor:
        for layer in hidden:
            features = activation(layer(features))
        return last(features)

    return outputs


def _policy_weights(module: SHACModule) -> list[nn.Parameter]:
    return [weight for name, weight in module.named_parameters() if not name.startswith("critic.")]
