"""Plays an agent on an env, and sums up how it did."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from runsleuth.agents.batch_evaluation import can_play_side_by_side, play_side_by_side
from runsleuth.envs.hangs import refusing_exit
from runsleuth.envs.metering import Meter, meters_in
from runsleuth.envs.offer import Agent, EvaluationOffer, checked_action, offer_of, reset_agent
from runsleuth.envs.random_state import seed_global_streams
from runsleuth.envs.resolver import COMPONENTS_KEY, METRICS_KEY, SUCCESS_KEY, Env
from runsleuth.envs.rewards import with_unattributed
from runsleuth.envs.steps import PlainSteps, metric_column
from runsleuth.runs.scores import COMPONENTS
from runsleuth.runs.shared_wrappers import score_inside

Scores = dict[str, float]
DEFAULT_EPISODES = 20  # on an env that has no fixed cases
# A policy that never explores can walk in circles for ever where nothing truncates the episode.
MAX_EPISODE_STEPS = 100_000
COMMON_SCORES = ("episode_return", "episode_length", "success_rate")  # which any env has


@dataclass(frozen=True)
class Episode:
    """One evaluation episode. A score is None where it does not apply. The env supplies `facts` and `replay`."""

    scores: dict[str, float | None]
    facts: dict[str, Any]
    replay: dict[str, Any] | None
    components: Mapping[str, float] = field(default_factory=dict)  # of its return. One that it never named is 0.


@dataclass(frozen=True)
class AgentEpisodes:
    """One agent's episodes, with the groups of the env's cases if it offers any."""

    episodes: list[Episode]
    groups: Sequence[Hashable] | None


def _reset_options(offer: EvaluationOffer, episodes: int | None) -> Iterator[dict[str, Any] | None]:
    if offer.cases is not None:
        return iter(offer.cases[:episodes])
    return (None for _ in range(episodes or DEFAULT_EPISODES))


def play(agent: Agent, env: Env, episodes: int | None = None, seed: int = 0) -> Iterator[Episode]:
    """Yield each episode as it ends. An env's fixed cases are played at most once each, in their order."""
    offer = offer_of(env)
    seed_global_streams(seed)
    if can_play_side_by_side(env):
        for played, last in play_side_by_side(agent, env, episodes or DEFAULT_EPISODES, seed, MAX_EPISODE_STEPS):
            yield ended_episode(offer, played, last, last[COMPONENTS_KEY])
        return
    env = PlainSteps(env, adds_mask=getattr(agent, "takes_action_mask", False))
    action_space = env.action_space  # Each wrapper asks the one inside it.
    for number, options in enumerate(_reset_options(offer, episodes)):
        observation, info = env.reset(seed=seed if number == 0 else None, options=options)
        reset_agent(agent)
        rewards: list[float] = []
        components: dict[str, float] = defaultdict(float)
        ended = False
        while not ended and len(rewards) < MAX_EPISODE_STEPS:
            action = checked_action(agent, observation, action_space)
            observation, reward, terminated, truncated, info = env.step(action)
            rewards.append(float(reward))
            for name, term in info.get(COMPONENTS_KEY, {}).items():
                components[name] += term
            ended = terminated or truncated
        yield ended_episode(offer, rewards, info, components)


def ended_episode(
    offer: EvaluationOffer,
    rewards: Sequence[float],
    info: Mapping[str, Any],
    components: Mapping[str, float] | None = None,
) -> Episode:
    """Score the episode that has just ended, whose last step gave `info`. `components` are summed over its steps."""
    common = {"episode_return": sum(rewards), "episode_length": len(rewards), "success_rate": info.get(SUCCESS_KEY)}
    offered = {name: score() for name, score in offer.scores.items()}
    metrics = {metric_column(name): value for name, value in info.get(METRICS_KEY, {}).items()}
    return Episode(common | metrics | offered, offer.facts(), offer.replay(rewards), components or {})


def play_all(agent: Agent, env: Env, episodes: int | None = None, seed: int = 0) -> list[Episode]:
    """Play an agent through a whole evaluation."""
    with refusing_exit(env.spec.name if env.spec else str(env)):
        return list(play(agent, env, episodes, seed))


def mean_scores(played: Sequence[Episode]) -> Scores:
    """Return the number of episodes, and the mean of each score over the episodes that have it."""
    means: Scores = {"episodes": len(played)}
    for name in dict.fromkeys(name for episode in played for name in episode.scores):
        values = [episode.scores.get(name) for episode in played]
        known = [value for value in values if value is not None]
        if known:
            # fmean is exact, and raises an error where infinities of both signs meet.
            means[name] = fmean(known) if all(map(math.isfinite, known)) else sum(known)
    names = dict.fromkeys(name for episode in played for name in episode.components)
    if names:
        components = {name: sum(each.components.get(name, 0) for each in played) / len(played) for name in names}
        attributed = with_unattributed(components, means["episode_return"], episodes=1)
        means |= {COMPONENTS + name: mean for name, mean in attributed.items()}
    return means


def _metered_scores(meter: Meter, played: int) -> Scores:
    """Return the mean scores that a meter recorded inside a wrapper, while the agent played `played` episodes.

    There are no scores if a wrapper cut an episode short or removed the time limit, since the sample would be biased.
    """
    begun = [episode for episode in meter.episodes if episode.rewards]
    if len(begun) < played and begun and not begun[-1].ended:
        begun.pop()  # The wrappers split episodes, as into lives, and the evaluation ended within this one.
    if meter.has_lost_time_limit or not begun or not all(episode.ended for episode in begun):
        return {"episodes": 0}
    ended = [ended_episode(EvaluationOffer(), episode.rewards, {SUCCESS_KEY: episode.success}) for episode in begun]
    return mean_scores(ended)


def scores_inside_wrappers(env: Env, played: int) -> Scores:
    """Return the scores inside each wrapper of a metered env, after one agent has played `played` episodes."""
    return {
        score_inside(meter.depth, name): value
        for meter in meters_in(env)
        for name, value in _metered_scores(meter, played).items()
    }


def evaluate(agent: Agent, env: Env, episodes: int | None = None, seed: int = 0) -> Scores:
    """Play an agent, and return its mean scores."""
    played = play_all(agent, env, episodes, seed)
    return mean_scores(played) | scores_inside_wrappers(env, len(played))
