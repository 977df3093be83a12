"""The arithmetic of dense layers, in torch or in numpy, and the rule that chooses between them.

Each method binds its tensors, and returns operations to run later. Binding once saves making views and buffers in each
pass, which takes as long as a small product. Activations are [..., units, rows], and a leading axis stacks networks.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from runsleuth.models.dense import tanh_of_half_
from runsleuth.torch_private import activation_adjoint

Operations = list[Callable[[], object]]
SMALL_PRODUCT = 2**18  # multiplications. Up to here the call outweighs the arithmetic, and OpenBLAS wakes no thread.
AVX512_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")  # OpenBLAS's names for them


class Kernels(Protocol):
    """Binds the operations of a dense layer's passes."""

    def layer(self, weight: Tensor, bias: Tensor, inputs: Tensor, out: Tensor, activation: str | None) -> Operations:
        """Bind `out = activation(weight @ inputs + bias)`. `weight` is [..., units, inputs], `bias` [..., units]."""

    def product(self, left: Tensor, right: Tensor, out: Tensor, adds: bool = False) -> Operations:
        """Bind `out = left @ right`, or with `adds`, `out += left @ right`."""

    def sum_rows(self, adjoint: Tensor, out: Tensor) -> Operations:
        """Bind the sum of `adjoint`, [..., units, rows], into `out`, [..., units]."""

    def activation_adjoint(self, adjoint: Tensor, outputs: Tensor, activation: str) -> Operations:
        """Bind the step from the adjoint of an activation's `outputs` to that of its inputs, in place."""


class TorchKernels(Kernels):
    """Runs on any device. On an x86 processor its products are MKL's."""

    def layer(self, weight: Tensor, bias: Tensor, inputs: Tensor, out: Tensor, activation: str | None) -> Operations:
        """See `Kernels`."""
        scale = 2 if activation == "tanh" else 1
        add_product = torch.addmm if out.ndim == 2 else torch.baddbmm
        affine = partial(add_product, bias[..., None], weight, inputs, beta=scale, alpha=scale, out=out)
        if activation is None:
            return [affine]
        return [affine, partial(tanh_of_half_, out) if activation == "tanh" else out.relu_]

    def product(self, left: Tensor, right: Tensor, out: Tensor, adds: bool = False) -> Operations:
        """See `Kernels`."""
        if not out.is_contiguous():  # torch would multiply the stacked matrices one at a time.
            left, right, out = right.mT, left.mT, out.mT
        if adds:
            return [partial(out.addmm_ if out.ndim == 2 else out.baddbmm_, left, right)]
        return [partial(torch.mm if out.ndim == 2 else torch.bmm, left, right, out=out)]

    def sum_rows(self, adjoint: Tensor, out: Tensor) -> Operations:
        """See `Kernels`."""
        return [partial(torch.sum, adjoint, dim=-1, out=out)]

    def activation_adjoint(self, adjoint: Tensor, outputs: Tensor, activation: str) -> Operations:
        """See `Kernels`."""
        return [partial(activation_adjoint, adjoint, outputs, activation)]


class NumpyKernels(Kernels):
    """Runs on a CPU, in the tensors' own memory. None of it is torch's, so the two libraries' threads never compete."""

    def layer(self, weight: Tensor, bias: Tensor, inputs: Tensor, out: Tensor, activation: str | None) -> Operations:
        """See `Kernels`."""
        outputs = out.numpy()
        affine = self.product(weight, inputs, out)
        affine.append(partial(np.add, outputs, bias.numpy()[..., None], outputs))
        if activation is None:
            return affine
        if activation == "tanh":
            return [*affine, partial(np.tanh, outputs, outputs)]
        return [*affine, partial(np.maximum, outputs, np.zeros_like(outputs), out=outputs)]  # A scalar is slower.

    def product(self, left: Tensor, right: Tensor, out: Tensor, adds: bool = False) -> Operations:
        """See `Kernels`."""
        if adds:
            part = torch.empty_like(out)
            return [*self.product(left, right, part), partial(np.add, out.numpy(), part.numpy(), out.numpy())]
        multiply = np.multiply if left.shape[-1] == 1 else np.matmul  # An outer product would not go to the BLAS.
        return [partial(multiply, left.numpy(), right.numpy(), out.numpy())]

    def sum_rows(self, adjoint: Tensor, out: Tensor) -> Operations:
        """See `Kernels`."""
        return self.product(adjoint, adjoint.new_ones(adjoint.shape[-1], 1), out[..., None])

    def activation_adjoint(self, adjoint: Tensor, outputs: Tensor, activation: str) -> Operations:
        """See `Kernels`."""
        adjoints, values = adjoint.numpy(), outputs.numpy()
        if activation == "relu":
            slopes = np.empty_like(values, bool)
            find: Operations = [partial(np.greater, values, 0, slopes)]
        else:
            slopes = np.empty_like(values)
            find = [partial(np.square, values, slopes), partial(np.subtract, np.float32(1), slopes, slopes)]
        return [*find, partial(np.multiply, adjoints, slopes, adjoints)]


def kernels_for(device: torch.device, multiplications: int) -> Kernels:
    """Return the faster kernels for a network whose largest product takes so many multiplications.

    The choice is a rule and not a race, so a seeded run repeats on one machine however busy it is.
    """
    if device.type != "cpu":
        return TorchKernels()
    if multiplications <= SMALL_PRODUCT:
        return NumpyKernels()
    if not _only_openblas_uses_avx512():
        return TorchKernels()
    _openblas().limit(limits=torch.get_num_threads())
    return NumpyKernels()


@cache
def _openblas() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")


@cache
def _only_openblas_uses_avx512() -> bool:
    """MKL keeps to AVX2 on AMD's processors, which on a Zen 5 is half of OpenBLAS's speed."""
    processors = Path("/proc/cpuinfo")
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not processors.exists():
        return False
    has_kernels = any(library["architecture"] in AVX512_KERNELS for library in _openblas().info())
    return has_kernels and "AuthenticAMD" in processors.read_text()
