"""The rule that chooses a library for dense layers. The tests of each update compare both libraries with autograd."""

from types import SimpleNamespace

import pytest
import torch
from threadpoolctl import threadpool_limits

from runsleuth.models import kernels
from runsleuth.models.kernels import SMALL_PRODUCT, NumpyKernels, OneThreadNumpyKernels, TorchKernels, kernels_for

CPU = torch.device("cpu")


def test_small_products_on_a_cpu_are_numpys_and_all_those_elsewhere_are_torchs():
    assert type(kernels_for(CPU, SMALL_PRODUCT)) is NumpyKernels
    assert type(kernels_for(torch.device("cuda"), 1)) is TorchKernels


@pytest.mark.parametrize(
    ("maker", "family", "architecture", "threads", "expected"),
    [
        ("AuthenticAMD", 26, "SkylakeX", 2, OneThreadNumpyKernels),
        ("AuthenticAMD", 26, "SkylakeX", 3, TorchKernels),
        ("AuthenticAMD", 26, "Haswell", 1, TorchKernels),  # as `OPENBLAS_CORETYPE` may ask
        ("AuthenticAMD", 25, "Cooperlake", 1, TorchKernels),
        ("GenuineIntel", 26, "SapphireRapids", 1, TorchKernels),
    ],
)
def test_large_ones_are_numpys_on_a_zen_5(maker, family, architecture, threads, expected, monkeypatch, tmp_path):
    processors = tmp_path / "cpuinfo"
    processors.write_text(f"processor\t: 0\nvendor_id\t: {maker}\ncpu family\t: {family}\nmodel\t\t: 2\n")
    monkeypatch.setattr(kernels, "PROCESSORS", processors)
    monkeypatch.setattr(kernels, "_openblas", lambda: [SimpleNamespace(architecture=architecture)])
    monkeypatch.setattr(kernels, "_openblas_is_twice_mkl", kernels._openblas_is_twice_mkl.__wrapped__)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert type(kernels_for(CPU, SMALL_PRODUCT + 1)) is expected


def test_openblas_has_one_thread_during_a_pass_and_its_own_number_after():
    def counts():
        return {library.num_threads for library in kernels._openblas() if library.architecture}

    during = []
    with threadpool_limits(2, "blas"):
        OneThreadNumpyKernels().run([lambda: during.append(counts())])
        assert (during, counts()) == ([{1}], {2})
