"""A trained policy that acts through its ONNX graph, so that it needs neither torch nor the user's network class."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runsleuth.agents.onnx.ports import GRAPH_VERSION, NEXT_STATE, STATE, VERSION_KEY, Ports
from runsleuth.envs.actions import nested
from runsleuth.envs.adapter import SpaceAdapter, describe_interface, first_difference
from runsleuth.envs.critic_only import policy_interface
from runsleuth.envs.resolver import Env
from runsleuth.envs.spaces import MASK, choice_counts, has_legal_choices
from runsleuth.errors import InputError, one_line, require_extra
from runsleuth.files import NewerFormatError

FATAL_ONLY = 4  # onnxruntime's level of logging. It raises each error as well.


def _has_external_data(message: Any) -> bool:
    """Say whether a tensor at any depth of an ONNX message is to be read from another file."""
    for field, value in message.ListFields():
        if field.name in ("external_data", "data_location") and value:
            return True
        if field.message_type is not None:
            inner_messages = [value] if hasattr(value, "ListFields") else value
            if any(map(_has_external_data, inner_messages)):
                return True
    return False


def open_session(graph: bytes) -> Any:
    """Return onnxruntime's session for a graph. One that would read any other file is refused."""
    require_extra("onnx", "a policy with its own network", "onnx", "onnxruntime")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Its official builds report to Microsoft once imported.
    import onnx
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The env needs the cores between steps.
    try:
        if not _has_external_data(onnx.load_model_from_string(graph)):
            return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Neither library's errors have a base class of their own.
        raise InputError(f"onnxruntime cannot load the policy's graph: {one_line(error):.300}") from error
    raise InputError("the policy's graph refers to external data, which is never read")


def zero_state(session: Any, rows: int) -> dict[str, NDArray[Any]]:
    """Return a graph's state input at the start of an episode, [rows, state], or {} if it has no memory."""
    for output in session.get_outputs():
        if output.name == NEXT_STATE:
            return {STATE: np.zeros((rows, session.get_inputs()[-1].shape[1]), np.float32)}
    return {}


class GraphPolicy:
    """Takes the greedy legal action, as `Policy` does. The graph includes all preprocessing of the observation."""

    def __init__(self, description: Mapping[str, Any], graph: bytes) -> None:
        self._description = description = policy_interface(description)
        self._adapter = SpaceAdapter(description)
        self.takes_action_mask: bool = description["masked"]
        self._session = open_session(graph)
        self.reset()
        self._ports = Ports(description, has_state=bool(self._state))
        version = self._session.get_modelmeta().custom_metadata_map.get(VERSION_KEY, "")
        if version.isdecimal() and int(version) > GRAPH_VERSION:
            raise NewerFormatError(f"the policy's graph has format version {version}. Upgrade runsleuth.")
        if [port.name for port in self._session.get_inputs()] != self._ports.input_names:
            raise InputError("the policy is damaged: its graph takes other inputs than it describes")

    def reset(self) -> None:
        """Forget the episode so far. Call it at the start of each, if the policy may have memory."""
        self._state = zero_state(self._session, rows=1)

    def __deepcopy__(self, memo: object) -> "GraphPolicy":
        """Return a policy that shares the graph. Its memory is its own, since each step replaces the state."""
        return copy.copy(self)

    def check_fits(self, env: Env) -> None:
        """Raise a ValueError that names the first feature, action or space in which the env differs."""
        difference = first_difference(self._description, describe_interface(env))
        if difference:
            raise InputError(f"the agent does not fit this env: {difference}")

    def act(self, observation: Any) -> Any:
        """Return the action for one observation, ready for the env's `step`."""
        seen = self._adapter.observations.for_network(observation)  # This raises for an observation of the wrong shape.
        counts = choice_counts(self._description["action"]) or ()
        if self._ports.masked and not has_legal_choices(seen[MASK] != 0, counts):
            raise InputError(f'"{MASK}" needs {len(seen[MASK])} entries, at least one of them legal')
        outputs = self._session.run(self._ports.output_names, self._ports.batch_of([observation]) | self._state)
        if self._state:
            self._state = {STATE: outputs.pop()}
        actions = [
            int(batch[0]) if port.description["kind"] == "discrete" else batch[0, ...]
            for port, batch in zip(self._ports.actions, outputs, strict=True)
        ]
        return nested(self._description["action"], iter(actions))
