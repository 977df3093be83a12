"""What `train` and `sweep` print while they run. Plain lines, which read as well in a job's log as in a terminal."""

import math
import time
from typing import Any

from runsleuth.cli.output import console
from runsleuth.experiment.preflight import EnvFacts
from runsleuth.experiment.schema import Experiment, SlateExperiment
from runsleuth.runs.location import Location

SECONDS_BETWEEN_REPORTS = 20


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

    def say(self, text: str) -> None:
        self._console.print(text)

    def started(self, experiment: Experiment, facts: EnvFacts, folder: Location) -> None:
        workers, say = experiment.workers, self._console.print
        subject = experiment.logs if isinstance(experiment, SlateExperiment) else experiment.env.id
        say(f"{experiment.name}: {experiment.algorithm} on {subject}, seed {experiment.seed}", style="bold")
        say("workers: " + ", ".join(f"{name} {value}" for name, value in workers.model_dump().items()))
        say(f"run folder: {folder}")
        if facts.stock_reason:
            say(f"This env has {facts.stock_reason}, so it is sampled by RLlib's stock runner, which is slower.")
        if experiment.overlaps and not workers.env_runners:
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
        returned = f"return {row['episode_return']:.3f}" if row.get("episodes") else "no episode ended"
        if "learner/ips_loss" in row:
            returned = f"IPS reward {-row['learner/ips_loss']:.3f}"
        say(
            f"{share_done:4.0%}  {minutes}:{seconds:02}  {row['env_steps']:,} steps  {returned}{self._evaluation}"
            f"  adjoints clipped {row.get('action_adjoint_clipped_fraction', 0):.1%}"
        )
        if components := _components(row, "reward_components/", 2):
            say(f"      an episode: {components}", style="dim")
        if best := _components(row, "best_worker/reward_per_step/", 3):
            say(f"      a step, best worker ({row['best_worker/index']}): {best}", style="dim")
        if tracked := _components(row, "tracking/", 2):
            say(f"      of late: {tracked.replace('+', '')}", style="dim")
        if lost := row.get("nonfinite_sample_fraction"):
            say(f"      {lost:.2%} of the batch was not finite, and was left out")


class SweepReport:
    def __init__(self) -> None:
        self._console = console()
        self._began = self._reported_at = time.monotonic()
        self._shares: dict[str, float] = {}  # of the trials that have begun and are not over
        self._scores: dict[str, float] = {}

    def say(self, text: str) -> None:
        self._console.print(text)

    def started(self, experiment: Experiment, trials: int, over: int, folder: Location) -> None:
        assert experiment.sweep
        self._trials, self._over, self._metric = trials, over, experiment.metric
        scheduler = "" if experiment.sweep.scheduler == "none" else f" under {experiment.sweep.scheduler}"
        self._console.print(f"{experiment.name}: {trials} trials{scheduler}, ranked by {self._metric}", style="bold")
        self.say(f"sweep folder: {folder}" + f"\n{over} trials are already over." * bool(over))

    def _line(self, text: str) -> None:
        self._reported_at = time.monotonic()
        minutes, seconds = divmod(int(self._reported_at - self._began), 60)
        self.say(f"{(self._over + sum(self._shares.values())) / self._trials:4.0%}  {minutes}:{seconds:02}  {text}")

    def advanced(self, trial: str, share_done: float, score: float | None) -> None:
        self._shares[trial] = share_done
        if score is not None:
            self._scores[trial] = score
        if time.monotonic() > self._reported_at + SECONDS_BETWEEN_REPORTS:
            shown = [f"{name} {share:.0%}" for name, share in self._shares.items()]
            self._line("running: " + ", ".join(shown[:6]) + f" and {len(shown) - 6} more" * (len(shown) > 6))

    def ended(self, trial: str, status: str, error: str | None) -> None:
        share = self._shares.pop(trial, 0)
        self._over += 1
        detail = (error or "").removeprefix(
            "training failed: "
        ) or f"{self._metric} {self._scores.get(trial, math.nan):.3f}"
        self._line(f"{trial} {status}{f' at {share:.0%}' * (status == 'stopped')}: {detail}")
