"""Turns an experiment into an RLlib config."""

from functools import partial
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from runsleuth.algorithms.fault_tolerance import PROBE_SECONDS
from runsleuth.algorithms.registry import algorithm_of
from runsleuth.callbacks.curriculum import CurriculumCallback
from runsleuth.callbacks.reward_components import RewardComponentCallback
from runsleuth.callbacks.user_callbacks import NamedCallback
from runsleuth.envs.adapter import OFFERED_MASK, SpaceAdapter
from runsleuth.experiment.env_survey import check_new_run
from runsleuth.experiment.workers import Resources, cpus_per_worker
from runsleuth.learners.adjoint_clip import LIMIT_KEY
from runsleuth.models.architecture import has_user_network
from runsleuth.runners.base import DEFAULT_OPTIONS, runner_options
from runsleuth.runners.stock_runner import StockEnvRunner
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import MODULE_KEYS, Experiment


def _with_parts(experiment: Experiment, facts: EnvFacts) -> AlgorithmConfig:
    parts = algorithm_of(experiment).parts(experiment, facts)
    config = parts.algorithm.get_default_config()
    config.env_runners(env_runner_cls=parts.runner)
    config.learners(learner_class=parts.learner)
    module_spec = RLModuleSpec(parts.module, model_config=parts.model_config)
    if facts.is_multi_agent:  # The runner's envs have the spaces of all the agents.
        adapter = SpaceAdapter(facts.interface)
        module_spec.observation_space, module_spec.action_space = adapter.observations.space, adapter.actions.space
    config.rl_module(rl_module_spec=module_spec, model_config=parts.model_config)
    settings = experiment.training.model_dump(exclude=MODULE_KEYS) | parts.settings
    for key, value in settings.items():
        assert hasattr(config, key), f"no part of {experiment.algorithm} reads {key}"
        setattr(config, key, value)
    return config


def _add_env(config: AlgorithmConfig, experiment: Experiment, facts: EnvFacts) -> None:
    config.environment(experiment.env.id, env_config=experiment.env.config)
    runner_options(config)["wrappers"] = experiment.env.named_wrappers
    runner_options(config)["vectorization"] = experiment.env.vectorization
    runner_options(config)["adds_mask"] = OFFERED_MASK in facts.interface
    runner_options(config)["policies"] = experiment.policies
    runner_options(config)["reward"] = experiment.reward_keys()
    config.evaluation(evaluation_config={"env_runner_cls": StockEnvRunner})  # RLlib's evaluation needs episodes.


def _callbacks(experiment: Experiment) -> list[Any]:
    """Return the run's callbacks. The user's come last, so that they see what ours have added to a result."""
    callbacks: list[Any] = [RewardComponentCallback] if experiment.env else []
    if experiment.curriculum:
        callbacks.append(partial(CurriculumCallback, **experiment.curriculum.model_dump()))
    return [*callbacks, *(NamedCallback(part.named()) for part in experiment.callbacks)]


def algorithm_config(experiment: Experiment, facts: EnvFacts, resources: Resources) -> AlgorithmConfig:
    """Return the config of an experiment that has no `auto` left."""
    check_new_run(facts)
    config = _with_parts(experiment, facts)
    workers = experiment.workers
    cpus = cpus_per_worker(experiment, resources)
    config.env_runners(
        num_env_runners=workers.env_runners,
        num_envs_per_env_runner=workers.envs_per_runner,
        num_cpus_per_env_runner=cpus,  # type: ignore[arg-type]
    )
    config.learners(
        num_learners=workers.learners,
        num_gpus_per_learner=workers.gpus_per_learner,
        num_cpus_per_learner="auto" if workers.gpus_per_learner else cpus,
        learner_config_dict={LIMIT_KEY: experiment.adjoint_clip},
    )
    config.runner_options = DEFAULT_OPTIONS | {"hang_seconds": workers.hang_seconds}
    if experiment.env:
        _add_env(config, experiment, facts)
    if experiment.env or experiment.callbacks:
        config.callbacks(_callbacks(experiment))
    if has_user_network(experiment.model.model_dump()):
        config.torch_ddp_kwargs = {
            "find_unused_parameters": True
        }  # Otherwise several learners fail on an unused layer.
    config.training(grad_clip_by="global_norm")
    config.fault_tolerance(env_runner_health_probe_timeout_s=PROBE_SECONDS)
    config.debugging(seed=experiment.seed, log_sys_usage=False)
    return config
