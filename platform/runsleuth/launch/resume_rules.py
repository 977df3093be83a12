"""Decides whether a stored run or sweep has more to do, and which settings may change when it resumes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runsleuth.algorithms.registry import checked
from runsleuth.errors import InputError
from runsleuth.files import warn_of_damage
from runsleuth.launch.lr_schedule_end import step_limit
from runsleuth.redaction import redacted
from runsleuth.runs.fingerprints import JOB_FOLDER, is_path
from runsleuth.runs.folder import RunFolder, flattened
from runsleuth.runs.local_store import URI_KEY, store_path, tracking_uri
from runsleuth.runs.relocation import SettingMatcher
from runsleuth.runs.shared_wrappers import is_outdated
from runsleuth.runs.sweeps import PlannedTrial, SweepRecord
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import Experiment
from runsleuth.schema.fields import AUTO

# What a resumed run may not change, with the reason: whole dotted keys, and then all keys that start in a given way.
FIXED_KEYS = {
    "algorithm": "the checkpoint is another algorithm's",
    "seed": "the run has already begun from its seed",
    "training.baseline": "the checkpoint has the old networks",
    "training.held_out": "the run has trained on all the other episodes",
    "logs": "the results and the best checkpoint were judged on the old logs",
}
FIXED_PREFIXES = {
    "model.": "the stored weights belong to the old network",
    "policies": "the stored weights belong to the old policies",
    "training.normalize_": "the stored weights were learned on the old scale",
    "env.": "the results and the best checkpoint were judged on the old env",
    "evaluation.env": "the best checkpoint was judged the old way",
    "evaluation.wrappers": "the best checkpoint was judged the old way",
    "evaluation.episodes": "the best checkpoint was judged the old way",
}
# Of those, --allow-changed frees the keys that start in these ways.
ENV_SETTINGS = ("env.config", "env.wrappers", "evaluation.env", "evaluation.wrappers", "logs")
REMEDY = "To go on all the same, add --allow-changed"
WITHOUT_EFFECT_ON_RESULTS = ("env.vectorization", "trackers")
FREE_IN_A_SWEEP = ("stop.", "workers.", "checkpoint.", "runtime_env", "sweep.seeds", "sweep.samples")
MAX_FILES_SHOWN = 5
REWARD_KEYS = ("env.reward_components", "env.reward_weights")  # No score depends on them, so a run may change them.
# A sweep that was stopped for a name that its env does not give may correct these.
NAMING_KEYS = ("sweep.metric", "sweep.mode", "evaluation.metric", "evaluation.mode", "curriculum.", *REWARD_KEYS)


class Change(NamedTuple):
    """The two values of a key that differs between two experiments."""

    old: Any
    new: Any


def share_done(experiment: Experiment, row: Mapping[str, Any]) -> float:
    """Return how far towards the experiment's `stop` a row of results is. From 1 up, the run is complete."""
    share = experiment.stop.share_done(row["env_steps"], row["iteration"], row["seconds"])
    steps: int = row["env_steps"]
    return max(share, steps / step_limit(experiment))


def trial_is_complete(trial: RunFolder, experiment: Experiment) -> bool:
    """Tell whether a resumed sweep leaves this trial as it is.

    A failed trial gets another try, and a finished one goes on if `stop` has been raised.
    """
    if not trial.exists():
        return False
    status: str = trial.record()["status"]
    if status != "finished":
        return status == "stopped"
    if is_outdated(trial.record().get("evaluation_base", {})):  # It is evaluated again, as the other trials will be.
        return False
    rows = trial.intact_results()
    return bool(rows) and share_done(experiment, rows[-1]) >= 1


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Change]:
    """Return each dotted key that differs, with its old and its new value. A key that is absent counts as None."""
    old = flattened(before, ".")
    new = flattened(after, ".")
    return {key: Change(old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _shown(value: object) -> str:
    if value is None:
        return "unset"
    if is_path(value):  # Two paths may differ only near their ends.
        return repr(value)
    return f"{value!r:.80}"


def _refusal(key: str, change: Change, reason: str) -> InputError:
    old, new = (_shown(redacted(value, key)) for value in change)
    message = f'cannot resume with "{key}" changed from {old} to {new}: {reason}'
    if is_path(change.old) and is_path(change.new):
        message += ". If it is the same file, leave a symbolic link to it in the old place"
    if key.startswith(ENV_SETTINGS):
        message += f". {REMEDY}."
    return InputError(message)


def refuse_changed_files(files: Sequence[str]) -> None:
    """Refuse to join results from before a change to the env's code or data with results from after it."""
    if files:
        more = f" and {len(files) - MAX_FILES_SHOWN} more" if len(files) > MAX_FILES_SHOWN else ""
        raise InputError(
            f"cannot resume, since the env's code or data has changed: {', '.join(files[:MAX_FILES_SHOWN])}{more}. "
            f"The results so far are of the old env. Undo the change, or choose another --out. {REMEDY}."
        )


def _matcher(record: Mapping[str, Any], project_folders: Sequence[Path]) -> SettingMatcher:
    return SettingMatcher(project_folders, record.get("fingerprints", {}), record.get("env", {}))


def _real_changes(stored: Mapping[str, Any], asked: Experiment, matcher: SettingMatcher) -> dict[str, Change]:
    """Return the keys that differ by more than the move of a file."""
    # The stored experiment is validated again, so that a key which a later release added has its default on both sides.
    changes = changed_keys(checked(stored).model_dump(), asked.stored())
    changes = {key: change for key, change in changes.items() if not key.startswith(WITHOUT_EFFECT_ON_RESULTS)}
    return {key: change for key, change in changes.items() if not matcher.is_same(key, change.old, change.new)}


def has_other_env_settings(record: Mapping[str, Any], experiment: Experiment, run: Path) -> bool:
    """Tell whether the env's settings differ from those in the record of `run` by more than the move of a file."""
    matcher = _matcher(record, [experiment.origin.folder or Path.cwd(), run])
    return any(key.startswith(ENV_SETTINGS) for key in _real_changes(record["experiment"], experiment, matcher))


def with_stored_clip(experiment: Experiment, stored: Mapping[str, Any]) -> Experiment:
    """Return the experiment with the stored `adjoint_clip` in place of `auto`, whose choice may have changed since."""
    if str(experiment.adjoint_clip) != AUTO:
        return experiment
    return experiment.model_copy(update={"adjoint_clip": checked(stored).adjoint_clip})


def _check_store_is_there(stored: Mapping[str, Any], asked: Experiment, project_folders: Sequence[Path]) -> None:
    """Refuse or warn if the run's local MLflow store is gone, since MLflow would silently start a new one."""
    uri = tracking_uri(asked.stored())
    store = store_path(uri)
    if store is None or uri != tracking_uri(stored) or os.path.exists(store):
        return
    may_be_on_a_new_machine = any(JOB_FOLDER.match(str(folder)) for folder in project_folders)
    if not os.path.exists(store.parent) and not may_be_on_a_new_machine:
        raise InputError(
            f"cannot resume with the MLflow store {store}, whose folder is gone. "
            f"Name its new place with --set {URI_KEY}=URI, or go on without it with --set trackers.mlflow=false."
        )
    warn_of_damage(f"the MLflow store {store} is gone, so a new one is started there.")


def check_same_sweep(
    experiment: Experiment,
    trials: Sequence[PlannedTrial],
    record: SweepRecord,
    project_folders: Sequence[Path],
    *,
    allow_changed: bool = False,
) -> None:
    """Refuse to resume a sweep with changes that would make its earlier trials incomparable with the rest."""
    matcher = SettingMatcher(project_folders, record.fingerprints)
    free = FREE_IN_A_SWEEP + (NAMING_KEYS if record.lacks_metric else ()) + (ENV_SETTINGS if allow_changed else ())
    for key, change in _real_changes(record.experiment, experiment, matcher).items():
        if not key.startswith(free):
            raise _refusal(key, change, "the trials so far could not be compared with the rest")
    planned = {trial.name: trial.values for trial in trials}
    for trial in record.trials:
        if not matcher.is_same(trial.name, trial.values, planned.get(trial.name)):
            raise InputError(
                f"cannot resume without the trial {trial.name}: sweep.seeds and sweep.samples may only grow"
            )
    _check_store_is_there(record.experiment, experiment, project_folders)


def _why_fixed(key: str) -> str | None:
    """Return the reason for which a dotted key may not change, or None if it may."""
    for prefix, reason in FIXED_PREFIXES.items():
        if key.startswith(prefix) and not key.startswith(REWARD_KEYS):
            return reason
    return FIXED_KEYS.get(key)


def _phase_names(experiment: Mapping[str, Any]) -> list[str]:
    curriculum = experiment.get("curriculum") or {}
    return [phase["name"] for phase in curriculum.get("phases") or []]


def _check_phases(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    old = _phase_names(stored)
    new = _phase_names(asked)
    gains_a_curriculum = bool(new) and not old
    if gains_a_curriculum or new[: len(old)] != old:
        raise _refusal("curriculum.phases", Change(old, new), "phases can only be added at the end")


def _only_adds_tasks(change: Change) -> bool:
    """Tell whether the tasks so far are the same, but for their reward weights."""
    old, new = ([task | {"reward_weights": None} for task in tasks or []] for tasks in change)
    return bool(old) and new[: len(old)] == old


def resumed(
    experiment: Experiment,
    record: Mapping[str, Any],
    facts: EnvFacts,
    project_folders: Sequence[Path],
    *,
    allow_changed: bool = False,
) -> Experiment:
    """Return the experiment to resume with, in which `auto` keeps the value that it was given when the run began.

    Raise `InputError` for a setting that may not change. `facts` describe the env as it is now.
    """
    stored = record["experiment"]
    experiment = with_stored_clip(experiment, stored)
    asked = experiment.model_dump()
    for key, change in _real_changes(stored, experiment, _matcher(record, project_folders)).items():
        reason = _why_fixed(key)
        if reason and not (allow_changed and key.startswith(ENV_SETTINGS)):
            raise _refusal(key, change, reason)
        if key == "curriculum.tasks" and not _only_adds_tasks(change):
            raise _refusal(key, change, "tasks can only be added at the end")
    if not allow_changed:
        for key, change in changed_keys(record.get("env", facts.provenance), facts.provenance).items():
            raise _refusal(key, change, f"the data is not what the run began on. {REMEDY}.")
    _check_phases(stored, asked)
    _check_store_is_there(stored, experiment, project_folders)

    kept = {key: stored["workers"][key] for key, value in asked["workers"].items() if value == AUTO}
    kept.pop("gpus_per_learner", None)  # A GPU may have come or gone, and changes nothing but the speed.
    return experiment.model_copy(update={"workers": experiment.workers.model_copy(update=kept)})
