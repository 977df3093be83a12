"""What the descriptions of `sac` and `dqn` share, since both learn from a replay buffer."""

from dataclasses import replace
from typing import Any

from runsleuth.environments.layout import byte_stretches
from runsleuth.environments.observations import flat_width
from runsleuth.experiment import memory_need, networks
from runsleuth.experiment.algorithms.description import Batch, most_envs
from runsleuth.experiment.memory_need import FLOAT_BYTES, Need, NetworkSize, Use
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.source import EnvFacts

LEAST_STEPS_FOR_RUNNER = 512
LEAST_STEPS_FOR_ENV = 32  # More envs would save little beside the updates, and would end their episodes later.
LEAST_STEPS_FOR_SLOW_ENV = 4
STEP_BYTES = 9  # what the buffer has for each step beside its observation and action: a reward, a link and a flag


def model_config(experiment: Experiment, facts: EnvFacts) -> dict[str, Any]:
    """Return the `model_config` of the module, which has no state-value network of the kind that PPO trains."""
    initialization = experiment.model.initialization
    return networks.model_config(experiment, facts) | {"critic": False, "initialization": initialization}


def batch(experiment: Experiment, facts: EnvFacts) -> Batch:
    """The runners share one round's steps."""
    return Batch(
        size=experiment.training.steps_per_round,
        least_for_runner=LEAST_STEPS_FOR_RUNNER,
        least_for_env=LEAST_STEPS_FOR_SLOW_ENV if facts.slow_step else LEAST_STEPS_FOR_ENV,
        most_envs=most_envs(facts),
        key="training.steps_per_round",
    )


def buffer_row_bytes(facts: EnvFacts) -> int:
    """Return the size of one row of the buffer."""
    observation = facts.interface["observation"]
    byte_entries = sum(stretch.stop - stretch.start for stretch in byte_stretches(observation))
    float_entries = flat_width(observation) - byte_entries
    action_width = flat_width(facts.interface["action"])
    action_bytes = FLOAT_BYTES * (action_width if facts.action_space == "Box" else 1)
    mask_bytes = action_width if facts.interface["masked"] else 0
    return byte_entries + FLOAT_BYTES * float_entries + action_bytes + mask_bytes + STEP_BYTES


def need_with_buffer(experiment: Experiment, facts: EnvFacts, network: NetworkSize) -> Need:
    """Return the need of a run whose driver holds the whole buffer."""
    training = experiment.training
    need = memory_need.with_env(experiment, facts, network, training.steps_per_round, "training.steps_per_round")
    steps = training.buffer_size
    return replace(
        need,
        buffer=Use(steps * buffer_row_bytes(facts), f"a replay buffer of {steps:,} steps", "training.buffer_size"),
        learning=memory_need.activations(
            training.batch_size, network.activations, "model.hidden or training.batch_size"
        ),
    )
