"""Plays many episodes of a vector env at once: the first of each copy, so that short ones count for no more."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from runsleuth.envs.arrays import share_of_env
from runsleuth.envs.hangs import note_answer
from runsleuth.envs.numpy_views import SingleView, batch_of_actions, observation_of_env
from runsleuth.envs.offer import OFFER_METHOD, Agent, checked_action, reset_agent
from runsleuth.envs.parts import blaming
from runsleuth.envs.resolver import COMPONENTS_KEY, Env
from runsleuth.envs.rewards import ComponentKeys, WeightedEnv, components_in
from runsleuth.envs.steps import read_info
from runsleuth.envs.vector_contract import VectorEnv, resets_on_same_step

MAX_COPIES = 1024  # in one batch

Played = tuple[list[float], dict[str, Any]]  # an episode's rewards, and its last info with its components' sums
Actor = Callable[[Any, Any], Any]  # From the observations, and which copies only reset next, [envs], to the actions.


def copies_of(agent: Agent, count: int) -> list[Agent]:
    """Return an agent for each copy of a vector env. One with no `reset` keeps no memory, and serves them all."""
    with blaming("an agent that has reset() must allow copy.deepcopy, so that each copy of a vector env has its own"):
        return [copy.deepcopy(agent) if hasattr(agent, "reset") else agent for _ in range(count)]


def _actor(agent: Agent, envs: VectorEnv) -> Actor:
    """Return what acts for all the copies. An agent with no `act_batch` is asked once for each."""
    reset_agent(agent)
    if hasattr(agent, "act_batch"):
        return lambda observations, _: agent.act_batch(observations)
    agents = copies_of(agent, envs.num_envs)
    actions: list[Any] = [None] * envs.num_envs

    def act(observations: Any, resets_next: Any) -> Any:
        for env in np.flatnonzero(~resets_next):  # An episode's last mask may have no legal action.
            observation = observation_of_env(envs.single_observation_space, observations, env)
            actions[env] = checked_action(agents[env], observation, envs.single_action_space)
        return batch_of_actions(envs.single_action_space, actions)

    return act


def _first_episodes(agent: Agent, envs: VectorEnv, keys: ComponentKeys, seed: int, max_steps: int) -> Iterator[Played]:
    """Yield the first episode of each copy, in their order, once all have ended."""
    act = _actor(agent, envs)
    observations, _ = envs.reset(seed=seed)
    playing = np.ones(envs.num_envs, bool)
    resets_next = ~playing
    rewards: list[Any] = []
    components: dict[str, Any] = defaultdict(float)
    endings = {}  # by copy: the episode's length, and its last info
    while playing.any():
        observations, step_rewards, terminated, truncated, info = envs.step(act(observations, resets_next))
        note_answer()
        rewards.append(step_rewards)
        for name, values in components_in(info, keys).items():
            components[name] = components[name] + np.where(playing, values, 0.0)
        info |= {COMPONENTS_KEY: components, f"_{COMPONENTS_KEY}": playing}
        ended = terminated | truncated | (len(rewards) == max_steps)
        for env in np.flatnonzero(playing & ended).tolist():
            endings[env] = (len(rewards), read_info(share_of_env(info, env, envs.num_envs), ended=True))
        playing = playing & ~ended
        resets_next = ended & (not resets_on_same_step(envs))
    for env, own_rewards in enumerate(np.transpose(rewards)):
        length, last_info = endings[env]
        yield own_rewards[:length].tolist(), last_info


def can_play_side_by_side(env: Env) -> bool:
    """Say whether the env stands for a vector env, with no wrapper, offer or window that needs single episodes."""
    view = env.env if isinstance(env, WeightedEnv) else env
    return isinstance(view, SingleView) and not hasattr(view, OFFER_METHOD) and view.render_mode != "human"


def play_side_by_side(agent: Agent, env: Env, episodes: int, seed: int, max_steps: int) -> Iterator[Played]:
    """Yield the episodes of an env that passes `can_play_side_by_side`. Each is cut off after `max_steps`."""
    keys = env.component_keys if isinstance(env, WeightedEnv) else COMPONENTS_KEY
    for first in range(0, episodes, MAX_COPIES):
        envs = cast(SingleView, env.unwrapped).with_copies(min(episodes - first, MAX_COPIES))
        yield from _first_episodes(agent, envs, keys, seed + first, max_steps)
