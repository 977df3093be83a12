"""Forms of common operations that cost less on a few hundred rows, where the call outweighs the arithmetic."""

import math
from functools import lru_cache

import torch
from torch import Tensor


@lru_cache(maxsize=64)
def scalar(value: float) -> Tensor:
    """Return a constant with no dimensions, which goes with tensors of any device.

    torch makes such a tensor of a Python number in each call, which takes longer than the rest of the call.
    """
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=torch.float32, device="cpu")


def exp(values: Tensor) -> Tensor:
    """Return `exp(values)`. On a CPU, torch's `exp` and `softmax` wake its threads even for a few values."""
    return (values * scalar(1 / math.log(2))).exp2_()
