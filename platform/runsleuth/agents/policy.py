"""A trained policy, in numpy alone."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runsleuth.envs.adapter import SpaceAdapter, completed, describe_interface, first_difference
from runsleuth.envs.critic_only import policy_interface
from runsleuth.envs.layout import between
from runsleuth.envs.observations import flat_width
from runsleuth.envs.resolver import Env
from runsleuth.envs.spaces import MASK, OBSERVATIONS, choice_counts, has_legal_choices
from runsleuth.errors import InputError
from runsleuth.models.architecture import CNN, NORMALIZED_LIMIT, VARIANCE_FLOOR, cnn_for, stored_images

Array = NDArray[Any]
Layers = list[tuple[Array, Array]]

MEMORY = "policy_memory.layer"
LSTM_GATES = 4
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": np.tanh, "relu": lambda values: np.maximum(values, 0)}


def layers_of(weights: Mapping[str, Array], network: str) -> Layers:
    """Return the weight and the bias of each of a network's layers, in order."""
    places = [name.removeprefix(f"{network}.").partition(".")[0] for name in weights if name.startswith(f"{network}.")]
    indices = sorted(set(map(int, places)))
    return [(weights[f"{network}.{index}.weight"], weights[f"{network}.{index}.bias"]) for index in indices]


def _image_features(cnn: CNN, layers: Layers, pixels: Array) -> Array:
    """Run the CNN on one flattened image: [pixels] in, [features] out."""
    values = np.moveaxis(pixels.reshape(cnn.image.four_axes), 3, 1).reshape(-1, *cnn.image.sides)
    for convolution, (kernel, bias) in zip(cnn.convolutions, layers, strict=False):
        windows = sliding_window_view(values, kernel.shape[2:], axis=(1, 2))
        windows = windows[:, :: convolution.stride, :: convolution.stride]
        values = np.maximum(np.tensordot(kernel, windows, ((1, 2, 3), (0, 3, 4))) + bias[:, None, None], 0)
    if not cnn.dense:
        return values.ravel()
    weight, bias = layers[-1]
    features: Array = np.maximum(weight @ values.ravel() + bias, 0)
    return features


def _sigmoid(values: Array) -> Array:
    halved: Array = (1 + np.tanh(values / 2)) / 2  # Unlike the form with an exponential, this cannot overflow.
    return halved


class _RecurrentCell:
    """An LSTM or a GRU cell, with the gates in the order in which torch stores them."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._from_input = (weights[f"{MEMORY}.weight_ih_l0"], weights[f"{MEMORY}.bias_ih_l0"])
        self._from_hidden = (weights[f"{MEMORY}.weight_hh_l0"], weights[f"{MEMORY}.bias_hh_l0"])
        self.reset()

    def reset(self) -> None:
        size = self._from_hidden[0].shape[1]
        self._hidden: Array = np.zeros(size, np.float32)
        self._cell: Array = np.zeros(size, np.float32)

    def step(self, features: Array) -> Array:
        """Advance by one step: [features] in, and the new hidden state, [hidden], out."""
        from_input = (self._from_input[0] @ features + self._from_input[1]).reshape(-1, len(self._hidden))
        from_hidden = (self._from_hidden[0] @ self._hidden + self._from_hidden[1]).reshape(from_input.shape)
        gates = from_input + from_hidden
        if len(gates) == LSTM_GATES:
            input_gate, forget_gate, candidate, output_gate = gates
            self._cell = _sigmoid(forget_gate) * self._cell + _sigmoid(input_gate) * np.tanh(candidate)
            self._hidden = _sigmoid(output_gate) * np.tanh(self._cell)
        else:
            reset_gate, update_gate = _sigmoid(gates[:2])
            candidate = np.tanh(from_input[2] + reset_gate * from_hidden[2])
            self._hidden = update_gate * self._hidden + (1 - update_gate) * candidate
        output: Array = self._hidden
        return output


class Policy:
    """Takes the greedy legal action. `description` is `describe_interface` plus the keys of `model`."""

    def __init__(self, description: Mapping[str, Any], weights: Mapping[str, Array]) -> None:
        self._description = description = policy_interface(description)
        self._weights = weights
        self._adapter = SpaceAdapter(description)
        self.takes_action_mask: bool = description["masked"]
        self._dense = layers_of(weights, "policy")
        self._images = self._images_with_layers()
        self._others = between([cnn.image for cnn, _ in self._images], flat_width(description["observation"]))
        variance = weights.get("observation_moments.variance")
        self._deviation = None if variance is None else np.sqrt(variance + VARIANCE_FLOOR)
        self._memory = _RecurrentCell(weights) if f"{MEMORY}.weight_hh_l0" in weights else None

    def _images_with_layers(self) -> list[tuple[CNN, Layers]]:
        """Return each image's network."""
        observation = self._description["observation"]
        images = stored_images(observation, self._weights)
        names = [f"encoder.images.{number}" for number in range(len(images))] if "parts" in observation else ["encoder"]
        stored = zip(images, (layers_of(self._weights, name) for name in names), strict=False)
        return [(cnn_for(image, self._description.get("encoder")), layers) for image, layers in stored]

    def reset(self) -> None:
        """Forget the episode so far. Call it at the start of each, if the policy may have memory."""
        if self._memory:
            self._memory.reset()

    def __deepcopy__(self, memo: object) -> "Policy":
        """Return a policy with its own memory of the episode, and the same weights."""
        twin = copy.copy(self)
        twin._memory = copy.copy(self._memory)
        return twin

    def check_fits(self, env: Env) -> None:
        """Raise a ValueError that names the first feature, action or space in which the env differs.

        A policy that was stored without the bounds of its actions clips them to this env's bounds from then on.
        """
        offered = describe_interface(env)
        difference = first_difference(self._description, offered)
        if difference:
            raise InputError(f"the agent does not fit this env: {difference}")
        self._adapter = SpaceAdapter(completed(self._description, offered))

    def _encode(self, observation: Array) -> Array:
        """Normalise one observation, and return [features]: each image's CNN features, then the other entries."""
        values: Array = observation.astype(np.float32).ravel()
        values[~np.isfinite(values)] = 0
        if self._deviation is not None:
            values = (values - self._weights["observation_moments.mean"]) / self._deviation
            values = np.minimum(np.maximum(values, -NORMALIZED_LIMIT), NORMALIZED_LIMIT).astype(np.float32)
        if not self._images:
            return values
        features = []
        for cnn, layers in self._images:
            pixels = values[cnn.image.entries]
            is_bytes = cnn.image.has_byte_pixels and self._deviation is None
            features.append(_image_features(cnn, layers, pixels / 255 if is_bytes else pixels))
        return np.concatenate([*features, *(values[span] for span in self._others)])

    def act(self, observation: Any) -> Any:
        """Return the action for one observation, ready for the env's `step`."""
        return self._adapter.actions.greedy(self.outputs(observation))

    def outputs(self, observation: Any) -> Array:
        """Take one step, and return the inputs of the action's distribution, [input width]."""
        seen = self._adapter.observations.for_network(observation)
        masked = self._description["masked"]
        if masked and not has_legal_choices(seen[MASK] != 0, choice_counts(self._description["action"]) or ()):
            raise InputError(f'"{MASK}" needs {len(seen[MASK])} entries, at least one of them legal')
        values = self._encode(seen[OBSERVATIONS] if masked else seen)
        if self._memory:
            values = self._memory.step(values)
        for weight, bias in self._dense[:-1]:
            values = ACTIVATIONS[self._description["activation"]](weight.dot(values) + bias)
        weight, bias = self._dense[-1]
        outputs: Array = weight.dot(values) + bias
        if masked:
            outputs = np.where(seen[MASK], outputs, -np.inf)
        if self._description.get("squashed"):
            outputs = np.tanh(outputs)  # These are the means, and then log deviations that a greedy action ignores.
        if "log_std" in self._weights:
            outputs = np.concatenate([outputs, self._weights["log_std"]])
        return outputs
