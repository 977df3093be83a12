"""Runs one trial of a sweep for Tune.

A trial's state is in its own run folder, so a trial that is retried or resumed goes on from there.
"""

import json
import math
import os
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray import tune

from runsleuth.cluster.ray_private import SharedFlag
from runsleuth.collector import collector_paused
from runsleuth.envs.resolver import accepted_settings
from runsleuth.envs.watchdog import TICK_SECONDS, exit_with_children
from runsleuth.errors import InputError, WorkError
from runsleuth.experiment.preflight import preflight
from runsleuth.experiment.reported_names import MissingNameError
from runsleuth.experiment.workers import Resources, resolve_workers
from runsleuth.launch.run_record import NO_ROOM_ERRNOS, record_start, recording_failure
from runsleuth.launch.sweep.plan import sweep_of, trial_experiment
from runsleuth.launch.sweep.scoring import has_metric, missing_metric_message, objective_of
from runsleuth.launch.sweep.swept_wrappers import unswept_wrappers
from runsleuth.redaction import redacted_message
from runsleuth.runs.checkpoint import COUNTS, Checkpoint, checkpoints_in, load_checkpoint, save_checkpoint
from runsleuth.runs.folder import RunFolder
from runsleuth.runs.lock import claimed
from runsleuth.runs.resume_point import resume_point
from runsleuth.runs.scores import is_evaluated, latest_score
from runsleuth.runs.storage import FolderInUseError, Location, UploadError
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import Experiment

if TYPE_CHECKING:
    from runsleuth.launch.trainer import Training

MILESTONES = 5  # A scheduler compares trials after each fifth of their run.
REPORT_SECONDS = 2  # between results for Tune, so that it can show progress and stop the trial
OWNER_FILE = "owner.json"  # names the trial that wrote one of Tune's checkpoints

# The keys of the result that a trial gives Tune.
PERCENT = "percent"  # the last milestone passed, which is the schedulers' measure of time
SCORE = "score"  # the sweep's metric. Only a result at a milestone has it.
OBJECTIVE = "objective"  # the score as the schedulers take it: finite, and to be maximised
HAS_METRIC = "has_metric"  # true once the trial's results are known to have the metric's column
MISSING_METRIC = "missing_metric"  # an error message, if they should have that column by now and do not
SHARE_DONE = "share_done"  # the fraction of the run that is done, from 0 to 1
ERROR = "error"
IS_STORAGE_ERROR = "is_storage_error"  # true if the storage caused the error, and the trial's setting did not
DONE = "done"


@dataclass(frozen=True)
class SweepContext:
    """What every trial knows of its sweep."""

    experiment: Experiment
    location: Location
    resources: Resources
    seeds: dict[str, int]  # by trial
    # By trial, the index of its first env copy. Under Optuna, each trial gets this in its config instead.
    first_env_indices: dict[str, int] = field(default_factory=dict)
    stopping: SharedFlag = field(default_factory=SharedFlag)  # set at Ctrl-C, for the trials that are stuck in a step


@dataclass(frozen=True)
class _DonorCheckpoint:
    """The checkpoint of a better trial, the donor, from which PBT's exploit step makes this trial a clone."""

    donor: str
    checkpoint: Checkpoint

    def entry(self) -> dict[str, Any]:
        """Return this checkpoint's entry for the `clones` list in the run's record."""
        return {"of": self.donor, "of_iteration": self.checkpoint.progress["iteration"]}

    def is_used(self, clones: list[dict[str, Any]], iteration: int) -> bool:
        """Tell whether the trial has already trained on from it. After a crash, Tune offers the same one again."""
        return any(self.entry().items() <= clone.items() and clone["after"] < iteration for clone in clones)

    def with_counts_of(self, checkpoint: Checkpoint | None) -> Checkpoint:
        """Return the donor's weights, optimizer and phase with the trial's counts, so that its rows stay in order."""
        counts = {name: checkpoint.progress[name] if checkpoint else 0 for name in COUNTS}
        return replace(self.checkpoint, progress=self.checkpoint.progress | counts)


def evaluation_base(experiment: Experiment, trial: Experiment) -> dict[str, Any]:
    """Return the env settings on which a trial is evaluated: the file's, whatever the sweep changes for training.

    If the sweep changes the env's id, they are the trial's, overridden by those of the file's that its env accepts.
    """
    if not experiment.env:
        return {}
    wrappers = unswept_wrappers(experiment, trial)
    if trial.env.id == experiment.env.id:
        return experiment.env.config | wrappers
    return trial.env.config | accepted_settings(trial.env.id, experiment.env.config) | wrappers


def resolved_trial(
    context: SweepContext, trial: Experiment, first_env_index: int = 0, *, to_train: bool = True
) -> tuple[Experiment, EnvFacts]:
    """Check a trial's env in this process. Return its experiment with each `auto` resolved, and the env's facts."""
    facts = preflight(trial, evaluation_base(context.experiment, trial), first_env_index)
    return resolve_workers(trial, facts, context.resources, to_train=to_train), facts


@cache
def _exit_with_raylet() -> None:
    """End this worker as soon as its parent, the raylet, is gone. A private cluster's raylet dies with the sweep.

    Left to Ray, a worker that is in the middle of a step can live on, and keep its trial's folder locked.
    """
    raylet = os.getppid()

    def watch() -> None:
        while os.getppid() == raylet:
            time.sleep(TICK_SECONDS)
        exit_with_children(1)

    threading.Thread(target=watch, name="runsleuth-raylet-watch", daemon=True).start()


def _is_storage_error(error: BaseException | None) -> bool:
    """Tell whether a second writer, an outage of S3 or a full disk caused an error."""
    if error is None:
        return False
    is_full = isinstance(error, OSError) and error.errno in NO_ROOM_ERRNOS
    return is_full or isinstance(error, FolderInUseError | UploadError) or _is_storage_error(error.__cause__)


class TrialTrainable(tune.Trainable):
    """Trains one trial, a few seconds at a time.

    `config["plan"]["values"]` are its swept settings. PBT replaces a config whole, so the trial's name comes from Tune.
    """

    def setup(self, config: dict[str, Any], context: SweepContext | None = None) -> None:
        """Take the sweep's context. Training begins in the first `step`, once Tune has offered any checkpoint."""
        assert context  # Tune always passes it. The default keeps the signature of the base class.
        _exit_with_raylet()
        self._context = context
        self._stack = ExitStack()
        self._training: Training | None = None
        self._donor_checkpoint: _DonorCheckpoint | None = None
        self._has_metric = False

    def _say(self, text: str) -> None:
        print(f"{self.trial_name}: {text}", file=sys.stderr, flush=True)  # Ray passes this on to the driver.

    def _begin(self, run: RunFolder) -> "Training":
        """Start training from a PBT donor's checkpoint, from the trial's last checkpoint, or from scratch."""
        with collector_paused():  # The driver imports this file too, and needs neither RLlib nor torch.
            from runsleuth.launch.trainer import RunContext, Training

        context = self._context
        checkpoint = resume_point(run, self._say)
        iteration = checkpoint.progress["iteration"] if checkpoint else 0
        clones = run.record().get("clones", [])
        values = self.config["plan"]["values"]
        indices = self.config.get("first_env_indices", context.first_env_indices)
        first_env_index = indices[self.trial_name]
        unresolved = trial_experiment(context.experiment, context.seeds[self.trial_name], values)
        experiment, facts = resolved_trial(context, unresolved, first_env_index)

        if self._donor_checkpoint and not self._donor_checkpoint.is_used(clones, iteration):
            checkpoint = self._donor_checkpoint.with_counts_of(checkpoint)
            clones.append(self._donor_checkpoint.entry() | {"after": iteration})
        record_start(
            run,
            experiment,
            iteration,
            outputs=facts.outputs,
            env=facts.provenance,
            values=values,
            clones=clones,
            evaluation_base=evaluation_base(context.experiment, experiment),
        )
        run_context = RunContext(
            resources=context.resources,
            say=self._say,
            stop_requested=context.stopping.is_set,
            first_env_index=first_env_index,
        )
        return Training(experiment, facts, run, checkpoint, run_context)

    def _look_for_metric(self) -> dict[str, Any]:
        """Report whether the results have the metric so far. The driver stops the sweep only if no trial has it."""
        metric = self._context.experiment.metric
        rows = self._run.results()
        self._has_metric = has_metric(metric, rows)
        return {HAS_METRIC: self._has_metric, MISSING_METRIC: missing_metric_message(metric, rows)}

    def _advance(self, training: "Training") -> dict[str, Any]:
        """Train until the next milestone, the end, or the time to report."""
        experiment = self._context.experiment
        milestones = 1 if sweep_of(experiment).scheduler == "none" else MILESTONES
        deadline = time.monotonic() + REPORT_SECONDS
        passed_before = int(training.share_done * milestones)
        passed = passed_before
        while training.share_done < 1 and passed == passed_before and time.monotonic() < deadline:
            row = training.step(milestones)
            passed = int(training.share_done * milestones)
            if is_evaluated(row) and not self._has_metric:
                break

        is_done = training.share_done == 1
        result: dict[str, Any] = {SHARE_DONE: training.share_done, PERCENT: 100 * passed // milestones, DONE: is_done}
        if is_done and passed == passed_before:  # It was resumed at its end, and this evaluates it again.
            training.finish()
        if is_evaluated(training.row) and not self._has_metric:
            result |= self._look_for_metric()
        if not is_done and passed == passed_before:
            return result

        if not training.evaluator.scores():
            raise WorkError("its evaluation was cut off, so it has no score. Its weights are saved.")
        score = latest_score(experiment.metric, self._run.results())
        if is_done and math.isnan(score):
            return result | {ERROR: f"it ended with no finite {experiment.metric}. Its weights are saved.", PERCENT: 0}
        if is_done and passed > passed_before:
            training.finish()
        return result | {SCORE: score, OBJECTIVE: objective_of(experiment, score)}

    def step(self) -> dict[str, Any]:
        """Train for a few seconds, and return a result for Tune.

        A failure ends this trial alone. It comes back as a result, since Tune would print a traceback and retry.
        """
        has_folder = self._training is not None
        try:
            if not has_folder:
                folder = self._context.location / self.trial_name
                mirror = self._stack.enter_context(claimed(folder, "run", resume=True))
                self._run = RunFolder(mirror.path, mirror.push)
                has_folder = True
            with recording_failure(self._run):
                if self._training is None:
                    self._training = self._begin(self._run)
                    self._stack.callback(self._training.close)
                return self._advance(self._training)
        except (InputError, WorkError) as error:
            self._release()
            is_storage_error = not has_folder or _is_storage_error(error)
            message = redacted_message(str(error))
            missing = {MISSING_METRIC: message} if isinstance(error, MissingNameError) else {}
            return {ERROR: message, IS_STORAGE_ERROR: is_storage_error, PERCENT: 0, DONE: True} | missing
        except KeyboardInterrupt:
            if not self._context.stopping.is_set():
                raise
            self.cleanup()
            return {PERCENT: 0}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Give Tune a checkpoint. Only PBT asks for one, to pause a trial or to hand its state to another."""
        if self._training:
            self._training.save()
            save_checkpoint(Path(checkpoint_dir), self._training.checkpoint())
        Path(checkpoint_dir, OWNER_FILE).write_text(json.dumps(self.trial_name))

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Keep the checkpoint if it is a PBT donor's. This trial's own is not needed, since its folder has it."""
        folder = Path(checkpoint)
        owner = json.loads((folder / OWNER_FILE).read_text())
        stored = checkpoints_in(folder)
        if stored and owner != self.trial_name:
            self._donor_checkpoint = _DonorCheckpoint(owner, load_checkpoint(stored[-1]))
        else:
            self._donor_checkpoint = None

    def _release(self) -> None:
        self._stack.close()
        self._training = None
        self._donor_checkpoint = None
        self._has_metric = False

    def cleanup(self) -> None:
        """Save the trial, stop its workers and give up its folder."""
        try:
            if self._training:
                self._training.save()
        finally:
            self._release()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Let the next trial have this process, which has already imported Ray and torch."""
        self.cleanup()
        return True
