"""The optional hooks through which an env defines its own evaluation: held-out settings, cases, scores, baselines."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, Space

from runsleuth.envs.resolver import Env
from runsleuth.errors import InputError, WorkError

OFFER_METHOD = "offer_evaluation"


class Agent(Protocol):
    """Anything that can act in an env. A stateful agent also has `reset()`, which is called as each episode starts.

    An agent whose `takes_action_mask` is true gets a dict of `observations` and `action_mask`, however the env provides
    the mask.
    """

    def act(self, observation: Any) -> Any:
        """Return the action for one observation, ready for the env's `step`."""


def reset_agent(agent: Agent) -> None:
    """Tell an agent that an episode begins, if it has a `reset()`."""
    reset = getattr(agent, "reset", None)
    if callable(reset):
        reset()


def checked_action(agent: Agent, observation: Any, space: Space[Any]) -> Any:
    """Return an agent's action. One that is not among the values of a Discrete space is an error."""
    action = agent.act(observation)
    if isinstance(space, Discrete):
        first = int(space.start)
        if (type(action) is not int and np.size(action) != 1) or action not in range(first, first + int(space.n)):
            raise WorkError(f"the agent chose {action!r}, which is not in {space}")
    return action


@dataclass(frozen=True, kw_only=True)
class EvaluationOffer:
    """What an env's `offer_evaluation()` returns. The env is asked through any wrappers, before each evaluation.

    Attributes:
        held_out: settings for the env's `set_phase`, which take the place of training's.
        cases: the `options` of one `reset` for each fixed case. Each is played once, in this order.
        groups: for each case, a label that it shares with the cases that are like it. Intervals are then over groups.
        scores: by name, a function that scores the episode which has just ended. None leaves it out of the mean.
        baselines: by name, agents to compare with, which see this env's own observations. `random` is always added.
        facts: returns JSON values about the episode which has just ended, for the run's `episodes.json`.
        replay: takes that episode's rewards, and returns a record of it for the report, or None to keep none.
    """

    held_out: Mapping[str, Any] = field(default_factory=dict)
    cases: Sequence[dict[str, Any]] | None = None
    groups: Sequence[Hashable] | None = None
    scores: Mapping[str, Callable[[], float | None]] = field(default_factory=dict)
    baselines: Mapping[str, Agent] = field(default_factory=dict)
    facts: Callable[[], dict[str, Any]] = dict
    replay: Callable[[Sequence[float]], dict[str, Any] | None] = lambda rewards: None


def offer_of(env: Env) -> EvaluationOffer:
    """Return the offer of the env or of a wrapper around it. An env that makes none gets the empty one."""
    if not env.has_wrapper_attr(OFFER_METHOD):
        return EvaluationOffer()
    offer = env.get_wrapper_attr(OFFER_METHOD)()
    if not isinstance(offer, EvaluationOffer):
        raise InputError(f"{OFFER_METHOD}() must return a runsleuth.EvaluationOffer, not {offer!r:.100}")
    return offer


def offering_env(env: Env) -> Env:
    """Return the env or wrapper that makes the offer, which may lie inside further wrappers."""
    if not env.has_wrapper_attr(OFFER_METHOD):
        return env
    inner = getattr(env.get_wrapper_attr(OFFER_METHOD), "__self__", env)
    return inner if isinstance(inner, gymnasium.Env) else env.unwrapped  # A vector env offers through its single view.
