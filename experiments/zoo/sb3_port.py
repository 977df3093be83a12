"""Trains Stable-Baselines3 at the settings of one of our experiments, by the rules in experiment/sb3_names.py.

What it has no setting for is left as it has it: no row clip under PPO and SAC, and a DQN that is neither double nor
dueling, with the Huber loss at 1.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import nn

from runsleuth.agents.evaluation import evaluate
from runsleuth.algorithms.replay.keys import ReplayTraining
from runsleuth.schema.experiment import Experiment

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


def _schedule(value: float | list[list[float]], experiment: Experiment) -> float | Callable[[float], float]:
    """Its schedules are functions of the share of the run that is left."""
    if not isinstance(value, list):
        return value
    steps, levels = zip(*value, strict=True)
    return lambda share_left: float(np.interp((1 - share_left) * experiment.stop.env_steps, steps, levels))


def _network(experiment: Experiment) -> dict[str, Any]:
    return {"net_arch": experiment.model.hidden, "activation_fn": ACTIVATIONS[experiment.model.activation]}


def _ppo(experiment: Experiment, envs: VecEnv) -> BaseAlgorithm:
    training = experiment.training
    normalizers = {"norm_obs": training.normalize_observations, "norm_reward": training.normalize_rewards}
    actions = envs.action_space
    is_bounded = isinstance(actions, gymnasium.spaces.Box) and actions.is_bounded()
    half_range = (actions.high - actions.low) / 2 if is_bounded else 1  # by which we stretch actions, and it does not
    network = _network(experiment) | {
        "ortho_init": experiment.model.initialization == "orthogonal",
        "log_std_init": experiment.model.log_std_init + float(np.log(half_range).mean()),
        "optimizer_kwargs": {"eps": training.adam_epsilon},
    }
    algorithm, policy = stable_baselines3.PPO, "CnnPolicy" if experiment.model.encoder else "MlpPolicy"
    if isinstance(envs.observation_space, gymnasium.spaces.Dict):
        policy = "MultiInputPolicy"
    if experiment.model.memory:
        if experiment.model.memory != "lstm":
            raise ValueError("sb3-contrib's only memory is an LSTM")
        algorithm, policy = import_module("sb3_contrib").RecurrentPPO, "MlpLstmPolicy"
        network["lstm_hidden_size"] = experiment.model.memory_size
    agents = envs.num_envs // experiment.workers.envs_per_runner  # SuperSuit makes an env of each agent.
    return algorithm(
        policy,
        VecNormalize(envs, gamma=training.gamma, **normalizers) if any(normalizers.values()) else envs,
        learning_rate=_schedule(training.lr, experiment),
        n_steps=training.train_batch_size_per_learner * agents // envs.num_envs,
        batch_size=training.minibatch_size * agents,
        n_epochs=training.num_epochs,
        gamma=training.gamma,
        gae_lambda=training.lambda_,
        clip_range=_schedule(training.clip_param, experiment),
        clip_range_vf=training.vf_clip_range and _schedule(training.vf_clip_range, experiment),
        normalize_advantage=training.standardize_advantages != "none",
        target_kl=training.target_kl,
        ent_coef=training.entropy_coeff,
        vf_coef=training.vf_loss_coeff,
        max_grad_norm=training.grad_clip or np.inf,
        policy_kwargs=network,
        seed=experiment.seed,
        device="cpu",
    )


def _updates_per_round(training: ReplayTraining) -> int:
    return round(training.steps_per_round * training.updates_per_step)


def _replay_settings(experiment: Experiment, envs: VecEnv) -> dict[str, Any]:
    training = experiment.training
    return {
        "learning_rate": _schedule(training.lr, experiment),
        "buffer_size": training.buffer_size,
        "learning_starts": training.learning_starts,
        "batch_size": training.batch_size,
        "tau": training.tau,
        "gamma": training.gamma,
        "n_steps": training.n_step,
        "train_freq": training.steps_per_round // envs.num_envs,
        "gradient_steps": _updates_per_round(training),
        "policy_kwargs": _network(experiment),
        "seed": experiment.seed,
        "device": "cpu",
    }


def _sac(experiment: Experiment, envs: VecEnv) -> BaseAlgorithm:
    training = experiment.training
    if _updates_per_round(training) % training.target_network_update_freq:
        raise ValueError("its SAC counts updates afresh in each round: target_network_update_freq must divide them")
    temperature = experiment.model.initial_temperature
    return stable_baselines3.SAC(
        "MlpPolicy",
        envs,
        target_update_interval=training.target_network_update_freq,
        ent_coef=temperature if training.temperature_lr == 0 else f"auto_{temperature}",
        target_entropy="auto" if training.target_entropy is None else training.target_entropy,
        **_replay_settings(experiment, envs),
    )


def _dqn(experiment: Experiment, envs: VecEnv) -> BaseAlgorithm:
    training = experiment.training
    if training.target_network_update_freq < _updates_per_round(training):
        raise ValueError("its DQN moves the target at most once a round: raise target_network_update_freq")
    (_, first_epsilon), (last_step, last_epsilon) = training.epsilon
    return stable_baselines3.DQN(
        "MlpPolicy",
        envs,
        target_update_interval=round(training.target_network_update_freq / training.updates_per_step),  # env steps
        exploration_initial_eps=first_epsilon,
        exploration_final_eps=last_epsilon,
        exploration_fraction=last_step / experiment.stop.env_steps,
        max_grad_norm=training.grad_clip or np.inf,
        **_replay_settings(experiment, envs),
    )


BUILDERS = {"ppo": _ppo, "sac": _sac, "dqn": _dqn}


def untrained(experiment: Experiment, envs: VecEnv | None = None) -> BaseAlgorithm:
    """Return its model for an experiment that names its number of envs."""
    if envs is None and (experiment.env.config or experiment.env.wrappers):
        raise ValueError("only a registered env with no config and no wrappers is ported")
    envs = envs or make_vec_env(experiment.env.id, experiment.workers.envs_per_runner, seed=experiment.seed)
    model = BUILDERS[experiment.algorithm](experiment, envs)
    model.set_logger(Logger(None, []))
    return model


class Greedy:
    """Plays its model as an agent of ours."""

    def __init__(self, model: BaseAlgorithm) -> None:
        self._model = model
        self._normalizer = model.get_vec_normalize_env()

    def act(self, observation: Any) -> Any:
        seen = self._normalizer.normalize_obs(observation) if self._normalizer else observation
        return self._model.predict(seen, deterministic=True)[0][()]


def trained_scores(experiment: Experiment, episodes: int, seed: int) -> dict[str, Any]:
    """Train it, and return its scores on the very episodes that `runsleuth evaluate` would play."""
    model = untrained(experiment).learn(experiment.stop.env_steps)
    with gymnasium.make(experiment.env.id) as env:
        return evaluate(Greedy(model), env, episodes, seed)
