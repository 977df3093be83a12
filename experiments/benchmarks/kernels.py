"""The passes of two stacked networks in each library, beside the one that runsleuth chooses here.

python experiments/benchmarks/kernels.py
"""

import argparse
import timeit
from functools import partial
from itertools import product
from statistics import median
from unittest.mock import patch

import torch

from measuring import print_table, processor
from runsleuth.algorithms.sac.twin_critics import TwinCritics
from runsleuth.models import backprop
from runsleuth.models.kernels import NumpyKernels, OneDnnKernels, OneThreadNumpyKernels, TorchKernels, kernels_for

# rows, units and activation
SHAPES = [(32, 64, "relu"), (64, 64, "tanh"), (512, 64, "tanh"), (512, 128, "tanh"), (256, 256, "relu")]
LIBRARIES = {TorchKernels: "MKL", OneDnnKernels: "oneDNN", OneThreadNumpyKernels: "OpenBLAS"}
ROUNDS = 9


def both_passes(passes: backprop.Backprop) -> None:
    passes.forward()
    passes.backward()


@torch.no_grad()
def row(threads: int, rows: int, units: int, activation: str) -> list[object]:
    torch.set_num_threads(threads)
    networks = TwinCritics([8, units, units], activation, orthogonal=True)
    for weight in networks.parameters():
        weight.grad = torch.zeros_like(weight)
    timers = []
    for kernels in LIBRARIES:
        with patch.object(backprop, "kernels_for", return_value=kernels()):
            passes = networks.backprop(rows)
        for buffer in (passes.inputs, *passes.adjoints):
            buffer.normal_()
        timers.append(timeit.Timer(partial(both_passes, passes)))
    rounds = [[timer.timeit(10) / 10 * 1e6 for timer in timers] for _ in range(ROUNDS)]
    chosen = (LIBRARIES | {NumpyKernels: "OpenBLAS"})[type(kernels_for(torch.device("cpu"), rows * units**2))]
    microseconds = [f"{median(times):,.0f}" for times in zip(*rounds, strict=True)]
    return [f"{rows} rows, 2x{units} {activation}", threads, *microseconds, chosen]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    cases = product(SHAPES, sorted({1, min(2, torch.get_num_threads()), torch.get_num_threads()}))
    heading = [processor(), "threads", *(f"{name}, µs" for name in LIBRARIES.values()), "chosen"]
    print_table(heading, [row(threads, *shape) for shape, threads in cases])
