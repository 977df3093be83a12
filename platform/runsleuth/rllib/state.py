"""Reads what runsleuth stores out of a live RLlib algorithm."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray.rllib.core import ALL_MODULES, DEFAULT_MODULE_ID
from ray.rllib.utils.metrics import LEARNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME

from runsleuth.objectives import PPO_LOSS_NAMES
from runsleuth.rllib.nonfinite import NONFINITE_KEY
from runsleuth.runs.folder import flattened

Tensors = dict[str, NDArray[Any]]
PASSED_ON = ("episodes", "episode_return", "success_rate", "phase", "reward_components", "best_worker", NONFINITE_KEY)


def weights_of(algorithm: Any) -> Tensors:
    return {name: np.array(value) for name, value in algorithm.learner_group.get_weights()[DEFAULT_MODULE_ID].items()}


def _optimizer_state(learner: Any) -> Tensors:
    state = learner.get_optimizer().state
    return {
        f"{name}/{slot}": value.cpu().numpy().copy()
        for name, parameter in learner.module[DEFAULT_MODULE_ID].unwrapped().named_parameters()
        for slot, value in state.get(parameter, {}).items()
    }


def optimizer_of(algorithm: Any) -> Tensors:
    """By parameter name, which unlike a position means the same to any version of torch."""
    state: Tensors = next(iter(algorithm.learner_group.foreach_learner(_optimizer_state))).get()
    return state


def curriculum_of(algorithm: Any) -> dict[str, Any] | None:
    return algorithm.curriculum.get_state() if hasattr(algorithm, "curriculum") else None


def result_row(result: dict[str, Any]) -> dict[str, Any]:
    """The flat row of an iteration, under names that do not change with RLlib's."""
    learners = result.get(LEARNER_RESULTS, {})
    shared, own = learners.get(ALL_MODULES, {}), learners.get(DEFAULT_MODULE_ID, {})
    row = {
        "iteration": result["training_iteration"],
        "env_steps": int(result[NUM_ENV_STEPS_SAMPLED_LIFETIME]),
        **{name: result[name] for name in PASSED_ON if name in result},
        **{name: value for name, value in shared.items() if name.startswith("action_adjoint_")},
        "learner": {name: own[name] for name in PPO_LOSS_NAMES if name in own},
    }
    return {
        name: value.item() if isinstance(value, np.generic) else value for name, value in flattened(row, "/").items()
    }
