"""Implements `init_from`: checks another agent's weights against an experiment, and starts a run from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runsleuth.agents.exported import FOR_TRAINING_ONLY, GRAPH_FILE, ranks_slates
from runsleuth.agents.stored_module import network_name, weight_difference
from runsleuth.agents.trained import SHIPPED_WEIGHTS, TrainedAgent, is_stored, open_source
from runsleuth.algorithms.networks import new_module
from runsleuth.algorithms.registry import algorithm_of
from runsleuth.envs.adapter import first_difference
from runsleuth.envs.critic_only import CRITIC_ONLY, policy_interface
from runsleuth.envs.layout import images_in
from runsleuth.errors import InputError
from runsleuth.experiment.preflight import preflight
from runsleuth.launch.sweep.plan import is_searched, plan, seeds_of, sweep_of, trial_experiment
from runsleuth.models.architecture import NATURE_FEATURES, has_user_encoder, has_user_network, stored_images
from runsleuth.runs.checkpoint import COUNTS, Checkpoint, Tensors, save_checkpoint
from runsleuth.runs.folder import RunFolder
from runsleuth.runs.relocation import SettingMatcher
from runsleuth.runs.storage import S3, Location
from runsleuth.runs.sweeps import PlannedTrial
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import MODULE_KEYS, Experiment
from runsleuth.schema.model import Model

TARGET = "target."  # before the names of a lagging copy
OBSERVATION_MOMENTS = "observation_moments.mean"
RETURN_MOMENTS = "return_moments.mean"


def _checkpoint(policy: dict[str, Any], weights: Tensors) -> Checkpoint:
    """Return a checkpoint at iteration 0 with these weights, and no optimizer state."""
    return Checkpoint(weights, optimizer={}, policy=policy, progress=dict.fromkeys(COUNTS, 0) | {"curriculum": None})


@dataclass(frozen=True)
class WarmStart:
    """The weights from which a run begins, and their description, as a checkpoint has them."""

    policy: dict[str, Any]
    weights: Tensors
    note: str  # a line for the user

    def checkpoint_over(self, fresh: Tensors) -> Checkpoint:
        """Return a checkpoint of the `fresh` weights, with the source's laid over them, also in a target network."""
        weights = {name: self.weights.get(name.removeprefix(TARGET), value) for name, value in fresh.items()}
        return _checkpoint(self.policy, weights)


@contextmanager
def _errors_prefixed(key: str = "init_from") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from error


def weights_to_ship(experiments: Iterable[Experiment], scratch: Path) -> dict[str, Path]:
    """Write the weights of each local `init_from` and teacher into a folder to ship.

    Return those, by the path that nodes look up. A source that is not on this machine is skipped: it may be on the
    nodes, or no longer be needed.
    """
    names = {name: key for experiment in experiments for key, name in experiment.trained_agents().items()}
    folders = {}
    for number, name in enumerate(sorted(name for name in names if not name.startswith(S3) and is_stored(name))):
        with _errors_prefixed(names[name]):
            source = open_source(name)
        weights = {key: value for key, value in source.weights.items() if not key.startswith(TARGET)}
        folder = save_checkpoint(scratch / str(number), _checkpoint(source.description, weights))
        if source.graph:
            (folder / GRAPH_FILE).write_bytes(source.graph)
        folders[str(Path(name, SHIPPED_WEIGHTS))] = folder
    return folders


def _kind_of_encoder(model: Mapping[str, Any]) -> str | None:
    """Describe an encoder for comparison. All of the user's count as one, since a class may have been renamed."""
    if has_user_encoder(model):
        return "your own"
    encoder = model.get("encoder")
    return encoder and f"{encoder['id']} of {encoder['config'].get('features', NATURE_FEATURES)} features"


def _layout(model: Mapping[str, Any], *, normalizes: bool) -> dict[str, object]:
    """Return the settings that must be the same on both sides, by their keys in an experiment."""
    layout: dict[str, object] = {
        "model.module": "your own" if model["module"] else None,
        "training.normalize_observations": normalizes,
    }
    if model["module"]:
        return layout
    return layout | {
        "model.encoder": _kind_of_encoder(model),
        "model.memory": model["memory"],
        "model.memory_size": model["memory"] and model["memory_size"],
        "model.hidden": model["hidden"],
        "model.activation": model["activation"] if model["hidden"] else None,
    }


def _has_critic(source: TrainedAgent) -> bool:
    """Say whether the weights hold a built-in value network, or the return normaliser of a user's module."""
    return any(name.startswith(("value.", "critics.", RETURN_MOMENTS)) for name in source.weights)


def _shown(value: object) -> str:
    if value is None:
        return "unset"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _setting_difference(source: TrainedAgent, experiment: Experiment) -> str | None:
    training = experiment.training.model_dump()
    stored_model = Model().model_dump() | source.description | {"hidden": source.hidden}
    before = _layout(stored_model, normalizes=OBSERVATION_MOMENTS in source.weights)
    now = _layout(experiment.model.model_dump(), normalizes=bool(training.get("normalize_observations")))
    if _has_critic(source) and algorithm_of(experiment).has_critic:  # Values are learned on this scale.
        before["training.normalize_rewards"] = RETURN_MOMENTS in source.weights
        now["training.normalize_rewards"] = bool(training.get("normalize_rewards"))
    differences = [
        f"{key} was {_shown(before[key])} in training and is {_shown(value)} here"
        for key, value in now.items()
        if before.get(key, value) != value
    ]
    if differences:  # All are named at once, since two algorithms' defaults may differ in several.
        return "; ".join(differences)
    written = experiment.model.model_dump(exclude_defaults=True)
    if written.get("log_std_init") not in (None, stored_model["log_std_init"]):
        return "it brings its own deviations, so model.log_std_init would have no effect. Leave that out."
    temperature = written.get("initial_temperature")
    if "log_temperature" in source.weights and temperature not in (None, stored_model["initial_temperature"]):
        return "it brings its own temperature, so model.initial_temperature would have no effect. Leave that out."
    return None


def _difference(source: TrainedAgent, experiment: Experiment, facts: EnvFacts) -> str | None:
    """Describe the first way in which a source does not fit. None means that it does."""
    if ranks_slates(source.description):
        return "it ranks slates, and does not act in an env"
    if source.description.get("squashed") != experiment.model.implied.get("squashed"):
        return "only sac squashes its actions, so its weights and those of another algorithm mean different things"
    difference = first_difference(source.description, facts.interface) or _setting_difference(source, experiment)
    before, now = source.description.get(CRITIC_ONLY, []), facts.interface[CRITIC_ONLY]
    if difference and before != now and source.description["observation"] == facts.interface["observation"]:
        return f"model.critic_only was {before} in training and is {now} here"
    model = experiment.model.model_dump()
    if difference or not has_user_network(model):
        return difference
    difference = weight_difference(source.weights, new_module(experiment, facts, critic=False))
    return difference and f"{network_name(model)} has other layers: {difference}"


def _note(name: Location, source: TrainedAgent, experiment: Experiment, has_other_inputs: bool) -> str:
    note = f"Starting from the weights of {name}."
    needs_built_in_critic = algorithm_of(experiment).has_critic and not experiment.model.module
    if needs_built_in_critic and not _has_critic(source):
        return (
            f"{note} It has no value network{' for these inputs' if has_other_inputs else ''}, so that starts afresh."
        )
    return note


def warm_start(experiment: Experiment, facts: EnvFacts) -> WarmStart | None:
    """Return what `init_from` gives a run that has no checkpoint, or raise `InputError` if that does not fit."""
    if experiment.init_from is None:
        return None
    if not experiment.env:
        raise InputError(f"init_from does not apply to {experiment.algorithm}, which learns from logs")
    with _errors_prefixed():
        source = open_source(experiment.init_from)
    name = Location(experiment.init_from)
    has_other_inputs = any(
        source.description.get(key, []) != facts.interface[key] for key in ("observation", CRITIC_ONLY)
    )
    if has_other_inputs:  # The policy may fit all the same, and the critic cannot.
        policy = {key: value for key, value in source.weights.items() if not key.startswith(FOR_TRAINING_ONLY)}
        source = replace(source, weights=policy)
    difference = _difference(source, experiment, facts)
    if difference:
        raise InputError(f"init_from {name} does not fit this experiment: {difference}")
    note = _note(name, source, experiment, has_other_inputs)
    if _reads_images_as_vectors(source, experiment, facts):
        note += " Like it, this run reads images in its observations as vectors."
    return WarmStart(source.description, source.weights, note)


def _reads_images_as_vectors(source: TrainedAgent, experiment: Experiment, facts: EnvFacts) -> bool:
    observation = policy_interface(facts.interface)["observation"]
    is_built_in = not has_user_network(experiment.model.model_dump())
    return is_built_in and len(stored_images(observation, source.weights)) < len(images_in(observation))


def _yet_to_begin(sweep: Experiment, known: Sequence[PlannedTrial], folder: Path) -> list[PlannedTrial]:
    """Return the trials that have no checkpoint, and examples of those that a search has still to choose."""
    runs = {trial.name: RunFolder(folder / trial.name) for trial in known}
    begun = {name for name, run in runs.items() if run.exists() and run.record().get("checkpointed")}
    will_choose = is_searched(sweep) and len(known) < sweep_of(sweep).samples * len(seeds_of(sweep))
    return [trial for trial in known if trial.name not in begun] + (plan(sweep) if will_choose else [])


def check_warm_starts(sweep: Experiment, known: Sequence[PlannedTrial], folder: Path) -> None:
    """Refuse a sweep if a trial that is yet to begin does not fit its source."""
    if not sweep.init_from and "init_from" not in sweep_of(sweep).space:
        return
    distinct = {}
    for planned in _yet_to_begin(sweep, known, folder):
        trial = trial_experiment(sweep, planned.seed, planned.values)
        if trial.init_from:
            normalizers = trial.training.model_dump(include=MODULE_KEYS)
            distinct[repr((trial.init_from, trial.algorithm, trial.env, trial.model, normalizers))] = trial
    for trial in distinct.values():
        try:
            facts = preflight(trial)
        except InputError:
            continue  # The sweep records such a trial as failed, and goes on with the others.
        warm_start(trial, facts)


def check_same_source(stored: Mapping[str, Any], experiment: Experiment, project_folders: Sequence[Path]) -> None:
    """Refuse to resume a run from another source than it began with. Leaving the key out changes nothing."""
    asked = experiment.init_from
    if asked and not SettingMatcher(project_folders).is_same("init_from", stored.get("init_from"), asked):
        raise InputError(
            f'cannot resume with "init_from" changed from {_shown(stored.get("init_from"))} to {asked}: '
            "the run has weights of its own by now"
        )
