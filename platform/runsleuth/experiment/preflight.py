"""Checks an experiment against its env or its logs, and tries the user's own parts, before Ray starts."""

from dataclasses import replace
from typing import Any

from runsleuth.algorithms import networks
from runsleuth.algorithms.registry import algorithm_of
from runsleuth.envs.adapter import POLICIES
from runsleuth.envs.critic_only import CRITIC_ONLY, ObservationSplit
from runsleuth.envs.layout import images_in
from runsleuth.errors import InputError
from runsleuth.experiment.env_survey import ENV
from runsleuth.models.architecture import has_user_network
from runsleuth.runs.fingerprints import data_files, last_written
from runsleuth.schema.data_source import EnvFacts, EvaluationBase, Source
from runsleuth.schema.experiment import Experiment


def source_of(experiment: Experiment) -> Source:
    """Return the kind of data that the experiment learns from."""
    return algorithm_of(experiment).source or ENV


def _with_critic_only(experiment: Experiment, facts: EnvFacts) -> EnvFacts:
    """Put in the interface the keys that only the critic sees: the experiment's, and any that the env names."""
    algorithm = algorithm_of(experiment)
    if experiment.model.critic_only and algorithm.critic_only == "nothing":
        raise InputError(f"model.critic_only needs a critic beside the policy, and {experiment.algorithm} has none")
    named_by_env = facts.native_metadata.get(CRITIC_ONLY) or facts.interface.get(CRITIC_ONLY, ())
    keys = sorted({*experiment.model.critic_only, *named_by_env})
    critic = ObservationSplit.of(facts.interface["observation"], keys).critic
    if critic and images_in(critic) and algorithm.critic_only != "images":
        raise InputError(f"model.critic_only has an image, and {experiment.algorithm} trains no CNN for it. Use ppo.")
    interface: dict[str, Any] = facts.interface | {CRITIC_ONLY: keys}
    if POLICIES in interface:
        each = {name: replace(facts, interface=own) for name, own in interface[POLICIES].items()}
        interface[POLICIES] = {name: _with_critic_only(experiment, own).interface for name, own in each.items()}
    return replace(facts, interface=interface)


def _with_network_checked(experiment: Experiment, facts: EnvFacts) -> EnvFacts:
    algorithm = algorithm_of(experiment)
    networks.check_model(experiment, facts)
    has_memory = experiment.model.memory is not None
    if has_user_network(experiment.model.model_dump()):
        has_memory = networks.try_user_network(experiment, facts, critic=algorithm.has_critic)
    if has_memory and not algorithm.serves_memory:
        raise InputError(f"{experiment.algorithm} cannot train a network with memory. Use algorithm: ppo.")
    return replace(facts, has_memory=has_memory)


def _check_callbacks(experiment: Experiment, facts: EnvFacts) -> None:
    """Make each callback once, and refuse a hook that this algorithm would never call."""
    from runsleuth.algorithms.setting_checks import uncalled_hooks
    from runsleuth.callbacks.user_callbacks import NamedCallback  # Imported late, since RLlib is slow to import.

    reads = algorithm_of(experiment).parts(experiment, facts).algorithm.get_default_config().READS  # type: ignore[attr-defined]
    for part in experiment.callbacks:
        callback = NamedCallback(part.named())()
        for method in uncalled_hooks(type(callback), reads):
            raise InputError(f'the callback "{part.id}" has {method}, which {experiment.algorithm} never calls')


def _write_times(experiment: Experiment) -> dict[str, int | None]:
    return {key: last_written(path) for key, path in data_files(experiment.stored()).items()}


def preflight(experiment: Experiment, evaluation_base: EvaluationBase = None, env_index: int = 0) -> EnvFacts:
    """Return what launching needs to know, or raise `InputError` for an experiment that cannot run."""
    algorithm = algorithm_of(experiment)
    if experiment.teacher and not algorithm.serves_teacher:
        raise InputError(f"{experiment.algorithm} cannot learn from a teacher. Use algorithm: ppo.")
    before = _write_times(experiment)
    facts = source_of(experiment).survey(experiment, evaluation_base, env_index)
    outputs = tuple(key for key, time in _write_times(experiment).items() if time != before.get(key))
    facts = replace(facts, outputs=outputs)
    if algorithm.action_spaces and facts.action_space not in algorithm.action_spaces:
        raise InputError(
            f"{experiment.algorithm} needs {' or '.join(algorithm.action_spaces)} actions, "
            f'and env "{facts.subject}" has {facts.action_space} ones'
        )
    if experiment.env:
        facts = _with_network_checked(experiment, _with_critic_only(experiment, facts))
    facts = replace(facts, stock_reason=algorithm.stock_reason(experiment, facts))
    if experiment.callbacks:
        _check_callbacks(experiment, facts)
    algorithm.check(experiment, facts)
    return facts
