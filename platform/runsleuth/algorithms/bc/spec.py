"""Tells the platform how to check, size and build behaviour cloning."""

from runsleuth.algorithms import networks
from runsleuth.algorithms.bc.keys import CloningExperiment
from runsleuth.algorithms.bc.logs import unpack_logs
from runsleuth.algorithms.spec import AlgorithmSpec, BatchSpec, RLlibClasses
from runsleuth.errors import InputError
from runsleuth.runs.scores import EVALUATION, is_episode_mean
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import Experiment
from runsleuth.schema.fields import AUTO


def _classes(experiment: Experiment, facts: EnvFacts) -> RLlibClasses:
    from runsleuth.algorithms.bc.algorithm import Cloning
    from runsleuth.algorithms.bc.learner import CloningLearner
    from runsleuth.runners.array_runner import ArrayEnvRunner

    assert isinstance(experiment, CloningExperiment)
    return RLlibClasses(
        algorithm=Cloning,
        runner=ArrayEnvRunner,
        learner=CloningLearner,
        module=networks.module_class(experiment),
        model_config=networks.model_config(experiment, facts) | {"critic": False},
        settings={
            "logs": experiment.logs,
            "logs_seed": experiment.seed,
            "interface": facts.interface,
            "logged_space": facts.observation_space,
        },
    )


def _batch(experiment: Experiment, facts: EnvFacts) -> BatchSpec:
    """The driver draws each batch whole, so these sizes make `auto` choose no runner."""
    size = experiment.training.batch_size * experiment.training.updates_per_iteration
    return BatchSpec(size=size, key="training.batch_size", least_for_runner=size + 1, least_for_env=1, most_envs=1)


def _check(experiment: Experiment, facts: EnvFacts) -> None:
    assert isinstance(experiment, CloningExperiment)
    for_sampling = {
        "curriculum": experiment.curriculum,
        "env.reward_weights": experiment.env.reward_weights,
        "workers.env_runners": experiment.workers.env_runners not in (AUTO, 0),
        "workers.envs_per_runner": experiment.workers.envs_per_runner not in (AUTO, 1),
    }
    for key in filter(for_sampling.get, for_sampling):
        raise InputError(f"{key} does not apply to bc, which steps its env only to be evaluated")
    for key, metric in experiment.named_metrics():
        if is_episode_mean(metric):
            raise InputError(f"{key}: bc trains on no episode, and so has no {metric}. Use {EVALUATION}{metric}")
    unpack_logs(experiment.logs, facts.interface, facts.observation_space, experiment.training.held_out)


SPEC = AlgorithmSpec(
    keys=CloningExperiment,
    parts=_classes,
    batch=_batch,
    action_spaces=("Discrete", "Box", "MultiDiscrete", "MultiBinary"),
    check=_check,
    has_critic=False,
    critic_only="images",  # It only keeps them from the policy.
)
