"""Chooses how many of torch's threads an update uses. It is a rule and not a race, so a seeded run repeats."""

import math
import os

from torch import nn

from runsleuth.models.base import PolicyModule
from runsleuth.models.encoders import ImageEncoder, UserEncoder
from runsleuth.models.user_module import UserModule

THREAD_COST = 2**19  # the multiplications that take as long as sharing one product with a further thread


def user_has_set_threads() -> bool:
    """Say whether a variable fixes the number of torch's threads."""
    return any(map(os.environ.get, ("OMP_NUM_THREADS", "MKL_NUM_THREADS")))


def useful_threads(network: nn.Module, rows: int | None) -> int | None:
    """Return how many threads are quickest for passes of so many rows, or None for all.

    With n threads, a product takes `multiplications / n + THREAD_COST * n`, and this is the n at which that is least.
    The weights do not tell the cost of a CNN or of a user's network.
    """
    is_opaque = any(isinstance(part, ImageEncoder | UserEncoder | UserModule) for part in network.modules())
    if rows is None or is_opaque or not isinstance(network, PolicyModule) or user_has_set_threads():
        return None
    multiplications = rows * max(weight.numel() for weight in network.parameters())
    return max(math.isqrt(multiplications // THREAD_COST), 1)
