"""Tells the platform how to check, size and build APPO."""

from runsleuth.algorithms import networks
from runsleuth.algorithms.appo.keys import APPOExperiment
from runsleuth.algorithms.spec import MAX_LOOPED_ENVS, AlgorithmSpec, BatchSpec, RLlibClasses
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import Experiment


def _classes(experiment: Experiment, facts: EnvFacts) -> RLlibClasses:
    from runsleuth.algorithms.appo.algorithm import ClippedAPPO
    from runsleuth.algorithms.appo.learner import ClippedAPPOLearner
    from runsleuth.algorithms.appo.module import TargetedActorCritic, TargetedUserModule
    from runsleuth.runners.stock_runner import StockEnvRunner

    return RLlibClasses(
        algorithm=ClippedAPPO,
        runner=StockEnvRunner,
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
    return BatchSpec(
        size=experiment.training.train_batch_size_per_learner * max(experiment.workers.learners, 1),
        key="training.train_batch_size_per_learner",
        least_for_runner=fragment_length,
        least_for_env=fragment_length,
        most_envs=MAX_LOOPED_ENVS,
        fragment_length=fragment_length,
    )


# APPO passes even local samples through Ray's object store.
SPEC = AlgorithmSpec(keys=APPOExperiment, parts=_classes, batch=_batch, critic_only="images", always_needs_ray=True)
