"""Forms of common operations that cost less on a few hundred rows, where the call outweighs the arithmetic."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any  # what `as_array` returns. Code that takes one keeps to what numpy and torch have in common.


def as_array(tensor: Tensor) -> Array:
    """Return a numpy view of a CPU's tensor, as numpy's calls cost a third of torch's, or else the tensor."""
    return tensor.numpy() if tensor.is_cpu else tensor


def as_tensor(array: Array) -> Tensor:
    """Undo `as_array`."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def library_of(array: Array) -> Any:
    """Return the module, numpy or torch, whose functions take this array."""
    return np if isinstance(array, np.ndarray) else torch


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
