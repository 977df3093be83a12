"""PPO on two of mpe2's PettingZoo envs: runsleuth, Stable-Baselines3 with SuperSuit, and stock RLlib.

    python multi_agent.py returns [--envs ...] [--sides ...] [--seeds ...]
    python multi_agent.py speed

All sides have the same settings, counted in steps of the whole env. Each library is imported inside its function.
A side's envs are stepped by so many `processes`, or with 0 by its own.
"""

import argparse
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from importlib import import_module
from itertools import count, product
from typing import Any

import numpy as np
import torch

from measuring import alone, print_table, processor, spread
from sides import OURS, SB3, STOCK, runsleuth_config, sb3_model
from workload import CLIP, ENTROPY_COEFF, GAMMA, GRAD_CLIP, LAMBDA, LR, VALUE_COEFF, Regime

ENV_STEPS = {"simple_spread_v4": 120_000, "simple_adversary_v3": 80_000}
REGIME = Regime(batch=1024, minibatch=128, epochs=8, hidden=(64, 64))
ENVS = 16
ACTIONS = 5  # of every agent in both envs
EPISODES = 200
TURN_SECONDS = 1.5
TURNS = 3
CORES = 2

Act = Callable[[str, np.ndarray], int]  # from an agent's name and its observation to its greedy action
Progress = Generator[tuple[int, Act], None, None]  # Each `next` trains one iteration, and gives the env steps so far.


def make(env_name: str) -> Any:
    return import_module(f"mpe2.{env_name}").parallel_env()


def team_of(agent: str) -> str:
    return agent.rpartition("_")[0]


def teams_in(env: Any) -> list[str]:
    return sorted(set(map(team_of, env.possible_agents)))


def runsleuth(env_name: str, seed: int, processes: int, vectorization: str = "sync") -> Progress:
    """Each team has a policy, whose critic sees the env's state."""
    from runsleuth.cluster.session import ray_session

    keys = {"id": f"mpe2:{env_name}", "vectorization": vectorization}
    workers = {"env_runners": processes, "envs_per_runner": ENVS // max(processes, 1), "gpus_per_learner": 0}
    config = runsleuth_config(keys["id"], seed, REGIME, env=keys, workers=workers)
    teams = teams_in(make(env_name))
    with ray_session() if processes else nullcontext():
        yield from _iterate(config, lambda algorithm, team: _module_of(algorithm.get_module(), teams.index(team)))


def _module_of(whole: Any, index: int) -> Any:
    return getattr(whole, "policies", [whole])[index]


def _iterate(config: Any, module_of: Callable[[Any, str], Any]) -> Progress:
    """`module_of` takes the algorithm and a team."""
    algorithm = config.build_algo()

    @torch.no_grad()
    def act(agent: str, observation: np.ndarray) -> int:
        return int(module_of(algorithm, team_of(agent)).policy(torch.from_numpy(observation)).argmax())

    try:
        while True:
            yield int(algorithm.train()["num_env_steps_sampled_lifetime"]), act
    finally:
        algorithm.stop()


def stable_baselines3(env_name: str, seed: int, processes: int) -> Progress:
    """SuperSuit gives all agents one policy. With two teams, their observations are padded and name their team."""
    import supersuit
    from stable_baselines3 import PPO
    from stable_baselines3.common.utils import set_random_seed

    env = make(env_name)
    agents = len(env.possible_agents)
    teams = teams_in(env)
    width = max(env.observation_space(agent).shape[0] for agent in env.possible_agents)
    if len(teams) > 1:
        env = supersuit.agent_indicator_v0(supersuit.pad_observations_v0(env), type_only=True)
    envs = supersuit.concat_vec_envs_v1(
        supersuit.pettingzoo_env_to_vec_env_v1(env), ENVS, processes, "stable_baselines3"
    )
    envs.venv.reset(seed=seed * ENVS)  # SB3's own `seed` does not reach these envs.
    set_random_seed(seed)
    rows = replace(REGIME, batch=REGIME.batch * agents, minibatch=REGIME.minibatch * agents)
    model = sb3_model(PPO, envs, rows, device="cpu")

    def act(agent: str, observation: np.ndarray) -> int:
        if len(teams) > 1:
            indicator = [team == team_of(agent) for team in teams]
            observation = np.float32([*observation, *np.zeros(width - len(observation)), *indicator])
        return int(model.predict(observation, deterministic=True)[0])

    with closing(envs):
        while True:
            yield model.learn(rows.batch, reset_num_timesteps=False).num_timesteps // agents, act


def stock_rllib(env_name: str, seed: int, processes: int) -> Progress:
    """Each team has a policy, which is runsleuth's network."""
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
    from ray.tune import register_env

    from runsleuth.cluster.session import ray_session
    from runsleuth.models.actor_critic import ActorCritic

    agents = make(env_name).possible_agents
    teams = set(map(team_of, agents))
    config = PPOConfig().environment(env_name, disable_env_checking=True).debugging(seed=seed, log_sys_usage=False)
    config.env_runners(num_env_runners=processes, num_envs_per_env_runner=ENVS // max(processes, 1))
    config.multi_agent(policies=teams, policy_mapping_fn=lambda agent, *_, **__: agent.rpartition("_")[0])
    # Its minibatches count the rows of each policy, and its epochs last as long as the largest team's rows.
    largest_team = max(sum(team_of(agent) == team for agent in agents) for team in teams)
    config.training(train_batch_size_per_learner=REGIME.batch, minibatch_size=REGIME.minibatch * largest_team)
    config.training(num_epochs=REGIME.epochs, lr=LR, grad_clip=GRAD_CLIP)
    config.training(gamma=GAMMA, lambda_=LAMBDA, clip_param=CLIP, use_kl_loss=False, kl_coeff=0.0)
    config.training(vf_loss_coeff=VALUE_COEFF, vf_clip_param=1e6, entropy_coeff=ENTROPY_COEFF)
    model = {"hidden": list(REGIME.hidden), "activation": "tanh"}
    specs = {team: RLModuleSpec(ActorCritic, model_config=model) for team in teams}
    config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))

    with ray_session():
        creator = import_module(f"mpe2.{env_name}").parallel_env
        register_env(env_name, lambda _: ParallelPettingZooEnv(creator()))
        yield from _iterate(config, lambda algorithm, team: algorithm.get_module(team))


SIDES = {OURS: runsleuth, SB3: stable_baselines3, STOCK: stock_rllib}


def team_return(env_name: str, team: str, act: Act, opponent: Act) -> float:
    """Return the mean return of a team's agents, while `opponent` acts for any others."""
    env = make(env_name)
    members = [agent for agent in env.possible_agents if team_of(agent) == team]
    total = 0.0
    for episode in range(EPISODES):
        seen, _ = env.reset(seed=1_000_000 + episode)
        while env.agents:
            actions = {agent: (act if agent in members else opponent)(agent, seen[agent]) for agent in env.agents}
            seen, rewards, *_ = env.step(actions)
            total += sum(rewards[agent] for agent in members)
    return total / EPISODES / len(members)


def at_random() -> Act:
    rng = np.random.default_rng(0)
    return lambda *_: rng.integers(ACTIONS)


def return_rows(envs: list[str], sides: list[str], seeds: list[int]) -> Iterator[list[object]]:
    """With two teams, each plays against random agents, and against the other team as SB3 has trained it."""
    torch.set_num_threads(1)
    for env_name, seed in product(envs, seeds):
        teams = teams_in(make(env_name))
        acts = {}
        with ExitStack() as stack:
            for side in sorted(sides, key=lambda side: side != SB3):
                if side in SIDES:
                    training = stack.enter_context(closing(SIDES[side](env_name, seed, 0)))
                    acts[side] = next(act for steps, act in training if steps >= ENV_STEPS[env_name])
                for team in teams:
                    opponents = [at_random(), acts[SB3]] if len(teams) > 1 and SB3 in acts else [at_random()]
                    act = acts.get(side, opponents[0])
                    returns = [f"{team_return(env_name, team, act, opponent):.2f}" for opponent in opponents]
                    yield [env_name, seed, side, team, *returns]


def _rates(counts: Iterator[int]) -> list[float]:
    """Return the steps a second in each of a few turns, from a running count of steps."""
    rates = []
    steps = next(counts)
    for _ in range(TURNS):
        before, start = steps, time.perf_counter()
        while time.perf_counter() < start + TURN_SECONDS:
            steps = next(counts)
        rates.append((steps - before) / (time.perf_counter() - start))
    return rates


def steps_a_second(side: str, env_name: str, processes: int, *options: str) -> list[float]:
    torch.set_num_threads(1)  # These networks gain nothing from a second.
    with closing(SIDES[side](env_name, 0, processes, *options)) as training:
        return _rates(steps for steps, _ in training)


def env_steps_a_second(env_name: str) -> list[float]:
    """With no network and no learning. No side can make more on one core."""
    env = make(env_name)

    def step(steps: int) -> int:
        if steps == 0 or not env.agents:
            env.reset()
        env.step(dict.fromkeys(env.agents, steps % ACTIONS))
        return steps

    return _rates(map(step, count()))


def speed_rows(envs: list[str], sides: list[str]) -> Iterator[list[object]]:
    for env_name in envs:
        yield [env_name, "the env alone", 1, spread(alone(env_steps_a_second, env_name))]
        if OURS in sides:
            yield [env_name, OURS, "the default", spread(alone(steps_a_second, OURS, env_name, 0, "auto"))]
        for processes, side in product((0, CORES), [side for side in sides if side in SIDES]):
            yield [env_name, side, processes or 1, spread(alone(steps_a_second, side, env_name, processes))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["returns", "speed"])
    parser.add_argument("--envs", nargs="+", default=list(ENV_STEPS), choices=ENV_STEPS)
    parser.add_argument("--sides", nargs="+", default=["random", *SIDES], choices=["random", *SIDES])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    if options.measure == "returns":
        rows = return_rows(options.envs, options.sides, options.seeds)
        print_table(["env", "seed", "side", "team", "return", "against SB3's other team"], rows)
    else:
        print(processor())
        print_table(
            ["env", "side", "processes that step envs", "env steps a second"], speed_rows(options.envs, options.sides)
        )
