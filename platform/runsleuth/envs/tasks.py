"""Draws a task for each episode, passes it to the env's `set_phase`, and names it in `info`."""

import random
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

from gymnasium.vector import VectorWrapper

from runsleuth.arrays import library_of
from runsleuth.envs.rewards import set_reward_weights
from runsleuth.envs.vector_contract import VectorEnv, resets_on_same_step
from runsleuth.variables import with_variables

TASK_KEY = "runsleuth_task"  # in the info of an episode's last step: the index of its task
WEIGHTS_KEY = "reward_weights"  # the one setting of a task that does not go to `set_phase`


class TaskMix(NamedTuple):
    """The tasks, which all name the same settings, and how often to draw each."""

    tasks: Sequence[Mapping[str, Any]]
    cumulative_odds: Sequence[float]

    @classmethod
    def of(cls, tasks: Sequence[Mapping[str, Any]], odds: Sequence[float]) -> Self:
        """Return the mix that draws each task in proportion to its entry of `odds`."""
        return cls(tasks, list(accumulate(odds)))


class TaskDrawer:
    """Sets one task after another on an env, single or vector."""

    def __init__(self, set_phase: Callable[..., None]) -> None:
        self.mix: TaskMix | None = None
        self.task: int | None = None
        self.reward_weights: Mapping[str, float] = {}
        self._set_phase = set_phase
        self._rng = random.Random()

    def draw(self, seed: int | None = None) -> None:
        """Set the task for the env's next reset. With the same seed and mix, it is the same task."""
        if seed is not None:
            self._rng.seed(f"tasks {seed}")  # The env's own draws may start from the bare seed.
        if self.mix is None:
            return
        [task] = self._rng.choices(range(len(self.mix.tasks)), cum_weights=self.mix.cumulative_odds)
        if task != self.task:
            settings = dict(self.mix.tasks[task])
            self.reward_weights = settings.pop(WEIGHTS_KEY, {})
            if settings:
                self._set_phase(**with_variables(settings))
        self.task = task


class TaskedVectorEnv(VectorWrapper):
    """Draws a task before each step of a native vector env. The episodes that begin in that step all have it.

    The host never learns which episodes those are, so it does not wait for an env on a device.
    """

    def __init__(self, envs: VectorEnv, mix: TaskMix) -> None:
        super().__init__(envs)
        self.drawer = TaskDrawer(lambda **settings: envs.unwrapped.set_phase(**settings))
        self.drawer.mix = mix
        self._same_step = resets_on_same_step(envs)
        # These are [envs], or one value for all. Episodes that are under way have no task.
        self._tasks: Any = len(mix.tasks)
        self._weights: Mapping[str, Any] = {}
        self._ended: Any = None  # on the step before

    def __getattr__(self, name: str) -> Any:
        """Pass on what the env has beyond Gymnasium's API, such as `detach_state`."""
        return getattr(object.__getattribute__(self, "env"), name)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Begin a new episode in every env, all on one task."""
        self.drawer.draw(seed)
        self._tasks, self._weights, self._ended = self.drawer.task, self.drawer.reward_weights, None
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        """Step the envs."""
        self.drawer.draw()
        if self._weights:
            set_reward_weights(self.env, self._weights)
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        info = {**info, TASK_KEY: self._tasks}
        ended = terminated | truncated
        were_reset = ended if self._same_step else self._ended
        if were_reset is not None:
            where = library_of(ended).where
            self._tasks = where(were_reset, self.drawer.task, self._tasks)
            drawn = self.drawer.reward_weights
            self._weights = {name: where(were_reset, drawn[name], old) for name, old in self._weights.items()}
        self._ended = ended
        return observations, rewards, terminated, truncated, info
