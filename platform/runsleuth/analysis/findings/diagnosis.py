"""Runs the checks on stored runs."""

import os
from collections.abc import Iterable
from typing import TypedDict

from runsleuth.analysis.findings.checks import CHECKS
from runsleuth.analysis.findings.history import History
from runsleuth.analysis.trial import Trial
from runsleuth.analysis.trials import open_trials


class Finding(TypedDict):
    """One thing that went wrong in one run."""

    kind: str
    run: str  # the trial's name
    message: str
    env_steps: int
    component: str | None


def findings_of(trial: Trial) -> list[Finding]:
    """Return what the checks find in one run, causes before symptoms."""
    if not len(trial.rows):
        return []
    history = History(trial)
    findings: dict[str, Finding] = {}
    for kind, check in CHECKS.items():
        is_skipped = findings.keys() & check.explained_by or (check.judges_scores and history.agents_may_compete)
        seen = None if is_skipped else next(check.observe(history), None)
        blamed = {finding["component"] for finding in findings.values()} - {None}
        if seen and seen.component not in blamed:  # Two findings on one component would advise two weights.
            findings[kind] = Finding(
                kind=kind, run=trial.name, message=seen.message, env_steps=seen.env_steps, component=seen.component
            )
    return list(findings.values())


def grouped(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Group the findings of one kind and component, so that a sweep's reader sees each of them once."""
    groups: dict[tuple[str, str | None], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding["kind"], finding["component"]), []).append(finding)
    return list(groups.values())


def diagnose(path: str | os.PathLike[str]) -> dict[str, list[Finding]]:
    """Return the findings on each run in or below a folder or an s3:// prefix, as `diagnose --json` prints them."""
    with open_trials([path], episodes=True) as trials:
        return {"findings": [finding for trial in trials for finding in findings_of(trial)]}
