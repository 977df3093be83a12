"""Records of a run of unknown length, in bounded memory."""

from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


class Curve:
    """Means over equal stretches. When it is full, neighbouring stretches merge."""

    def __init__(self, capacity: int = 32) -> None:
        self._capacity = capacity
        self._width = 1
        self._means: list[float] = []
        self._open: list[float] = [0.0, 0]  # sum and count of the stretch being filled

    def add(self, value: float) -> None:
        self._open[0] += value
        self._open[1] += 1
        if self._open[1] < self._width:
            return
        self._means.append(self._open[0] / self._width)
        self._open = [0.0, 0]
        if len(self._means) == self._capacity:
            self._means = [(a + b) / 2 for a, b in zip(self._means[::2], self._means[1::2], strict=True)]
            self._width *= 2

    def values(self) -> list[float]:
        total, count = self._open
        # A short last stretch is mostly noise, unless it is where the run blew up.
        if count and (2 * count >= self._width or not np.isfinite(total)):
            return [*self._means, total / count]
        return list(self._means)


class Samples(Generic[T]):
    """Evenly spaced samples. When it is full, every other one goes and the stride doubles."""

    def __init__(self, capacity: int, stride: int = 1) -> None:
        self.items: list[T] = []
        self._capacity = capacity
        self._stride = stride

    def due(self, index: int) -> bool:
        return index >= len(self.items) * self._stride

    def add(self, item: T) -> None:
        self.items.append(item)
        if len(self.items) == self._capacity:
            self.items = self.items[::2]
            self._stride *= 2
