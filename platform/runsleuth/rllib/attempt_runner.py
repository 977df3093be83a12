"""An env runner that plays whole episodes, and tries a problem again until it is solved."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import torch
from ray.rllib.core.columns import Columns

from runsleuth import objectives
from runsleuth.agents.envs import SUCCESS_KEY, Env
from runsleuth.agents.evaluation import MAX_EPISODE_STEPS
from runsleuth.agents.spaces import MASK
from runsleuth.agents.vector import VectorEnv, looped_vector_env, native_vector_env
from runsleuth.errors import WorkError
from runsleuth.rllib.array_runner import Array, ArrayEnvRunner, Steps
from runsleuth.rllib.callbacks import phase_of
from runsleuth.rllib.nonfinite import KEPT, report_rows
from runsleuth.rllib.tally import ArrayTally, Totals, pool

RETURNS = "returns"
SEEDS = 2**31  # Envs hand their seed on to np.random.seed and to simulators that take a C int.


@dataclass(frozen=True)
class Attempts:
    columns: list[dict[str, Array]]  # the finite rows, for each round of attempts
    counts: Counter[str]  # of problems, those solved, attempts, their steps and their distinct actions


class _PlaysWhenSeeded(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Rests from the end of an episode until it is given its next problem's seed, whatever a vector env asks of it."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._playing, self._last = False, self.observation_space.sample()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._playing, info = seed is not None, dict[str, Any]()
        if self._playing:
            self._last, info = self.env.reset(seed=seed, options=options)
        return self._last, info

    def step(self, action: Any) -> Any:
        if not self._playing:
            return self._last, 0.0, False, False, {}
        self._last, *outcome = self.env.step(action)
        self._playing = not (outcome[1] or outcome[2])
        return self._last, *outcome


class AttemptRunner(ArrayEnvRunner):
    def make_unadapted_envs(self) -> VectorEnv:
        config = self.config
        native = native_vector_env(config.env, config.env_config, config.num_envs_per_env_runner)
        if native and native.metadata.get("seeds_each_env"):
            return native
        if native:
            native.close()
        return looped_vector_env(config.env, config.env_config, self.env_indices(), _PlaysWhenSeeded)

    def sample_share(self, count: int) -> Attempts:
        """Attempt `count` problems. A retry resets with its problem's seed again."""
        return self.watched(lambda: self._attempt(count))

    @torch.no_grad()
    def _attempt(self, count: int) -> Attempts:
        waiting = [(seed, self.config.restart_count) for seed in self._noise.integers(SEEDS, size=count).tolist()]
        attempts, totals = Attempts([], Counter(problems=count)), []
        while waiting:
            now, waiting = waiting[: self.num_envs], waiting[self.num_envs :]
            solved, own = self._round([seed for seed, _ in now], attempts)
            waiting += [
                (seed, left - 1) for (seed, left), won in zip(now, solved, strict=False) if left > 1 and not won
            ]
            totals.append(own)
        self._report(pool(totals), attempts.counts["steps"])
        return attempts

    def _play(self, seeds: list[int]) -> tuple[Steps, Array]:
        self._observation, _ = self.env.reset(seed=[*seeds, *[None] * (self.num_envs - len(seeds))])
        self._live, solved, steps = np.arange(self.num_envs) < len(seeds), np.zeros(self.num_envs, bool), Steps()
        self._see(steps)
        while self._live.any():
            if len(steps.rewards) == MAX_EPISODE_STEPS:
                raise WorkError(
                    f'reinforce needs whole episodes, and "{self.config.env}" ran {MAX_EPISODE_STEPS:,} steps'
                )
            self._observation, rewards, terminated, truncated, info = self.env.step(self._act(steps))
            ended = self._live & (terminated | truncated)
            solved |= ended & np.asarray(info.get(SUCCESS_KEY, False), bool)
            steps.rewards.append(np.where(self._live, rewards, 0.0))
            steps.infos.append(info)
            self._live = self._live & ~ended
            self._see(steps)
        return steps, solved

    def _round(self, seeds: list[int], attempts: Attempts) -> tuple[Array, Totals]:
        """One attempt at each of the problems, side by side."""
        steps, solved = self._play(seeds)
        flags, rewards, actions = np.array(steps.live), np.array(steps.rewards), torch.stack(steps.actions).numpy()
        live, ended = flags[:-1], flags[:-1] & ~flags[1:]
        totals = ArrayTally(self.num_envs).add(rewards, live, ended, steps.infos, phase_of(self))
        lengths = live.sum(axis=0)
        distinct = np.array(
            [len({action.tobytes() for action in actions[:own, env]}) for env, own in enumerate(lengths)]
        )
        attempts.counts.update(
            solved=int(solved.sum()), attempts=len(seeds), steps=int(lengths.sum()), distinct=int(distinct.sum())
        )

        paid = torch.from_numpy(rewards)
        if self.config.terminal_reward:
            outcomes = objectives.search_reward(*map(torch.from_numpy, (solved, lengths, distinct)))
            paid = torch.where(torch.from_numpy(ended), outcomes, 0)
        returns = objectives.discounted_returns(paid, self.config.gamma).float().numpy()
        by_reward, by_observation = live & ~np.isfinite(returns), live & np.array(steps.spoiled[:-1])
        kept = live & ~by_reward & ~by_observation
        fates = {KEPT: kept, "rewards": by_reward, "observations": by_observation & ~by_reward}
        report_rows(self, {fate: int(rows.sum()) for fate, rows in fates.items()})
        columns = {Columns.OBS: np.array(steps.observations[:-1]), Columns.ACTIONS: actions, RETURNS: returns}
        columns |= {MASK: np.array(steps.masks[:-1])} if steps.masks else {}
        attempts.columns.append({name: column[kept] for name, column in columns.items()})
        return solved, totals
