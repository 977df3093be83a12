"""A trained policy, in numpy alone."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runsleuth.environments.adapter import SpaceAdapter, completed, describe_interface, first_difference
from runsleuth.environments.resolver import Env
from runsleuth.environments.spaces import MASK, OBSERVATIONS
from runsleuth.errors import InputError

Array = NDArray[Any]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": np.tanh, "relu": lambda values: np.maximum(values, 0)}
NORMALIZED_LIMIT = 10.0  # standard deviations
VARIANCE_FLOOR = 1e-8
CONVOLUTION_STRIDE = 2
FINAL_IMAGE_SIDE = 7  # Convolutions halve an image until its shorter side is no longer than this.


class Policy:
    """Takes the likeliest legal action. `description` is `describe_interface` plus the network's `activation`."""

    def __init__(self, description: Mapping[str, Any], weights: Mapping[str, Array]) -> None:
        self._description = description
        self._weights = weights
        self._adapter = SpaceAdapter(description)
        self._convolutions = self._layers("encoder")
        self._dense = self._layers("policy")

    def _layers(self, network: str) -> list[tuple[Array, Array]]:
        indices = sorted({int(name.split(".")[1]) for name in self._weights if name.startswith(f"{network}.")})
        return [(self._weights[f"{network}.{i}.weight"], self._weights[f"{network}.{i}.bias"]) for i in indices]

    def check_fits(self, env: Env) -> None:
        """Raise a ValueError that names the first feature, action or space in which the env differs.

        A policy that was stored without the bounds of its actions keeps to this env's from then on.
        """
        offered = describe_interface(env)
        difference = first_difference(self._description, offered)
        if difference:
            raise InputError(f"the agent does not fit this env: {difference}")
        self._adapter = SpaceAdapter(completed(self._description, offered))

    def _encode(self, observation: Array) -> Array:
        axis = self._description["channel_axis"]
        values: Array = np.nan_to_num(observation.astype(np.float32).ravel(), posinf=0, neginf=0)
        if "observation_moments.mean" in self._weights:
            deviation = np.sqrt(self._weights["observation_moments.variance"] + VARIANCE_FLOOR)
            values = (values - self._weights["observation_moments.mean"]) / deviation
            values = values.clip(-NORMALIZED_LIMIT, NORMALIZED_LIMIT).astype(np.float32)
        elif axis is not None and observation.dtype == np.uint8:
            values = values / 255
        if axis is None:
            return values
        values = np.moveaxis(values.reshape(observation.shape), axis, 0)
        for kernel, bias in self._convolutions:
            windows = sliding_window_view(values, kernel.shape[2:], axis=(1, 2))
            windows = windows[:, ::CONVOLUTION_STRIDE, ::CONVOLUTION_STRIDE]
            values = np.maximum(np.tensordot(kernel, windows, ((1, 2, 3), (0, 3, 4))) + bias[:, None, None], 0)
        return values.ravel()

    def act(self, observation: Any) -> Any:
        """Return the action for one observation, ready for the env's `step`."""
        seen = self._adapter.observations.for_network(observation)
        masked = self._description["masked"]
        if masked and not seen[MASK].any():
            raise InputError(f'"{MASK}" needs {len(seen[MASK])} entries, at least one of them legal')
        values = self._encode(seen[OBSERVATIONS] if masked else seen)
        for weight, bias in self._dense[:-1]:
            values = ACTIVATIONS[self._description["activation"]](weight @ values + bias)
        weight, bias = self._dense[-1]
        outputs = weight @ values + bias
        if masked:
            outputs = np.where(seen[MASK], outputs, -np.inf)
        if "log_std" in self._weights:
            outputs = np.concatenate([outputs, self._weights["log_std"]])
        return self._adapter.actions.greedy(outputs)
