"""Runs a sweep, from its file to its leaderboard."""

from collections.abc import Sequence
from typing import Any

from runsleuth.collector import collector_paused
from runsleuth.experiment.yaml_reader import Document
from runsleuth.launch.jobs.driver import prepare_driver
from runsleuth.launch.preparation import open_sweep
from runsleuth.launch.watchers import SweepWatcher
from runsleuth.schema.experiment import Experiment


def _tracked_as_group(experiment: Experiment, group: str) -> Experiment:
    if experiment.trackers is None:
        return experiment
    return experiment.model_copy(update={"trackers": experiment.trackers.grouped(group)})


def sweep(
    file: str | Document,
    watcher: SweepWatcher,
    *,
    out: str | None = None,
    overrides: Sequence[str] = (),
    resume: bool = False,
    allow_changed: bool = False,
    address: str | None = None,
) -> dict[str, Any]:
    """Train every setting at every seed, and return the sweep's folder, its leaderboard, winner and findings."""
    if not isinstance(file, Document):
        out = prepare_driver(file, out, resume, "sweep")
    with open_sweep(file, overrides, out, resume, allow_changed) as (experiment, trials, mirror):
        # Ray and torch take seconds to import, so the checks come first.
        with collector_paused():
            from runsleuth.analysis.findings.diagnosis import diagnose
            from runsleuth.launch.sweep.leaderboard import summarize_sweep
            from runsleuth.launch.sweep.tuner import run_trials

        run_trials(_tracked_as_group(experiment, mirror.location.name), trials, mirror, address, watcher, allow_changed)
        return summarize_sweep(experiment, mirror) | diagnose(mirror.location.text)
