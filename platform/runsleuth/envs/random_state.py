"""Seeds the global random streams that copies of an env share, and restores them after an evaluation."""

import copy
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from gymnasium import Space

from runsleuth.envs.resolver import env_class

GENERATOR = "_np_random"  # a space's attribute. `Space.seed()` makes a generator for each part, which is slow.
# The spaces' stream for a seed is `PCG64(0).jumped(seed + 1)`. It jumps in place, since REINFORCE seeds every episode.
FIRST_STATE = np.random.PCG64(0).state
JUMP = 0x9E3779B97F4A7C15F39CC0605CEDC835
_seeded_spaces: WeakValueDictionary[int, Space[Any]] = WeakValueDictionary()  # by id, since a space has no hash


def seed_global_streams(seed: int) -> None:
    """Seed Python's, numpy's and torch's global streams, which many envs draw from in place of `self.np_random`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def _shared_values(creator: Any) -> list[object]:
    """Return the globals of an env's module and the attributes of its class, which all copies of it share."""
    owners = [*getattr(creator, "__mro__", []), sys.modules.get(getattr(creator, "__module__", ""))]
    namespaces = [getattr(owner, "__dict__", {}) for owner in owners]
    # A class that was sent from a notebook has its globals apart from any module.
    namespaces.append(getattr(getattr(creator, "step", None), "__globals__", {}))
    return [value for namespace in namespaces for value in namespace.values()]


def _give_stream(value: Space[Any], stream: np.random.Generator) -> None:
    """Have a space and all its parts draw from the stream."""
    if getattr(value, GENERATOR, None) is stream:
        return
    setattr(value, GENERATOR, stream)
    _seeded_spaces[id(value)] = value
    parts = getattr(value, "spaces", ())
    for part in (*vars(value).values(), *(parts.values() if isinstance(parts, dict) else parts)):
        if isinstance(part, Space):
            _give_stream(part, stream)


class SpaceSeeder:
    """Seeds the spaces of an env and its wrappers when the env is seeded. Gymnasium leaves their `sample()` unseeded.

    Args:
        layers: the wrappers, and last the env. Each gets its own copy of any space that its class holds.
    """

    def __init__(self, layers: Sequence[object]) -> None:
        self._layers = layers
        self._bits = np.random.PCG64(0)
        self._stream = np.random.Generator(self._bits)
        self._is_seeded = False
        shared = (value for layer in layers for value in _shared_values(type(layer)))
        self._shared = [value for value in shared if isinstance(value, Space)]
        for layer in layers:
            of_class = {name: value for base in reversed(type(layer).__mro__) for name, value in vars(base).items()}
            for name, value in of_class.items():
                if isinstance(value, Space):
                    vars(layer).setdefault(name, copy.deepcopy(value))

    def before_reset(self, seed: int | None) -> None:
        """Seed all the spaces. With no seed, only those that the env has made since, as in `set_phase`."""
        if seed is not None:
            self._is_seeded = True
            self._bits.state = FIRST_STATE
            self._bits.advance((int(seed) + 1) * JUMP % 2**128)
            for values in (self._shared, *(vars(layer).values() for layer in self._layers)):
                for value in values:
                    if isinstance(value, Space):
                        _give_stream(value, self._stream)
        elif self._is_seeded:
            for value in vars(self._layers[-1]).values():
                if isinstance(value, Space) and getattr(value, GENERATOR, None) is None:
                    _give_stream(value, self._stream)


def state_of_shared_streams(env_id: str) -> bytes:
    """Return bytes that change with each draw from a global random stream, or from one of the env's module or class."""
    kinds = np.random.Generator | np.random.RandomState | random.Random
    own = [value for value in _shared_values(env_class(env_id)) if isinstance(value, kinds)]
    torchs = sys.modules["torch"].get_rng_state().numpy() if "torch" in sys.modules else None
    seeded = [stream for stream in own if not isinstance(stream, random.SystemRandom)]
    return pickle.dumps([random.getstate(), np.random.get_state(), torchs, seeded])


def separate_streams(env_id: str, seed: int | None, keys: tuple[int, ...]) -> None:
    """Seed a subprocess's global random streams, and those of its env's module or class, differently for each `keys`.

    Copies in one process draw different numbers from one stream. In separate processes they would all draw the same.
    """
    seeds = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=keys))
    seed_global_streams(int(seeds.integers(2**32)))
    for value in _shared_values(env_class(env_id)):
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(seeds.integers(2**32)).state
        elif isinstance(value, np.random.RandomState | random.Random):
            value.seed(int(seeds.integers(2**32)))


@contextmanager
def keeping_torch_streams() -> Iterator[None]:
    """Restore torch's global random streams after the block, on the CPU and on each GPU. It starts no GPU."""
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized():
        with torch.random.fork_rng(range(torch.cuda.device_count()), device_type="cuda"):
            yield
        return
    seed = torch.initial_seed()  # `torch.manual_seed` has left the same one for the GPUs to take as they start.
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.cuda.manual_seed_all(seed)


@contextmanager
def keeping_random_state(env_id: str) -> Iterator[None]:
    """Restore random streams after the block: the global ones, the spaces', and those of the env's module or class."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if "torch" in sys.modules:
            restore.enter_context(keeping_torch_streams())
        spaces = list(_seeded_spaces.values())  # The evaluation's env may share some with training's.
        for space in spaces:
            restore.callback(setattr, space, GENERATOR, space.np_random)
        for value in (*_shared_values(env_class(env_id)), *{space.np_random for space in spaces}):
            if isinstance(value, np.random.Generator):
                restore.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
            elif isinstance(value, np.random.RandomState):
                restore.callback(value.set_state, value.get_state())
            elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
                restore.callback(value.setstate, value.getstate())
        yield
