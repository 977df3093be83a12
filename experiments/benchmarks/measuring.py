"""How the benchmarks isolate a measurement, and print it."""

import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any, TypeVar

Result = TypeVar("Result")


def fresh_processes(at_once: int | None = None) -> ProcessPoolExecutor:
    """Each task gets a process of its own, so none inherits threads, caches or a Ray cluster."""
    return ProcessPoolExecutor(at_once, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def alone(function: Callable[..., Result], *arguments: Any) -> Result:
    with fresh_processes(1) as pool:
        return pool.submit(function, *arguments).result()


def spread(values: Iterable[float], style: str = ",.0f") -> str:
    """The median, then the lowest and the highest."""
    values = list(values)
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for cells in (heading, ["---"] * len(heading), *rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
