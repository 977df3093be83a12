"""What the probe adds to a training step of a ResNet-18, and whether its memory grows with the steps.

python experiments/benchmarks/probe_cost.py
"""

import time
import tracemalloc
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import nn

from measuring import print_table, spread
from runsleuth.debugger.probe.script import ScriptProbe

ROUNDS, STEPS, BATCH = 3, 15, 32


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        first = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()
        self.path = nn.Sequential(*first, nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after))
        self.skip = nn.Sequential(
            *(nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)) * (stride > 1)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (self.path(images) + self.skip(images)).relu()


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(
        *stem, *map(Block, widths, widths[1:]), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    )


def trainer(model: nn.Module, *shape: int) -> Callable[[int], float]:
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def train(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(torch.randn(shape)), torch.randint(10, shape[:1])).backward()
            optimizer.step()
        return (time.perf_counter() - start) / steps

    return train


def milliseconds(train: Callable[[int], float], probed: bool) -> float:
    """A fresh probe each time: its first steps are its dearest, since it then samples most often."""
    with ScriptProbe() if probed else nullcontext():
        return 1000 * train(STEPS)


if __name__ == "__main__":
    train = trainer(resnet18(), BATCH, 3, 32, 32)
    train(2)
    rounds = [(milliseconds(train, False), milliseconds(train, True)) for _ in range(ROUNDS)]
    cells = [*map(spread, zip(*rounds, strict=True)), spread((probed / plain - 1 for plain, probed in rounds), ".1%")]
    print_table(["ms a step", "under the probe", "added"], [cells])

    train, held = trainer(nn.Linear(8, 10), 256, 8), []  # every row is new, which is the worst case
    tracemalloc.start()
    with ScriptProbe():
        for steps in (2100, 4200):
            train(steps)
            held.append(f"{tracemalloc.get_traced_memory()[0] / 1e6:.1f}")
    print_table(["the probe's MB after 2,100 steps", "after 6,300"], [held])
