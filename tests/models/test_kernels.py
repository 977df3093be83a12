"""The rule that chooses a library for dense layers. The tests of each update compare two libraries with autograd."""

from types import SimpleNamespace

import pytest
import torch
from threadpoolctl import threadpool_limits

from runsleuth.models import backprop, kernels
from runsleuth.models.kernels import (
    LARGE_PRODUCT,
    SMALL_PRODUCT,
    NumpyKernels,
    OneDnnKernels,
    OneThreadNumpyKernels,
    TorchKernels,
    kernels_for,
)

CPU = torch.device("cpu")


def test_small_products_on_a_cpu_are_numpys_and_all_those_elsewhere_are_torchs():
    assert type(kernels_for(CPU, SMALL_PRODUCT)) is NumpyKernels
    assert type(kernels_for(torch.device("cuda"), 1)) is TorchKernels


@pytest.mark.parametrize(
    ("maker", "family", "architecture", "threads", "expected"),
    [
        ("AuthenticAMD", 26, "SkylakeX", 1, [OneThreadNumpyKernels, OneThreadNumpyKernels]),
        ("AuthenticAMD", 26, "SkylakeX", 2, [OneThreadNumpyKernels, OneDnnKernels]),
        ("AuthenticAMD", 26, "Haswell", 1, [TorchKernels, OneDnnKernels]),  # as `OPENBLAS_CORETYPE` may ask
        ("AuthenticAMD", 25, "Cooperlake", 1, [TorchKernels, TorchKernels]),
        ("GenuineIntel", 26, "SapphireRapids", 2, [TorchKernels, TorchKernels]),
    ],
)
def test_larger_ones_leave_mkl_on_a_zen_5(maker, family, architecture, threads, expected, monkeypatch, tmp_path):
    processors = tmp_path / "cpuinfo"
    processors.write_text(f"processor\t: 0\nvendor_id\t: {maker}\ncpu family\t: {family}\nmodel\t\t: 2\n")
    monkeypatch.setattr(kernels, "PROCESSORS", processors)
    monkeypatch.setattr(kernels, "_openblas", lambda: [SimpleNamespace(architecture=architecture)])
    monkeypatch.setattr(kernels, "_mkl_is_at_half_speed", kernels._mkl_is_at_half_speed.__wrapped__)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert [type(kernels_for(CPU, size)) for size in (SMALL_PRODUCT + 1, LARGE_PRODUCT)] == expected


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("features", [5, 32, 45])
@pytest.mark.parametrize(("stack", "further_rows"), [((), 0), ((), 19), ((2,), 0)])
def test_onednns_gradients_are_autograds(activation, features, stack, further_rows, monkeypatch):
    monkeypatch.setattr(backprop, "kernels_for", lambda *_: OneDnnKernels())
    torch.manual_seed(0)
    rows, shapes = 70, [(48, features), (40, 48), (3, 40), (33, 40)]  # The last two are heads.
    layers = [(torch.randn(*stack, *shape) / shape[1] ** 0.5, torch.randn(*stack, shape[0])) for shape in shapes]
    weights = [weight.requires_grad_() for layer in layers for weight in layer]
    hidden = inputs = torch.randn(rows + further_rows, features, requires_grad=True)
    for weight, bias in layers[:2]:
        hidden = getattr(torch, activation)(hidden @ weight.mT + bias[..., None, :])
    outputs = [hidden @ weight.mT + bias[..., None, :] for weight, bias in layers[2:]]
    trained = [output[..., :rows, :] for output in outputs]
    adjoints = [torch.randn_like(output) / rows for output in trained]
    of_inputs, *of_weights = torch.autograd.grad(trained, [inputs, *weights], adjoints)

    for weight in weights:
        weight.grad = torch.full_like(weight, torch.nan)
    with torch.no_grad():
        passes = backprop.Backprop(layers[:2], layers[2:], activation, rows, further_rows)
        found = [*passes.forward(inputs), passes.backward(*adjoints, to_inputs=True), *(each.grad for each in weights)]
    torch.testing.assert_close(found, [*outputs, of_inputs[:rows], *of_weights], atol=1e-5, rtol=0)


def test_openblas_has_one_thread_during_a_pass_and_its_own_number_after():
    def counts():
        return {library.num_threads for library in kernels._openblas() if library.architecture}

    during = []
    with threadpool_limits(2, "blas"):
        OneThreadNumpyKernels().run([lambda: during.append(counts())])
        assert (during, counts()) == ([{1}], {2})
