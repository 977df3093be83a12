"""Which changes to an experiment a resumed run can honour."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runsleuth.errors import InputError
from runsleuth.experiment.fields import AUTO
from runsleuth.experiment.moves import Moves
from runsleuth.experiment.schema import Experiment, checked
from runsleuth.runs.folder import flattened
from runsleuth.runs.sources import is_path
from runsleuth.runs.sweeps import PlannedTrial, SweepRecord

# By the start of the dotted key, or with a space by the whole of it, with the reason.
FIXED = {
    "algorithm": "the checkpoint is another algorithm's",
    "seed": "the run has already begun from its seed",
    "model.": "the stored weights belong to the old network",
    "training.normalize_": "the stored weights were learned on the old scale",
    "training.baseline ": "the checkpoint has the old networks",
    "env.": "the results and the best checkpoint were judged on the old env",
    "logs": "the results and the best checkpoint were judged on the old logs",
    "evaluation.env": "the best checkpoint was judged the old way",
    "evaluation.episodes": "the best checkpoint was judged the old way",
}
FREE_IN_A_SWEEP = ("stop.", "workers.", "checkpoint.", "runtime_env", "sweep.seeds", "sweep.samples")
MISSING = "unset"


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each dotted key that differs, with its old and its new value. A key that is absent counts as None."""
    old, new = flattened(before, "."), flattened(after, ".")
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _shown(value: Any) -> str:
    if value is None:
        return MISSING
    return repr(value) if is_path(value) else f"{value!r:.80}"  # two paths may differ only near their ends


def refusal(key: str, old: Any, new: Any, reason: str) -> InputError:
    message = f'cannot resume with "{key}" changed from {_shown(old)} to {_shown(new)}: {reason}'
    if is_path(old) and is_path(new):
        message += ". If it is the same file, leave a symbolic link to it in the old place."
    return InputError(message)


def _phase_names(experiment: Mapping[str, Any]) -> list[str]:
    return [phase["name"] for phase in (experiment.get("curriculum") or {}).get("phases", [])]


def _changes(stored: Mapping[str, Any], asked: Experiment, moves: Moves) -> dict[str, tuple[Any, Any]]:
    """Validated again, so that a key which a later release has added has its default on both sides."""
    changes = changed_keys(checked(stored).model_dump(), asked.stored())
    return {key: (old, new) for key, (old, new) in changes.items() if not moves.is_same(key, old, new)}


def check_same_sweep(
    experiment: Experiment, trials: Sequence[PlannedTrial], record: SweepRecord, project_folders: Sequence[Path]
) -> None:
    """Trials that are over must stay comparable with the rest, so little may change but how far the sweep goes."""
    moves = Moves(project_folders, record.fingerprints)
    for key, (old, new) in _changes(record.experiment, experiment, moves).items():
        if not key.startswith(FREE_IN_A_SWEEP):
            raise refusal(key, old, new, "the trials so far could not be compared with the rest")
    planned = {trial.name: trial.values for trial in trials}
    for trial in record.trials:
        if not moves.is_same(trial.name, trial.values, planned.get(trial.name)):
            raise InputError(
                f"cannot resume without the trial {trial.name}: sweep.seeds and sweep.samples may only grow"
            )


def resumed(
    experiment: Experiment, record: Mapping[str, Any], provenance: Mapping[str, Any], project_folders: Sequence[Path]
) -> Experiment:
    """Return the experiment to go on with, in which `auto` keeps the value that it was given when the run began."""
    stored = record["experiment"]
    asked = experiment.model_dump()
    moves = Moves(project_folders, record.get("fingerprints", {}), record.get("env", {}))
    for key, (old, new) in _changes(stored, experiment, moves).items():
        for start, reason in FIXED.items():
            if f"{key} ".startswith(start):
                raise refusal(key, old, new, reason)
    for key, (old, new) in changed_keys(record.get("env", provenance), provenance).items():
        raise refusal(key, old, new, "the data is not what the run began on")
    old, new = _phase_names(stored), _phase_names(asked)
    if new[: len(old)] != old or bool(old) != bool(new):
        raise refusal("curriculum.phases", old, new, "phases can only be added at the end")
    kept = {key: stored["workers"][key] for key, value in asked["workers"].items() if value == AUTO}
    kept.pop("gpus_per_learner", None)  # a GPU may have come or gone, and changes nothing but the speed
    return experiment.model_copy(update={"workers": experiment.workers.model_copy(update=kept)})
