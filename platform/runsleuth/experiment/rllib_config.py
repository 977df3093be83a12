"""An experiment, as an RLlib config."""

import math
from functools import partial
from typing import Any

from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from runsleuth.experiment.preflight import EnvFacts
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.workers import Resources
from runsleuth.rllib import CurriculumCallback, RewardComponentCallback
from runsleuth.rllib.array_runner import ArrayEnvRunner
from runsleuth.rllib.clip_mixin import LIMIT_KEY
from runsleuth.rllib.learners import ArrayPPOLearner, ClippedPPOLearner
from runsleuth.rllib.module import ActorCritic
from runsleuth.rllib.ppo import ArrayPPO, StockPPO
from runsleuth.rllib.stock_runner import StockEnvRunner

# The keys of `training` that are not RLlib's own, by the part that reads them.
MODULE_KEYS = ("normalize_observations", "normalize_rewards")
EXTENDED_KEYS = ("weight_decay", "log_barrier_coeff", "overlap_sampling")


def _cpus_each(experiment: Experiment, resources: Resources) -> float:
    """On one machine, more workers than cores share the cores instead of waiting for ever."""
    actors = experiment.workers.env_runners + experiment.workers.learners
    return 1 if resources.can_grow or actors <= resources.cpus else math.floor(100 * resources.cpus / actors) / 100


def algorithm_config(experiment: Experiment, facts: EnvFacts, resources: Resources) -> PPOConfig:
    """`experiment` has no `auto` left."""
    arrays, workers, cpus = facts.stock_reason is None, experiment.workers, _cpus_each(experiment, resources)
    training = experiment.training.model_dump()
    model = experiment.model.model_dump() | {key: training.pop(key) for key in MODULE_KEYS}
    callbacks: list[Any] = [RewardComponentCallback]
    if experiment.curriculum:
        callbacks.append(partial(CurriculumCallback, **experiment.curriculum.model_dump()))

    config: Any = (ArrayPPO if arrays else StockPPO).get_default_config()
    for key in EXTENDED_KEYS:
        setattr(config, key, training.pop(key))
    config.environment(experiment.env.id, env_config=experiment.env.config)
    config.env_runners(
        env_runner_cls=ArrayEnvRunner if arrays else StockEnvRunner,
        num_env_runners=workers.env_runners,
        num_envs_per_env_runner=workers.envs_per_runner,
        num_cpus_per_env_runner=cpus,
        sample_timeout_s=None,  # RLlib's 60 s would drop every sample of a slow env
    )
    if arrays:  # no connector runs there, so it has no connector state to pass around
        config.env_runners(merge_env_runner_states=False, broadcast_env_runner_states=False)
    config.learners(
        num_learners=workers.learners,
        num_gpus_per_learner=workers.gpus_per_learner,
        num_cpus_per_learner="auto" if workers.gpus_per_learner else cpus,
        learner_class=ArrayPPOLearner if arrays else ClippedPPOLearner,
        learner_config_dict={LIMIT_KEY: experiment.adjoint_clip},
    )
    config.training(**training, use_kl_loss=False, kl_coeff=0.0, grad_clip_by="global_norm")
    config.rl_module(rl_module_spec=RLModuleSpec(ActorCritic, model_config=model), model_config=model)
    config.evaluation(evaluation_config={"env_runner_cls": StockEnvRunner})  # RLlib's evaluation needs episodes
    config.callbacks(callbacks)
    config.debugging(seed=experiment.seed, log_sys_usage=False)
    assert isinstance(config, PPOConfig)
    return config
