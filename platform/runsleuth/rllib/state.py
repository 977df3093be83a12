"""Takes what runsleuth stores out of a live RLlib algorithm, and puts it back."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from ray.rllib.core import ALL_MODULES, COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from runsleuth.objectives import PPO_LOSS_NAMES
from runsleuth.rllib.callbacks import announce_phase
from runsleuth.rllib.learner_base import REPORT_KEY
from runsleuth.rllib.nonfinite import NONFINITE_KEY
from runsleuth.rllib.reinforce import TRACKING_KEY
from runsleuth.runs.checkpoint import Checkpoint
from runsleuth.runs.folder import flattened

Tensors = dict[str, NDArray[Any]]
GRADIENT = "grad"  # beside the optimizer's slots: what has added up since its last step
PASSED_ON = (
    "episodes",
    "episode_return",
    "success_rate",
    "phase",
    "reward_components",
    "best_worker",
    NONFINITE_KEY,
    TRACKING_KEY,
)


def weights_of(algorithm: Any) -> Tensors:
    return {name: np.array(value) for name, value in algorithm.learner_group.get_weights()[DEFAULT_MODULE_ID].items()}


def _slots(learner: Any) -> Iterator[tuple[str, torch.Tensor, dict[str, Any]]]:
    """Each trained parameter's name, the parameter, and its state in whichever optimizer holds it."""
    names = {parameter: name for name, parameter in learner.network.named_parameters()}
    for _, optimizer in learner.get_optimizers_for_module(DEFAULT_MODULE_ID):
        yield from ((names[own], own, optimizer.state[own]) for own in optimizer.param_groups[0]["params"])


def _optimizer_state(learner: Any) -> Tensors:
    accumulates = getattr(learner.config, "policy_gradient_interval", 1) > 1
    return {
        f"{name}/{slot}": value.cpu().numpy().copy()
        for name, parameter, state in _slots(learner)
        for slot, value in (state | {GRADIENT: parameter.grad if accumulates else None}).items()
        if value is not None
    }


def optimizer_of(algorithm: Any) -> Tensors:
    """By parameter name, which unlike a position means the same to any version of torch."""
    state: Tensors = next(iter(algorithm.learner_group.foreach_learner(_optimizer_state))).get()
    return state


def capture(algorithm: Any, policy: dict[str, Any]) -> Checkpoint:
    """All of the algorithm's state but the counts, which are the run's."""
    curriculum = algorithm.curriculum.get_state() if hasattr(algorithm, "curriculum") else None
    return Checkpoint(
        weights_of(algorithm),
        optimizer_of(algorithm),
        policy,
        {"curriculum": curriculum, "algorithm": algorithm.own_state()},
    )


def _restore_learner(optimizer: Tensors, env_steps: int, learner: Any) -> None:
    slots = {name: (parameter, state) for name, parameter, state in _slots(learner)}
    for key, value in optimizer.items():
        name, _, slot = key.rpartition("/")
        (parameter, state), tensor = slots[name], torch.tensor(value, device=learner.device)
        if slot == GRADIENT:
            parameter.grad = tensor
        else:
            state[slot] = tensor
    learner.after_gradient_based_update(timesteps={NUM_ENV_STEPS_SAMPLED_LIFETIME: env_steps})  # moves the schedules on


def restore(algorithm: Any, checkpoint: Checkpoint) -> None:
    """Into an algorithm that has just been built."""
    env_steps, weights = checkpoint.progress["env_steps"], {DEFAULT_MODULE_ID: checkpoint.weights}
    algorithm.learner_group.set_weights(weights)
    for outcome in algorithm.learner_group.foreach_learner(partial(_restore_learner, checkpoint.optimizer, env_steps)):
        if not outcome.ok:
            raise outcome.get()
    algorithm.env_runner_group.foreach_env_runner(lambda runner: runner.set_state({COMPONENT_RL_MODULE: weights}))
    earlier = MetricsLogger()
    earlier.log_value(NUM_ENV_STEPS_SAMPLED_LIFETIME, env_steps, reduce="lifetime_sum")
    algorithm.metrics.aggregate([earlier.reduce()], key=ENV_RUNNER_RESULTS)
    algorithm.set_own_state(checkpoint.progress.get("algorithm"), checkpoint.progress["iteration"])
    if checkpoint.progress["curriculum"]:
        algorithm.curriculum.set_state(checkpoint.progress["curriculum"])
        announce_phase(algorithm)


def result_row(result: dict[str, Any]) -> dict[str, Any]:
    """The flat row of an iteration, under names that do not change with RLlib's."""
    learners = result.get(LEARNER_RESULTS, {})
    shared, own = learners.get(ALL_MODULES, {}), learners.get(DEFAULT_MODULE_ID, {})
    row = {
        "iteration": result["training_iteration"],
        "env_steps": int(result[NUM_ENV_STEPS_SAMPLED_LIFETIME]),
        **{name: result[name] for name in PASSED_ON if name in result},
        **{name: value for name, value in shared.items() if name.startswith("action_adjoint_")},
        "learner": {name: own[name] for name in PPO_LOSS_NAMES if name in own} | own.get(REPORT_KEY, {}),
    }
    return {
        name: value.item() if isinstance(value, np.generic) else value for name, value in flattened(row, "/").items()
    }
