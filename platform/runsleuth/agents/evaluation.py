"""Plays an agent on an env, and sums up how it did."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol

from runsleuth.agents.envs import SUCCESS_KEY, Env, env_class
from runsleuth.agents.hangs import refusing_exit
from runsleuth.agents.random_state import seed_global_streams
from runsleuth.agents.steps import PlainSteps
from runsleuth.env.case import Case
from runsleuth.env.grader import Grade, grade
from runsleuth.env.log import Entry, answer, opening
from runsleuth.env.single import TrainingDebugger
from runsleuth.errors import WorkError

DEFAULT_EPISODES = 20  # on an env that has no fixed set of cases
# A policy that never explores can walk in circles for ever where nothing truncates the episode.
MAX_EPISODE_STEPS = 100_000


class Agent(Protocol):
    def act(self, observation: Any) -> Any: ...


@dataclass(frozen=True)
class Episode:
    episode_return: float
    steps: int
    success: bool | None
    # On the debugger env:
    grade: Grade | None = None
    case: Case | None = None
    log: Sequence[Entry] = ()
    rewards: Sequence[float] = ()

    def replay(self) -> dict[str, Any]:
        """What the agent was shown at first, and each action with its reward and what it revealed."""
        assert self.case
        steps = [
            {"action": entry.action, "reward": round(reward, 6), "shown": answer(self.case, entry)}
            for entry, reward in zip(self.log, self.rewards, strict=True)
        ]
        return {"bug": self.case["bug"], "opening": opening(self.case), "steps": steps}


def evaluation_settings(env_id: str, training: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Training's settings, then those on which the env says to evaluate, then the experiment's own."""
    return {**training, **getattr(env_class(env_id), "evaluation_settings", {}), **own}


def play(agent: Agent, env: Env, episodes: int | None = None, seed: int = 0) -> Iterator[Episode]:
    """On the debugger env each case is played at most once, in a fixed order. The agent sees only observations."""
    debugger = env.unwrapped if isinstance(env.unwrapped, TrainingDebugger) else None
    env = PlainSteps(env)
    seed_global_streams(seed)
    available = len(debugger.sessions.pool) if debugger else episodes or DEFAULT_EPISODES
    for number in range(min(episodes or available, available)):
        observation, info = env.reset(seed=None if number else seed, options={"case": number} if debugger else None)
        rewards, ended = list[float](), False
        while not ended and len(rewards) < MAX_EPISODE_STEPS:
            action = agent.act(observation)
            if debugger and not env.action_space.contains(action):
                raise WorkError(f"the agent chose {action!r}, which is not in {env.action_space}")
            observation, reward, terminated, truncated, info = env.step(action)
            rewards.append(float(reward) if math.isfinite(reward) else 0.0)  # as in training's returns
            ended = terminated or truncated
        details = (grade(debugger.case(), debugger.log), debugger.case(), debugger.log, rewards) if debugger else ()
        yield Episode(sum(rewards), len(rewards), bool(info[SUCCESS_KEY]) if SUCCESS_KEY in info else None, *details)


def evaluate(agent: Agent, env: Env, episodes: int | None = None, seed: int = 0) -> dict[str, float]:
    with refusing_exit(env.spec.name if env.spec else str(env)):
        return scores_of(list(play(agent, env, episodes, seed)))


def scores_of(played: Sequence[Episode]) -> dict[str, float]:
    grades = [episode.grade for episode in played if episode.grade]
    series: dict[str, list[Any]] = {
        "episode_return": [episode.episode_return for episode in played],
        "episode_length": [episode.steps for episode in played],
        "success_rate": [episode.success for episode in played if episode.success is not None],
        "diagnosis_accuracy": [graded.right for graded in grades],
        "recovery_rate": [graded.recovered for graded in grades if graded.recovered is not None],
        "score": [graded.score for graded in grades],
    }
    return {"episodes": len(played)} | {name: fmean(values) for name, values in series.items() if values}
