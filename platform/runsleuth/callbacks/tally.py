"""Turns an env's steps into the totals of its finished episodes."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from runsleuth.callbacks.totals import LENGTH, NO_LABEL, RETURN, SUCCESS, EpisodeTotals
from runsleuth.envs.resolver import COMPONENTS_KEY, METRICS_KEY, SUCCESS_KEY
from runsleuth.envs.steps import metric_column, read_metrics
from runsleuth.envs.tasks import TASK_KEY

Array = Any  # a numpy array or a tensor
Info = Mapping[str, Any]


class ArrayTally:
    """Counts whole fragments of a vector env, in either autoreset mode.

    An episode may span fragments, so the sums of each env's unfinished episode are carried over. On the CPU it computes
    in numpy, whose calls cost less than torch's. On any other device all shapes are static, and the host waits once
    for each fragment.
    """

    def __init__(self, envs: int, device: torch.device | str = "cpu") -> None:
        self._on_host = torch.device(device).type == "cpu"
        self._xp: Any = np if self._on_host else torch
        self._placement = {} if self._on_host else {"device": device}
        self._envs = self._xp.arange(envs, **self._placement)
        self._component_names: list[str] = []
        self._unfinished = self._full((2, envs), 0.0)  # the length, the return, and then each component
        self._began_in = self._full((envs,), NO_LABEL)  # the phase of each env's unfinished episode
        self._last_label: int | None = None  # the highest so far

    def add(self, rewards: Array, live: Array, ended: Array, infos: Sequence[Info], phase: int) -> EpisodeTotals:
        """Take a fragment, and return the totals of the episodes that ended in it.

        Args:
            rewards: [steps, envs].
            live: [steps, envs], false on the steps that only reset an env.
            ended: [steps, envs], true on each episode's last step.
            infos: one for each step. Its components, metrics and success are [envs].
            phase: the label of the episodes whose reset is in this fragment, or just before the first fragment.
                An episode whose last info names a task, which must be a lower number, has that label instead.
        """
        xp, envs = self._xp, len(self._envs)
        rewards, live, ended = map(self._read, (rewards, live, ended))
        ends_so_far = ended.cumsum(0)
        episodes = ((ends_so_far - 1 * ended) * envs + self._envs).ravel()  # Those under way are 0 to envs - 1.
        most_ends = int(ends_so_far[-1].max()) if self._on_host else len(ended)
        sums = self._sum_by(episodes, self._quantities(rewards, live, infos), size=(most_ends + 1) * envs)
        sums[:, :envs] += self._unfinished
        self._unfinished = sums[:, ends_so_far[-1] * envs + self._envs]

        is_under_way = live[0] & (self._last_label is not None)
        began_in = xp.where(is_under_way, self._began_in, phase)
        self._began_in = xp.where(ends_so_far[-1] > 0, phase, began_in)
        self._last_label = phase if self._last_label is None else max(phase, self._last_label)
        if not most_ends:
            return EpisodeTotals()

        # The host picks out the episodes' last steps. A device keeps every step, and gives the others no weight.
        last = np.flatnonzero(ended) if self._on_host else slice(None)
        episodes = episodes[last]
        names = [LENGTH, RETURN, *(f"{COMPONENTS_KEY}/{name}" for name in self._component_names)]
        values = dict(zip(names, sums[:, episodes], strict=True))
        values |= {name: outcome.ravel()[last] for name, outcome in self._outcomes(infos).items()}
        labels = xp.where(episodes < envs, began_in[episodes % envs], phase)
        if any(TASK_KEY in info for info in infos):
            tasks = self._stacked(infos, TASK_KEY).ravel()[last]
            labels = xp.where(xp.isfinite(tasks), tasks, labels)
        return self._totals(values, labels, counted=ended.ravel()[last], width=self._last_label + 2)

    def _totals(self, values: Mapping[str, Array], labels: Array, counted: Array, width: int) -> EpisodeTotals:
        """Sum each metric's finite values by label, and bring the sums to the host. The arrays are all [rows]."""
        xp = self._xp
        table = xp.stack(list(values.values()))
        given = xp.isfinite(table) & counted
        table = xp.where(given, table, 0.0)
        columns = xp.asarray(labels - NO_LABEL, dtype=xp.int64)
        sums = self._sum_by(columns, xp.concatenate([given, table, table**2]), width)
        on_host = sums if self._on_host else sums.numpy(force=True)
        return EpisodeTotals({name: on_host[row :: len(values)] for row, name in enumerate(values)})

    def _quantities(self, rewards: Array, live: Array, infos: Sequence[Info]) -> Array:
        """Return what each step adds to the length, the return and each component: [quantities, steps * envs]."""
        xp = self._xp
        reported = [info.get(COMPONENTS_KEY, {}) for info in infos]
        for name in _names(reported):
            if name not in self._component_names:
                self._component_names.append(name)
                self._unfinished = xp.concatenate([self._unfinished, self._full((1, len(self._envs)), 0.0)])
        quantities = self._full((len(self._unfinished), *rewards.shape), 0.0)
        quantities[0] = live
        quantities[1] = rewards
        for rows, name in zip(quantities[2:], self._component_names, strict=True):
            self._fill(rows, reported, name)  # Gymnasium leaves zeros where an env gave no value.
        quantities[1:][~(xp.isfinite(quantities[1:]) & (live & xp.isfinite(rewards)))] = 0.0
        return quantities.reshape(len(quantities), -1)

    def _outcomes(self, infos: Sequence[Info]) -> dict[str, Array]:
        """Return the success and the metrics, each [steps, envs], with NaN where an env gave none."""
        outcomes = {}
        if any(SUCCESS_KEY in info for info in infos):
            successes = self._stacked(infos, SUCCESS_KEY)
            outcomes[SUCCESS] = self._xp.where(abs(successes) > 0, 1.0, successes)
        reported = [info.get(METRICS_KEY, {}) for info in infos]
        reported = [metrics if isinstance(metrics, dict | Mapping) else read_metrics(metrics) for metrics in reported]
        for name in _names(reported):
            try:
                values = self._stacked(reported, name)
                outcomes[metric_column(name)] = self._masked(values, infos, METRICS_KEY)
            except (RuntimeError, TypeError, ValueError):
                warnings.warn(f'info["{METRICS_KEY}"]["{name}"] is not one number, so it is not logged', stacklevel=1)
        return outcomes

    def _stacked(self, steps: Sequence[Info], key: str) -> Array:
        """Return an entry of each step as [steps, envs], with NaN where an env gave none."""
        return self._masked(self._fill(self._full((len(steps), len(self._envs)), math.nan), steps, key), steps, key)

    def _masked(self, values: Array, steps: Sequence[Info], key: str) -> Array:
        """Put NaN into `values`, [steps, envs], where the mask that Gymnasium names `_key` is false."""
        if not any(f"_{key}" in step for step in steps):
            return values
        return self._xp.where(self._fill(self._full(values.shape, 1.0), steps, f"_{key}") > 0, values, math.nan)

    def _fill(self, rows: Array, steps: Sequence[Info], key: str) -> Array:
        """Copy an entry into `rows`, [steps, envs], from each step that has it. Return `rows`."""
        for row, step in enumerate(steps):
            if key in step:
                rows[row] = self._read(step[key])
        return rows

    def _read(self, values: Array) -> Array:
        if type(values) is np.ndarray or not isinstance(values, torch.Tensor):  # The first test is much the quicker.
            return values
        return values.numpy(force=True) if self._on_host else values.detach()

    def _full(self, shape: tuple[int, ...], value: float) -> Array:
        return self._xp.full(shape, value, dtype=self._xp.float64, **self._placement)

    def _sum_by(self, groups: Array, rows: Array, size: int) -> Array:
        """Sum each of `rows`, [rows, n], within the `groups`, [n], which are below `size`. Return [rows, size]."""
        if self._on_host:
            return np.array([np.bincount(groups, row, size) for row in rows])
        return self._full((len(rows), size), 0.0).scatter_add_(1, groups.expand_as(rows), rows)


def _names(steps: Sequence[Info]) -> list[str]:
    """Return the keys of a dict in a vector env's infos, without the mask `_key` that Gymnasium pairs with each."""
    keys = dict.fromkeys(key for step in steps for key in step)
    masks = {f"_{key}" for key in keys}
    return [key for key in keys if key not in masks]


class EpisodeTally:
    """Counts one step at a time. The callbacks feed it on RLlib's stock runner."""

    def __init__(self) -> None:
        self._unfinished: dict[int, tuple[int, dict[str, float]]] = {}  # by env: the episode's phase, and its sums
        self._finished: list[tuple[int, dict[str, float]]] = []

    def begin(self, env: int, phase: int) -> None:
        """Start a new episode in the env with this index."""
        self._unfinished[env] = (phase, defaultdict(float, {RETURN: 0.0}))

    def step(self, env: int, reward: float, info: Info, ended: bool) -> None:
        """Add a step to the env's episode."""
        phase, values = self._unfinished[env]
        values[LENGTH] += 1
        reward_is_finite = math.isfinite(reward)
        values[RETURN] += float(reward) if reward_is_finite else 0.0
        for name, value in info.get(COMPONENTS_KEY, {}).items():
            values[f"{COMPONENTS_KEY}/{name}"] += float(value) if math.isfinite(value) and reward_is_finite else 0.0
        if ended:
            if SUCCESS_KEY in info:
                values[SUCCESS] = float(bool(info[SUCCESS_KEY]))
            values |= {f"{METRICS_KEY}/{name}": value for name, value in read_metrics(info.get(METRICS_KEY)).items()}
            self._finished.append((info.get(TASK_KEY, phase), values))

    def take(self) -> EpisodeTotals:
        """Return the totals of the episodes that have ended since the last call."""
        width = max((label for label, _ in self._finished), default=NO_LABEL) + 2
        sums: dict[str, Array] = defaultdict(lambda: np.zeros((3, width)))
        for label, values in self._finished:
            for name, value in values.items():
                sums[name][:, label - NO_LABEL] += (1.0, value, value * value)
        self._finished = []
        return EpisodeTotals(dict(sums))
