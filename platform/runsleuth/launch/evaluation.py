"""Runs `evaluate`: finds the agent that a name stands for (a run, an export, a baseline or a class), and scores it."""

import copy
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runsleuth.agents.baselines import untrained_agent
from runsleuth.agents.evaluation import evaluate
from runsleuth.agents.exported import ranks_slates
from runsleuth.agents.trained import TrainedAgent, open_stored
from runsleuth.algorithms.seq2slate.log_source import held_out_split, logs_path
from runsleuth.envs.held_out import SPLIT, held_out_settings, hold_out
from runsleuth.envs.offer import offer_of
from runsleuth.envs.resolver import Env
from runsleuth.envs.wrappers import blaming_layer
from runsleuth.errors import InputError
from runsleuth.experiment.env_evaluator import make_evaluation_env
from runsleuth.experiment.loader import revise
from runsleuth.experiment.yaml_reader import Document
from runsleuth.launch.env_changes import run_fingerprints
from runsleuth.launch.export_trust import check_secrets_are_given, trusted_experiment
from runsleuth.launch.stored_module import AgentBuilder
from runsleuth.runs.fingerprints import same_content
from runsleuth.runs.folder import flattened
from runsleuth.runs.shared_wrappers import SHARED_POSITIONS
from runsleuth.schema.experiment import Experiment
from runsleuth.slates.logs import Logs

# An evaluation reads none of these keys, and checking them would import the code that they name.
FOR_TRAINING_ONLY = ("model", "callbacks", "sweep", "trackers", "init_from", "teacher")
WRAPPER_KEYS = ("env.wrappers", "evaluation.wrappers")
SPLIT_KEYS = {SPLIT, f"env.config.{SPLIT}", f"evaluation.env.{SPLIT}"}


def _as_evaluation_key(assignment: str) -> str:
    """Rewrite a `--set` such as `gravity=2` or `env.config.gravity=2` as `evaluation.env.gravity=2`."""
    if assignment.startswith("env.vectorization="):
        raise InputError(f"--set {assignment}: an evaluation plays one env, so this has no effect. Leave it out.")
    if assignment.startswith("env.reward_weights"):
        raise InputError(f"--set {assignment}: an evaluation is on the env's own reward, so this has no effect.")
    if assignment.startswith(
        ("env.id=", "env.config=", "env.wrappers", "env.reward_components", "env=", "evaluation.")
    ):
        return assignment
    return "evaluation.env." + assignment.removeprefix("env.config.")


@contextmanager
def _naming_keys_as_typed(overrides: Sequence[str]) -> Iterator[None]:
    """Undo `_as_evaluation_key` in the message of an error."""
    try:
        yield
    except InputError as error:
        typed = {_as_evaluation_key(text).partition("=")[0]: text.partition("=")[0] for text in overrides}
        error.args = (re.sub(r"evaluation\.env\.[^\s=:\"]*", lambda key: typed.get(key[0], key[0]), str(error)),)
        raise


def refuse_two_splits(split: str | None, overrides: Sequence[str]) -> None:
    """Refuse overrides that name a split beside `--split`, by its own key or inside a block."""
    if split is None:
        return
    for assignment in overrides:
        key, _, text = assignment.partition("=")
        value = Document(f"--set {key}", numbered=False)
        value.parse(text)
        if SPLIT_KEYS & flattened({key.strip(): value.data}, ".").keys():
            raise InputError(f"--split {split} and --set {key} both choose the split. Keep one.")


def _changes_wrappers(assignment: str) -> bool:
    """Tell whether a `--set` changes the wrappers. Setting only an `id` says where the code is, or trusts it."""
    key, _, _ = assignment.partition("=")
    return key.startswith(WRAPPER_KEYS) and not re.fullmatch(r"\w+\.wrappers\.\d+\.id", key)


def _experiment_of(name: str, trained: TrainedAgent, overrides: Sequence[str]) -> Experiment:
    """Return the agent's experiment, with no limit on the episodes unless `overrides` sets one."""
    stored = trained.source["experiment"]
    data = {key: copy.deepcopy(value) for key, value in stored.items() if key not in FOR_TRAINING_ONLY}
    data["evaluation"]["episodes"] = None
    if data["env"]:
        data["env"]["config"] = trained.source.get("evaluation_base", data["env"]["config"])
        if any(map(_changes_wrappers, overrides)):  # Wrappers that the user sets all count towards the score.
            data["env"]["config"] = {
                name: value for name, value in data["env"]["config"].items() if name != SHARED_POSITIONS
            }
    if not trained.is_export:
        return revise(Document(name, data), Path.cwd(), overrides)
    experiment = revise(Document(name, trusted_experiment(name, data, overrides)), Path.cwd(), overrides)
    check_secrets_are_given(name, experiment)
    return experiment


def experiment_on(env_id: str | None, name: str, overrides: Sequence[str]) -> Experiment:
    """Return an experiment that only names an env, with `overrides` applied. `name` is for messages."""
    data = {"name": name, "env": {"id": env_id}, "stop": {"iterations": 1}}
    return revise(Document(name, data), Path.cwd(), overrides)


def _warn_of_edits(name: str, before: Mapping[str, str], experiment: Experiment) -> None:
    """Name the files of the env's code and data whose fingerprints are no longer those of training."""
    now = run_fingerprints(experiment, outputs=())
    edited = ", ".join(path for path in now if path in before and not same_content(now[path], before[path]))
    if edited:
        print(f"warning: {name} plays on an env that was edited since it trained: {edited}", file=sys.stderr)


def evaluation_experiment(
    name: str, trained: TrainedAgent | None, overrides: Sequence[str], default_env: str | None = None
) -> Experiment:
    """Return the experiment on whose evaluation env an agent plays. A bare key in `overrides` is that env's setting."""
    changes = [_as_evaluation_key(assignment) for assignment in overrides]
    with _naming_keys_as_typed(overrides):
        experiment = _experiment_of(name, trained, changes) if trained else experiment_on(default_env, name, changes)
    if experiment.evaluation.wrappers is not None and any(text.startswith("env.wrappers") for text in overrides):
        raise InputError(f"--set env.wrappers has no effect, since {name} plays with evaluation.wrappers. Set those.")
    if trained and trained.fingerprints:
        _warn_of_edits(name, trained.fingerprints, experiment)
    return experiment


def episode_limit(env: Env, experiment: Experiment, trained: TrainedAgent | None) -> int | None:
    """Return the default number of episodes. None means every fixed case of the env, or the usual number."""
    # Where there are fixed cases to play, training's limit was only for speed.
    if trained and experiment.evaluation.episodes is None and offer_of(env).cases is None:
        limit: int | None = trained.source["experiment"]["evaluation"].get("episodes")
        return limit
    return experiment.evaluation.episodes


def _value_on_logs(
    trained: TrainedAgent, experiment: Experiment, split: str | None, rows: int | None
) -> dict[str, Any]:
    from runsleuth.slates.policy import SlatePolicy  # Imported late, since it needs torch.

    split = split or held_out_split(experiment)
    policy = SlatePolicy.from_weights(trained.description, trained.weights)
    estimates = policy.evaluate(Logs(logs_path(experiment)), split, rows or experiment.evaluation.episodes)
    return {"split": split, **estimates}


def choose_split(env: Env, experiment: Experiment, split: str | None) -> dict[str, str]:
    """Put the env on the split that is asked for. Return the split by name, or nothing if the env has none."""
    settings = held_out_settings(env, experiment.evaluation.env)
    if SPLIT not in settings:
        if split:
            raise InputError(f'--split does not apply: env "{experiment.env.id}" has no splits')
        return {}
    if split:
        settings[SPLIT] = split
        hold_out(env, settings)
    return {SPLIT: settings[SPLIT]}


def evaluate_named(
    name: str,
    split: str | None = None,
    episodes: int | None = None,
    seed: int = 0,
    overrides: Sequence[str] = (),
    *,
    checkpoint: str | None = None,
    default_env: str | None = None,
    reserved_names: Collection[str] = (),
    shown_env: Callable[[Experiment], Env] | None = None,
) -> dict[str, Any]:
    """Evaluate a trained agent on its own evaluation env, or any other agent on `default_env`.

    `overrides` may change the env. A name in `reserved_names` means a baseline, even if a folder has that name too.
    `shown_env` makes the evaluation env in a form that renders its episodes.
    """
    refuse_two_splits(split, overrides)
    trained = open_stored([name], reserved_names, checkpoint).get(name)
    if trained and ranks_slates(trained.description):
        if shown_env:
            raise InputError(f"{name} is a seq2slate policy, which ranks logged slates and has no episodes to show")
        return {"agent": name, **_value_on_logs(trained, _experiment_of(name, trained, overrides), split, episodes)}

    experiment = evaluation_experiment(name, trained, overrides, default_env)
    player = AgentBuilder(trained) if trained else None
    with (shown_env or make_evaluation_env)(experiment) as env:
        chosen_split = choose_split(env, experiment, split)
        agent = player.agent(env) if player else untrained_agent(name, env, seed)
        episodes = episodes or episode_limit(env, experiment, trained)
        with blaming_layer("fails"):
            return {"agent": name, **chosen_split, **evaluate(agent, env, episodes, seed)}
