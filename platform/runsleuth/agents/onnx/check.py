"""Compares an ONNX graph with the policy that it was made from, on sampled observations."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from runsleuth.agents.onnx.policy import open_session, zero_state
from runsleuth.agents.onnx.ports import STATE, Port, Ports
from runsleuth.envs.actions import ActionAdapter, nested
from runsleuth.envs.spaces import MASK, OBSERVATIONS, choice_counts, unmasked
from runsleuth.errors import InputError

if TYPE_CHECKING:
    from runsleuth.agents.live import ModuleAgent
    from runsleuth.agents.policy import Policy

Array = NDArray[Any]

BATCH_SIZES = (1, 2, 16)
STEPS = 3  # for each batch, so that the recurrent state is tested too
WIDEST_RANGE = 1e6  # A Box with wider bounds is sampled around 0, since they only stand for infinity.
# The two libraries add up in different orders. Outputs may differ by this share of the largest, or by this amount.
RELATIVE_ERROR = 1e-3
ABSOLUTE_ERROR = 1e-5
MASKED_BELOW = -1e8  # A lower logit stands for an illegal action.


def _leaf_space(port: Port, env_space: Space[Any] | None) -> Space[Any]:
    """Return a space to sample for one input. Only the env's own space knows the bounds of a Box."""
    if port.description["kind"] != "box":
        return spaces.MultiDiscrete(np.ravel(port.description["n"]), start=np.ravel(port.description["start"]))
    if env_space is not None:
        leaf: Any = unmasked(env_space)
        for key in port.path:
            leaf = leaf[key]
        if not isinstance(leaf, spaces.Box) or (np.abs([leaf.low, leaf.high], dtype=float) < WIDEST_RANGE).all():
            env_leaf: Space[Any] = copy.deepcopy(leaf)
            return env_leaf
        high = leaf.high.astype(np.float64)  # Gymnasium warns of an overflow if bounds are narrower than their Box.
        low = np.where(leaf.low > -WIDEST_RANGE, leaf.low, np.minimum(high, 1) - 2.0)
        return spaces.Box(low, np.minimum(high, low + 2.0), dtype=np.float64)
    if port.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, port.shape)
    return spaces.Box(0, 255 if port.dtype == np.uint8 else 1, port.shape, np.int64)


class Sampler:
    """Draws observations in the env's own form, the same ones each time."""

    def __init__(self, interface: Mapping[str, Any], ports: Ports, env_space: Space[Any] | None) -> None:
        self._interface = interface
        self._ports = ports.observations
        self._leaves = spaces.Tuple([_leaf_space(port, env_space) for port in self._ports], seed=0)
        self._random = np.random.default_rng(0)

    def _mask(self) -> Array:
        counts = choice_counts(self._interface["action"]) or ()
        return np.concatenate([self._random.permutation(count) <= self._random.integers(count) for count in counts])

    def _observation(self) -> Any:
        drawn = zip(self._ports, self._leaves.sample(), strict=True)
        leaves = (np.asarray(leaf, port.dtype).reshape(port.shape) for port, leaf in drawn)
        value = nested(self._interface["observation"], leaves)
        return {OBSERVATIONS: value, MASK: self._mask()} if self._interface["masked"] else value

    def draw(self, count: int) -> list[Any]:
        """Return `count` observations."""
        return [self._observation() for _ in range(count)]


def _is_greedy(port: Port, action: Array, outputs: Array) -> bool:
    """Say whether one leaf of an action is the greedy one for these outputs, up to a rounding error.

    Args:
        port: the leaf of the action space.
        action: the graph's action for one row, of `port.shape`.
        outputs: the module's logits, [sum of the choices' sizes], or its means and log deviations, [2 * action.size].
    """
    if not np.isfinite(outputs[outputs > MASKED_BELOW]).all() or np.isnan(outputs).any():
        return True  # The network's output is not finite on this sampled observation, so any action passes.
    adapter = ActionAdapter(port.description)
    if port.description["kind"] == "box":
        means = outputs[: len(outputs) // 2]
        error = RELATIVE_ERROR * np.abs(means).max() + ABSOLUTE_ERROR
        return bool(np.all((adapter.greedy(outputs - error) <= action) & (action <= adapter.greedy(outputs + error))))
    counts = np.ravel(port.description["n"])
    chosen = np.ravel(action) - np.ravel(port.description["start"])
    favoured = outputs.copy()
    largest = np.abs(outputs[outputs > MASKED_BELOW]).max(initial=0)
    favoured[counts.cumsum() - counts + chosen] += RELATIVE_ERROR * largest + ABSOLUTE_ERROR
    return np.array_equal(adapter.greedy(favoured), action)


def _agrees(ports: Ports, actions: list[Array], outputs: Array) -> bool:
    """Say whether these leaves make up the greedy action for the network's outputs, [input width]."""
    parts = np.split(outputs, np.cumsum([port.network_outputs for port in ports.actions]))
    return all(map(_is_greedy, ports.actions, actions, parts))


def check_graph(graph: bytes, new_agent: Callable[[], "Policy | ModuleAgent"], ports: Ports, sampler: Sampler) -> None:
    """Raise `InputError` unless onnxruntime picks the agent's actions, in batches of several sizes.

    Each row is followed by an agent of its own, one observation at a time, as in an evaluation.
    """
    session = open_session(graph)
    for rows in BATCH_SIZES:
        references = [new_agent() for _ in range(rows)]
        state = zero_state(session, rows)
        for _ in range(STEPS):
            observations = sampler.draw(rows)
            outputs = session.run(ports.output_names, ports.batch_of(observations) | state)
            if state:
                state = {STATE: outputs.pop()}
            for row, reference in enumerate(references):
                if not _agrees(ports, [batch[row] for batch in outputs], reference.outputs(observations[row])):
                    raise InputError(
                        f"in a batch of {rows}, its graph picks other actions than it does itself. In evaluation "
                        "mode it must draw no random numbers, keep no state of its own, and treat each row alone."
                    )
