"""Checks what an env's `step` and `reset` return, and converts it to plain types."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from runsleuth.envs.hangs import note_answer
from runsleuth.envs.layers import layers_of
from runsleuth.envs.masks import OfferedMask
from runsleuth.envs.random_state import SpaceSeeder
from runsleuth.envs.resolver import COMPONENTS_KEY, METRICS_KEY, SUCCESS_KEY, Env
from runsleuth.envs.spaces import MASK, choice_counts, describe, flat_mask, has_legal_choices, is_masked, with_mask
from runsleuth.errors import WorkError

PLAIN_NUMBERS = (float, int, np.floating, np.integer)
OWN_COLUMN = "runsleuth:"  # before a metric that stands for a column outside `metrics/`, such as a policy's return
MAPPINGS = (dict, Mapping)  # `isinstance` is much faster with dict than with an abstract class.


def empty_mask_error(env_id: str) -> WorkError:
    """Return the error for a mask with no legal action. Only an episode's last mask may be empty."""
    return WorkError(f'env "{env_id}" gave an action mask with no legal action')


def plain_number(value: Any, kind: str, name: object = None) -> float:
    """Take a Python or numpy number, or an array, list or tensor that holds exactly one. The rest is for the error."""
    if isinstance(value, PLAIN_NUMBERS):
        return float(value)
    try:
        entry = value.item() if hasattr(value, "item") else np.asarray(value).item()
        if not isinstance(entry, str | bytes):
            return float(entry)
    except (RuntimeError, TypeError, ValueError):
        pass
    subject = kind if name is None else f'{kind}["{name}"]'
    raise WorkError(f"the env's {subject} must be one number, not {value!r:.100}")


def metric_column(name: str) -> str:
    """Return the column of an entry of `info["metrics"]`."""
    return name.removeprefix(OWN_COLUMN) if str(name).startswith(OWN_COLUMN) else f"{METRICS_KEY}/{name}"


def read_metrics(metrics: object) -> dict[str, float]:
    """Return the finite numbers of an episode's `info["metrics"]`.

    Anything else is left out with a warning, not an error: an env may use this common key for another purpose.
    """
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        warnings.warn(f'info["{METRICS_KEY}"] is not a dict of floats, so it is not logged', stacklevel=1)
        return {}
    read = {}
    for name, value in metrics.items():
        try:
            number = math.nan if value is None else plain_number(value, "metric")
        except WorkError:
            warnings.warn(f'info["{METRICS_KEY}"]["{name}"] is not one number, so it is not logged', stacklevel=1)
            continue
        if math.isfinite(number):
            read[str(name)] = number
    return read


def read_info(info: Mapping[Any, Any], ended: bool) -> dict[str, Any]:
    """Return the entries of `info` that runsleuth reads, each in one fixed type.

    A vector env gives an entry the type of the first env's, so a 0 there would turn another env's 0.5 into 0.
    """
    read: dict[str, Any] = {}
    components = info.get(COMPONENTS_KEY)
    if components is not None:
        if not isinstance(components, MAPPINGS):
            raise WorkError(f'info["{COMPONENTS_KEY}"] must be a dict of floats, not {components!r:.100}')
        read[COMPONENTS_KEY] = {
            str(name): plain_number(value, COMPONENTS_KEY, name) for name, value in components.items()
        }
    if info.get(SUCCESS_KEY) is not None:
        read[SUCCESS_KEY] = bool(plain_number(info[SUCCESS_KEY], f'info["{SUCCESS_KEY}"]'))
    if ended and METRICS_KEY in info:
        read[METRICS_KEY] = read_metrics(info[METRICS_KEY])
    return read


class PlainSteps(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives a float reward, boolean flags, and only the entries of `info` that runsleuth reads.

    The rest of `info` may hold anything, and stays in `whole_info`. A mask that leaves a choice with no legal value
    is an error. With `adds_mask`, an observation that holds no mask is joined to the one that the env offers.
    """

    def __init__(self, env: Env, adds_mask: bool = False) -> None:
        super().__init__(env)
        self.offered_mask = OfferedMask(env) if adds_mask and not is_masked(env.observation_space) else None
        if self.offered_mask and self.offered_mask.size:
            self.observation_space = with_mask(env.observation_space, self.offered_mask.size)
        masked = is_masked(self.observation_space)
        self._counts = choice_counts(describe(env.action_space, actions=True)) if masked else None
        self.whole_info: Mapping[Any, Any] = {}
        self._seeder = SpaceSeeder(list(layers_of(env)))

    def shown(self, observation: Any) -> Any:
        """Return the observation to pass on. A subclass may convert it."""
        return observation

    def _check_mask(self, observation: Any) -> None:
        if self._counts is None or (self.offered_mask and not self.offered_mask.was_given):
            return
        mask = flat_mask(observation[MASK])
        if mask.shape != (sum(self._counts),):
            raise WorkError(f'"{MASK}" needs {sum(self._counts)} entries, and has the shape {mask.shape}')
        if not has_legal_choices(mask, self._counts):
            raise empty_mask_error(self.env.spec.name if self.env.spec else str(self.env))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env. Its `info` is kept in `whole_info`."""
        self._seeder.before_reset(seed)
        started = self.env.reset(seed=seed, options=options)
        note_answer()
        if not (isinstance(started, tuple) and len(started) == 2 and isinstance(started[1], Mapping)):
            raise WorkError("reset must return (observation, info)")
        observation, self.whole_info = started
        if self.offered_mask:
            observation = self.offered_mask.joined(observation, self.whole_info)
        self._check_mask(observation)
        return self.shown(observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Step the env, and return its answer in plain types."""
        stepped = self.env.step(action)
        note_answer()
        if len(stepped) != 5 or not isinstance(stepped[4], MAPPINGS):
            raise WorkError("step must return (observation, reward, terminated, truncated, info), with a dict as info")
        observation, reward, terminated, truncated, self.whole_info = stepped
        ended = bool(terminated or truncated)
        if self.offered_mask:
            observation = self.offered_mask.joined(observation, self.whole_info, terminated)
        if not ended:
            self._check_mask(observation)
        reward = plain_number(reward, "reward")
        info = read_info(self.whole_info, ended) if self.whole_info else {}
        return self.shown(observation), reward, bool(terminated), bool(truncated), info
