"""Checks an experiment against its env or its logs, before Ray starts."""

from dataclasses import replace

from runsleuth.errors import InputError
from runsleuth.experiment.algorithms import algorithm_of
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.source import EnvFacts, EvaluationBase


def preflight(experiment: Experiment, evaluation_base: EvaluationBase = None, env_index: int = 0) -> EnvFacts:
    """Return what launching needs to know, or raise `InputError` for an experiment that cannot run."""
    algorithm = algorithm_of(experiment)
    facts = algorithm.source.survey(experiment, evaluation_base, env_index)
    if algorithm.action_spaces and facts.action_space not in algorithm.action_spaces:
        raise InputError(
            f"{experiment.algorithm} needs {' or '.join(algorithm.action_spaces)} actions, "
            f'and env "{facts.subject}" has {facts.action_space} ones'
        )
    facts = replace(facts, stock_reason=algorithm.stock_reason(experiment, facts))
    algorithm.check(experiment, facts)
    return facts
