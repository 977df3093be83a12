"""An env runner that steps a vector env and returns arrays, with no object for each step or episode."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils import metrics as keys

from runsleuth import objectives
from runsleuth.agents.envs import empty_mask, make_vector_env
from runsleuth.agents.policy import VARIANCE_FLOOR
from runsleuth.agents.spaces import MASK, OBSERVATIONS, describe, scale_action
from runsleuth.objectives import Moments
from runsleuth.rllib.callbacks import phase_of, send_totals
from runsleuth.rllib.module import ActorCritic
from runsleuth.rllib.nonfinite import KEPT, report_rows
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


def _is_restarted() -> bool:
    if not (ray.is_initialized() and ray.get_runtime_context().get_actor_id()):
        return False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This API is deprecated")  # of a call that Ray itself makes in there
        return bool(ray.get_runtime_context().was_current_actor_reconstructed)


def runner_seed(seed: int | None, worker: int, stream: int) -> int | None:
    """RLlib's `seed + worker` would give env 1 of runner 1 the very episodes of env 0 of runner 2."""
    if worker and _is_restarted():
        return None  # or it would replay its first life
    return None if seed is None else int(np.random.SeedSequence([seed, worker, stream]).generate_state(1)[0] >> 1)


class ArrayEnvRunner(SingleAgentEnvRunner):
    """Keeps the stock runner's module, state and spaces, and replaces its sampling. No episode callback fires."""

    config: Any
    env: Any
    module: ActorCritic

    def make_envs(self) -> Any:
        return make_vector_env(str(self.config.env), self.config.env_config, self.num_envs)

    def make_env(self) -> None:
        self.num_envs = self.config.num_envs_per_env_runner
        self.env = self.make_envs()
        self._action_space = describe(self.env.single_action_space, bounds=True)
        self._discrete = isinstance(self.env.single_action_space, spaces.Discrete)
        self._noise = np.random.default_rng(runner_seed(self.config.seed, self.worker_index or 0, stream=0))
        self._tally = ArrayTally(self.num_envs)
        self._observation: Any = None  # the first reset waits, so that a curriculum can set its phase
        self._live = np.ones(self.num_envs, bool)
        self._discounted_returns = np.zeros(self.num_envs)

    @torch.no_grad()
    def sample(self, *, num_timesteps: int | None = None, **kwargs: Any) -> Any:
        """A `Fragment` of `num_timesteps` rows, less those that are not finite."""
        wanted = num_timesteps or self.config.get_rollout_fragment_length(self.worker_index) * self.num_envs
        steps = self._collect(wanted)
        live, rewards = np.array(steps.live), np.array(steps.rewards, np.float64)
        totals = self._tally.add(rewards, live[:-1], ~live[1:], steps.infos, phase_of(self))
        self._report(totals, int(live[:-1].sum()))
        return self._fragment(steps, rewards, live, wanted)

    def sample_share(self, count: int) -> Any:
        return self.sample(num_timesteps=count)

    def _collect(self, wanted: int) -> Steps:
        if self._observation is None:
            seed = runner_seed(self.config.seed, self.worker_index or 0, stream=1)
            self._observation, _ = self.env.reset(seed=seed)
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
            for_env = actions.numpy() + self._action_space["start"]
        else:
            mean, log_std = inputs.chunk(2, dim=1)
            actions = mean + log_std.exp() * torch.from_numpy(self._noise.standard_normal(mean.shape, np.float32))
            for_env = scale_action(self._action_space, actions.numpy().reshape(-1, *self._action_space["shape"]))
        steps.inputs.append(inputs)
        steps.actions.append(actions)
        return np.asarray(for_env)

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
