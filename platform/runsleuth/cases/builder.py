"""Builds a bank over Ray tasks. Each case is saved as it arrives, so an interrupted build goes on."""

import gc
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import ray
import torch

from runsleuth.cases.fixes import FIXES
from runsleuth.cases.measure import causes, measure_case
from runsleuth.cluster import ray_session
from runsleuth.env.bank import BANK_FILE, write_bank
from runsleuth.env.case import Case
from runsleuth.errors import InputError, WorkError, one_line
from runsleuth.files import make_writable_folder, read_json, write_whole

PARTS_FOLDER = "unfinished-cases"
PARTS_VERSION = 1


def _measure(index: int, seed: int) -> Case:
    torch.set_num_threads(1)  # the models are tiny, and sums must not depend on the machine's core count
    torch.set_flush_denormal(True)  # vanishing gradients are otherwise many times slower to compute
    gc.freeze()  # or every full collection walks all of torch's and Ray's objects again
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # its set-up outweighs such small kernels
        return measure_case(index, seed)


class BankBuild:
    def __init__(self, folder: Path, cases: int, seed: int) -> None:
        self._folder, self._parts, self._cases, self._seed = folder, folder / PARTS_FOLDER, cases, seed
        make_writable_folder(folder)
        if (folder / BANK_FILE).exists():
            raise InputError(f"{folder} already holds a bank, and a bank is never overwritten. Choose another --out.")
        plan = {"format_version": PARTS_VERSION, "seed": seed, "causes": causes(), "fixes": list(FIXES)}
        plan_file = self._parts / "plan.json"
        if not plan_file.exists():
            make_writable_folder(self._parts)
            write_whole(plan_file, json.dumps(plan).encode())
        for key, begun in read_json(plan_file, PARTS_VERSION).items():
            if begun != plan.get(key):
                raise InputError(f"the unfinished build in {folder} has {key} {begun}, not {plan.get(key)}")

    def _part(self, index: int) -> Path:
        return self._parts / f"{index}.json"

    def missing(self) -> list[int]:
        return [index for index in range(self._cases) if not self._part(index).exists()]

    def measure(self) -> Iterator[int]:
        """Measure and save the missing cases, yielding each one's number as it arrives."""
        if not (missing := self.missing()):
            return
        task = ray.remote(num_cpus=1)(_measure)
        with ray_session():
            pending = [task.remote(index, self._seed) for index in missing]
            while pending:
                [done], pending = ray.wait(pending)
                try:
                    case = ray.get(done)
                except ray.exceptions.RayTaskError as error:
                    cause = str(error.cause) if isinstance(error.cause, WorkError) else one_line(error.cause)
                    raise WorkError(f"a case could not be measured, and those so far are kept: {cause}") from error
                write_whole(
                    self._part(case["id"]), json.dumps({"format_version": PARTS_VERSION, "case": case}).encode()
                )
                yield case["id"]

    def finish(self) -> None:
        cases = [read_json(self._part(index), PARTS_VERSION)["case"] for index in range(self._cases)]
        write_bank(self._folder, cases, causes(), self._seed)
        shutil.rmtree(self._parts)
