"""PPO several ways, on the same network, batch and epochs: runsleuth, stock RLlib, SB3, rsl_rl and bare loops.

Each library is imported inside its function, so that a side's clock includes its own imports and no others.
"""

import json
import tempfile
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workload import (
    CLIP,
    DEBUGGER,
    ENTROPY_COEFF,
    GAMMA,
    GRAD_CLIP,
    LAMBDA,
    LARGE,
    LR,
    VALUE_COEFF,
    Progress,
    Regime,
    Setup,
)

OURS = "runsleuth"
STOCK = "stock RLlib"
SB3 = "Stable-Baselines3"
BARE = "bare torch loop"
JAX = "JAX loop"
RSL_RL = "rsl_rl"


def take_the_machine(setup: Setup) -> None:
    torch.set_num_threads(setup.threads)
    torch.distributions.Distribution.set_default_validate_args(False)


def train(setup: Setup, env_id: str, seed: int) -> Progress:
    take_the_machine(setup)
    return SIDES[setup.side](setup, env_id, seed)


def runsleuth_config(env_id: str, seed: int = 0, regime: Regime = LARGE, **changes: Any) -> Any:
    from runsleuth.experiment import build_config

    training = {"train_batch_size_per_learner": regime.batch, "minibatch_size": regime.minibatch}
    training |= {"num_epochs": regime.epochs, "gamma": GAMMA, "lambda_": LAMBDA, "entropy_coeff": ENTROPY_COEFF}
    training |= {"lr": LR, "grad_clip": GRAD_CLIP}
    experiment = {"env": {"id": env_id}, "seed": seed, "model": {"hidden": regime.hidden}, "stop": {"iterations": 1}}
    experiment["training"] = training | changes.pop("training", {})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "benchmark.yaml")
        path.write_text(json.dumps(experiment | changes))
        return build_config(path)


def _iterate(config: Any) -> Progress:
    from runsleuth.algorithms.ppo.algorithm import StockPPO
    from runsleuth.cluster.session import ray_session

    with ExitStack() as stack:
        if config.num_env_runners or config.num_gpus_per_learner or not issubclass(config.algo_class, StockPPO):
            stack.enter_context(ray_session())
        algorithm = config.build_algo()
        stack.callback(algorithm.stop)
        while True:
            yield int(algorithm.train()["num_env_steps_sampled_lifetime"]), algorithm.get_module().policy


def _gpus(setup: Setup) -> int:
    return int(setup.device == "cuda")


def runsleuth(setup: Setup, env_id: str, seed: int) -> Progress:
    workers = {"env_runners": setup.runners, "envs_per_runner": setup.envs, "gpus_per_learner": _gpus(setup)}
    env = {"id": env_id} if setup.is_native else {"id": env_id, "vectorization": "sync"}
    training = {"overlap_sampling": bool(setup.runners)}
    return _iterate(runsleuth_config(env_id, seed, setup.regime, env=env, workers=workers, training=training))


def stock_rllib(setup: Setup, env_id: str, seed: int) -> Progress:
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec

    from runsleuth.models.actor_critic import ActorCritic

    config = PPOConfig().environment(env_id, disable_env_checking=True).debugging(seed=seed, log_sys_usage=False)
    config.env_runners(
        num_env_runners=setup.runners, num_envs_per_env_runner=setup.envs, gym_env_vectorize_mode="vector_entry_point"
    )
    config.learners(num_gpus_per_learner=_gpus(setup))
    regime = setup.regime
    config.training(train_batch_size_per_learner=regime.batch, minibatch_size=regime.minibatch)
    config.training(num_epochs=regime.epochs, lr=LR, grad_clip=GRAD_CLIP)
    config.training(gamma=GAMMA, lambda_=LAMBDA, clip_param=CLIP, use_kl_loss=False, kl_coeff=0.0)
    config.training(vf_loss_coeff=VALUE_COEFF, vf_clip_param=1e6, entropy_coeff=ENTROPY_COEFF)
    model = {"hidden": list(regime.hidden), "activation": "tanh"}
    config.rl_module(rl_module_spec=RLModuleSpec(ActorCritic, model_config=model))
    return _iterate(config)


class SameStepEnvs:
    """The same native vector envs, reset within the step that ends an episode, as the next two sides expect."""

    def __init__(self, env_id: str, count: int, seed: int) -> None:
        from runsleuth.envs.vector import native_vector_env

        self.native = native_vector_env(env_id, {}, count)
        self.masked = env_id == DEBUGGER
        self._see(self.native.reset(seed=seed * 10_000)[0])

    def _see(self, seen: Any) -> None:
        self.observations, self.mask = (seen["observations"], seen["action_mask"] != 0) if self.masked else (seen, None)

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Rewards, which episodes ended, which of those were truncated, and the observations before any reset."""
        envs: Any = self.native
        seen, rewards, terminated, truncated, _ = envs.step(actions)
        self._see(seen)
        ended, last = terminated | truncated, self.observations
        if self.masked:
            envs.sessions.reset(np.flatnonzero(ended))
            envs._playing[:] = True
            self._see(envs.sessions.observe())
        elif ended.any():
            envs.state[:, ended] = envs.np_random.uniform(envs.low, envs.high, (4, ended.sum()))
            envs.steps[ended], envs.prev_done[:] = 0, False
            self._see(envs.state.T.astype(np.float32))
        return rewards.astype(np.float32), ended, truncated & ~terminated, last


def sb3_model(algorithm: Any, envs: Any, regime: Regime, **options: Any) -> Any:
    from stable_baselines3.common.logger import Logger

    hidden = list(regime.hidden)
    model = algorithm(
        "MlpPolicy",
        envs,
        n_steps=regime.batch // envs.num_envs,
        batch_size=regime.minibatch,
        n_epochs=regime.epochs,
        max_grad_norm=GRAD_CLIP,
        learning_rate=LR,
        gamma=GAMMA,
        gae_lambda=LAMBDA,
        clip_range=CLIP,
        vf_coef=VALUE_COEFF,
        ent_coef=ENTROPY_COEFF,
        policy_kwargs={"net_arch": {"pi": hidden, "vf": hidden}, "optimizer_kwargs": {"fused": True}},
        **options,
    )
    model.set_logger(Logger(None, []))
    return model


def stable_baselines3(setup: Setup, env_id: str, seed: int) -> Progress:
    import gymnasium
    from gymnasium import spaces
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

    envs = SameStepEnvs(env_id, setup.envs, seed)

    class Adapter(VecEnv):
        def reset(self) -> np.ndarray:
            return envs.observations

        def step_async(self, actions: np.ndarray) -> None:
            self.actions = actions

        def step_wait(self) -> Any:
            rewards, ended, truncated, last = envs.step(self.actions)
            infos: list[dict[str, Any]] = [{}] * self.num_envs
            for index in np.flatnonzero(truncated):
                infos[index] = {"TimeLimit.truncated": True, "terminal_observation": last[index]}
            return envs.observations, rewards, ended, infos

        def env_method(self, *_: Any, **__: Any) -> Any:
            return envs.mask

        def get_attr(self, *_: Any, **__: Any) -> list[None]:
            return [None] * self.num_envs

        close = set_attr = env_is_wrapped = get_attr

    observations = spaces.Box(-np.inf, np.inf, envs.observations.shape[1:], np.float32)
    if setup.is_native:
        vector = Adapter(setup.envs, observations, envs.native.single_action_space)
    else:
        vector = DummyVecEnv([lambda: gymnasium.make(env_id)] * setup.envs)
    regime = setup.regime
    algorithm = import_module("sb3_contrib").MaskablePPO if envs.masked else PPO
    model = sb3_model(algorithm, vector, regime, seed=seed, device=setup.device)
    policy = nn.Sequential(model.policy.mlp_extractor.policy_net, model.policy.action_net)
    while True:
        yield model.learn(regime.batch, reset_num_timesteps=False).num_timesteps, policy


def bare_loop(setup: Setup, env_id: str, seed: int) -> Progress:
    """The textbook loop, with no metrics, checks or row clip."""
    torch.manual_seed(seed)
    envs = SameStepEnvs(env_id, setup.envs, seed)
    regime = setup.regime
    width = envs.observations.shape[1]
    first, second = regime.hidden
    policy, value = (
        nn.Sequential(nn.Linear(width, first), nn.Tanh(), nn.Linear(first, second), nn.Tanh(), nn.Linear(second, size))
        for size in (int(envs.native.single_action_space.n), 1)
    )
    weights = [*policy.parameters(), *value.parameters()]
    optimizer = torch.optim.Adam(weights, LR, fused=True)
    no_mask, steps = torch.ones(setup.envs, 1, dtype=torch.bool), 0

    def log_probabilities(seen: Tensor, mask: Tensor) -> Tensor:
        return (policy(seen).masked_fill(~mask, -1e9) if envs.masked else policy(seen)).log_softmax(1)

    while True:
        with torch.no_grad():
            rows = []
            for _ in range(regime.batch // setup.envs):
                seen, mask = torch.tensor(envs.observations), torch.tensor(envs.mask) if envs.masked else no_mask
                chances = log_probabilities(seen, mask)
                actions = torch.multinomial(chances.exp(), 1)
                rewards, ended, *_ = envs.step(actions[:, 0].numpy())
                outcome = torch.tensor(rewards), torch.tensor(~ended)
                rows.append((seen, mask, actions, chances.gather(1, actions)[:, 0], value(seen)[:, 0], *outcome))
            seen, mask, actions, old, values, rewards, going = map(torch.stack, zip(*rows, strict=True))
            advantages, later, later_value = torch.empty_like(values), 0, value(torch.tensor(envs.observations))[:, 0]
            for time in reversed(range(len(values))):
                later = rewards[time] + GAMMA * going[time] * (later_value + LAMBDA * later) - values[time]
                advantages[time], later_value = later, values[time]
            scaled = (advantages - advantages.mean()) / advantages.std()
            batch = [column.flatten(0, 1) for column in (seen, mask, actions, old, scaled, advantages + values)]
        for chosen in torch.cat([torch.randperm(regime.batch) for _ in range(regime.epochs)]).split(regime.minibatch):
            seen, mask, actions, old, scaled, targets = (column[chosen] for column in batch)
            chances = log_probabilities(seen, mask)
            ratio = (chances.gather(1, actions)[:, 0] - old).exp()
            loss = -torch.minimum(ratio * scaled, ratio.clamp(1 - CLIP, 1 + CLIP) * scaled).mean()
            loss = loss + VALUE_COEFF * (value(seen)[:, 0] - targets).square().mean()
            optimizer.zero_grad()
            (loss + ENTROPY_COEFF * (chances.exp() * chances).sum(1).mean()).backward()
            nn.utils.clip_grad_norm_(weights, GRAD_CLIP)
            optimizer.step()
        steps += regime.batch
        yield steps, policy


def jax_loop(setup: Setup, env_id: str, seed: int) -> Progress:
    import jax_ppo

    return jax_ppo.jax_loop(setup, env_id, seed)


def rsl_rl_loop(setup: Setup, env_id: str, seed: int) -> Progress:
    import rsl_rl_ppo

    return rsl_rl_ppo.rsl_rl_loop(setup, env_id, seed)


SIDES = {
    OURS: runsleuth,
    STOCK: stock_rllib,  # with runsleuth's network
    SB3: stable_baselines3,
    BARE: bare_loop,
    JAX: jax_loop,
    RSL_RL: rsl_rl_loop,
}
