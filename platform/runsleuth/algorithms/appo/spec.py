"""Tells the platform how to check, size and build APPO."""

from runsleuth.algorithms import networks
from runsleuth.algorithms.appo.keys import APPOExperiment
from runsleuth.algorithms.ppo import spec as ppo
from runsleuth.algorithms.spec import AlgorithmSpec, BatchSpec, RLlibClasses, most_envs
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import Experiment


def _classes(experiment: Experiment, facts: EnvFacts) -> RLlibClasses:
    from runsleuth.algorithms.appo.algorithm import ClippedAPPO
    from runsleuth.algorithms.appo.learner import ClippedAPPOLearner
    from runsleuth.algorithms.appo.module import TargetedActorCritic, TargetedUserModule
    from runsleuth.algorithms.appo.runner import TrajectoryRunner
    from runsleuth.runners.stock_runner import StockEnvRunner

    return RLlibClasses(
        algorithm=ClippedAPPO,
        runner=StockEnvRunner if facts.stock_reason else TrajectoryRunner,
        learner=ClippedAPPOLearner,
        module=TargetedUserModule if experiment.model.module else TargetedActorCritic,
        model_config=networks.model_config(experiment, facts),
        settings={
            "timeout_s_sampler_manager": 0.01,  # At RLlib's 0, the driver spins on a core while it waits.
            "use_env_runner_state_server": False,
            "min_time_s_per_iteration": 0,
            "min_train_timesteps_per_iteration": 1,
        },
    )


def _batch(experiment: Experiment, facts: EnvFacts) -> BatchSpec:
    fragment_length = experiment.training.rollout_fragment_length
    size = experiment.training.train_batch_size_per_learner  # A runner's sample goes whole to one learner.
    dividing = [envs for envs in range(1, most_envs(facts) + 1) if size % (envs * fragment_length) == 0]
    return BatchSpec(
        size=size,
        key="training.train_batch_size_per_learner",
        least_for_runner=fragment_length,
        least_for_env=fragment_length,
        most_envs=max(dividing, default=1),
        fragment_length=fragment_length,
    )


SPEC = AlgorithmSpec(
    keys=APPOExperiment, parts=_classes, batch=_batch, stock_reason=ppo.SPEC.stock_reason, critic_only="images"
)
