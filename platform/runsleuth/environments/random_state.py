"""Looks after the random streams that copies of an env share, through an evaluation and across processes."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from runsleuth.environments.resolver import env_class


def seed_global_streams(seed: int) -> None:
    """Seed Python's, numpy's and torch's global streams, which many envs draw from in place of `self.np_random`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def _shared_values(env_id: str) -> list[object]:
    """Return the globals of the env's module and the attributes of its class, which all copies of it share."""
    creator = env_class(env_id)
    owners = [*getattr(creator, "__mro__", []), sys.modules.get(getattr(creator, "__module__", ""))]
    namespaces = [getattr(owner, "__dict__", {}) for owner in owners]
    # A class that was sent from a notebook has its globals apart from any module.
    namespaces.append(getattr(getattr(creator, "step", None), "__globals__", {}))
    return [value for namespace in namespaces for value in namespace.values()]


def separate_streams(env_id: str, seed: int | None, keys: tuple[int, ...]) -> None:
    """Seed the global streams of an env's own process, and those of its module or class, apart for any `keys`.

    Copies in one process draw different numbers from one stream. In several, they would each draw the same.
    """
    seeds = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=keys))
    seed_global_streams(int(seeds.integers(2**32)))
    for value in _shared_values(env_id):
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(seeds.integers(2**32)).state
        elif isinstance(value, np.random.RandomState | random.Random):
            value.seed(int(seeds.integers(2**32)))


@contextmanager
def keeping_random_state(env_id: str) -> Iterator[None]:
    """Put the global streams back after a block, and those that the env's module or class holds."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if "torch" in sys.modules:
            generator = sys.modules["torch"].default_generator
            restore.callback(generator.set_state, generator.get_state())
        for value in _shared_values(env_id):
            if isinstance(value, np.random.Generator):
                restore.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
            elif isinstance(value, np.random.RandomState):
                restore.callback(value.set_state, value.get_state())
            elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
                restore.callback(value.setstate, value.getstate())
        yield
