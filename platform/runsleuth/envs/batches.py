"""Combines the steps of single envs into one step of a vector env, whether they ran in one process or in several.

The envs are wrapped in `NetworkView`, so their steps have known types and need none of Gymnasium's general code.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import iterate

from runsleuth.envs.resolver import COMPONENTS_KEY, METRICS_KEY, SUCCESS_KEY, Env
from runsleuth.envs.tasks import TASK_KEY

Info = dict[str, Any]
Step = tuple[Any, Any, bool, bool, Info]
Seeds = int | Sequence[int | None] | None


def seed_for_each(seed: Seeds, count: int) -> Sequence[int | None]:
    """Return the seeds of a vector env's `reset`, as Gymnasium gives them out."""
    if seed is None:
        return [None] * count
    return range(seed, seed + count) if isinstance(seed, int) else seed


class AutoresetEnv:
    """Next-step autoreset for one env: the step after an episode's end resets it, and ignores the action."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self._has_ended = False

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Step:
        """Reset the env, and return that as a step with no reward."""
        observation, info = self.env.reset(seed=seed, options=options)
        self._has_ended = False
        return observation, 0.0, False, False, info

    def step(self, action: Any) -> Step:
        """Step the env, or reset it."""
        if self._has_ended:
            return self.reset(seed=None, options=None)
        stepped = self.env.step(action)
        self._has_ended = stepped[2] or stepped[3]
        return stepped


def each_action(envs: VectorEnv[Any, Any, Any], actions: Any) -> Iterable[Any]:
    """Split a batch of actions. A Discrete one is an int, as in evaluation: numpy's are slow to check and to pickle."""
    if isinstance(envs.single_action_space, spaces.Discrete):
        return list(np.asarray(actions).tolist())
    return iterate(envs.action_space, actions)


def stacked(space: Space[Any], values: Sequence[Any]) -> Any:
    """Stack one value of the space for each env into a batch, [envs, ...]."""
    if isinstance(space, spaces.Dict):
        return {key: stacked(part, [value[key] for value in values]) for key, part in space.spaces.items()}
    return np.array(values, space.dtype)


def _merged(infos: Sequence[Info]) -> Info:
    """Return the entries that runsleuth reads, as arrays over the envs. A missing component is 0, and a metric NaN."""
    merged: Info = {}
    if not any(infos):
        return merged
    for key, absent in ((COMPONENTS_KEY, 0.0), (METRICS_KEY, np.nan)):
        groups = [info.get(key, {}) for info in infos]
        if any(groups):
            names = dict.fromkeys(name for group in groups for name in group)
            merged[key] = {name: np.array([group.get(name, absent) for group in groups]) for name in names}
    judged = [SUCCESS_KEY in info for info in infos]
    if any(judged):
        merged[SUCCESS_KEY] = np.array([info.get(SUCCESS_KEY, False) for info in infos])
        merged[f"_{SUCCESS_KEY}"] = np.array(judged)
    if any(TASK_KEY in info for info in infos):
        merged[TASK_KEY] = np.array([info.get(TASK_KEY, np.nan) for info in infos])
    return merged


def joined(space: Space[Any], steps: Sequence[Step], list_infos: bool) -> Any:
    """Return a vector env's step, in new arrays. With `list_infos`, each env's info stays as it is, in a list."""
    observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
    return (
        stacked(space, observations),
        np.array(rewards, np.float64),
        np.array(terminated, bool),
        np.array(truncated, bool),
        list(infos) if list_infos else _merged(infos),
    )
