"""The arithmetic of dense layers, in MKL, oneDNN or OpenBLAS, and the rule that chooses among them.

Each method binds its tensors, and returns operations to run later. Binding once saves making views and buffers in each
pass, which takes as long as a small product. Activations are [..., units, rows], and a leading axis stacks networks.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from runsleuth.models.dense import tanh_of_half_
from runsleuth.small_ops import scalar
from runsleuth.torch_private import activation_adjoint, onednn_product

Operations = list[Callable[[], object]]
SMALL_PRODUCT = 2**18  # multiplications. Up to here the call outweighs the arithmetic, and OpenBLAS wakes no thread.
LARGE_PRODUCT = 2**23  # From here, oneDNN on several threads repays its slower calls and its copies.
NARROW_SIDE = 32  # A product with a side shorter than this spends its time on memory, in any library.
PROCESSORS = Path("/proc/cpuinfo")
ZEN_5 = 26  # its processor family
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

    def run(self, operations: Iterable[Callable[[], object]]) -> None:
        """Run the operations of one pass."""
        for operation in operations:
            operation()


class TorchKernels(Kernels):
    """Runs on any device. On an x86 processor its products are MKL's."""

    def layer(self, weight: Tensor, bias: Tensor, inputs: Tensor, out: Tensor, activation: str | None) -> Operations:
        """See `Kernels`."""
        affine = self._affine(weight, bias[..., None], inputs, out, scale=2 if activation == "tanh" else 1)
        if activation is None:
            return affine
        return [*affine, partial(tanh_of_half_, out) if activation == "tanh" else out.relu_]

    def _affine(self, weight: Tensor, bias: Tensor, inputs: Tensor, out: Tensor, scale: int) -> Operations:
        """Bind `out = scale * (weight @ inputs + bias)`. `bias` is [..., units, 1]."""
        add_product = torch.addmm if out.ndim == 2 else torch.baddbmm
        return [partial(add_product, bias, weight, inputs, beta=scale, alpha=scale, out=out)]

    def product(self, left: Tensor, right: Tensor, out: Tensor, adds: bool = False) -> Operations:
        """See `Kernels`."""
        if not out.is_contiguous():  # torch would multiply the stacked matrices one at a time.
            left, right, out = right.mT, left.mT, out.mT
        if adds:
            return [partial(out.addmm_ if out.ndim == 2 else out.baddbmm_, left, right)]
        if left.shape[-1] == 1:  # An outer product takes less than half the time like this.
            return [partial(torch.mul, left, right, out=out)]
        return [partial(torch.mm if out.ndim == 2 else torch.bmm, left, right, out=out)]

    def sum_rows(self, adjoint: Tensor, out: Tensor) -> Operations:
        """See `Kernels`."""
        return [partial(torch.sum, adjoint, dim=-1, out=out)]

    def activation_adjoint(self, adjoint: Tensor, outputs: Tensor, activation: str) -> Operations:
        """See `Kernels`."""
        return [partial(activation_adjoint, adjoint, outputs, activation)]


class OneDnnKernels(TorchKernels):
    """Runs on a CPU, on torch's threads. Its wide products are oneDNN's, which come in new memory."""

    def _affine(self, weight: Tensor, bias: Tensor, inputs: Tensor, out: Tensor, scale: int) -> Operations:
        if _is_narrow(weight, inputs):
            return super()._affine(weight, bias, inputs, out, scale)

        def affine(weight: Tensor, bias: Tensor, inputs: Tensor, out: Tensor) -> None:
            scaled_bias = bias if scale == 1 else bias * scalar(scale)
            torch.add(scaled_bias, onednn_product(weight, inputs), alpha=scale, out=out)

        return _for_each_network(affine, weight, bias, inputs, out)

    def product(self, left: Tensor, right: Tensor, out: Tensor, adds: bool = False) -> Operations:
        """See `Kernels`."""
        if _is_narrow(left, right):
            return super().product(left, right, out, adds)
        write = Tensor.add_ if adds else Tensor.copy_
        return _for_each_network(lambda left, right, out: write(out, onednn_product(left, right)), left, right, out)


def _is_narrow(left: Tensor, right: Tensor) -> bool:
    return min(*left.shape[-2:], right.shape[-1]) < NARROW_SIDE


def _for_each_network(operation: Callable[..., object], *tensors: Tensor) -> Operations:
    """Bind an operation on matrices to `tensors`, which are all matrices or all stacks of them."""
    networks = zip(*tensors, strict=True) if tensors[0].ndim > 2 else [tensors]
    return [partial(operation, *matrices) for matrices in networks]


class NumpyKernels(Kernels):
    """Runs on a CPU, in the tensors' own memory. Its products are OpenBLAS's."""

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


class OneThreadNumpyKernels(NumpyKernels):
    """Also keeps OpenBLAS to one thread. Its threads always spin: beside torch's or other work, many times slower."""

    def run(self, operations: Iterable[Callable[[], object]]) -> None:
        """See `Kernels`. The rest of the program keeps its threads."""
        counts = {library: library.num_threads for library in _openblas()}
        try:
            for library in counts:
                library.set_num_threads(1)
            super().run(operations)
        finally:
            for library, count in counts.items():
                library.set_num_threads(count)


def kernels_for(device: torch.device, multiplications: int) -> Kernels:
    """Return the fastest kernels for a network whose largest product takes so many multiplications.

    The choice is a rule and not a race, so a seeded run repeats on one machine however busy it is.
    """
    if device.type != "cpu":
        return TorchKernels()
    if multiplications <= SMALL_PRODUCT:
        return NumpyKernels()
    if not _mkl_is_at_half_speed():
        return TorchKernels()
    has_avx512 = any(library.architecture in AVX512_KERNELS for library in _openblas())
    if has_avx512 and (torch.get_num_threads() == 1 or multiplications < LARGE_PRODUCT):
        return OneThreadNumpyKernels()
    return OneDnnKernels() if multiplications >= LARGE_PRODUCT else TorchKernels()


@cache
def _openblas() -> list[Any]:
    return list(ThreadpoolController().select(internal_api="openblas").lib_controllers)


@cache
def _mkl_is_at_half_speed() -> bool:
    """On AMD's processors MKL keeps to AVX2, and since Zen 5 they run AVX-512 at twice that speed."""
    if not PROCESSORS.exists() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    family = re.search(r"AuthenticAMD\ncpu family\s*: (\d+)", PROCESSORS.read_text())
    return family is not None and int(family[1]) >= ZEN_5 and torch.backends.mkldnn.is_available()
