"""Sorts a run's results into the curves that can be compared with each other."""

import fnmatch
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runsleuth.analysis.findings.curves import Curve
from runsleuth.analysis.trial import Trial
from runsleuth.runs.scores import COMPONENTS, EVALUATION, POLICY_RETURNS, Floats

LIMITS = {"stop.env_steps": "env_steps", "stop.iterations": "iteration", "stop.seconds": "seconds"}
TASK_KEYS = ("env.config", "env.wrappers", "env.reward_", "evaluation.env")


@dataclass(frozen=True)
class Stretch:
    """Successive rows of results, read for their training or for their evaluations."""

    rows: pa.Table
    prefix: str = ""  # of its columns

    def column(self, name: str) -> Floats:
        """Return a column, [rows], with NaN where a row lacks it."""
        if name not in self.rows.column_names:
            return np.full(len(self.rows), np.nan)
        return np.asarray(self.rows[name], float)

    def curve(self, name: str) -> Curve:
        """Return the curve of a column."""
        values = self.column(self.prefix + name)
        if name.startswith(COMPONENTS):  # An episode that does not name a component has earned none of it.
            values = np.where(np.isfinite(self.column(f"{self.prefix}episode_return")), np.nan_to_num(values), np.nan)
        known = np.isfinite(values)
        episodes = np.fmax(self.column(f"{self.prefix}episodes"), 1)
        return Curve(self.column("env_steps")[known], values[known], episodes[known])

    @cached_property
    def returns(self) -> Curve:
        """Return the curve of the episodes' return."""
        return self.curve("episode_return")

    @cached_property
    def success(self) -> Curve:
        """Return the curve of the success rate, which is empty if the env reports none."""
        return self.curve("success_rate")

    @cached_property
    def components(self) -> dict[str, Curve]:
        """Return each reward component's curve, `unattributed` among them."""
        start = self.prefix + COMPONENTS
        columns = [name for name in self.rows.column_names if name.startswith(start)]
        names = [name.removeprefix(start) for name in columns if self.rows[name].null_count < len(self.rows)]
        return {name: self.curve(COMPONENTS + name) for name in names}

    @cached_property
    def shares(self) -> list[Curve]:
        """Return the curve of each logged task's share of the steps. Evaluations, and runs without tasks, have none."""
        names = [name for name in self.rows.column_names if name.startswith("curriculum/share/")]
        return [curve for name in names if len(curve := self.curve(name))]


class History:
    """A run since a resume or PBT last changed its task. It must have a row of results.

    Phases may pay differently, so each is a stretch of its own. With `curriculum.tasks` the mix of tasks keeps moving,
    so `current` is the evaluations, and only what no mix explains is read from `paid`, which is always training.
    """

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.config = trial.config
        changes = [
            change.until
            for change in trial.earlier
            if change.env_changed or any(key.startswith(TASK_KEYS) for key in change.values)
        ]
        rows = trial.rows.filter(pc.field("iteration") > max(changes, default=0))
        self.is_warm = len(rows) < len(trial.rows) or bool(self.config.get("init_from"))  # whether it began trained
        self.training = Stretch(rows)
        self.evaluation = Stretch(rows, EVALUATION)

        last = trial.rows.slice(len(trial.rows) - 1).to_pylist()[0]
        self.env_steps: int = last["env_steps"]
        self.phase: str | None = last["phase"]
        shares = [last[column] / self.config[key] for key, column in LIMITS.items() if self.config.get(key)]
        self.is_finished = trial.status == "finished"
        self.is_half_done = self.is_finished or max(shares, default=0) >= 0.5

        names = rows["phase"].to_pylist()
        starts = [index for index in range(1, len(rows)) if names[index] != names[index - 1]]
        self.phases = [self._phase(*bounds) for bounds in zip([0, *starts], [*starts, len(rows)], strict=True)]
        self.promoted_at = int(rows["env_steps"][starts[-1] - 1].as_py()) if starts else 0  # in env steps
        self.paid = self.phases[-1]
        self.current = self.evaluation if self.config.get("curriculum.tasks") else self.paid

    def _phase(self, start: int, end: int) -> Stretch:
        """Return the rows of a phase, less the first ones, in which the episodes of the phase before still end."""
        if start:
            envs = self._count("workers.env_runners") * self._count("workers.envs_per_runner")
            longest = np.nanmax(self.training.column("episode_length")[:start][-3:], initial=0)
            steps = self.training.column("env_steps")
            start = min(int(np.searchsorted(steps, steps[start - 1] + envs * longest)), (start + end) // 2) + 1
        return Stretch(self.training.rows.slice(start, max(end - start, 0)))

    def _count(self, key: str) -> int:
        count = self.config.get(key)
        return max(count, 1) if isinstance(count, int) else 1

    @cached_property
    def policy_returns(self) -> list[str]:
        """Return the column of each policy's return. A run on a single agent's env has none."""
        return fnmatch.filter(self.training.rows.column_names, f"{POLICY_RETURNS}*/episode_return")

    @property
    def agents_may_compete(self) -> bool:
        """Say whether the run has several policies, or one whose agents' returns always add up to the same."""
        returns = self.training.returns.values
        is_constant_sum = bool(self.policy_returns) and np.allclose(returns, returns[:1])
        return len(self.policy_returns) > 1 or is_constant_sum

    @property
    def phase_keys(self) -> list[dict[str, Any]]:
        """Return the experiment's phases, up to and including the current one."""
        phases = self.config.get("curriculum.phases") or []
        names = [phase["name"] for phase in phases]
        return phases[: names.index(self.phase) + 1] if self.phase in names else []

    @property
    def weights(self) -> dict[str, float]:
        """Return the reward weights that now hold in training."""
        prefix = "env.reward_weights."
        weights = {key.removeprefix(prefix): value for key, value in self.config.items() if key.startswith(prefix)}
        for phase in self.phase_keys:
            weights |= phase.get("reward_weights", {})
        return {name: weight for name, weight in weights.items() if weight != 1}

    @property
    def may_pay_otherwise(self) -> bool:
        """Say whether training's reward may be another than the evaluation's."""
        evaluated = {name for name, curve in self.evaluation.components.items() if curve.values.any()}
        trained = {name for name, curve in self.current.components.items() if curve.values.any()}
        return bool(
            self.weights
            or (evaluated and trained - evaluated)
            or self.config.get("evaluation.wrappers") not in (None, self.config.get("env.wrappers"))
            or self.trial.is_rescored
            or any(key.startswith(("env", "curriculum")) for key in self.trial.record.get("values", {}))
        )
