"""PPO (Schulman et al., 2017, "Proximal Policy Optimization Algorithms")."""

from dataclasses import replace

from runsleuth.errors import InputError
from runsleuth.experiment import memory_need
from runsleuth.experiment.algorithm_keys import PPOTraining
from runsleuth.experiment.algorithms.description import Algorithm, Batch, Parts, most_envs
from runsleuth.experiment.memory_need import Need, Use, activations, largest
from runsleuth.experiment.schema import MODULE_KEYS, Experiment
from runsleuth.experiment.source import EnvFacts

ARRAY_PATH_KEYS = ("log_barrier_coeff", "overlap_sampling", "normalize_observations", "normalize_rewards")
BATCH_KEY = "training.train_batch_size_per_learner"
LEAST_STEPS_FOR_RUNNER = 512
LEAST_STEPS_FOR_ENV = 32  # so that advantages look some way ahead


class PPOExperiment(Experiment):
    """An experiment with PPO's `training`."""

    training: PPOTraining = PPOTraining()

    @property
    def overlaps(self) -> bool:
        """Whether the runners sample while the learner learns."""
        return self.training.overlap_sampling


def _parts(experiment: Experiment, facts: EnvFacts) -> Parts:
    from runsleuth.rllib.array_runner import ArrayEnvRunner
    from runsleuth.rllib.learners import ArrayPPOLearner, ClippedPPOLearner
    from runsleuth.rllib.module import ActorCritic
    from runsleuth.rllib.ppo import ArrayPPO, StockPPO
    from runsleuth.rllib.stock_runner import StockEnvRunner

    model = experiment.model.model_dump() | experiment.training.model_dump(include=MODULE_KEYS)
    parts = Parts(
        algorithm=ArrayPPO, runner=ArrayEnvRunner, learner=ArrayPPOLearner, module=ActorCritic, model_config=model
    )
    if facts.stock_reason:
        return replace(parts, algorithm=StockPPO, runner=StockEnvRunner, learner=ClippedPPOLearner)
    return parts


def _batch(experiment: Experiment, facts: EnvFacts) -> Batch:
    return Batch(
        size=experiment.training.train_batch_size_per_learner * max(experiment.workers.learners, 1),
        least_for_runner=LEAST_STEPS_FOR_RUNNER,
        least_for_env=LEAST_STEPS_FOR_ENV,
        most_envs=most_envs(facts),
    )


def _memory_need(experiment: Experiment, facts: EnvFacts) -> Need:
    training = experiment.training
    all_rows = _batch(experiment, facts).size
    network = memory_need.actor_critic(experiment, facts)
    need = memory_need.with_env(experiment, facts, network, all_rows, BATCH_KEY)

    rows = training.train_batch_size_per_learner
    minibatches = (rows + training.minibatch_size - 1) // training.minibatch_size
    step = activations(rows // minibatches, network.activations, "model.hidden or training.minibatch_size")
    if facts.stock_reason:  # The learner estimates the values of all its rows at once.
        return replace(need, learning=largest(step, activations(rows, network.widest, f"model.hidden or {BATCH_KEY}")))

    steps = training.num_epochs * minibatches
    losses = Use(steps * memory_need.PYTHON_OBJECT_BYTES, f"the losses of {steps:,} minibatches", "training.num_epochs")
    runner_rows = all_rows // max(experiment.workers.env_runners, 1)  # A runner estimates their values at once.
    sampling = activations(runner_rows, network.widest, f"model.hidden or {BATCH_KEY}")
    return replace(need, sampling=sampling, learning=largest(step, losses))


def _stock_reason(experiment: Experiment, facts: EnvFacts) -> str | None:
    if facts.action_space not in ("Discrete", "Box"):
        return f"this env has {facts.action_space} actions"
    return None


def _check(experiment: Experiment, facts: EnvFacts) -> None:
    for key in ARRAY_PATH_KEYS:
        if facts.stock_reason and getattr(experiment.training, key):
            raise InputError(f"training.{key} needs the array path, which is ruled out since {facts.stock_reason}")
    if experiment.training.log_barrier_coeff and facts.action_space != "Discrete":
        raise InputError("training.log_barrier_coeff needs Discrete actions")


PPO = Algorithm(
    keys=PPOExperiment,
    parts=_parts,
    batch=_batch,
    memory_need=_memory_need,
    check=_check,
    stock_reason=_stock_reason,
)
