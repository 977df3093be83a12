"""Keeps an evaluation from moving the random streams that training draws from."""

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
    return [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]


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
