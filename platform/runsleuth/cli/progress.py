"""What `train` and `sweep` print while they run. Plain lines, which read as well in a job's log as in a terminal."""

import math
import time
from typing import Any

from runsleuth.cli.output import console
from runsleuth.runs.scores import score_text
from runsleuth.runs.storage import Location
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import Experiment

SECONDS_BETWEEN_REPORTS = 20
MOST_TRIALS_SHOWN = 6


def _components(row: dict[str, Any], prefix: str, digits: int) -> str:
    """List the row's entries under a prefix, except those that round to 0."""
    values = {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}
    if list(values) == ["unattributed"]:
        return ""  # The env has no components.
    return "  ".join(f"{name} {value:+.{digits}f}" for name, value in values.items() if round(value, digits))


def _metrics(row: dict[str, Any], prefix: str) -> str:
    return "  ".join(f"{name.removeprefix(prefix)} {row[name]:.4g}" for name in row if name.startswith(prefix))


def _progress(share_done: float, seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{share_done:4.0%}  {minutes}:{rest:02}"


def _success(rate: float | None) -> str:
    return "" if rate is None else f" (success {rate:.0%})"


def _return_of(row: dict[str, Any]) -> str:
    if "learner/ips_loss" in row:
        return f"IPS reward {-row['learner/ips_loss']:.3f}"
    if "learner/imitation_loss" in row:
        held_out = f"  held out {row['learner/held_out_loss']:.3f}" if "learner/held_out_loss" in row else ""
        return f"loss {row['learner/imitation_loss']:.3f}{held_out}"
    if not row.get("episodes"):
        return "no episode ended"
    return f"return {row['episode_return']:.3f}{_success(row.get('success_rate'))}"


def _vectorization_note(facts: EnvFacts) -> str:
    """Return the step time that `vectorization: auto` measured, if the env is slow."""
    step = facts.slow_step
    if step is None:
        return ""
    obstacle = "" if facts.process_bytes else ", and the env fails in a process of its own"
    return f" (a step takes {1000 * step.wall:.1f} ms, of which it computes {1000 * step.cpu:.1f}{obstacle})"


class TrainingReport:
    """A `RunWatcher` that prints."""

    def __init__(self) -> None:
        self._console = console()
        self._reported_at = -math.inf
        self._phase: str | None = None
        self._evaluation = ""

    def say(self, text: str) -> None:
        """Print a line."""
        self._console.print(text)

    def started(self, experiment: Experiment, facts: EnvFacts, folder: Location) -> None:
        """Print what is trained and where, and anything about it that might surprise."""
        workers = experiment.workers
        title = f"{experiment.name}: {experiment.algorithm} on {facts.subject}, seed {experiment.seed}"
        self._console.print(title, style="bold")
        counts = workers.model_dump(exclude={"hang_seconds"})
        self.say("workers: " + ", ".join(f"{name} {count}" for name, count in counts.items()))
        if experiment.env:
            self.say(f"vectorization: {experiment.env.vectorization}{_vectorization_note(facts)}")
        self.say(f"run folder: {folder}")
        if facts.stock_reason:
            self.say(f"This run takes RLlib's stock path, which is slower, since {facts.stock_reason}.")
        if experiment.overlaps and not workers.env_runners:
            self.say("With no remote runner, sampling cannot overlap with learning.")
        if any(experiment.runtime_env.values()) and not (workers.env_runners or workers.learners):
            self.say("runtime_env applies to remote workers, and this run has none.")

    def iterated(self, row: dict[str, Any], share_done: float) -> None:
        """Print the row if it is the last, begins a phase, or comes `SECONDS_BETWEEN_REPORTS` after the previous."""
        if "eval/episode_return" in row:
            self._evaluation = f"  evaluation {row['eval/episode_return']:.3f}{_success(row.get('eval/success_rate'))}"
        if row.get("phase") != self._phase:
            self._phase = row.get("phase")
            self._reported_at = -math.inf
            self._console.print(f'Phase "{self._phase}"', style="bold")
        if share_done < 1 and row["seconds"] < self._reported_at + SECONDS_BETWEEN_REPORTS:
            return
        self._reported_at = row["seconds"]
        self.say(
            f"{_progress(share_done, row['seconds'])}  {row['env_steps']:,} steps  {_return_of(row)}{self._evaluation}"
            f"  adjoints clipped {row.get('action_adjoint_clipped_fraction', 0):.1%}"
        )
        details = {
            "an episode": _components(row, "reward_components/", 2),
            f"a step, best worker ({row.get('best_worker/index')})": _components(
                row, "best_worker/reward_per_step/", 3
            ),
            "policies": _metrics(row, "policies/"),
            "policies in evaluation": _metrics(row, "eval/policies/"),
            "metrics": _metrics(row, "metrics/"),
            "of late": _components(row, "tracking/", 2).replace("+", ""),
        }
        for label, values in details.items():
            if values:
                self._console.print(f"      {label}: {values}", style="dim")
        if row.get("nonfinite_sample_fraction"):
            self.say(f"      {row['nonfinite_sample_fraction']:.2%} of the batch was not finite, and was left out")


class SweepReport:
    """A `SweepWatcher` that prints."""

    def __init__(self) -> None:
        self._console = console()
        self._began = time.monotonic()
        self._reported_at = self._began
        self._shares: dict[str, float] = {}  # each running trial's progress, from 0 to 1
        self._scores: dict[str, float] = {}

    def say(self, text: str) -> None:
        """Print a line."""
        self._console.print(text)

    def started(self, experiment: Experiment, trials: int, over: int, folder: Location) -> None:
        """Print the sweep's size, its metric and its folder."""
        assert experiment.sweep
        self._trials = trials
        self._over = over
        self._metric = experiment.metric
        scheduler = "" if experiment.sweep.scheduler == "none" else f" under {experiment.sweep.scheduler}"
        search = " chosen by Optuna" if experiment.sweep.search == "optuna" else ""
        ranking = f"{self._metric}, lowest first" if experiment.mode_of(self._metric) == "min" else self._metric
        self._console.print(f"{experiment.name}: {trials} trials{search}{scheduler}, ranked by {ranking}", style="bold")
        self.say(f"sweep folder: {folder}")
        if over:
            self.say(f"{over} trials are already over.")

    def _line(self, text: str) -> None:
        self._reported_at = time.monotonic()
        share_done = (self._over + sum(self._shares.values())) / self._trials
        self.say(f"{_progress(share_done, self._reported_at - self._began)}  {text}")

    def advanced(self, trial: str, share_done: float, score: float | None) -> None:
        """Record a trial's progress, and list the running trials at most every `SECONDS_BETWEEN_REPORTS`."""
        self._shares[trial] = share_done
        if score is not None:
            self._scores[trial] = score
        if time.monotonic() <= self._reported_at + SECONDS_BETWEEN_REPORTS:
            return
        running = [f"{name} {share:.0%}" for name, share in self._shares.items()]
        shown = ", ".join(running[:MOST_TRIALS_SHOWN])
        hidden = len(running) - MOST_TRIALS_SHOWN
        self._line(f"running: {shown} and {hidden} more" if hidden > 0 else f"running: {shown}")

    def ended(self, trial: str, status: str, error: str | None) -> None:
        """Print a trial's outcome, with its error or its last score."""
        share = self._shares.pop(trial, 0)
        self._over += 1
        outcome = f"stopped at {share:.0%}" if status == "stopped" else status
        score = f"{self._metric} {score_text(self._scores.get(trial, math.nan))}"
        self._line(f"{trial} {outcome}: {error.removeprefix('training failed: ') if error else score}")
