"""Tells the platform how to check, size and build REINFORCE."""

from runsleuth.algorithms import networks
from runsleuth.algorithms.reinforce.keys import ReinforceExperiment
from runsleuth.algorithms.spec import AlgorithmSpec, BatchSpec, RLlibClasses, most_envs
from runsleuth.errors import InputError
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import Experiment

MIN_PROBLEMS_PER_RUNNER = 32


def _classes(experiment: Experiment, facts: EnvFacts) -> RLlibClasses:
    from runsleuth.algorithms.reinforce.algorithm import Reinforce
    from runsleuth.algorithms.reinforce.learner import ReinforceLearner
    from runsleuth.algorithms.reinforce.runner import AttemptRunner

    model = networks.model_config(experiment, facts) | {"critic": False}
    return RLlibClasses(
        algorithm=Reinforce,
        runner=AttemptRunner,
        learner=ReinforceLearner,
        module=networks.module_class(experiment),
        model_config=model,
    )


def _batch(experiment: Experiment, facts: EnvFacts) -> BatchSpec:
    """REINFORCE's batch size counts problems, not steps."""
    return BatchSpec(
        size=experiment.training.batch_size,
        key="training.batch_size",
        least_for_runner=MIN_PROBLEMS_PER_RUNNER,
        least_for_env=1,
        most_envs=most_envs(facts),
    )


def _check(experiment: Experiment, facts: EnvFacts) -> None:
    if facts.is_vector_only and experiment.training.restart_count > 1:
        raise InputError(
            f'training.restart_count resets one copy with its problem\'s seed, and env "{facts.subject}" is a vector '
            "env, which takes one seed for all. Set it to 1."
        )
    if experiment.training.terminal_reward and any(experiment.all_reward_weights()):
        raise InputError("reward_weights have no effect under training.terminal_reward, which replaces the reward")


SPEC = AlgorithmSpec(
    keys=ReinforceExperiment,
    parts=_classes,
    batch=_batch,
    action_spaces=("Discrete", "Box"),
    has_critic=False,
    critic_only="nothing",
    check=_check,
)
