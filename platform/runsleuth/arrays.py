"""Lets one piece of code run on numpy arrays and on torch tensors. It never imports torch itself."""

import sys
from typing import Any

import numpy as np

Array = Any  # of either library. Code that takes one keeps to what the two have in common.


def is_tensor(value: object) -> bool:
    """Say whether the value is a torch tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def library_of(array: object) -> Any:
    """Return the module `torch` for a tensor, and else `numpy`."""
    return sys.modules["torch"] if is_tensor(array) else np


def as_dtype(array: Any, dtype: str) -> Any:
    """Convert an array or tensor to the dtype of this name, with no copy if it has it. A tensor keeps its graph."""
    return array.to(getattr(sys.modules["torch"], dtype)) if is_tensor(array) else np.asarray(array, dtype)


def as_array(tensor: Array) -> Array:
    """Return a numpy view of a CPU's tensor, as numpy's calls cost a third of torch's, or else the tensor."""
    return tensor.numpy() if tensor.is_cpu else tensor


def as_tensor(array: Array) -> Array:
    """Undo `as_array`."""
    return sys.modules["torch"].from_numpy(array) if isinstance(array, np.ndarray) else array
