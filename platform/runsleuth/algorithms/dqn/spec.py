"""Tells the platform how to check, size and build DQN."""

from runsleuth.algorithms.dqn.keys import DQNExperiment
from runsleuth.algorithms.replay import spec as replay
from runsleuth.algorithms.spec import AlgorithmSpec, RLlibClasses
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import Experiment


def _classes(experiment: Experiment, facts: EnvFacts) -> RLlibClasses:
    from runsleuth.algorithms.dqn.algorithm import DQN
    from runsleuth.algorithms.dqn.learner import DQNLearner
    from runsleuth.algorithms.dqn.module import DQNModule
    from runsleuth.algorithms.replay.runner import ReplayRunner

    return RLlibClasses(
        algorithm=DQN,
        runner=ReplayRunner,
        learner=DQNLearner,
        module=DQNModule,
        model_config=replay.model_config(experiment, facts),
    )


SPEC = AlgorithmSpec(
    keys=DQNExperiment,
    parts=_classes,
    batch=replay.batch,
    sizes=replay.sizes,
    action_spaces=("Discrete",),
    has_critic=False,
    critic_only="nothing",
)
