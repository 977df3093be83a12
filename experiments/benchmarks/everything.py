"""Times each algorithm, kind of env, command and Python call, beside its best peer, on an input and on ten times it.

    python experiments/benchmarks/everything.py [ROW ...] [--scales 1 10] [--seconds 3] [--cpu]

runsleuth and the peers have a process each, and take turns. runsleuth has its default threads. A peer is tried in each
of its set-ups, with one thread and with all, and the quickest counts. The table begins with the worst speed-up.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from math import inf
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from everything_rows import ROWS, Row
from everything_sides import CORES, EXPERIMENT, Work
from measuring import print_table, processor, spread

OURS = "runsleuth"
MOST_ROUNDS = 7
THREADS = sorted({1, int(os.environ.get("OMP_NUM_THREADS", CORES))})
NEAR = 1.2  # A speed-up below this is within the drift of a shared machine.

_under_way: dict[str, tuple[Work, int]] = {}  # in a side's process: each side's work, and its count so far


class Setup(NamedTuple):
    side: str
    threads: int | None  # None leaves them as they are

    def __str__(self) -> str:
        return f"{self.side}, {self.threads} thread{'s' * (self.threads > 1)}" if self.threads else self.side


def cpu_seconds() -> float:
    """Return the processor time of this process and of all that it has started."""
    this = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (this, *this.children(recursive=True)))


def discard_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def start(name: str, side: str, folder: Path, size: int) -> None:
    row = ROWS[name]
    work = (row.ours if side == OURS else row.peers[side])(folder, size)
    _under_way[side] = work, next(work)


def take_turn(setup: Setup, seconds: float, clock: Callable[[], float]) -> float:
    """Return the seconds for each unit of work."""
    if setup.threads:
        import_module("torch").set_num_threads(setup.threads)
    work, before = _under_way[setup.side]
    done, started, end = before, clock(), time.perf_counter() + seconds
    while done == before or time.perf_counter() < end:
        done = next(work)
    _under_way[setup.side] = work, done
    return (clock() - started) / (done - before)


def finish() -> None:
    while _under_way:
        _under_way.popitem()[1][0].close()


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


class Table:
    def __init__(self, seconds: float, clock: Callable[[], float]) -> None:
        self._seconds, self._clock = seconds, clock
        self._open_processes()

    def _open_processes(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._ours, self._peers = (ProcessPoolExecutor(1, spawn, discard_output) for _ in range(2))

    def _call(self, side: str, function: Callable[..., float | None], *arguments: object) -> float | None:
        return (self._ours if side == OURS else self._peers).submit(function, *arguments).result()

    def _times(self, name: str, row: Row, size: int) -> dict[Setup, list[float]]:
        """Return each set-up's seconds for a unit of work, in each round."""
        threads = THREADS if row.tries_threads else [None]
        setups = [Setup(OURS, None), *(Setup(peer, count) for peer in row.peers for count in threads)]
        times: dict[Setup, list[float]] = {setup: [] for setup in setups}
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            Path(folder, EXPERIMENT).write_text(json.dumps({"stop": {"env_steps": 1}} | row.experiment(size)))
            for side in (OURS, *row.peers):
                stack.callback(self._call, side, finish)
                self._call(side, start, name, side, Path(folder), size)
            end = time.perf_counter() + self._seconds
            for _ in range(MOST_ROUNDS):
                for setup in setups:
                    times[setup].append(self._call(setup.side, take_turn, setup, row.turn_seconds, self._clock))
                if time.perf_counter() > end:
                    break
        return times

    def line(self, name: str, size: int) -> tuple[float, list[str]]:
        """Return the speed-up over the best peer, and the table's cells."""
        row = ROWS[name]
        cells = [f"`{name}`", row.input.format(f"{size:,}")]
        if missing := [package for package in row.needs if not find_spec(package)]:
            return inf, [*cells, f"not run: it needs {' and '.join(missing)}", "", "", ""]
        try:
            times = self._times(name, row, size)
        except Exception as error:  # The other rows are still worth their minutes.
            traceback.print_exc()
            self._open_processes()
            return 0, [*cells, f"**failed**: {type(error).__name__}", "", "", ""]
        ours = times.pop(Setup(OURS, None))
        cells.append(f"{duration(median(ours))} {row.unit}".strip())
        if not times:
            return inf, [*cells, "none", "", ""]
        best = min(times, key=lambda setup: median(times[setup]))
        ratios = [theirs / own for own, theirs in zip(ours, times[best], strict=True)]
        mark = " **behind**" if median(ratios) < 1 else " near" if median(ratios) < NEAR else ""
        speed_up = spread(ratios, ".2f") if len(ratios) > 1 else f"{ratios[0]:.2f}"
        return median(ratios), [*cells, str(best), duration(median(times[best])), speed_up + mark]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}. The default is all")
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10], help="of each row's small input")
    parser.add_argument("--seconds", type=float, default=3, help="after which a line begins no further round")
    parser.add_argument("--cpu", action="store_true", help="count processor time, for a machine that is not idle")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}. The rows are {', '.join(ROWS)}")
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # A cluster that Ray started by itself would not keep to loopback.
    table = Table(options.seconds, cpu_seconds if options.cpu else time.perf_counter)
    lines = []
    for name in options.rows or ROWS:
        for scale in options.scales:
            lines.append(table.line(name, scale * ROWS[name].small))
            print(time.strftime("%X"), *lines[-1][1], sep=" | ", file=sys.stderr)
    print(f"{processor()}, {CORES} cores, {'processor' if options.cpu else 'wall-clock'} time")
    lines.sort(key=lambda line: line[0])
    print_table(["row", "input", OURS, "best peer", "its time", "speed-up"], (cells for _, cells in lines))
    sys.exit(lines[0][0] == 0)


if __name__ == "__main__":
    main()
