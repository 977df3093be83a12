"""A trained policy, in numpy alone."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runsleuth.agents import spaces
from runsleuth.agents.envs import Env
from runsleuth.errors import InputError

Array = NDArray[Any]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": np.tanh, "relu": lambda values: np.maximum(values, 0)}
NORMALIZED_LIMIT = 10.0  # standard deviations
VARIANCE_FLOOR = 1e-8
CONVOLUTION_STRIDE = 2


def describe_interface(env: Env) -> dict[str, Any]:
    """All that a policy assumes of its env."""
    observations = spaces.unmasked(env.observation_space)
    return {
        "observation": spaces.describe(observations),
        "action": spaces.describe(env.action_space, bounds=True),
        "masked": spaces.is_masked(env.observation_space),
        "channel_axis": spaces.channel_axis(observations),
        "feature_names": _names(env, "feature_names"),
        "action_names": _names(env, "action_names"),
    }


def _names(env: Env, attribute: str) -> list[str] | None:
    names = getattr(env.unwrapped, attribute, None)
    return None if names is None else [str(name) for name in names]


def first_difference(trained: Mapping[str, Any], offered: Mapping[str, Any]) -> str | None:
    """In words, the first way in which an env differs from the one trained on."""
    for key in ("action_names", "feature_names", *offered):
        ours, theirs = trained[key], offered[key]
        if isinstance(ours, list) and isinstance(theirs, list) and (odd := set(ours) ^ set(theirs)):
            return f'"{min(odd)}" is among the {key} only {"in training" if min(odd) in ours else "here"}'
        if ours != theirs:
            return f"{key} was {ours!s:.90} in training and {theirs!s:.90} here"
    return None


class Policy:
    """Takes the likeliest legal action. `description` is `describe_interface` plus the network's `activation`."""

    def __init__(self, description: Mapping[str, Any], weights: Mapping[str, Array]) -> None:
        self._description = description
        self._weights = weights
        self._convolutions, self._dense = self._layers("encoder"), self._layers("policy")

    def _layers(self, network: str) -> list[tuple[Array, Array]]:
        indices = sorted({int(name.split(".")[1]) for name in self._weights if name.startswith(f"{network}.")})
        return [(self._weights[f"{network}.{i}.weight"], self._weights[f"{network}.{i}.bias"]) for i in indices]

    def check_fits(self, env: Env) -> None:
        """Raise a ValueError that names the first feature, action or space in which the env differs."""
        if difference := first_difference(self._description, describe_interface(env)):
            raise InputError(f"the agent does not fit this env: {difference}")

    def _encode(self, observation: Any) -> Array:
        space, axis = self._description["observation"], self._description["channel_axis"]
        values: Array = np.nan_to_num(spaces.flatten(space, observation), posinf=0, neginf=0)
        if "observation_moments.mean" in self._weights:
            deviation = np.sqrt(self._weights["observation_moments.variance"] + VARIANCE_FLOOR)
            values = (values - self._weights["observation_moments.mean"]) / deviation
            values = values.clip(-NORMALIZED_LIMIT, NORMALIZED_LIMIT).astype(np.float32)
        elif axis is not None and space["dtype"] == "uint8":
            values = values / 255
        if axis is None:
            return values
        values = np.moveaxis(values.reshape(space["shape"]), axis, 0)
        for kernel, bias in self._convolutions:
            windows = sliding_window_view(values, kernel.shape[2:], axis=(1, 2))
            windows = windows[:, ::CONVOLUTION_STRIDE, ::CONVOLUTION_STRIDE]
            values = np.maximum(np.tensordot(kernel, windows, ((1, 2, 3), (0, 3, 4))) + bias[:, None, None], 0)
        return values.ravel()

    def _check(self, observation: Any) -> None:
        description, values = self._description, observation
        if description["masked"]:
            if not (isinstance(observation, Mapping) and {spaces.MASK, spaces.OBSERVATIONS} <= observation.keys()):
                raise InputError(f'this policy needs a dict of "{spaces.OBSERVATIONS}" and "{spaces.MASK}"')
            if np.shape(observation[spaces.MASK]) != (description["action"]["n"],) or not np.any(
                observation[spaces.MASK]
            ):
                raise InputError(
                    f'"{spaces.MASK}" needs {description["action"]["n"]} entries, at least one of them legal'
                )
            values = observation[spaces.OBSERVATIONS]
        if (
            description["observation"]["kind"] == "box"
            and list(np.shape(values)) != description["observation"]["shape"]
        ):
            given = "a dict" if isinstance(values, Mapping) else list(np.shape(values))
            raise InputError(
                f"this policy takes observations of shape {description['observation']['shape']}, not {given}"
            )

    def act(self, observation: Any) -> Any:
        """The action for one observation, ready for the env's `step`."""
        self._check(observation)
        masked = self._description["masked"]
        values = self._encode(observation[spaces.OBSERVATIONS] if masked else observation)
        for weight, bias in self._dense[:-1]:
            values = ACTIVATIONS[self._description["activation"]](weight @ values + bias)
        values = self._dense[-1][0] @ values + self._dense[-1][1]
        if masked:
            values = np.where(np.asarray(observation[spaces.MASK]) != 0, values, -np.inf)
        if "log_std" in self._weights:
            values = np.concatenate([values, self._weights["log_std"]])
        return spaces.likeliest_action(self._description["action"], iter(values))
