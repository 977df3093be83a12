"""Runs a sweep's trials on Ray Tune.

Tune schedules and retries them. The sweep's state is in `sweep.json` and the trials' run folders, and not in Tune's
pickles. So a resumed sweep is simply a new Tune run of the trials that are not over.
"""

import logging
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from pyarrow import fs
from ray import tune
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import Searcher

from runsleuth.cluster.ray_private import autoscales, has_local_gpus, without_callback_census
from runsleuth.cluster.session import joins_cluster, ray_session
from runsleuth.errors import InputError, WorkError
from runsleuth.experiment.workers import Resources, env_index_count, trial_bundles, why_gpus_are_idle
from runsleuth.launch.env_changes import changed_files
from runsleuth.launch.interrupts import handling_signals, terminating_as_interrupt
from runsleuth.launch.readiness import await_resources, check_added_gpus, check_nodes, counted_resources, joined_cluster
from runsleuth.launch.resume_rules import has_other_env_settings, trial_is_complete
from runsleuth.launch.sweep.admission import RETRIES, Admission, Preflights, StatusRecorder, TrialConfig
from runsleuth.launch.sweep.plan import is_searched, plan, sweep_of, trial_experiment, trials_of_setting
from runsleuth.launch.sweep.schedulers import make_scheduler
from runsleuth.launch.sweep.scoring import has_metric
from runsleuth.launch.sweep.trial import (
    HAS_METRIC,
    MISSING_METRIC,
    SweepContext,
    TrialTrainable,
)
from runsleuth.launch.watchers import SweepWatcher
from runsleuth.runs.folder import RunFolder
from runsleuth.runs.lock import await_release
from runsleuth.runs.scores import distortion_warning
from runsleuth.runs.storage import FolderInUseError, Location, Mirror
from runsleuth.runs.sweeps import PlannedTrial
from runsleuth.schema.experiment import Experiment

TUNE_FOLDER = ".tune"  # Tune's working files, which are of no use once it returns
TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # A trial writes its own results.
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output has a banner that no verbosity turns off.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # Only a result at a milestone has a score.
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",  # `await_resources` has checked them.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # `_passing_on_ctrl_c` handles it.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # An env finds its files in the same current folder as under `train`.
    "TUNE_FORCE_TRIAL_CLEANUP_S": "60",  # An interrupted trial needs time to save.
}
# A private cluster would start a worker on each core, and discard them, since Tune's actors have a runtime_env.
CLUSTER_VARIABLES = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


class _MetricGuard(tune.Stopper):
    """Stops the whole sweep when a trial's results should have the metric by now, and no trial's ever have."""

    def __init__(self, is_known: bool) -> None:
        self._is_known = is_known
        self.error_message: str | None = None

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self._is_known = self._is_known or result.get(HAS_METRIC, False)
        if not self._is_known and not self.error_message:
            self.error_message = result.get(MISSING_METRIC)
        return False

    def stop_all(self) -> bool:
        return self.error_message is not None


def _with_current_values(trial: PlannedTrial, run: RunFolder) -> PlannedTrial:
    """Give a clone the values that PBT chose. Any other trial keeps the plan's, whose paths follow a moved project."""
    record = run.record() if run.exists() else {}
    return replace(trial, values=record["values"]) if record.get("clones") else trial


def _trained_on_old_env(run: RunFolder, experiment: Experiment) -> bool:
    """Tell whether the env's code, data or settings have changed since the trial last trained."""
    record = run.record() if run.exists() else {}
    if not record.get("checkpointed") and not run.checkpoint_folders():  # It will start from scratch.
        return False
    return bool(changed_files(record, experiment)) or has_other_env_settings(record, experiment, run.path)


def _await_earlier_trials(locations: Sequence[Location]) -> None:
    """Refuse to resume while a process of an earlier sweep still writes to one of the trials."""
    try:
        await_release(locations)
    except FolderInUseError as error:
        raise FolderInUseError(
            f'cannot resume: {error}. End the "writer" that its run.json names, and try again.'
        ) from error


def _first_env_indices(experiments: Mapping[str, Experiment]) -> dict[str, int]:
    """Give each trial its own range of env indices, and return where each range starts.

    All ranges have the size of the largest, because a PBT clone takes over its donor's number of workers.
    """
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
    """At Ctrl-C, stop Tune and also set the trials' stop flag, since Tune cannot reach a trial in mid-step."""

    def request_stop() -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=context.stopping.set).start()  # The main thread may be inside a call to Ray.
        signal.raise_signal(signal.SIGUSR1)  # Once Tune runs, it takes this as its own request to stop.

    with handling_signals(_raise_interrupt, signal.SIGUSR1), handling_signals(request_stop, signal.SIGINT):
        yield


def _run_tune(
    context: SweepContext,
    plans: Sequence[TrialConfig] | Searcher,
    *,
    scheduler: TrialScheduler | None,
    recorder: StatusRecorder,
    guard: _MetricGuard,
) -> None:
    """Run the trials until all are over, or until Ctrl-C."""
    trainable = tune.with_resources(
        tune.with_parameters(TrialTrainable, context=context),
        lambda config: tune.PlacementGroupFactory(config["plan"]["bundles"]),
    )
    storage = PurePosixPath((context.location / TUNE_FOLDER).path)
    searcher = plans if isinstance(plans, Searcher) else None
    tuner = tune.Tuner(
        trainable,
        param_space={} if isinstance(plans, Searcher) else {"plan": tune.grid_search(plans)},
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            num_samples=-1 if searcher else 1,  # A searcher says itself when it has finished.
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
            stop=guard,
            verbose=0,
            progress_reporter=tune.CLIReporter(),  # The one for notebooks would clear what we have printed.
        ),
    )
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # The watcher says in one line how each trial ends.
    with _default_variables(TUNE_VARIABLES), _passing_on_ctrl_c(context), without_callback_census():
        tuner.fit()


def _all_trials(experiment: Experiment, planned: Sequence[PlannedTrial]) -> Sequence[PlannedTrial]:
    """Return every trial that the sweep may run. Under Optuna these have only names and seeds, and no values."""
    if not is_searched(experiment):
        return planned
    numbers = range(1, sweep_of(experiment).samples + 1)
    return [trial for number in numbers for trial in trials_of_setting(experiment, number, {})]


def _warn_of_distortion(experiment: Experiment, watcher: SweepWatcher) -> None:
    swept = list(sweep_of(experiment).space)
    warning = distortion_warning(experiment.metric, swept, has_curriculum=experiment.curriculum is not None)
    if warning:
        watcher.say(warning)


def _resources(experiments: Iterable[Experiment], trials: int, joins: bool, watcher: SweepWatcher) -> Resources:
    """Return the CPUs and GPUs that the sweep's trials share."""
    may_have_gpus = joins or has_local_gpus()  # Asking torch means importing it.
    with_gpus = may_have_gpus and any(experiment.workers.gpus_per_learner for experiment in experiments)
    resources = counted_resources(joins, watcher.say, with_gpus=with_gpus)
    adds_nodes = joins and resources.gpus > 0 and autoscales()  # It matters only in choosing between GPUs and CPUs.
    return replace(resources, for_trial=True, trials=trials, adds_nodes=adds_nodes)


def _explain_idle_gpus(trials: Sequence[PlannedTrial], admission: Admission, watcher: SweepWatcher) -> None:
    """Say why `auto` has left the GPUs idle, once for each reason."""
    one_for_setting = {repr(trial.values): trial for trial in trials if trial.name in admission.resolved}
    notices = set()
    for trial in one_for_setting.values():
        asked = trial_experiment(admission.experiment, trial.seed, trial.values).workers
        notices.add(why_gpus_are_idle(asked, admission.resolved[trial.name].workers, admission.resources))
    for notice in sorted(filter(None, notices)):
        watcher.say(notice)


def run_trials(
    experiment: Experiment,
    planned: list[PlannedTrial],
    mirror: Mirror,
    address: str | None,
    watcher: SweepWatcher,
    allow_changed: bool,
) -> None:
    """Run those of the planned trials that are not over, and any that a search adds, in the sweep's folder.

    A trial that cannot start counts as failed, and the others go on. Ctrl-C saves the trials and raises
    `KeyboardInterrupt`. If a trial cannot be stored, the others go on, and then `WorkError` is raised.
    """
    location = mirror.location
    runs = {trial.name: RunFolder(mirror.path / trial.name) for trial in planned}
    current = [_with_current_values(trial, runs[trial.name]) for trial in planned]
    experiments = {trial.name: trial_experiment(experiment, trial.seed, trial.values) for trial in current}
    outdated = {name for name, run in runs.items() if allow_changed and _trained_on_old_env(run, experiments[name])}
    # A finished trial that runs again only repeats its last evaluation, so that all are ranked on the same env.
    open_names = {name for name, run in runs.items() if not trial_is_complete(run, experiments[name])}
    open_names |= {name for name in outdated if runs[name].record()["status"] == "finished"}
    trials = [trial for trial in current if trial.name in open_names]
    _await_earlier_trials([location / trial.name for trial in trials if runs[trial.name].exists()])
    stored = [run for run in runs.values() if run.exists()]
    scheduler = make_scheduler(experiment, earlier_runs=[run for run in stored if run.path.name not in outdated])
    seeds = {trial.name: trial.seed for trial in _all_trials(experiment, planned)}
    watcher.started(experiment, len(seeds), len(planned) - len(trials), location)
    _warn_of_distortion(experiment, watcher)
    if outdated:
        watcher.say(
            f"warning: {len(outdated)} of the trials trained on the env as it was before. "
            "Those that had finished are evaluated again, on the env as it is now."
        )

    recorder = StatusRecorder(location, watcher)
    search = None
    examples = []
    if is_searched(experiment):
        from runsleuth.launch.sweep.searcher import TuneSearcher, resumed_search  # Optuna is optional.

        over = [run for name, run in runs.items() if name not in open_names]
        search = resumed_search(experiment, planned, over, recorder)
        trials = trials or search.choose()
        examples = plan(experiment)  # They name every file that a later setting may need.
    if not trials:
        return
    experiments |= {trial.name: trial_experiment(experiment, trial.seed, trial.values) for trial in examples}
    unfailed = [run for run in stored if run.record()["status"] != "failed"]
    guard = _MetricGuard(is_known=any(has_metric(experiment.metric, run.intact_results()) for run in unfailed))

    joins = joins_cluster(address)
    with ExitStack() as stack:
        # Check that the sweep can run, before anything is written.
        if joins:
            stack.enter_context(joined_cluster(address, [experiment, *experiments.values()]))
        resources = _resources(experiments.values(), len(seeds), joins, watcher)
        context = SweepContext(experiment.without_secrets(), location, resources, seeds)
        preflights = Preflights(context, experiment)
        usable = preflights.first_usable([*trials, *examples])
        stack.enter_context(_default_variables(CLUSTER_VARIABLES))
        stack.enter_context(ray_session(address, experiment.ray_runtime_env()))
        stack.enter_context(terminating_as_interrupt())
        if joins:
            await_resources(trial_bundles(usable, resources), watcher.say)
            check_added_gpus(trial_bundles(usable, resources), resources)
            check_nodes(usable.without_secrets(), location, watcher.say)

        # Record the plan and each trial, and run those that can start.
        admission = Admission(experiment, mirror, resources, preflights, recorder, list(planned))
        configs = admission.admit(trials)
        for notice in sorted(filter(None, preflights.notices)):
            watcher.say(notice)
        _explain_idle_gpus(trials, admission, watcher)
        if joins and configs:  # The sweep may vary the workers.
            await_resources(max((config["bundles"] for config in configs), key=len), watcher.say)
        searcher = TuneSearcher(search, admission, configs) if search else None
        if searcher and not searcher.fill():
            return
        context = replace(context, first_env_indices=_first_env_indices(admission.resolved))
        _clear_tune_folder(location)
        _run_tune(context, searcher or configs, scheduler=scheduler, recorder=recorder, guard=guard)
        _clear_tune_folder(location)

    recorder.interrupt_open_trials()
    if guard.error_message:
        admission.store_plan(lacks_metric=True)
        raise InputError(f"{guard.error_message} Correct it, and add --resume to go on in {location}.")
    if recorder.open_trials:
        raise KeyboardInterrupt(f"{len(recorder.open_trials)} trials are not over. --resume goes on in {location}.")
    if recorder.storage_errors:
        name, error = min(recorder.storage_errors.items())
        raise WorkError(
            f"there is no winner yet, as {len(recorder.storage_errors)} of the trials could not be stored. "
            f"{name}: {error.rstrip('.')}. --resume goes on in {location}."
        )
    if search and not search.is_complete:
        raise KeyboardInterrupt(f"The search is not over. --resume goes on in {location}.")
