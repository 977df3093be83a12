"""An env runner that steps a vector env and returns arrays, with no object for each step or episode."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from ray.rllib.core.columns import Columns
from ray.rllib.utils import metrics as keys

from runsleuth import objectives
from runsleuth.agents.policy import VARIANCE_FLOOR
from runsleuth.agents.spaces import MASK, OBSERVATIONS
from runsleuth.agents.steps import empty_mask
from runsleuth.agents.vector import AdaptedVectorEnv, VectorEnv, looped_vector_env, native_vector_env
from runsleuth.objectives import Moments
from runsleuth.rllib.callbacks import phase_of, send_totals
from runsleuth.rllib.module import ActorCritic
from runsleuth.rllib.nonfinite import KEPT, report_rows
from runsleuth.rllib.runner_base import AdaptedRunner, runner_options
from runsleuth.rllib.tally import ArrayTally, Totals

Array = NDArray[Any]


@dataclass(frozen=True)
class Fragment:
    columns: dict[str, Array]  # the finite rows, flat
    return_moments: Moments | None


@dataclass
class Steps:
    """Lists over time of arrays over envs. Observations, with their masks and flags, run one step longer."""

    observations: list[Array] = field(default_factory=list)
    masks: list[Array] = field(default_factory=list)
    spoiled: list[Array] = field(default_factory=list)
    live: list[Array] = field(default_factory=list)  # false where the step only reset the env
    inputs: list[torch.Tensor] = field(default_factory=list)
    actions: list[torch.Tensor] = field(default_factory=list)
    rewards: list[Array] = field(default_factory=list)
    terminated: list[Array] = field(default_factory=list)
    infos: list[dict[str, Any]] = field(default_factory=list)


class ArrayEnvRunner(AdaptedRunner):
    """Replaces the stock runner's sampling with array operations. No episode callback fires."""

    module: ActorCritic

    def make_envs(self) -> VectorEnv:
        return AdaptedVectorEnv(self.make_unadapted_envs(), runner_options(self.config)["actions"])

    def make_unadapted_envs(self) -> VectorEnv:
        config = self.config
        native = native_vector_env(config.env, config.env_config, config.num_envs_per_env_runner)
        return native or looped_vector_env(config.env, config.env_config, self.env_indices())

    def make_env(self) -> None:
        super().make_env()
        self._discrete = isinstance(self.env.single_action_space, spaces.Discrete)
        self._noise = np.random.default_rng(self.seed_for(stream=0))
        self._tally = ArrayTally(self.num_envs)
        self._observation: Any = None  # the first reset waits, so that a curriculum can set its phase
        self._live = np.ones(self.num_envs, bool)
        self._discounted_returns = np.zeros(self.num_envs)

    @torch.no_grad()
    def sample(self, *, num_timesteps: int | None = None, **kwargs: Any) -> Any:
        """A `Fragment` of `num_timesteps` rows, less those that are not finite."""
        wanted = num_timesteps or self.config.get_rollout_fragment_length(self.worker_index) * self.num_envs
        steps = self.watched(lambda: self._collect(wanted))
        live, rewards = np.array(steps.live), np.array(steps.rewards, np.float64)
        totals = self._tally.add(rewards, live[:-1], ~live[1:], steps.infos, phase_of(self))
        self._report(totals, int(live[:-1].sum()))
        return self._fragment(steps, rewards, live, wanted)

    def sample_share(self, count: int) -> Any:
        return self.sample(num_timesteps=count)

    def _collect(self, wanted: int) -> Steps:
        if self._observation is None:
            self._observation, _ = self.env.reset(seed=self.seed_for(stream=1))
        steps = Steps()
        self._see(steps)
        while wanted > 0:
            wanted -= int(np.count_nonzero(self._live))
            self._observation, rewards, terminated, truncated, info = self.env.step(self._act(steps))
            self._live = ~(terminated | truncated)
            steps.rewards.append(rewards.copy())
            steps.terminated.append(terminated.copy())
            steps.infos.append(info)
            self._see(steps)
        return steps

    def _see(self, steps: Steps) -> None:
        observations = self._observation
        if self.module.masked:
            mask, observations = observations[MASK] != 0, observations[OBSERVATIONS]
            if not (mask.any(axis=1) | ~self._live).all():
                raise empty_mask(self.config.env)
            steps.masks.append(mask)
        # A copy either way: envs may write the next observation into the same array.
        observations = observations.astype(np.uint8 if observations.dtype == np.uint8 else np.float32)
        finite = np.isfinite(observations)
        if finite.all():
            steps.spoiled.append(np.zeros(self.num_envs, bool))
        else:
            steps.spoiled.append(~finite.reshape(self.num_envs, -1).all(axis=1))
            observations[~finite] = 0
        steps.observations.append(observations)
        steps.live.append(self._live)

    def _act(self, steps: Steps) -> Array:
        features = self.module.encode(torch.from_numpy(steps.observations[-1]))
        inputs = self.module.distribution_inputs(features, torch.from_numpy(steps.masks[-1]) if steps.masks else None)
        if self._discrete:
            cumulative = inputs.softmax(dim=1).cumsum(dim=1)
            # A draw in (0, total] never lands on an action of probability 0.
            draws = torch.from_numpy(1 - self._noise.random((self.num_envs, 1), np.float32)) * cumulative[:, -1:]
            actions = (cumulative < draws).sum(dim=1)
        else:
            mean, log_std = inputs.chunk(2, dim=1)
            actions = mean + log_std.exp() * torch.from_numpy(self._noise.standard_normal(mean.shape, np.float32))
        steps.inputs.append(inputs)
        steps.actions.append(actions)
        return actions.numpy()

    def _scale_rewards(self, rewards: Array, live: Array) -> tuple[Array, Moments | None]:
        """Divide by the running deviation of the discounted return."""
        if self.module.return_moments is None:
            return rewards, None
        returns = np.where(np.abs(rewards) <= np.finfo(np.float32).max, rewards, 0.0)  # NaN fails this too
        for step, playing in zip(returns, live, strict=False):
            step[:] = self._discounted_returns = (self._discounted_returns * self.config.gamma + step) * playing
        moments = Moments.of(torch.from_numpy(returns[live[:-1]]))
        variance = self.module.return_moments.including(moments).variance.item()
        return rewards / np.sqrt(variance) if variance > VARIANCE_FLOOR else rewards, moments

    def _fragment(self, steps: Steps, rewards: Array, live: Array, wanted: int) -> Fragment:
        observations, spoiled = np.concatenate(steps.observations), np.array(steps.spoiled)
        values = self.module.value(self.module.encode(torch.from_numpy(observations))).view(live.shape)
        values = values.masked_fill(torch.from_numpy(spoiled), torch.nan)
        scaled, return_moments = self._scale_rewards(rewards, live)
        terminated, ended = torch.from_numpy(np.array(steps.terminated)), torch.from_numpy(~live[1:])
        rewards32 = torch.from_numpy(scaled).float()
        advantages = objectives.generalized_advantages(
            rewards32, values, terminated, ended, self.config.gamma, self.config.lambda_
        )
        targets = (advantages + values[:-1]).flatten().numpy()
        actions = torch.cat(steps.actions)
        log_probabilities = objectives.action_terms(torch.cat(steps.inputs), actions)[0].numpy()

        rows = np.flatnonzero(live[:-1])[:wanted]
        finite = np.isfinite(targets[rows]) & np.isfinite(log_probabilities[rows])
        rows, dropped = rows[finite], rows[~finite]
        by_reward = ~rewards32.isfinite().flatten().numpy()[dropped]
        by_observation = (spoiled[:-1] | spoiled[1:]).ravel()[dropped] & ~by_reward
        nonfinite = {"rewards": int(by_reward.sum()), "observations": int(by_observation.sum())}
        nonfinite["value estimates"] = len(dropped) - sum(nonfinite.values())
        report_rows(self, nonfinite | {KEPT: len(rows)})
        columns = {
            Columns.OBS: observations,
            Columns.ACTIONS: actions.numpy(),
            Columns.ACTION_LOGP: log_probabilities,
            Columns.ADVANTAGES: advantages.flatten().numpy(),
            Columns.VALUE_TARGETS: targets,
            **({MASK: np.concatenate(steps.masks)} if steps.masks else {}),
        }
        return Fragment({name: column[rows] for name, column in columns.items()}, return_moments)

    def _report(self, totals: Totals, steps: int) -> None:
        send_totals(self, totals)
        self.metrics.log_value(keys.NUM_ENV_STEPS_SAMPLED, steps, reduce="sum")
        self.metrics.log_value(keys.NUM_ENV_STEPS_SAMPLED_LIFETIME, steps, reduce="lifetime_sum")
        self.metrics.log_value(keys.NUM_EPISODES, totals.episodes, reduce="sum")
        if totals.episodes:  # under RLlib's own name, for Tune configs that are written against it
            self.metrics.log_value(keys.EPISODE_RETURN_MEAN, totals.returns / totals.episodes, window=1)
