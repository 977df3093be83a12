"""The env runner of SAC and DQN. It explores, and returns its steps in the form that the replay buffer takes."""

import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from runsleuth.algorithms.replay.buffer import Experience, FinalObservations
from runsleuth.algorithms.replay.module import ReplayModule
from runsleuth.envs.spaces import MASK
from runsleuth.runners import nonfinite
from runsleuth.runners.acting import ActionSample, ObservationBatch
from runsleuth.runners.array_runner import Array, ArrayEnvRunner, Rollout
from runsleuth.runners.numpy_actor import NumpyDense
from runsleuth.runners.transport import Table

NOTHING = np.empty(0)  # a placeholder for the network's outputs, which off-policy updates do not use


class ReplayRunner(ArrayEnvRunner):
    """Samples one round of steps, and records which earlier round they continue."""

    module: ReplayModule
    _random_share = 0.0

    def make_env(self) -> None:
        """Open new envs, whose steps follow no earlier ones."""
        super().make_env()
        self._latest_name: str | None = None

    def sample(self, **kwargs: Any) -> Any:
        """Raise TypeError. The algorithm sets the exploration rate, so it must call `sample_share`."""
        raise TypeError("this runner samples through `sample_share`")

    @torch.no_grad()
    def sample_share(self, count: int, random_share: float = 0.0) -> Experience:
        """Take at least `count` steps. Each action is uniformly random with the probability `random_share`."""
        self._random_share = random_share
        follows, rollout = self.watched(partial(self._collect_after, count))
        live, rewards = self._report_rollout(rollout)
        actions = np.array(rollout.actions)
        usable = self._usable(rollout, live[:-1], rewards, actions)

        self._latest_name = uuid.uuid4().hex
        return Experience(
            observations=self._packed(rollout.observations, rollout.masks),
            actions=actions if self.module.is_gaussian else actions.astype(np.int32),
            rewards=np.where(usable, rewards, 0).astype(np.float32),
            terminated=np.array(rollout.terminated),
            usable=usable,
            final=self._final_observations(rollout, usable),
            worker=self.worker_index or 0,
            name=self._latest_name,
            follows=follows,
        )

    def _packed(self, observations: Sequence[Array], masks: Sequence[Array]) -> Table:
        """Return the buffer's columns, [steps, envs, ...], from one array of [envs, ...] for each step."""
        columns = self.module.packing.packed(np.array(observations))
        if masks:
            legal = np.array(masks)
            # An episode's last observation may have no legal action, and needs a value if the episode was truncated.
            columns[MASK] = legal | ~legal.any(axis=2, keepdims=True)
        return columns

    def _final_observations(self, rollout: Rollout, usable: Array) -> FinalObservations | None:
        """Return the last observations that a same-step env has given apart, for the `usable` steps, [steps, envs]."""
        if not rollout.truncations:
            return None
        truncated = np.zeros_like(usable)
        for cut in rollout.truncations:
            truncated[cut.step, cut.envs] = True
        observations, masks, _ = zip(*(cut.final for cut in rollout.truncations), strict=True)
        columns = self._packed([np.concatenate(observations)], [np.concatenate(masks)] if rollout.masks else [])
        kept = usable[truncated]
        return FinalObservations(truncated & usable, {name: rows[kept] for name, [rows] in columns.items()})

    def _collect_after(self, count: int) -> tuple[str | None, Rollout]:
        """Step the envs. Also return the name of the experience that the steps continue: None after a failed round."""
        follows = self._latest_name
        self._latest_name = None
        self._noise = self.module.exploration_noise(count, self._random_share, self._rng)
        is_dense = self.module.encoder is None and not self.module.split.critic
        self._numpy_policy = NumpyDense(self.module.policy, self.num_envs) if is_dense else None
        return follows, self._collect(count)

    def _sample_actions(self, rollout: Rollout, batch: ObservationBatch, group: slice) -> ActionSample:
        """Return exploratory actions for a group of the envs, whose observations are `batch`."""
        envs = len(batch.observations)
        if len(self._noise) < envs:  # A step that only resets its env takes noise too.
            more = self.module.exploration_noise(envs - len(self._noise), self._random_share, self._rng)
            self._noise = np.concatenate([self._noise, more])
        noise, self._noise = self._noise[:envs], self._noise[envs:]
        if self._numpy_policy:
            outputs = self._numpy_policy(batch.observations.reshape(envs, -1), group)
        else:
            features = self.module.encode(torch.from_numpy(batch.observations))
            outputs = self.module.policy(self.module.for_policy(features)).numpy()
        actions = self.module.explore(outputs, batch.mask, noise)
        return ActionSample(actions, inputs=NOTHING, value_features=NOTHING, next_state=None)

    def _usable(self, rollout: Rollout, live: Array, rewards: Array, actions: Array) -> Array:
        """Return which steps are live and finite, as [steps, envs], and report those that are not finite.

        `live` and `rewards` are [steps, envs], and `actions` is [steps, envs, ...].
        """
        rewards = np.where(np.abs(rewards) <= nonfinite.LARGEST_REWARD, rewards, np.nan)
        finite_actions = np.isfinite(actions).reshape(*live.shape, -1).all(axis=2)
        spoilt = rollout.touches_nonfinite()
        finite: Array = np.isfinite(rewards) & finite_actions & ~spoilt
        nonfinite.report_fates(self.metrics, *map(torch.from_numpy, (live, finite, rewards, spoilt)))
        return live & finite
