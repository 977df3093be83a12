"""Runs a sweep's trials on Ray Tune.

Tune schedules and retries them. The record of what was planned and done is ours and not Tune's pickles, so a resumed
sweep is simply a new Tune run of the trials that are not over.
"""

import logging
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, Protocol
from unittest import mock

from pyarrow import fs
from ray import tune

from runsleuth.cluster import joins_cluster, ray_session
from runsleuth.errors import InputError
from runsleuth.experiment.interrupts import handling_signals, terminating_as_interrupt
from runsleuth.experiment.readiness import await_resources, check_nodes, joined_cluster
from runsleuth.experiment.recording import record_start
from runsleuth.experiment.schedulers import make_scheduler
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.space import trial_experiment
from runsleuth.experiment.training import env_index_count
from runsleuth.experiment.trial import SCORE, SweepContext, Trial, resolved_trial
from runsleuth.experiment.workers import Bundle, available_resources, trial_bundles
from runsleuth.runs.folder import RECORD_FILE, RunFolder
from runsleuth.runs.location import Location, Mirror, mirrored
from runsleuth.runs.sweeps import PlannedTrial, SweepRecord, write_sweep

TUNE_FOLDER = ".tune"  # its working files, of no use once it returns
RETRIES = 3  # of a trial whose process or node dies
TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # a trial writes its own results
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output has a banner that no verbosity turns off
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",  # `await_resources` has seen to that
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # `_stopping_trials` passes Ctrl-C on
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # An env finds its files in the same current folder as under `train`.
    "TUNE_FORCE_TRIAL_CLEANUP_S": "60",  # time for an interrupted trial to save
}


class SweepWatcher(Protocol):
    def say(self, text: str) -> None: ...
    def started(self, experiment: Experiment, trials: int, over: int, folder: Location) -> None: ...
    def advanced(self, trial: str, share_done: float, score: float | None) -> None: ...
    def ended(self, trial: str, status: str, error: str | None) -> None: ...


@contextmanager
def _trial_record(folder: Location) -> Iterator[RunFolder]:
    with mirrored(folder, lambda name: name == RECORD_FILE) as mirror:
        mirror.path.mkdir(exist_ok=True)
        yield RunFolder(mirror.path, mirror.push)


@dataclass
class _Bookkeeper(tune.Callback):
    """Records the fates that a trial cannot know itself, and passes progress on."""

    location: Location
    watcher: SweepWatcher
    open_trials: set[str]

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, for a kind of restoring that is not used here

    def end(self, name: str, status: str, error: str | None) -> None:
        with _trial_record(self.location / name) as run:
            if run.record()["status"] != status:
                run.update(status=status, error=error)
        self.open_trials.discard(name)
        self.watcher.ended(name, status, error)

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        if "share_done" in result:
            self.watcher.advanced(str(trial), result["share_done"], result.get(SCORE))

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        error, finished = trial.last_result.get("error"), trial.last_result.get("share_done") == 1
        self.end(str(trial), "failed" if error else "finished" if finished else "stopped", error)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        lines = str(trial.get_error()).strip().splitlines()
        self.end(str(trial), "failed", f"its process died {RETRIES + 1} times. {' '.join(lines[-1:]):.300}")


def _is_over(run: RunFolder, experiment: Experiment) -> bool:
    """A failed trial gets another try, and a finished one goes on if `stop` has been raised."""
    status, rows = (run.record()["status"], run.unbroken_results()) if run.exists() else (None, [])
    if status != "finished" or not rows:
        return status == "stopped"
    return experiment.stop.share_done(rows[-1]["env_steps"], rows[-1]["iteration"], rows[-1]["seconds"]) >= 1


def _as_it_stands(trial: PlannedTrial, run: RunFolder) -> PlannedTrial:
    """PBT may have changed a clone's values. Any other trial's are the plan's, whose paths follow a moved project."""
    record = run.record() if run.exists() else {}
    return replace(trial, values=record["values"]) if record.get("clones") else trial


def _prepare(context: SweepContext, trials: Sequence[PlannedTrial], keeper: _Bookkeeper) -> dict[str, list[Bundle]]:
    """Give each trial its folder and its range of env indices, and return the resources of those that can start."""
    bundles = {}
    widest = 0
    for trial in trials:
        with _trial_record(context.location / trial.name) as run:
            if not run.exists():
                experiment = trial_experiment(context.experiment, trial.seed, trial.values)
                record_start(run, experiment, values=trial.values)
            run.update(status="pending")
        try:
            resolved, _ = resolved_trial(context, trial.name, trial.values)
        except InputError as error:
            keeper.end(trial.name, "failed", str(error))
            continue
        bundles[trial.name] = trial_bundles(resolved, context.resources)
        widest = max(widest, env_index_count(resolved))
    # Every range is as wide as the widest, since a clone under PBT takes its donor's workers.
    context.first_env_indices.update({name: place * widest for place, name in enumerate(bundles)})
    return bundles


def _clear_tune_folder(location: Location) -> None:
    store, path = location.filesystem(), (location / TUNE_FOLDER).path
    if store.get_file_info(path).type != fs.FileType.NotFound:
        store.delete_dir(path)


def _raise_interrupt() -> None:
    raise KeyboardInterrupt


@contextmanager
def _stopping_trials(context: SweepContext) -> Iterator[None]:
    """At Ctrl-C, tell the trials as well as Tune, which cannot reach one that is stuck in a step."""

    def request_stop() -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=context.stopping.set).start()  # The main thread may be inside a call to Ray.
        signal.raise_signal(signal.SIGUSR1)  # Once Tune runs, it takes this as its own request to stop.

    with handling_signals(_raise_interrupt, signal.SIGUSR1), handling_signals(request_stop, signal.SIGINT):
        yield


def _tune(
    context: SweepContext, trials: list[PlannedTrial], bundles: dict[str, list[Bundle]], scheduler: Any, keeper: Any
) -> None:
    plans = [{"name": trial.name, "values": trial.values} for trial in trials]
    trainable = tune.with_resources(
        tune.with_parameters(Trial, context=context),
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
            callbacks=[keeper],
            verbose=0,
        ),
    )
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # the watcher tells of each trial's fate, in a line
    with mock.patch.dict(os.environ, TUNE_SETTINGS | dict(os.environ)), _stopping_trials(context):
        tuner.fit()


def sweep(
    experiment: Experiment, planned: list[PlannedTrial], mirror: Mirror, address: str | None, watcher: SweepWatcher
) -> None:
    location, runs = mirror.location, {trial.name: RunFolder(mirror.path / trial.name) for trial in planned}
    trials = [_as_it_stands(trial, runs[trial.name]) for trial in planned]
    experiments = {trial.name: trial_experiment(experiment, trial.seed, trial.values) for trial in trials}
    trials = [trial for trial in trials if not _is_over(runs[trial.name], experiments[trial.name])]
    scheduler = make_scheduler(experiment, [run.unbroken_results() for run in runs.values() if run.exists()])
    watcher.started(experiment, len(planned), len(planned) - len(trials), location)
    if not trials:
        return
    with ExitStack() as stack:
        if joins := joins_cluster(address):
            stack.enter_context(joined_cluster(address, [experiment, *experiments.values()]))
        resources = replace(available_resources(joins), for_trial=True)
        context = SweepContext(
            experiment.without_secrets(), location, resources, {one.name: one.seed for one in planned}
        )
        usable = _first_usable(context, trials)
        stack.enter_context(ray_session(address, experiment.ray_runtime_env()))
        stack.enter_context(terminating_as_interrupt())
        if joins:
            await_resources(trial_bundles(usable, resources), watcher.say)
            check_nodes(usable, location, watcher.say)

        write_sweep(mirror.path, SweepRecord(experiment.stored(), planned))
        mirror.push()
        keeper = _Bookkeeper(location, watcher, {trial.name for trial in trials})
        bundles = _prepare(context, trials, keeper)
        if joins:
            await_resources(max(bundles.values(), key=len), watcher.say)  # the sweep may vary the workers
        _clear_tune_folder(location)
        _tune(context, [trial for trial in trials if trial.name in bundles], bundles, scheduler, keeper)
        _clear_tune_folder(location)
    if keeper.open_trials:
        for name in keeper.open_trials:
            with _trial_record(location / name) as run:
                if run.record()["status"] == "running":
                    run.update(status="interrupted")
        raise KeyboardInterrupt(f"{len(keeper.open_trials)} trials are not over. --resume goes on in {location}.")


def _first_usable(context: SweepContext, trials: Sequence[PlannedTrial]) -> Experiment:
    """One trial that cannot start is a failed trial. If none can, the file is at fault."""
    errors = []
    for trial in trials:
        try:
            return resolved_trial(context, trial.name, trial.values)[0]
        except InputError as error:
            errors.append(error)
    raise errors[0]
