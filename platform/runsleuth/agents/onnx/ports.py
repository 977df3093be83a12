"""Names the inputs and outputs of a policy's ONNX graph, for the code that writes one and the code that runs one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runsleuth.envs.adapter import SpaceAdapter
from runsleuth.envs.critic_only import POLICY_KEY
from runsleuth.envs.observations import KeyPath
from runsleuth.envs.spaces import MASK, OBSERVATIONS, Description, flat_mask

GRAPH_VERSION = 1  # of these names and their meanings
VERSION_KEY = "format_version"  # in the graph's metadata
ACTIONS = "actions"
STATE = "state"
NEXT_STATE = "next_state"
SEPARATOR = "/"


@dataclass(frozen=True)
class Port:
    """One leaf of a space, whose batch is an input or an output of the graph."""

    name: str
    path: KeyPath
    description: Description

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        if self.description["kind"] == "box":
            return tuple(self.description["shape"])
        return np.shape(self.description["n"])

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its entries."""
        dtype: np.dtype[Any] = np.dtype(self.description.get("dtype", "int64"))
        return dtype

    @property
    def network_outputs(self) -> int:
        """How many of the network's outputs are for this leaf of an action: logits, or means and log deviations."""
        return int(2 * np.prod(self.shape) if self.description["kind"] == "box" else np.sum(self.description["n"]))

    def part_of(self, value: Any) -> NDArray[Any]:
        """Return this leaf of one value of the whole space."""
        for key in self.path:
            value = value[key]
        return np.asarray(value, self.dtype).reshape(self.shape)


def _leaves(description: Description, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Description]]:
    if "parts" not in description:
        yield path, description
        return
    keys = description.get("keys", range(len(description["parts"])))
    for key, part in zip(keys, description["parts"], strict=True):
        yield from _leaves(part, (*path, key))


class Ports:
    """Lists the graph's inputs and outputs in their order. No two of them have the same name."""

    def __init__(self, interface: Mapping[str, Any], *, has_state: bool) -> None:
        self.masked: bool = interface["masked"]
        self._further_inputs = [name for name, present in ((MASK, self.masked), (STATE, has_state)) if present]
        self._further_outputs = [NEXT_STATE] if has_state else []
        self._taken = {*self._further_inputs, *self._further_outputs}
        self.actions = [
            self._port(ACTIONS, (ACTIONS, *path), path, leaf) for path, leaf in _leaves(interface["action"])
        ]
        prefix = (interface[POLICY_KEY],) if interface.get(POLICY_KEY) else ()
        self.observations = [
            self._port(OBSERVATIONS, prefix + path, path, leaf) for path, leaf in _leaves(interface["observation"])
        ]
        self._selected = SpaceAdapter(interface).observations.selected

    def _port(self, group: str, words: KeyPath, path: KeyPath, leaf: Description) -> Port:
        name = SEPARATOR.join(map(str, words)) or group
        while name in self._taken:  # A Dict may well have a key "state".
            name = f"{group}{SEPARATOR}{name}"
        self._taken.add(name)
        return Port(name, path, leaf)

    @property
    def input_names(self) -> list[str]:
        """The observation's leaves, and then the mask and the state if there are any."""
        return [*(port.name for port in self.observations), *self._further_inputs]

    @property
    def output_names(self) -> list[str]:
        """The action's leaves, and then the next state if there is one."""
        return [*(port.name for port in self.actions), *self._further_outputs]

    def batch_of(self, observations: Sequence[Any]) -> dict[str, NDArray[Any]]:
        """Return the graph's inputs except the state, each [len(observations), *leaf shape]."""
        values = [self._selected(each[OBSERVATIONS] if self.masked else each) for each in observations]
        batch = {port.name: np.stack([port.part_of(value) for value in values]) for port in self.observations}
        if self.masked:
            batch[MASK] = np.stack([flat_mask(observation[MASK]) for observation in observations]).astype(np.int8)
        return batch
