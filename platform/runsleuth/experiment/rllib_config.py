"""An experiment, as an RLlib config."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from runsleuth.experiment.preflight import EnvFacts
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.workers import Resources, cpus_each
from runsleuth.rllib import CurriculumCallback, RewardComponentCallback, appo, reinforce, seq2slate
from runsleuth.rllib.array_runner import ArrayEnvRunner
from runsleuth.rllib.attempt_runner import AttemptRunner
from runsleuth.rllib.clip_mixin import LIMIT_KEY
from runsleuth.rllib.learners import ArrayPPOLearner, ClippedPPOLearner
from runsleuth.rllib.module import ActorCritic
from runsleuth.rllib.ppo import ArrayPPO, StockPPO
from runsleuth.rllib.runner_base import DEFAULT_OPTIONS
from runsleuth.rllib.sampling import PROBE_SECONDS
from runsleuth.rllib.stock_runner import StockEnvRunner

MODULE_KEYS = ("normalize_observations", "normalize_rewards")  # the keys of `training` that the module reads


def _parts(algorithm: Any, runner: type, learner: type, module: type, model: dict[str, Any]) -> Any:
    config = algorithm.get_default_config().env_runners(env_runner_cls=runner).learners(learner_class=learner)
    return config.rl_module(rl_module_spec=RLModuleSpec(module, model_config=model), model_config=model)


def _ppo(experiment: Experiment, facts: EnvFacts) -> Any:
    model = experiment.model.model_dump() | experiment.training.model_dump(include=set(MODULE_KEYS))
    if facts.stock_reason:
        config = _parts(StockPPO, StockEnvRunner, ClippedPPOLearner, ActorCritic, model)
    else:
        config = _parts(ArrayPPO, ArrayEnvRunner, ArrayPPOLearner, ActorCritic, model)
    return config


def _appo(experiment: Experiment, facts: EnvFacts) -> Any:
    parts = (appo.ClippedAPPO, StockEnvRunner, appo.ClippedAPPOLearner, appo.TargetedActorCritic)
    config = _parts(*parts, experiment.model.model_dump())
    config.training(timeout_s_sampler_manager=0.01)  # at RLlib's 0 the driver spins on a core while it waits
    config.env_runners(use_env_runner_state_server=False)
    return config.reporting(min_time_s_per_iteration=0, min_train_timesteps_per_iteration=1)


def _reinforce(experiment: Experiment, facts: EnvFacts) -> Any:
    model = experiment.model.model_dump() | {"critic": False}
    return _parts(reinforce.Reinforce, AttemptRunner, reinforce.ReinforceLearner, ActorCritic, model)


def _seq2slate(experiment: Any, facts: EnvFacts) -> Any:
    model = facts.interface | experiment.model.model_dump() | ({} if experiment.training.baseline else {"hidden": None})
    config = _parts(seq2slate.Seq2Slate, seq2slate.LogRunner, seq2slate.SlateLearner, seq2slate.SlateModule, model)
    config.logs, config.logs_seed = experiment.logs, experiment.seed
    return config


ALGORITHMS: dict[str, Callable[[Experiment, EnvFacts], Any]] = {
    "ppo": _ppo,
    "appo": _appo,
    "reinforce": _reinforce,
    "seq2slate": _seq2slate,
}


def algorithm_config(experiment: Experiment, facts: EnvFacts, resources: Resources) -> AlgorithmConfig:
    """`experiment` has no `auto` left."""
    config = ALGORITHMS[experiment.algorithm](experiment, facts)
    for key, value in experiment.training.model_dump(exclude=set(MODULE_KEYS)).items():
        assert hasattr(config, key), f"no part of {experiment.algorithm} reads training.{key}"
        setattr(config, key, value)
    workers, cpus = experiment.workers, cpus_each(experiment, resources)
    config.env_runners(
        num_env_runners=workers.env_runners,
        num_envs_per_env_runner=workers.envs_per_runner,
        num_cpus_per_env_runner=cpus,
    )
    config.learners(
        num_learners=workers.learners,
        num_gpus_per_learner=workers.gpus_per_learner,
        num_cpus_per_learner="auto" if workers.gpus_per_learner else cpus,
        learner_config_dict={LIMIT_KEY: experiment.adjoint_clip},
    )
    if experiment.env:
        curricula = [partial(CurriculumCallback, **experiment.curriculum.model_dump())] if experiment.curriculum else []
        config.environment(experiment.env.id, env_config=experiment.env.config)
        config.callbacks([RewardComponentCallback, *curricula])
        config.evaluation(evaluation_config={"env_runner_cls": StockEnvRunner})  # RLlib's evaluation needs episodes
    config.runner_options = DEFAULT_OPTIONS | {"hang_seconds": workers.hang_seconds}
    config.training(grad_clip_by="global_norm")
    config.fault_tolerance(env_runner_health_probe_timeout_s=PROBE_SECONDS)
    config.debugging(seed=experiment.seed, log_sys_usage=False)
    assert isinstance(config, AlgorithmConfig)
    return config
