"""Trains an experiment, from its file to a finished run folder."""

from collections.abc import Sequence
from typing import Any

from runsleuth.collector import collector_paused
from runsleuth.experiment.yaml_reader import Document
from runsleuth.launch.jobs.driver import prepare_driver
from runsleuth.launch.preparation import open_run
from runsleuth.launch.watchers import RunWatcher


def train(
    file: str | Document | None,
    watcher: RunWatcher,
    *,
    out: str | None = None,
    overrides: Sequence[str] = (),
    resume: bool = False,
    allow_changed: bool = False,
    address: str | None = None,
) -> dict[str, Any]:
    """Train an experiment, and return the run's folder, its last counts, its final scores and its findings.

    With no file, it trains the quickstart, or with `resume` the experiment that is stored in `out`.
    """
    if not isinstance(file, Document):
        out = prepare_driver(file, out, resume)
    with open_run(file, overrides, out, resume, allow_changed) as (experiment, facts, mirror):
        # Ray and torch take seconds to import, so the checks come first.
        with collector_paused():
            from runsleuth.analysis.findings.diagnosis import diagnose
            from runsleuth.launch.launcher import launch

        result = launch(experiment, facts, mirror, address, watcher)
    return result | diagnose(result["run"])
