"""Checks a vector env that has no single form, and puts the variants that its contract allows into one form."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from runsleuth.arrays import as_dtype, is_tensor, library_of
from runsleuth.envs.arrays import map_leaves
from runsleuth.envs.layers import vector_layers_of
from runsleuth.errors import InputError, WorkError

VectorEnv = gymnasium.vector.VectorEnv[Any, Any, Any]
Info = dict[str, Any]
AUTORESET_MODE = "autoreset_mode"
FINAL_OBSERVATIONS = "final_obs"
FINAL_INFO = "final_info"
REQUIRED = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")


def resets_on_same_step(envs: VectorEnv) -> bool:
    """Say whether the step that ends an episode already returns the first observation of the next."""
    return envs.metadata.get(AUTORESET_MODE) == AutoresetMode.SAME_STEP


def _autoreset_mode(env: Any) -> AutoresetMode:
    given = getattr(env, "metadata", {}).get(AUTORESET_MODE)
    for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP):
        if given in (mode, mode.value):
            return mode
    raise InputError(
        f'its metadata["{AUTORESET_MODE}"] is {"missing" if given is None else repr(given)}. It must reset each copy '
        "by itself, and say when with gymnasium.vector.AutoresetMode.NEXT_STEP or SAME_STEP"
    )


def _with_last_steps(info: Mapping[str, Any], final_info: Mapping[str, Any], ended: Any) -> Info:
    """Return the info with the entries of `final_info` for the envs that have `ended`, [envs]."""
    merged = dict(info)
    for key, last in final_info.items():
        if isinstance(last, Mapping):
            merged[key] = _with_last_steps(info.get(key, {}), last, ended)
        elif np.shape(last) == np.shape(info.get(key, 0)) == ended.shape:
            merged[key] = library_of(ended).where(ended, last, info[key])
        else:
            merged[key] = last
    return merged


class CheckedVectorEnv(VectorEnv):
    """Stands for the user's env, `env`, whose other attributes it passes on. It copies no array and cuts no graph.

    The flags are boolean. Under same-step autoreset, each step's `info["final_obs"]` has the form of the observations,
    with rows that mean something only where an episode has ended, and the other entries are those of the step taken.
    """

    def __init__(self, env: Any, num_envs: int) -> None:
        self.env = env
        for name in REQUIRED:
            if not hasattr(env, name):
                raise InputError(f"it takes num_envs, so it must give a vector env, and what it gives has no {name}")
        if env.num_envs != num_envs:
            raise InputError(f"it was called with num_envs={num_envs}, and has {env.num_envs} copies")
        self.num_envs = num_envs
        mode = _autoreset_mode(env)
        self.metadata = {**env.metadata, AUTORESET_MODE: mode}
        self.render_mode = getattr(env, "render_mode", None)
        self.single_observation_space = self._own_space = env.single_observation_space
        self.single_action_space = env.single_action_space
        self.own_observations: Any = None  # the latest, as the env gave them
        self.tensor_device: object = None  # of its observations. None means numpy, or that it has not been reset.

    @cached_property
    def observation_space(self) -> Space[Any]:  # type: ignore[override]
        """The space of a batch of observations."""
        return batch_space(self.single_observation_space, self.num_envs)

    @cached_property
    def action_space(self) -> Space[Any]:  # type: ignore[override]
        """The space of a batch of actions."""
        return batch_space(self.single_action_space, self.num_envs)

    def __getattr__(self, name: str) -> Any:
        env = None if name.startswith("_") else vars(self).get("env")
        for layer in vector_layers_of(env):  # Gymnasium's vector wrappers hide the attributes of the env inside them.
            if hasattr(layer, name):
                return partial(self._detach_state, layer) if name == "detach_state" else getattr(layer, name)
            if name == "set_phase" and hasattr(layer, "call") and all(layer.call("has_wrapper_attr", name)):
                return partial(layer.call, name)  # It is a vector of single envs.
        raise AttributeError(f'the vector env has no attribute "{name}"')

    def _detach_state(self, layer: Any) -> Any:
        return self._checked_observations(layer.detach_state(), "detach_state")

    def shown(self, observations: Any) -> Any:
        """Return the observations to pass on. A subclass may convert them."""
        return observations

    def _checked(self, name: str, values: Any, *shape: int) -> Any:
        """Return an array or tensor, which must be [envs, *shape] and in the same library as the observations."""
        wanted = (self.num_envs, *shape)
        if getattr(values, "shape", None) != wanted:
            given = f"the shape {list(values.shape)}" if hasattr(values, "shape") else f"a {type(values).__name__}"
            raise WorkError(f"{name} must have the shape {list(wanted)} with num_envs={self.num_envs}, not {given}")
        if is_tensor(values) == (self.tensor_device is None):
            raise WorkError(f"{name} must be {'a numpy array' if is_tensor(values) else 'a tensor'}, like the rest")
        return values

    def _checked_observations(self, observations: Any, source: str) -> Any:
        name = f"the observations from {source}"
        map_leaves(lambda space, values: self._checked(name, values, *space.shape), self._own_space, observations)
        return self.shown(observations)

    def _note_device(self, space: Space[Any], values: Any) -> None:
        self.tensor_device = values.device if is_tensor(values) else None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        """Begin a new episode in every copy."""
        started = self.env.reset(seed=seed, options=options)
        if not (isinstance(started, tuple) and len(started) == 2 and isinstance(started[1], Mapping)):
            raise WorkError("reset must return (observations, info)")
        map_leaves(self._note_device, self._own_space, started[0])
        self.own_observations = started[0]
        return self._checked_observations(started[0], "reset"), dict(started[1])

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        """Step every copy with the env's own actions, [envs, ...]."""
        stepped = self.env.step(actions)
        if len(stepped) != 5 or not isinstance(stepped[4], Mapping):
            raise WorkError(
                "step must return (observations, rewards, terminated, truncated, info), with a dict as info"
            )
        observations, rewards, terminated, truncated, info = stepped
        self.own_observations = observations
        shown = self._checked_observations(observations, "step")
        self._checked("the rewards", rewards)
        terminated = as_dtype(self._checked("terminated", terminated), "bool")
        truncated = as_dtype(self._checked("truncated", truncated), "bool")
        info = dict(info)
        if resets_on_same_step(self) or FINAL_OBSERVATIONS in info:
            if FINAL_INFO in info:
                info = _with_last_steps(info, info.pop(FINAL_INFO), terminated | truncated)
            final = self._full_size(info.get(FINAL_OBSERVATIONS), observations, terminated, truncated)
            info[FINAL_OBSERVATIONS] = self._checked_observations(final, f'info["{FINAL_OBSERVATIONS}"]')
        return shown, rewards, terminated, truncated, info

    def _full_size(self, final: Any, observations: Any, terminated: Any, truncated: Any) -> Any:
        """Return the final observations as a whole batch. Gymnasium gives objects, and only after an end."""
        if final is not None and not (isinstance(final, np.ndarray) and final.dtype == object):
            return final
        ended = terminated | truncated
        if not ended.any():
            return observations
        if final is None or any(observation is None for observation in final[ended]):
            raise WorkError(
                f'an episode ended without info["{FINAL_OBSERVATIONS}"], '
                "which under same-step autoreset must hold the observations before the reset"
            )

        def filled(space: Space[Any], batch: Any, *rows: Any) -> Any:
            batch = batch.copy()
            batch[ended] = rows
            return batch

        return map_leaves(filled, self._own_space, observations, *final[ended])

    def render(self) -> Any:
        """Return what the env renders."""
        return self.env.render()

    def close_extras(self, **options: Any) -> None:
        """Close the env, if it can be closed."""
        getattr(self.env, "close", dict)()
