"""This module builds a bank with Ray tasks. Each case is saved as it arrives, so an interrupted build can resume."""

import gc
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import ray
import torch

from runsleuth.cluster.session import ray_session
from runsleuth.debugger.bank.case import Case
from runsleuth.debugger.bank.storage import BANK_FILE, write_bank
from runsleuth.debugger.cases.fixes import FIXES
from runsleuth.debugger.cases.measurement import causes, measure_case
from runsleuth.errors import InputError, WorkError, one_line
from runsleuth.files import make_writable_folder, read_json, write_whole

PARTS_FOLDER = "unfinished-cases"  # holds the plan, and a JSON file for each case, until the bank is written
PARTS_VERSION = 1


class BankBuild:
    """This is the build of one bank in a folder, new or resumed. Exhaust `measure()`, and then call `finish()`."""

    def __init__(self, folder: Path, cases: int, seed: int) -> None:
        self._folder = folder
        self._parts = folder / PARTS_FOLDER
        self._cases = cases
        self._seed = seed
        make_writable_folder(folder)
        if (folder / BANK_FILE).exists():
            raise InputError(f"{folder} already holds a bank, and a bank is never overwritten. Choose another --out.")
        self._record_or_check_plan()

    def missing(self) -> list[int]:
        """Return the numbers of the cases that are not saved yet."""
        return [index for index in range(self._cases) if not self._part(index).exists()]

    def measure(self) -> Iterator[int]:
        """Measure and save the missing cases, yielding each one's number as it arrives."""
        missing = self.missing()
        if not missing:
            return
        task = ray.remote(num_cpus=1)(_measure_in_worker)
        with ray_session():
            pending = [task.remote(index, self._seed) for index in missing]
            while pending:
                [done], pending = ray.wait(pending)
                try:
                    case = ray.get(done)
                except ray.exceptions.RayTaskError as error:
                    cause = str(error.cause) if isinstance(error.cause, WorkError) else one_line(error.cause)
                    raise WorkError(f"a case could not be measured, and those so far are kept: {cause}") from error
                part = {"format_version": PARTS_VERSION, "case": case}
                write_whole(self._part(case["id"]), json.dumps(part).encode())
                yield case["id"]

    def finish(self) -> None:
        """Write the saved cases as one bank, and remove their separate files."""
        cases = [read_json(self._part(index), PARTS_VERSION)["case"] for index in range(self._cases)]
        write_bank(self._folder, cases, causes(), self._seed)
        shutil.rmtree(self._parts)

    def _part(self, index: int) -> Path:
        return self._parts / f"{index}.json"

    def _record_or_check_plan(self) -> None:
        """Record what a new build's cases depend on, and refuse to resume a build that began with anything else."""
        plan = {"format_version": PARTS_VERSION, "seed": self._seed, "causes": causes(), "fixes": list(FIXES)}
        plan_file = self._parts / "plan.json"
        if not plan_file.exists():
            make_writable_folder(self._parts)
            write_whole(plan_file, json.dumps(plan).encode())
        for key, recorded in read_json(plan_file, PARTS_VERSION).items():
            if recorded != plan.get(key):
                raise InputError(f"the unfinished build in {self._folder} has {key} {recorded}, not {plan.get(key)}")


def _measure_in_worker(index: int, seed: int) -> Case:
    torch.set_num_threads(1)  # the models are tiny, and sums must not depend on the machine's core count
    torch.set_flush_denormal(True)  # vanishing gradients are otherwise many times slower to compute
    gc.freeze()  # or every full collection walks all of torch's and Ray's objects again
    # The set-up of oneDNN outweighs such small kernels.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    return measure_case(index, seed)
