"""What `train` prints while it runs. Plain lines, which read as well in a job's log as in a terminal."""

import math
import os
from pathlib import Path
from typing import Any

from runsleuth.cli.output import console
from runsleuth.experiment.preflight import EnvFacts
from runsleuth.experiment.schema import Experiment

SECONDS_BETWEEN_REPORTS = 20


def shown_path(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def _components(row: dict[str, Any], prefix: str, digits: int) -> str:
    values = {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}
    if list(values) == ["unattributed"]:
        return ""  # the env has no components
    return "  ".join(f"{name} {value:+.{digits}f}" for name, value in values.items() if round(value, digits))


class TrainingReport:
    def __init__(self) -> None:
        self._console = console()
        self._reported_at = -math.inf
        self._phase: str | None = None
        self._evaluation = ""

    def started(self, experiment: Experiment, facts: EnvFacts, folder: Path) -> None:
        workers, say = experiment.workers, self._console.print
        say(f"{experiment.name}: {experiment.algorithm} on {experiment.env.id}, seed {experiment.seed}", style="bold")
        say("workers: " + ", ".join(f"{name} {value}" for name, value in workers.model_dump().items()))
        say(f"run folder: {shown_path(folder)}")
        if facts.stock_reason:
            say(f"This env has {facts.stock_reason}, so it is sampled by RLlib's stock runner, which is slower.")
        if experiment.training.overlap_sampling and not workers.env_runners:
            say("With no remote runner, sampling cannot overlap with learning.")
        if any(experiment.runtime_env.values()) and not (workers.env_runners or workers.learners):
            say("runtime_env applies to remote workers, and this run has none.")

    def iterated(self, row: dict[str, Any], share_done: float) -> None:
        say = self._console.print
        if "eval/episode_return" in row:
            self._evaluation = f"  evaluation {row['eval/episode_return']:.3f}"
        if row.get("phase") != self._phase:
            self._phase, self._reported_at = row.get("phase"), -math.inf
            say(f'Phase "{self._phase}"', style="bold")
        if share_done < 1 and row["seconds"] < self._reported_at + SECONDS_BETWEEN_REPORTS:
            return
        self._reported_at = row["seconds"]
        minutes, seconds = divmod(int(row["seconds"]), 60)
        returned = f"return {row['episode_return']:.3f}" if row["episodes"] else "no episode ended"
        say(
            f"{share_done:4.0%}  {minutes}:{seconds:02}  {row['env_steps']:,} steps  {returned}{self._evaluation}"
            f"  adjoints clipped {row.get('action_adjoint_clipped_fraction', 0):.1%}"
        )
        if components := _components(row, "reward_components/", 2):
            say(f"      an episode: {components}", style="dim")
        if best := _components(row, "best_worker/reward_per_step/", 3):
            say(f"      a step, best worker ({row['best_worker/index']}): {best}", style="dim")
        if lost := row.get("nonfinite_sample_fraction"):
            say(f"      {lost:.2%} of the batch was not finite, and was left out")
