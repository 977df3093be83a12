"""REINFORCE's env runner, which plays whole episodes and retries a problem until it is solved.

A problem is a seed for the env's reset, and an attempt is one episode from that seed. In a round, each env makes one
attempt.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from ray.rllib.core.columns import Columns

from runsleuth.agents.evaluation import MAX_EPISODE_STEPS
from runsleuth.algorithms.reinforce.loss import search_reward
from runsleuth.callbacks.state import runner_state
from runsleuth.callbacks.tally import ArrayTally
from runsleuth.callbacks.totals import EpisodeTotals, pool
from runsleuth.envs.resolver import SUCCESS_KEY
from runsleuth.envs.runner_wrappers import IdleUntilSeeded
from runsleuth.envs.spaces import MASK
from runsleuth.envs.vector import VectorEnv
from runsleuth.envs.vector_contract import FINAL_OBSERVATIONS, CheckedVectorEnv
from runsleuth.errors import WorkError
from runsleuth.runners import nonfinite
from runsleuth.runners.advantages import discounted_returns
from runsleuth.runners.array_runner import Array, ArrayEnvRunner, ArrayRunnerConfig, Rollout
from runsleuth.runners.transport import Table, TableRefs, concatenated

RETURNS = "returns"  # the column of discounted returns
SEED_LIMIT = 2**31  # Envs hand their seed on to np.random.seed and to simulators that take a C int.


class AttemptRunnerConfig(ArrayRunnerConfig, Protocol):
    """The settings that the attempt runner reads, in addition to `ArrayRunnerConfig`."""

    restart_count: int
    terminal_reward: bool


@dataclass(frozen=True)
class Attempts:
    """One runner's samples for one REINFORCE update."""

    columns: Table | TableRefs  # the finite rows
    counts: Counter[str]  # of `problems`, those `solved`, `attempts`, their `steps` and their `distinct` actions


class _Problem(NamedTuple):
    seed: int
    attempts_left: int


class _Round(NamedTuple):
    solved: Array  # [envs]
    columns: dict[str, Array]
    counts: dict[str, int]
    totals: EpisodeTotals


class AttemptRunner(ArrayEnvRunner):
    """Gives each problem up to `restart_count` attempts, and returns the steps of them all with their returns."""

    config: AttemptRunnerConfig

    @classmethod
    def reason_to_refuse_native(cls, metadata: Mapping[str, Any]) -> str | None:
        """Refuse a native vector env that cannot be given a seed for each problem."""
        return None if metadata.get("seeds_each_env") else "the env's vector form takes no seed for each of its envs"

    def make_unadapted_envs(self) -> VectorEnv:
        """Return a vector env whose `reset` takes a seed for each env."""
        return self.native_envs() or self.single_envs(wrap=IdleUntilSeeded)

    def sample_share(self, count: int) -> Attempts:
        """Attempt `count` problems. A retry resets the env with its problem's seed again."""
        rounds, counts = self.watched(lambda: self.attempt(count))
        return Attempts(self.for_learners(concatenated(rounds)), counts)

    @torch.no_grad()
    def attempt(self, count: int) -> tuple[list[Table], Counter[str]]:
        """Return the finite rows of each round of attempts, and the counts that `Attempts` describes."""
        seeds = self._rng.integers(SEED_LIMIT, size=count).tolist()
        waiting = [_Problem(seed, attempts_left=self.config.restart_count) for seed in seeds]
        rounds = []
        counts = Counter(problems=count)
        totals = []
        while waiting:
            problems = waiting[: self.num_envs]
            waiting = waiting[self.num_envs :]
            played = self._round([problem.seed for problem in problems])
            rounds.append(played.columns)
            counts.update(played.counts)
            totals.append(played.totals)
            for problem, solved in zip(problems, played.solved, strict=False):  # Some envs may have had no problem.
                if not solved and problem.attempts_left > 1:
                    waiting.append(_Problem(problem.seed, attempts_left=problem.attempts_left - 1))
        self.report(pool(totals), env_steps=counts["steps"])
        return rounds, counts

    def _round(self, seeds: list[int]) -> _Round:
        """Make one attempt at each of the problems."""
        rollout, solved = self._play(seeds)
        live = np.array(rollout.live[:-1])
        ended = live & ~np.array(rollout.live[1:])
        rewards = np.array(rollout.rewards)
        actions = np.array(rollout.actions)
        phase = runner_state(self).phase_index
        totals = ArrayTally(self.num_envs).add(rewards, live=live, ended=ended, infos=rollout.infos, phase=phase)

        lengths = live.sum(axis=0)
        distinct = np.array([_count_distinct(actions[:length, env]) for env, length in enumerate(lengths)])
        counts = {
            "solved": int(solved.sum()),
            "attempts": len(seeds),
            "steps": int(lengths.sum()),
            "distinct": int(distinct.sum()),
        }

        if self.config.terminal_reward:
            outcomes = search_reward(
                solved=torch.from_numpy(solved),
                length=torch.from_numpy(lengths),
                distinct_actions=torch.from_numpy(distinct),
            )
            training_rewards = torch.where(torch.from_numpy(ended), outcomes, 0)
        else:
            training_rewards = torch.from_numpy(rewards)
        returns = discounted_returns(training_rewards, self.config.gamma).float().numpy()

        columns = {Columns.OBS: np.array(rollout.observations[:-1]), Columns.ACTIONS: actions, RETURNS: returns}
        if rollout.masks:
            columns[MASK] = np.array(rollout.masks[:-1])
        kept = self._finite_rows(live, returns, nonfinite_observations=np.array(rollout.nonfinite[:-1]))
        kept_columns = {name: column[kept] for name, column in columns.items()}
        return _Round(solved=solved, columns=kept_columns, counts=counts, totals=totals)

    def _play(self, seeds: list[int]) -> tuple[Rollout, Array]:
        """Play one episode from each seed. Return the rollout, and which envs solved their problem, [envs]."""
        seed: Any = [*seeds, *[None] * (self.num_envs - len(seeds))]
        if isinstance(self.env.unwrapped, CheckedVectorEnv):
            seed = seeds[0]  # It takes one seed for all its copies, so `restart_count` is 1.
        self._observation, _ = self.env.reset(seed=seed)
        self._live = np.arange(self.num_envs) < len(seeds)
        solved = np.zeros(self.num_envs, bool)
        rollout = Rollout()
        self._record_observation(rollout)
        while self._live.any():
            if len(rollout.rewards) == MAX_EPISODE_STEPS:
                raise WorkError(
                    f'reinforce needs whole episodes, and "{self.config.env}" ran {MAX_EPISODE_STEPS:,} steps'
                )
            self._observation, rewards, terminated, truncated, info = self.env.step(self._act(rollout))
            ended = self._live & (terminated | truncated)
            solved |= ended & np.asarray(info.get(SUCCESS_KEY, False), bool)
            rollout.rewards.append(np.where(self._live, rewards, 0.0))
            info.pop(FINAL_OBSERVATIONS, None)
            rollout.infos.append(info)
            self._live = self._live & ~ended
            self._record_observation(rollout)
        return rollout, solved

    def _finite_rows(self, live: Array, returns: Array, nonfinite_observations: Array) -> Array:
        """Return which rows can be trained on, and report the others. All the arrays are [steps, envs]."""
        lost_to_reward = live & ~np.isfinite(returns)
        lost_to_observation = live & nonfinite_observations & ~lost_to_reward
        kept: Array = live & ~lost_to_reward & ~lost_to_observation
        counts = {
            nonfinite.KEPT: int(kept.sum()),
            nonfinite.REWARDS: int(lost_to_reward.sum()),
            nonfinite.OBSERVATIONS: int(lost_to_observation.sum()),
        }
        nonfinite.report_rows(self.metrics, counts)
        return kept


def _count_distinct(actions: Array) -> int:
    """Count the different actions among one episode's, [steps, ...]."""
    return len({action.tobytes() for action in actions})
