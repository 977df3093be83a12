"""Shows a vector env as numpy arrays, or as one single env."""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorWrapper

from runsleuth.arrays import is_tensor
from runsleuth.envs.arrays import map_leaves, numpy_copy, share_of_env
from runsleuth.envs.vector_contract import FINAL_OBSERVATIONS, CheckedVectorEnv, Info


class NumpyView(VectorWrapper):
    """Takes and returns numpy arrays, though the env may use tensors. All but the observations are new arrays.

    The env may write its next observations into the same arrays, so whoever keeps any must copy them.
    """

    _device: object = None  # of the env's tensors

    def _as_array(self, space: gymnasium.Space[Any], values: Any) -> Any:
        if not is_tensor(values):
            return values
        self._device = values.device
        return values.numpy(force=True)

    def _as_tensor(self, space: gymnasium.Space[Any], values: Any) -> Any:
        return sys.modules["torch"].from_numpy(values).to(self._device)

    def _observations(self, observations: Any) -> Any:
        if self._device is None:
            return observations
        return map_leaves(self._as_array, self.single_observation_space, observations)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Begin a new episode in every copy."""
        observations, info = self.env.reset(seed=seed, options=options)
        return map_leaves(self._as_array, self.single_observation_space, observations), numpy_copy(info)

    def step(self, actions: Any) -> Any:
        """Step every copy with the env's own actions, [envs, ...]."""
        if self._device is not None:
            actions = map_leaves(self._as_tensor, self.single_action_space, actions)
        observations, *outcome, given = self.env.step(actions)
        info = {key: numpy_copy(entry) for key, entry in given.items() if key != FINAL_OBSERVATIONS}
        if FINAL_OBSERVATIONS in given:
            info[FINAL_OBSERVATIONS] = self._observations(given[FINAL_OBSERVATIONS])
        return self._observations(observations), *map(numpy_copy, outcome), info


def observation_of_env(space: gymnasium.Space[Any], observations: Any, env: Any) -> Any:
    """Return a copy of one env's observation from a batch, or a smaller batch if `env` is an array of indices."""
    return map_leaves(lambda _, values: values[env].copy(), space, observations)


def batch_of_actions(space: gymnasium.Space[Any], actions: list[Any]) -> Any:
    """Stack one action for each env into a batch, [envs, ...]."""
    return map_leaves(lambda leaf, *each: np.array(each, leaf.dtype).reshape(-1, *leaf.shape), space, *actions)


class SingleView(gymnasium.Env[Any, Any]):
    """A vector env of one copy, as a single env that passes on its attributes. `make` takes the number of copies."""

    def __init__(self, make: Callable[[int], CheckedVectorEnv]) -> None:
        self._make = make
        self.envs = NumpyView(make(1))
        self.observation_space = self.envs.single_observation_space
        self.action_space = self.envs.single_action_space
        self.metadata = self.envs.metadata
        self.render_mode = self.envs.unwrapped.render_mode

    def __getattr__(self, name: str) -> Any:
        if "envs" not in vars(self):
            raise AttributeError(name)
        return getattr(self.envs.env, name)

    def with_copies(self, count: int) -> NumpyView:
        """Return the vector env with `count` copies. One of another size is closed first, and loses its phase."""
        if count != self.envs.num_envs:
            self.envs.close()
            self.envs = NumpyView(self._make(count))
        return self.envs

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        """Begin a new episode."""
        super().reset(seed=seed)
        observations, info = self.with_copies(1).reset(seed=seed, options=options)
        return observation_of_env(self.observation_space, observations, 0), share_of_env(info, 0, 1)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        """Take one step."""
        observations, [reward], [terminated], [truncated], info = self.envs.step(
            batch_of_actions(self.action_space, [action])
        )
        final = info.pop(FINAL_OBSERVATIONS, observations)
        observation = observation_of_env(self.observation_space, final if terminated or truncated else observations, 0)
        return observation, float(reward), bool(terminated), bool(truncated), share_of_env(info, 0, 1)

    def render(self) -> Any:
        """Return the copy's frame or text. Gymnasium's vector envs render a sequence of one for each copy."""
        rendered = numpy_copy(self.envs.render())
        return rendered[0] if isinstance(rendered, tuple | list) or np.ndim(rendered) == 4 else rendered

    def close(self) -> None:
        """Close the vector env."""
        self.envs.close()
