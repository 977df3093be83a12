"""The driver's bookkeeping for a sweep: checks which trials can start, and records each trial's status."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ray import tune
from ray.tune.experiment import Trial as TuneTrial

from runsleuth.errors import InputError
from runsleuth.experiment.workers import Resources, trial_bundles
from runsleuth.launch.run_record import record_start
from runsleuth.launch.sweep.plan import trial_experiment
from runsleuth.launch.sweep.trial import ERROR, IS_STORAGE_ERROR, SCORE, SHARE_DONE, SweepContext, resolved_trial
from runsleuth.launch.watchers import SweepWatcher
from runsleuth.redaction import redacted_message
from runsleuth.runs.folder import RECORD_FILE, RunFolder
from runsleuth.runs.storage import Location, Mirror, mirrored
from runsleuth.runs.sweeps import PlannedTrial, SweepRecord, write_sweep
from runsleuth.schema.experiment import Experiment

TrialConfig = dict[str, Any]  # what Tune knows of one trial: its name, its values and its resources
RETRIES = 3  # of a trial whose process or node dies


@contextmanager
def _trial_record(folder: Location) -> Iterator[RunFolder]:
    """Open a trial's folder to change its record. From S3, nothing else is downloaded."""
    with mirrored(folder, lambda name: name == RECORD_FILE) as mirror:
        mirror.path.mkdir(exist_ok=True)
        yield RunFolder(mirror.path, mirror.push)


@dataclass
class StatusRecorder(tune.Callback):
    """A Tune callback that passes progress to the watcher, and records each trial's final status.

    The driver records it because a trial that is stopped or killed cannot.
    """

    location: Location
    watcher: SweepWatcher
    open_trials: set[str] = field(default_factory=set)
    storage_errors: dict[str, str] = field(default_factory=dict)  # by trial, the storage error that interrupted it
    on_end: Callable[[str], None] = lambda name: None

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks for `Tuner.restore`, which is not used here.

    def end(self, name: str, status: str, error: str | None = None) -> None:
        """Record a trial's final status."""
        error = error and redacted_message(error)
        with _trial_record(self.location / name) as run:
            if run.record()["status"] != status:
                run.update(status=status, error=error)
        self.open_trials.discard(name)
        self.watcher.ended(name, status, error)
        self.on_end(name)

    def interrupt_open_trials(self) -> None:
        """Record that the trials which were running have been interrupted."""
        for name in self.open_trials:
            with _trial_record(self.location / name) as run:
                if run.record()["status"] == "running":
                    run.update(status="interrupted")

    def on_trial_result(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, result: dict[str, Any], **info: Any
    ) -> None:
        if SHARE_DONE in result:
            self.watcher.advanced(str(trial), result[SHARE_DONE], result.get(SCORE))

    def on_trial_complete(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any) -> None:
        result = trial.last_result
        if result.get(IS_STORAGE_ERROR):  # Its folder cannot be written, and a search must not blame the setting.
            self.storage_errors[str(trial)] = result[ERROR]
            self.open_trials.discard(str(trial))
            self.watcher.ended(str(trial), "interrupted", result[ERROR])
            return
        if result.get(ERROR):
            status = "failed"
        elif result.get(SHARE_DONE) == 1:
            status = "finished"
        else:
            status = "stopped"
        self.end(str(trial), status, result.get(ERROR))

    def on_trial_error(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any) -> None:
        lines = str(trial.get_error()).strip().splitlines()
        last_line = lines[-1] if lines else ""
        self.end(str(trial), "failed", f"its process died {RETRIES + 1} times. {last_line:.300}")


class Preflights:
    """Finds out in the driver which trials can start, and what workers they need.

    A setting that passes is checked only once for all its seeds. Each trial checks its env again on its own node.
    """

    def __init__(self, context: SweepContext, experiment: Experiment) -> None:
        self._context = context
        self._experiment = experiment
        self._resolved: dict[str, Experiment] = {}  # by setting
        self.errors: dict[str, InputError] = {}  # by trial
        self.notices: set[str | None] = set()  # for the user

    def resolved(self, trial: PlannedTrial) -> Experiment | None:
        """Return the experiment of the trial's setting with each `auto` resolved, or None if the trial cannot start."""
        if trial.name in self.errors:
            return None
        setting = repr(trial.values)
        if setting not in self._resolved:
            try:
                unresolved = trial_experiment(self._experiment, trial.seed, trial.values)
                self._resolved[setting], facts = resolved_trial(self._context, unresolved, to_train=False)
                self.notices.add(facts.policies_summary)
            except InputError as error:
                self.errors[trial.name] = error
                return None
        return self._resolved[setting]

    def first_usable(self, trials: Sequence[PlannedTrial]) -> Experiment:
        """Return the first experiment that can start. If none can, raise the first trial's error."""
        for trial in trials:
            resolved = self.resolved(trial)
            if resolved:
                return resolved
        raise self.errors[trials[0].name]


def _mark_pending(location: Location, trial: PlannedTrial, experiment: Experiment) -> None:
    """Give a trial its folder if it has none, and set its status to pending."""
    with _trial_record(location / trial.name) as run:
        if not run.exists():
            record_start(run, experiment, values=trial.values)
        run.update(status="pending")


@dataclass
class Admission:
    """Records trials in the sweep's folder, and gives Tune's config for those that can start."""

    experiment: Experiment
    mirror: Mirror
    resources: Resources
    preflights: Preflights
    recorder: StatusRecorder
    planned: list[PlannedTrial]
    resolved: dict[str, Experiment] = field(default_factory=dict)  # by trial

    def store_plan(self, *, lacks_metric: bool = False) -> None:
        """Write `sweep.json`."""
        write_sweep(self.mirror.path, SweepRecord(self.experiment.stored(), self.planned, lacks_metric=lacks_metric))
        self.mirror.push()

    def admit(self, trials: Sequence[PlannedTrial]) -> list[TrialConfig]:
        """Store the plan, then mark the trials as pending, or as failed if they cannot start. Return Tune's configs."""
        names = {trial.name for trial in self.planned}
        self.planned += [trial for trial in trials if trial.name not in names]
        self.store_plan()
        configs = []
        for trial in trials:
            _mark_pending(self.mirror.location, trial, trial_experiment(self.experiment, trial.seed, trial.values))
            self.recorder.open_trials.add(trial.name)
            resolved = self.preflights.resolved(trial)
            if resolved:
                self.resolved[trial.name] = resolved
                bundles = trial_bundles(resolved, self.resources)
                configs.append({"name": trial.name, "values": trial.values, "bundles": bundles})
            else:
                self.recorder.end(trial.name, "failed", str(self.preflights.errors[trial.name]))
        return configs
