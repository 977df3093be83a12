"""The rule that chooses a library for dense layers. The tests of each update compare both libraries with autograd."""

from pathlib import Path

import pytest
import torch
from threadpoolctl import ThreadpoolController

from runsleuth.models import kernels
from runsleuth.models.kernels import SMALL_PRODUCT, NumpyKernels, TorchKernels, kernels_for

CPU = torch.device("cpu")


def test_small_products_on_a_cpu_are_numpys_and_all_those_elsewhere_are_torchs():
    assert type(kernels_for(CPU, SMALL_PRODUCT)) is NumpyKernels
    assert type(kernels_for(torch.device("cuda"), 1)) is TorchKernels


@pytest.mark.parametrize(
    ("maker", "instructions", "architecture", "expected"),
    [
        ("AuthenticAMD", "AVX512", "SkylakeX", NumpyKernels),
        ("AuthenticAMD", "AVX512", "Haswell", TorchKernels),  # as `OPENBLAS_CORETYPE` may ask
        ("AuthenticAMD", "AVX2", "Haswell", TorchKernels),
        ("GenuineIntel", "AVX512", "SapphireRapids", TorchKernels),
    ],
)
def test_large_ones_are_numpys_where_only_openblas_has_avx512(maker, instructions, architecture, expected, monkeypatch):
    monkeypatch.setattr(kernels, "_only_openblas_uses_avx512", kernels._only_openblas_uses_avx512.__wrapped__)
    with ThreadpoolController().limit(limits=torch.get_num_threads() + 1, user_api="blas"):
        libraries = kernels._openblas().lib_controllers
        with monkeypatch.context() as machine:
            machine.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
            machine.setattr(ThreadpoolController, "info", lambda _: [{"architecture": architecture}])
            machine.setattr(Path, "read_text", lambda _: f"vendor_id\t: {maker}\n")
            assert type(kernels_for(CPU, SMALL_PRODUCT + 1)) is expected
        follow_torch = all(library.num_threads == torch.get_num_threads() for library in libraries)
    assert follow_torch == (expected is NumpyKernels)
