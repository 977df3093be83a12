"""Tells the platform how to check, size and build SHAC."""

from runsleuth.algorithms import memory, networks
from runsleuth.algorithms.shac.keys import SHACExperiment
from runsleuth.algorithms.spec import AlgorithmSpec, BatchSpec, RLlibClasses
from runsleuth.errors import InputError
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import Experiment
from runsleuth.schema.fields import AUTO

DEFAULT_ENVS = 8  # for each learner
# The default `lr`, as [windows, rate]. A high rate learns in few steps, and only a low one lets the policy settle.
DEFAULT_LR = [(0, 1.5e-2), (150, 5e-3), (1500, 1e-3)]


def _classes(experiment: Experiment, facts: EnvFacts) -> RLlibClasses:
    from runsleuth.algorithms.shac.algorithm import SHAC
    from runsleuth.algorithms.shac.learner import SHACLearner
    from runsleuth.algorithms.shac.module import SHACModule
    from runsleuth.runners.tensor_runner import TensorEnvRunner

    window_steps = _batch(experiment, facts).size
    default_lr = [[windows * window_steps, rate] for windows, rate in DEFAULT_LR]
    return RLlibClasses(
        algorithm=SHAC,
        runner=TensorEnvRunner,
        learner=SHACLearner,
        module=SHACModule,
        model_config=networks.model_config(experiment, facts),
        settings={"lr": default_lr} if experiment.training.lr is None else {},
    )


def _batch(experiment: Experiment, facts: EnvFacts) -> BatchSpec:
    horizon, workers = experiment.training.horizon, experiment.workers
    envs = DEFAULT_ENVS if workers.envs_per_runner == AUTO else workers.envs_per_runner
    size = horizon * envs * max(workers.learners, 1)
    return BatchSpec(
        size=size,
        key="training.horizon",
        least_for_runner=size,
        least_for_env=horizon,
        most_envs=DEFAULT_ENVS,
        sampled_by_learners=True,
    )


def _sizes(experiment: Experiment, facts: EnvFacts) -> memory.Sizes:
    windows = experiment.training.critic_windows if experiment.training.critic_updates else 0
    history = windows * _batch(experiment, facts).size * memory.step_bytes(facts)
    return memory.weight_sizes(experiment, facts) | {"training.critic_windows": history}


def _check(experiment: Experiment, facts: EnvFacts) -> None:
    if not facts.is_differentiable:
        lack = "has no detach_state()" if facts.returns_tensors else "is not a vector env that returns tensors"
        raise InputError(f'shac differentiates through its env, and "{facts.subject}" {lack}. Mend that, or use ppo.')

    if experiment.training.check_gradients:
        from runsleuth.algorithms.shac.gradient_check import check_gradients

        check_gradients(experiment.env.id, experiment.env.config, experiment.curriculum)


SPEC = AlgorithmSpec(
    keys=SHACExperiment,
    parts=_classes,
    batch=_batch,
    sizes=_sizes,
    action_spaces=("Box",),
    check=_check,
    auto_clip=lambda facts: AUTO,
    has_critic=False,  # none that another algorithm's weights could start
)
