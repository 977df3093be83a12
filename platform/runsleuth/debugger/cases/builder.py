"""This module builds a bank with Ray tasks. Each task's result is saved at once, so an interrupted build can resume."""

import gc
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ray
import torch

from runsleuth.cluster.session import ray_session
from runsleuth.debugger.bank.case import MeasuredRun
from runsleuth.debugger.bank.storage import BANK_FILE, write_bank
from runsleuth.debugger.cases import measurement, states
from runsleuth.debugger.cases.fixes import FIXES
from runsleuth.errors import InputError, WorkError, one_line
from runsleuth.files import make_writable_folder, read_json, write_atomically

PARTS_FOLDER = "unfinished-cases"  # holds the plan, and a JSON file for each task, until the bank is written
PARTS_VERSION = 1


@dataclass(frozen=True)
class BankFormat:
    """This says how the cases of one format are measured."""

    cases_per_task: int
    measure: Callable[[int, int], Sequence[MeasuredRun]]  # takes the task's number and the bank's seed
    causes: Callable[[], list[str]]
    fixes: Callable[[], list[str]]


FORMATS = {
    1: BankFormat(
        1, lambda index, seed: [measurement.measure_case(index, seed)], measurement.causes, lambda: list(FIXES)
    ),
    2: BankFormat(states.STATES, states.measure_workload, states.causes, states.fix_names),
}
PAIRS = BankFormat(states.PAIR, states.measure_pair, states.causes, states.fix_names)  # of format 2


class BankBuild:
    """This is the build of one bank in a folder, new or resumed. Exhaust `measure()`, and then call `finish()`."""

    def __init__(self, folder: Path, cases: int, seed: int, bank_format: int = 1, pairs: bool = False) -> None:
        if pairs and bank_format != 2:
            raise InputError("--pairs needs --format 2")
        self._format = bank_format
        self._spec = PAIRS if pairs else FORMATS[bank_format]
        size = self._spec.cases_per_task
        if cases % size:
            raise InputError(f"each workload makes {size} cases, so --cases cannot be {cases}")
        self._tasks = cases // size
        self._folder = folder
        self._parts = folder / PARTS_FOLDER
        self._seed = seed
        make_writable_folder(folder)
        if (folder / BANK_FILE).exists():
            raise InputError(f"{folder} already holds a bank, and a bank is never overwritten. Choose another --out.")
        self._record_or_check_plan()

    def missing(self) -> list[int]:
        """Return the numbers of the cases that are not saved yet."""
        size = self._spec.cases_per_task
        return [size * index + offset for index in self._missing_tasks() for offset in range(size)]

    def measure(self) -> Iterator[int]:
        """Measure and save the missing cases, yielding each one's number as it arrives."""
        missing = self._missing_tasks()
        if not missing:
            return
        task = ray.remote(num_cpus=1)(_measure_in_worker)
        with ray_session():
            numbers = {task.remote(self._spec, index, self._seed): index for index in missing}
            pending = list(numbers)
            while pending:
                [done], pending = ray.wait(pending)
                try:
                    cases = ray.get(done)
                except ray.exceptions.RayTaskError as error:
                    cause = str(error.cause) if isinstance(error.cause, WorkError) else one_line(error.cause)
                    raise WorkError(f"a case could not be measured, and those so far are kept: {cause}") from error
                part = {"format_version": PARTS_VERSION, "cases": cases}
                write_atomically(self._part(numbers[done]), json.dumps(part).encode())
                yield from (case["id"] for case in cases)

    def finish(self) -> None:
        """Write the saved cases as one bank, and remove their separate files."""
        cases: list[MeasuredRun] = []
        for index in range(self._tasks):
            part = read_json(self._part(index), PARTS_VERSION)
            cases += [part["case"]] if "case" in part else part["cases"]  # Older builds saved one case in each file.
        write_bank(self._folder, cases, self._spec.causes(), self._seed, self._format)
        shutil.rmtree(self._parts)

    def _missing_tasks(self) -> list[int]:
        return [index for index in range(self._tasks) if not self._part(index).exists()]

    def _part(self, index: int) -> Path:
        return self._parts / f"{index}.json"

    def _record_or_check_plan(self) -> None:
        """Record what a new build's cases depend on, and refuse to resume a build that began with anything else."""
        plan = {
            "format_version": PARTS_VERSION,
            "format": self._format,
            "pairs": self._spec is PAIRS,
            "seed": self._seed,
            "causes": self._spec.causes(),
            "fixes": self._spec.fixes(),
        }
        plan_file = self._parts / "plan.json"
        if not plan_file.exists():
            make_writable_folder(self._parts)
            write_atomically(plan_file, json.dumps(plan).encode())
        for key, recorded in ({"pairs": False} | read_json(plan_file, PARTS_VERSION)).items():
            if recorded != plan.get(key):
                raise InputError(f"the unfinished build in {self._folder} has {key} {recorded}, not {plan.get(key)}")


def _measure_in_worker(spec: BankFormat, index: int, seed: int) -> Sequence[MeasuredRun]:
    torch.set_num_threads(1)  # the models are tiny, and sums must not depend on the machine's core count
    torch.set_flush_denormal(True)  # vanishing gradients are otherwise many times slower to compute
    gc.freeze()  # or every full collection walks all of torch's and Ray's objects again
    # For kernels this small, oneDNN's set-up costs more than it saves.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    return spec.measure(index, seed)
