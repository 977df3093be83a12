"""The clip and the update on a GPU. They need only torch and pytest: `pytest tests/cuda`."""

import math

import pytest
import torch

from benchmarks.update_step import Update, kernels_launched
from runsleuth.adjoint import AdjointStats, clip_adjoint, clip_rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def no_host_sync():
    yield lambda: torch.cuda.set_sync_debug_mode("error")
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_gpu_clips_as_the_cpu_does(dtype, compiled):
    gradient = (torch.randn(64, 37, generator=torch.Generator().manual_seed(0)) / 6).to(dtype)
    gradient[0], gradient[1], gradient[2, 5], gradient[3, 5] = 0, torch.finfo(dtype).max, math.nan, math.inf
    clip = torch.compile(clip_rows, fullgraph=True) if compiled else clip_rows
    ours, expected = AdjointStats("cuda"), AdjointStats("cpu")
    torch.testing.assert_close(clip(gradient.cuda(), 1.0, ours).cpu(), clip_rows(gradient, 1.0, expected))
    assert ours.metrics() == pytest.approx(expected.metrics(), rel=1e-4)


def test_under_autocast_the_clip_never_waits_for_the_gpu(no_host_sync):
    layer, stats = torch.nn.Linear(4, 4).cuda(), AdjointStats("cuda")
    inputs = torch.ones(8, 4, device="cuda")
    no_host_sync()
    with torch.autocast("cuda", torch.float16):
        loss = (clip_adjoint(layer(inputs), 1.0, stats) * 10).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="synchroniz"):  # as the clip would have, had it read a value
        stats.metrics()
    torch.cuda.set_sync_debug_mode("default")
    assert layer.bias.grad.tolist() == pytest.approx([4.0] * 4, rel=1e-2)


def test_an_update_never_waits_for_the_gpu_and_learns(no_host_sync):
    update = Update("cuda", rows=512, limit=1.0)
    first = update()
    no_host_sync()
    last = [update() for _ in range(20)][-1]
    torch.cuda.set_sync_debug_mode("default")
    assert last < first


def test_compiled_the_clip_is_a_few_kernels():
    gradient, stats = torch.randn(4096, 37, device="cuda"), AdjointStats("cuda")
    compiled = torch.compile(clip_rows, fullgraph=True)
    fused, eager = (kernels_launched(lambda clip=clip: clip(gradient, 1.0, stats)) for clip in (compiled, clip_rows))
    assert 0 < fused <= eager / 3
