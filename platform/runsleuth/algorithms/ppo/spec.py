"""Tells the platform how to check, size and build PPO."""

from dataclasses import replace

from runsleuth.algorithms import networks
from runsleuth.algorithms.ppo.keys import ARRAY_PATH_KEYS, PPOExperiment
from runsleuth.algorithms.ppo.teacher import teacher_config
from runsleuth.algorithms.spec import AlgorithmSpec, BatchSpec, RLlibClasses, most_envs
from runsleuth.envs.adapter import POLICIES
from runsleuth.errors import InputError
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import Experiment

MIN_STEPS_PER_RUNNER = 512
MIN_STEPS_PER_ENV = 32  # so that advantages look some way ahead


def _classes(experiment: Experiment, facts: EnvFacts) -> RLlibClasses:
    from runsleuth.algorithms.ppo.algorithm import ArrayPPO, StockPPO, TensorPPO
    from runsleuth.algorithms.ppo.learner import ArrayPPOLearner, StockPPOLearner
    from runsleuth.algorithms.ppo.several_policies import SeveralPolicies, SeveralPoliciesLearner, SeveralPoliciesPPO
    from runsleuth.algorithms.ppo.tensor_learner import TensorPPOLearner
    from runsleuth.runners.array_runner import ArrayEnvRunner
    from runsleuth.runners.multi_agent_runner import MultiAgentRunner
    from runsleuth.runners.stock_runner import StockEnvRunner
    from runsleuth.runners.teaching import TaughtArrayRunner, TaughtTensorRunner
    from runsleuth.runners.tensor_runner import TensorEnvRunner

    classes = RLlibClasses(
        algorithm=ArrayPPO,
        runner=ArrayEnvRunner,
        learner=ArrayPPOLearner,
        module=networks.module_class(experiment),
        model_config=networks.model_config(experiment, facts),
    )
    if facts.stock_reason:
        return replace(classes, algorithm=StockPPO, runner=StockEnvRunner, learner=StockPPOLearner)
    if facts.is_multi_agent:
        classes = replace(classes, runner=MultiAgentRunner)
    if POLICIES in facts.interface:
        config = classes.model_config | {POLICIES: facts.interface[POLICIES]}
        classes = replace(classes, algorithm=SeveralPoliciesPPO, learner=SeveralPoliciesLearner)
        return replace(classes, module=SeveralPolicies, model_config=config)
    if facts.returns_tensors:
        classes = replace(classes, algorithm=TensorPPO, runner=TensorEnvRunner, learner=TensorPPOLearner)
    if experiment.teacher:
        runner = TaughtTensorRunner if facts.returns_tensors else TaughtArrayRunner
        return replace(
            classes, runner=runner, settings={"teacher": teacher_config(experiment, facts.observation_space)}
        )
    return classes


def _batch(experiment: Experiment, facts: EnvFacts) -> BatchSpec:
    return BatchSpec(
        size=experiment.training.train_batch_size_per_learner * max(experiment.workers.learners, 1),
        key="training.train_batch_size_per_learner",
        least_for_runner=MIN_STEPS_PER_RUNNER,
        least_for_env=max(MIN_STEPS_PER_ENV, networks.sequence_steps(experiment) if facts.has_memory else 0),
        most_envs=most_envs(facts),
        sampled_by_learners=facts.returns_tensors and not facts.stock_reason,
    )


def _stock_reason(experiment: Experiment, facts: EnvFacts) -> str | None:
    """Return why this experiment needs RLlib's own runner and learner, or None if it can use the array path."""
    if facts.action_space in ("Dict", "Tuple"):
        return f"this env has {facts.action_space} actions"
    for part in experiment.callbacks:
        from runsleuth.algorithms.ppo.algorithm import ArrayPPOConfig
        from runsleuth.algorithms.setting_checks import uncalled_hooks
        from runsleuth.callbacks.user_callbacks import NamedCallback

        callback = NamedCallback(part.named()).callback_class()
        for method in uncalled_hooks(callback, ArrayPPOConfig.READS):
            return f"the callback {callback.__name__} has {method}"
    return None


def _check(experiment: Experiment, facts: EnvFacts) -> None:
    changed = experiment.training.model_dump(exclude_defaults=True)
    array_only = [f"training.{key}" for key in ARRAY_PATH_KEYS if key in changed]
    if isinstance(changed.get("clip_param"), list):
        array_only.append("a schedule for training.clip_param")
    if experiment.teacher:
        array_only.append("teacher")
    if facts.is_multi_agent:
        array_only.append("a PettingZoo env")
    if facts.stock_reason and array_only:
        raise InputError(f"{array_only[0]} needs the array path, which is ruled out since {facts.stock_reason}")
    if experiment.overlaps and facts.returns_tensors:
        raise InputError("training.overlap_sampling needs env runners, and the learner steps a tensor env itself")
    if "max_seq_len" in changed and not facts.has_memory and "memory" not in experiment.model.model_fields_set:
        raise InputError("training.max_seq_len needs a network with memory. Add model.memory: lstm, or gru.")
    if experiment.training.log_barrier_coeff and facts.action_space != "Discrete":
        raise InputError("training.log_barrier_coeff needs Discrete actions")


SPEC = AlgorithmSpec(
    keys=PPOExperiment,
    parts=_classes,
    batch=_batch,
    check=_check,
    critic_only="images",
    serves_memory=True,
    serves_teacher=True,
    serves_several_agents=True,
    stock_reason=_stock_reason,
)
