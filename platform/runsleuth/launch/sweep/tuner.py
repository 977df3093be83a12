"""Runs a sweep's trials on Ray Tune.

Tune schedules and retries them. The record of what was planned and done is ours and not Tune's pickles, so a resumed
sweep is simply a new Tune run of the trials that are not over.
"""

import logging
import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from pyarrow import fs
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import TrialScheduler

from runsleuth.cluster.session import joins_cluster, ray_session
from runsleuth.errors import InputError
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.workers import Bundle, available_resources, trial_bundles
from runsleuth.launch.interrupts import handling_signals, terminating_as_interrupt
from runsleuth.launch.readiness import await_resources, check_nodes, joined_cluster
from runsleuth.launch.resume_rules import is_over
from runsleuth.launch.run_record import record_start
from runsleuth.launch.sweep.plan import trial_experiment
from runsleuth.launch.sweep.schedulers import make_scheduler
from runsleuth.launch.sweep.trial import ERROR, SCORE, SHARE_DONE, SweepContext, TrialTrainable, resolved_trial
from runsleuth.launch.trainer import env_index_count
from runsleuth.launch.watchers import SweepWatcher
from runsleuth.runs.folder import RECORD_FILE, RunFolder
from runsleuth.runs.storage import Location, Mirror, mirrored
from runsleuth.runs.sweeps import PlannedTrial, SweepRecord, write_sweep

TUNE_FOLDER = ".tune"  # Tune's working files, which are of no use once it returns
RETRIES = 3  # of a trial whose process or node dies
TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # A trial writes its own results.
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output has a banner that no verbosity turns off.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # Only a result at a milestone has a score.
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",  # `await_resources` has checked them.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # `_passing_on_ctrl_c` handles it.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # An env finds its files in the same current folder as under `train`.
    "TUNE_FORCE_TRIAL_CLEANUP_S": "60",  # An interrupted trial needs time to save.
}


@contextmanager
def _trial_record(folder: Location) -> Iterator[RunFolder]:
    """Open a trial's folder to change its record. From S3, nothing else is downloaded."""
    with mirrored(folder, lambda name: name == RECORD_FILE) as mirror:
        mirror.path.mkdir(exist_ok=True)
        yield RunFolder(mirror.path, mirror.push)


@dataclass
class _StatusRecorder(tune.Callback):
    """Records how each trial ends, which one that is stopped or killed cannot do itself, and passes progress on."""

    location: Location
    watcher: SweepWatcher
    open_trials: set[str]

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, for a kind of restoring that is not used here.

    def end(self, name: str, status: str, error: str | None = None) -> None:
        """Record a trial's last status."""
        with _trial_record(self.location / name) as run:
            if run.record()["status"] != status:
                run.update(status=status, error=error)
        self.open_trials.discard(name)
        self.watcher.ended(name, status, error)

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


class _Preflights:
    """Finds out in the driver which trials can start, and what workers they need.

    A setting that works is tried once for all its seeds. Each trial tries its env again on the node where it runs.
    """

    def __init__(self, context: SweepContext, experiments: Mapping[str, Experiment]) -> None:
        self._context = context
        self._experiments = experiments  # by trial
        self._resolved: dict[str, Experiment] = {}  # by setting
        self.refusals: dict[str, InputError] = {}  # by trial

    def resolved(self, trial: PlannedTrial) -> Experiment | None:
        """Return the experiment of the trial's setting with no `auto` left, or None if the trial is refused."""
        if trial.name in self.refusals:
            return None
        setting = repr(trial.values)
        if setting not in self._resolved:
            try:
                self._resolved[setting], _ = resolved_trial(self._context, self._experiments[trial.name])
            except InputError as error:
                self.refusals[trial.name] = error
                return None
        return self._resolved[setting]

    def first_usable(self, trials: Sequence[PlannedTrial]) -> Experiment:
        """Return the first experiment that can start. If none can, the file is at fault, and its error is raised."""
        for trial in trials:
            resolved = self.resolved(trial)
            if resolved:
                return resolved
        raise self.refusals[trials[0].name]


def _with_current_values(trial: PlannedTrial, run: RunFolder) -> PlannedTrial:
    """Give a clone the values that PBT chose. Any other trial keeps the plan's, whose paths follow a moved project."""
    record = run.record() if run.exists() else {}
    return replace(trial, values=record["values"]) if record.get("clones") else trial


def _mark_pending(location: Location, trial: PlannedTrial, experiment: Experiment) -> None:
    """Give a trial its folder if it has none, and record that it waits for its turn."""
    with _trial_record(location / trial.name) as run:
        if not run.exists():
            record_start(run, experiment, values=trial.values)
        run.update(status="pending")


def _first_env_indices(experiments: Mapping[str, Experiment]) -> dict[str, int]:
    """Give each trial a range of env indices. All are as wide as the widest, as a clone takes its donor's workers."""
    widest = max((env_index_count(experiment) for experiment in experiments.values()), default=0)
    return {name: place * widest for place, name in enumerate(experiments)}


def _clear_tune_folder(location: Location) -> None:
    store = location.filesystem()
    path = (location / TUNE_FOLDER).path
    if store.get_file_info(path).type != fs.FileType.NotFound:
        store.delete_dir(path)


@contextmanager
def _default_variables(defaults: Mapping[str, str]) -> Iterator[None]:
    """Set those of the environment variables that the user has not, and put the environment back after the block."""
    before = dict(os.environ)
    os.environ.update({**defaults, **before})
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _raise_interrupt() -> None:
    raise KeyboardInterrupt


@contextmanager
def _passing_on_ctrl_c(context: SweepContext) -> Iterator[None]:
    """At Ctrl-C, tell the trials as well as Tune, which cannot reach one that is stuck in a step."""

    def request_stop() -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=context.stopping.set).start()  # The main thread may be inside a call to Ray.
        signal.raise_signal(signal.SIGUSR1)  # Once Tune runs, it takes this as its own request to stop.

    with handling_signals(_raise_interrupt, signal.SIGUSR1), handling_signals(request_stop, signal.SIGINT):
        yield


def _run_tune(
    context: SweepContext,
    trials: Sequence[PlannedTrial],
    *,
    bundles: Mapping[str, list[Bundle]],
    scheduler: TrialScheduler | None,
    recorder: _StatusRecorder,
) -> None:
    """Run the trials until all are over, or until Ctrl-C. `bundles` are the resources of each."""
    plans = [{"name": trial.name, "values": trial.values} for trial in trials]
    trainable = tune.with_resources(
        tune.with_parameters(TrialTrainable, context=context),
        lambda config: tune.PlacementGroupFactory(bundles[config["plan"]["name"]]),
    )
    storage = PurePosixPath((context.location / TUNE_FOLDER).path)
    tuner = tune.Tuner(
        trainable,
        param_space={"plan": tune.grid_search(plans)},
        tune_config=tune.TuneConfig(
            scheduler=scheduler,
            reuse_actors=True,
            trial_name_creator=lambda trial: str(trial.config["plan"]["name"]),
            trial_dirname_creator=lambda trial: str(trial.trial_id),
        ),
        run_config=tune.RunConfig(
            name=storage.name,
            storage_path=str(storage.parent),
            storage_filesystem=context.location.filesystem(),
            failure_config=tune.FailureConfig(max_failures=RETRIES),
            checkpoint_config=tune.CheckpointConfig(num_to_keep=4, checkpoint_at_end=False),
            callbacks=[recorder],
            verbose=0,
        ),
    )
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # The watcher says in one line how each trial ends.
    with _default_variables(TUNE_VARIABLES), _passing_on_ctrl_c(context):
        tuner.fit()


def sweep(
    experiment: Experiment, planned: list[PlannedTrial], mirror: Mirror, address: str | None, watcher: SweepWatcher
) -> None:
    """Run those of the planned trials that are not over, in the sweep's folder.

    A trial that cannot start counts as failed, and the others go on. Ctrl-C saves the trials and raises
    `KeyboardInterrupt`.
    """
    location = mirror.location
    runs = {trial.name: RunFolder(mirror.path / trial.name) for trial in planned}
    current = [_with_current_values(trial, runs[trial.name]) for trial in planned]
    experiments = {trial.name: trial_experiment(experiment, trial.seed, trial.values) for trial in current}
    trials = [trial for trial in current if not is_over(runs[trial.name], experiments[trial.name])]
    scheduler = make_scheduler(experiment, earlier_runs=[run for run in runs.values() if run.exists()])
    watcher.started(experiment, len(planned), len(planned) - len(trials), location)
    if not trials:
        return

    joins = joins_cluster(address)
    recorder = _StatusRecorder(location, watcher, open_trials={trial.name for trial in trials})
    with ExitStack() as stack:
        # Check that the sweep can run, before anything is written.
        if joins:
            stack.enter_context(joined_cluster(address, [experiment, *experiments.values()]))
        resources = replace(available_resources(joins), for_trial=True)
        seeds = {trial.name: trial.seed for trial in planned}
        context = SweepContext(experiment.without_secrets(), location, resources, seeds)
        preflights = _Preflights(context, experiments)
        usable = preflights.first_usable(trials)
        stack.enter_context(ray_session(address, experiment.ray_runtime_env()))
        stack.enter_context(terminating_as_interrupt())
        if joins:
            await_resources(trial_bundles(usable, resources), watcher.say)
            check_nodes(usable.without_secrets(), location, watcher.say)

        # Record the plan and each trial.
        write_sweep(mirror.path, SweepRecord(experiment.stored(), planned))
        mirror.push()
        startable = {}
        for trial in trials:
            _mark_pending(location, trial, experiments[trial.name])
            resolved = preflights.resolved(trial)
            if resolved:
                startable[trial.name] = resolved
            else:
                recorder.end(trial.name, "failed", str(preflights.refusals[trial.name]))

        # Run those that can start.
        bundles = {name: trial_bundles(resolved, resources) for name, resolved in startable.items()}
        if joins:
            await_resources(max(bundles.values(), key=len), watcher.say)  # The sweep may vary the workers.
        _clear_tune_folder(location)
        _run_tune(
            replace(context, first_env_indices=_first_env_indices(startable)),
            [trial for trial in trials if trial.name in startable],
            bundles=bundles,
            scheduler=scheduler,
            recorder=recorder,
        )
        _clear_tune_folder(location)
    if recorder.open_trials:
        recorder.interrupt_open_trials()
        raise KeyboardInterrupt(f"{len(recorder.open_trials)} trials are not over. --resume goes on in {location}.")
