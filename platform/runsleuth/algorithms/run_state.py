"""Converts between a live algorithm and what a run folder stores: checkpoints and result rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from ray.rllib.core import ALL_MODULES, COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils import force_list
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.tune.result import TRAINING_ITERATION

from runsleuth.algorithms.base import EXTRA_STATE_KEY, BaseAlgorithm
from runsleuth.algorithms.ppo.loss import PPO_LOSS_NAMES
from runsleuth.algorithms.reinforce.algorithm import TRACKING_KEY
from runsleuth.callbacks.state import announce_phase, driver_state
from runsleuth.callbacks.user_callbacks import user_metrics
from runsleuth.errors import InputError
from runsleuth.learners.base import REPORT_KEY, BaseLearner
from runsleuth.runners.nonfinite import NONFINITE_KEY
from runsleuth.runners.teaching import TEACHER_KEY
from runsleuth.runs.checkpoint import Checkpoint
from runsleuth.runs.folder import flattened

Tensors = dict[str, NDArray[Any]]

GRADIENT_SLOT = "grad"  # stored with the optimizer's slots: the gradient accumulated since its last step

# These keys of RLlib's result go into a run's row as they are.
COPIED_KEYS = (
    "episodes",
    "episode_return",
    "episode_length",
    "success_rate",
    "phase",
    "curriculum",
    "reward_components",
    "policies",
    "best_worker",
    NONFINITE_KEY,
    TRACKING_KEY,
)


class _TrainedParameter(NamedTuple):
    name: str
    parameter: torch.Tensor
    slots: dict[str, torch.Tensor]  # its live state in whichever optimizer holds it, such as Adam's `exp_avg`


def _trained_parameters(learner: BaseLearner) -> Iterator[_TrainedParameter]:
    names = {parameter: name for name, parameter in learner.network.named_parameters()}
    for _, optimizer in learner.get_optimizers_for_module(DEFAULT_MODULE_ID):
        for parameter in optimizer.param_groups[0]["params"]:
            yield _TrainedParameter(names[parameter], parameter, slots=optimizer.state[parameter])


def _optimizer_state(learner: BaseLearner) -> Tensors:
    state = {}
    for trained in _trained_parameters(learner):
        slots = dict(trained.slots)
        if learner.accumulates_gradients and trained.parameter.grad is not None:
            slots[GRADIENT_SLOT] = trained.parameter.grad
        for slot, value in slots.items():
            state[f"{trained.name}/{slot}"] = value.cpu().numpy().copy()
    return state


def _restore_learner(learner: BaseLearner, optimizer_state: Tensors, env_steps: int) -> None:
    by_name = {trained.name: trained for trained in _trained_parameters(learner)}
    for key, value in optimizer_state.items():
        name, _, slot = key.rpartition("/")
        tensor = torch.tensor(value, device=learner.device)
        if slot == GRADIENT_SLOT:
            by_name[name].parameter.grad = tensor
        else:
            by_name[name].slots[slot] = tensor
    learner.match_optimizer_strides()
    # This advances the schedules, such as the learning rate's, to the checkpoint's step.
    learner.after_gradient_based_update(timesteps={NUM_ENV_STEPS_SAMPLED_LIFETIME: env_steps})


def _set_weights(runner: SingleAgentEnvRunner, weights: dict[str, Tensors]) -> None:
    runner.set_state({COMPONENT_RL_MODULE: weights})


def weights_of(algorithm: BaseAlgorithm) -> Tensors:
    """Return a copy of the learners' weights, by name."""
    weights = algorithm.learner_group.get_weights()[DEFAULT_MODULE_ID]
    return {name: np.array(value) for name, value in weights.items()}


def optimizer_of(algorithm: BaseAlgorithm) -> Tensors:
    """Return a copy of the optimizers' state, under the keys `<parameter name>/<slot>`.

    A name, unlike a position, means the same to any version of torch.
    """
    return algorithm.ask_learners(_optimizer_state)[0]  # All learners have the same.


def capture(algorithm: BaseAlgorithm, policy: dict[str, Any]) -> Checkpoint:
    """Return all of the algorithm's state but its counts, which the run adds. `policy` describes the network."""
    curriculum = driver_state(algorithm).curriculum
    progress = {
        "curriculum": None if curriculum is None else curriculum.get_state(),
        "algorithm": algorithm.extra_state(),
    }
    return Checkpoint(
        weights=weights_of(algorithm), optimizer=optimizer_of(algorithm), policy=policy, progress=progress
    )


def restore(algorithm: BaseAlgorithm, checkpoint: Checkpoint) -> None:
    """Put a checkpoint into an algorithm that has just been built."""
    progress = checkpoint.progress
    weights = {DEFAULT_MODULE_ID: checkpoint.weights}
    algorithm.learner_group.set_weights(weights)
    restore_learner = partial(_restore_learner, optimizer_state=checkpoint.optimizer, env_steps=progress["env_steps"])
    algorithm.ask_learners(restore_learner)
    algorithm.env_runner_group.foreach_env_runner(partial(_set_weights, weights=weights))

    # The earlier steps join RLlib's lifetime count as if a runner had just reported them.
    earlier = MetricsLogger()
    earlier.log_value(NUM_ENV_STEPS_SAMPLED_LIFETIME, progress["env_steps"], reduce="lifetime_sum")
    algorithm.metrics.aggregate([earlier.reduce()], key=ENV_RUNNER_RESULTS)

    algorithm.set_state({TRAINING_ITERATION: progress["iteration"], EXTRA_STATE_KEY: progress.get("algorithm")})
    if progress["curriculum"]:
        curriculum = driver_state(algorithm).curriculum
        if curriculum is None:
            raise InputError("the checkpoint was trained with a curriculum, and this experiment has none")
        curriculum.set_state(progress["curriculum"])
        announce_phase(algorithm)
    notify(algorithm, "on_checkpoint_loaded")


def result_row(result: dict[str, Any]) -> dict[str, Any]:
    """Return the flat row for RLlib's result of an iteration, under names that do not change with RLlib's."""
    learners = result.get(LEARNER_RESULTS, {})
    all_modules = learners.get(ALL_MODULES, {})
    module = learners.get(DEFAULT_MODULE_ID, {})
    stock_losses = {name: module[name] for name in PPO_LOSS_NAMES if name in module}
    row = {
        "iteration": result["training_iteration"],
        "env_steps": int(result[NUM_ENV_STEPS_SAMPLED_LIFETIME]),
        **{name: result[name] for name in COPIED_KEYS if name in result},
        **{name: value for name, value in all_modules.items() if name.startswith("action_adjoint_")},
        TEACHER_KEY: result.get(ENV_RUNNER_RESULTS, {}).get(TEACHER_KEY, {}),
        "metrics": user_metrics(result),
        "learner": stock_losses | module.get(REPORT_KEY, {}),
    }
    flat = flattened(row, "/")
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in flat.items()}


def notify(algorithm: BaseAlgorithm, hook: str, **arguments: Any) -> None:
    """Call a hook of each callback. RLlib calls none for a run's own evaluations and checkpoints."""
    for callback in force_list(algorithm.callbacks):
        getattr(callback, hook)(algorithm=algorithm, **arguments)
