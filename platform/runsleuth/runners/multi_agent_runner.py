"""The array runner for a PettingZoo env. Each agent of each copy is one row of its policy's rollout.

An agent's row is live only while the agent acts, just as a single env's is not on the step that resets it.
"""

from typing import Any

import numpy as np
import torch

from runsleuth.envs.copies import ACTS, OUTCOMES, REWARD, TERMINATED
from runsleuth.envs.spaces import MASK, OBSERVATIONS
from runsleuth.envs.vector import AdaptedVectorEnv, VectorEnv
from runsleuth.models.base import PolicyModule
from runsleuth.runners.array_runner import Array, ArrayEnvRunner, Fragment, Rollout, RolloutRecorder
from runsleuth.runners.base import TRAINING_ENV_STREAM


class PolicyRows(RolloutRecorder):
    """Records one policy's rollout. Its rows are [envs * agents]."""

    def __init__(self, runner: ArrayEnvRunner, module: PolicyModule, agents: list[Any], rng: np.random.Generator):
        self.config, self.metrics, self.module = runner.config, runner.metrics, module
        self.num_envs = runner.num_envs * len(agents)
        self._agents = agents
        self._begin(rng)

    def begin_rollout(self) -> None:
        """Begin a rollout at the latest observation."""
        self._rollout = Rollout()
        self._record_observation(self._rollout)

    def act(self) -> dict[Any, Array]:
        """Return each agent's actions, [envs, ...]."""
        actions = self._act(self._rollout)
        return dict(
            zip(self._agents, actions.reshape(-1, len(self._agents), *actions.shape[1:]).swapaxes(0, 1), strict=True)
        )

    def observe(self, given: dict[str, Array], goes_on: Array) -> Array:
        """Take this policy's part of the observations, each [envs, agents, ...]. Return its outcomes, [3, rows]."""
        rows = {key: values.reshape(self.num_envs, *values.shape[2:]) for key, values in given.items()}
        self._observation = rows if MASK in rows else rows[OBSERVATIONS]
        self._live = (rows[OUTCOMES][:, ACTS] > 0) & goes_on.repeat(len(self._agents))
        return rows[OUTCOMES].T

    def record_step(self, given: dict[str, Array], goes_on: Array) -> None:
        """Append a step. `goes_on`, [envs], is false where it has ended the env's episode."""
        was_live = self._live
        outcomes = self.observe(given, goes_on)
        self._rollout.rewards.append(outcomes[REWARD])
        self._rollout.terminated.append(outcomes[TERMINATED] > 0)
        self._rollout.ended.append(was_live & ~self._live)
        self._record_observation(self._rollout)

    def fragment(self) -> Fragment:
        """Return all the live rows, minus any that are not finite."""
        live = np.array(self._rollout.live)
        return self._fragment(self._rollout, np.array(self._rollout.rewards), live, wanted=live.size)


class MultiAgentRunner(ArrayEnvRunner):
    """Counts steps and episodes of the whole env, and samples a fragment for each policy."""

    def make_envs(self) -> VectorEnv:
        """Return a vector of `AgentRows`, which takes the networks' actions in the order of the agents' names."""
        return AdaptedVectorEnv(self.single_envs())

    @torch.no_grad()
    def sample(self, *, num_timesteps: int | None = None, **kwargs: Any) -> Any:
        """Take at least `num_timesteps` steps. Return the `Fragment`, or with several policies a list of them."""
        wanted = num_timesteps or self.config.get_rollout_fragment_length(self.worker_index or 0) * self.num_envs
        self._report_rollout(self.watched(lambda: self._collect(wanted)))
        fragments = [rows.fragment() for rows in self._policies.values()]
        return fragments if len(fragments) > 1 else fragments[0]

    def sample_share(self, count: int) -> object:
        """Return this runner's share of a batch. That of several policies goes through the driver."""
        return self.sample(num_timesteps=count) if hasattr(self.module, "policies") else super().sample_share(count)

    def _reset(self) -> None:
        self._observation, _ = self.env.reset(seed=self.seed_for(TRAINING_ENV_STREAM))
        groups, *_ = self.env.unwrapped.call("groups")
        modules = zip(groups.items(), getattr(self.module, "policies", [self.module]), strict=True)
        self._policies = {name: PolicyRows(self, module, agents, self._rng) for (name, agents), module in modules}
        for name, rows in self._policies.items():
            rows.observe(self._observation[name], self._live)

    def _collect(self, wanted: int) -> Rollout:
        """Step all the envs until `wanted` steps have been taken. Return the whole envs' rollout, for the tally."""
        if self._observation is None:
            self._reset()
        rollout = Rollout(live=[self._live])
        for rows in self._policies.values():
            rows.begin_rollout()
        while wanted > 0:
            wanted -= int(np.count_nonzero(self._live))
            actions = {agent: action for rows in self._policies.values() for agent, action in rows.act().items()}
            observations, rewards, terminated, truncated, info = self.env.step([*map(actions.get, sorted(actions))])
            self._live = ~(terminated | truncated)
            for name, rows in self._policies.items():
                rows.record_step(observations[name], self._live)
            rollout.live.append(self._live)
            rollout.ended.append(~self._live)
            rollout.rewards.append(rewards)
            rollout.infos.append(info)
        return rollout
