"""These classes hold a bank's cases with their answers, as arrays that an env can index."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from runsleuth.debugger.bank.case import Case, MeasuredRun, State
from runsleuth.debugger.catalog import HEALTHY, SPLITS, Names
from runsleuth.errors import InputError

JSON_COLUMNS = ("recipe", "evidence", "outcomes", "repairs")
DERIVED_COLUMNS = ("features", "restart_features", "recovered", "gradients_normal")
ABSENT = -1  # in `StateBank.repairs`, marks a cause that the case does not have


def decode(table: pa.Table, index: int) -> MeasuredRun:
    """Return one row of a bank's table as a record, without the values that are derived from it."""
    columns = [name for name in table.column_names if name not in DERIVED_COLUMNS]
    [row] = table.select(columns).slice(index, 1).to_pylist()
    return cast(
        MeasuredRun, {name: json.loads(value) if name in JSON_COLUMNS else value for name, value in row.items()}
    )


@dataclass(frozen=True, eq=False)
class MeasuredRuns(Names):
    """This is what banks of either format hold."""

    path: Path
    sha256: str
    seed: int
    table: pa.Table
    # Each of these has an entry for every case.
    split: NDArray[np.str_]
    bug: NDArray[np.str_]  # "" where the case has no code bug
    features: NDArray[np.float32]  # [cases, features]
    restart_features: NDArray[np.float32]  # [cases, fixes, restart features]
    recovered: NDArray[np.bool_]  # [cases, fixes]
    gradients_normal: NDArray[np.bool_]
    _decoded: dict[int, Any] = field(default_factory=dict, kw_only=True)

    def __len__(self) -> int:
        return len(self.split)

    @cached_property
    def _in_split(self) -> dict[str, NDArray[np.bool_]]:
        """Comparing text is slow, and a curriculum of tasks selects cases before every step."""
        return {split: self.split == split for split in SPLITS}

    def case(self, index: int) -> MeasuredRun:
        """Return a whole case, with its raw evidence. Callers share the result, so copy it before changing it."""
        if index not in self._decoded:
            self._decoded[index] = decode(self.table, index)
        return cast(MeasuredRun, self._decoded[index])


@dataclass(frozen=True, eq=False)
class Bank(MeasuredRuns):
    """This is a bank of format 1, in which each case has one cause."""

    difficulty: NDArray[np.int64]
    cause: NDArray[np.int64]  # an index into `causes`

    def case(self, index: int) -> Case:
        """Return a whole case, with its cause."""
        return cast(Case, super().case(index))

    def select(self, split: str, max_difficulty: int) -> NDArray[np.int64]:
        """Return the indices of a split's cases up to a difficulty, in a fixed order."""
        chosen = np.flatnonzero(self._in_split[split] & (self.difficulty <= max_difficulty))
        if not chosen.size:
            raise InputError(f'the bank {self.path} has no "{split}" case of difficulty {max_difficulty} or less')
        return chosen


@dataclass(frozen=True, eq=False)
class StateBank(MeasuredRuns):
    """This is a bank of format 2, in which each case is one state of a workload with three faults."""

    workload: NDArray[np.int64]
    fault_count: NDArray[np.int64]
    repairs: NDArray[np.int64]  # [cases, causes], the case that a cause's repair leads to, or `ABSENT`

    def case(self, index: int) -> State:
        """Return a whole case, with its faults."""
        return cast(State, super().case(index))

    @cached_property
    def answers(self) -> list[str]:
        """Return each case's causes, joined by "+", or "healthy"."""
        causes = np.array(self.causes)
        return ["+".join(causes[repairs != ABSENT]) or HEALTHY for repairs in self.repairs]

    def right_diagnoses(self) -> NDArray[np.bool_]:
        """Return a mask of [cases, causes], true where the cause is a correct diagnosis of the case."""
        right: NDArray[np.bool_] = self.repairs != ABSENT
        right[:, self.causes.index(HEALTHY)] = self.fault_count == 0
        return right

    def extended(self, extra: "StateBank") -> "StateBank":
        """Return this bank with another's training cases after its own, whose indices and splits stay as they are."""
        if (extra.causes, extra.fixes) != (self.causes, self.fixes):
            raise InputError(f"the banks {extra.path} and {self.path} have different causes or fixes")
        if (extra.split != "train").any() or np.isin(extra.workload, self.workload).any():
            raise InputError(
                f"the bank {extra.path} must hold only training workloads that {self.path} lacks. "
                '"runsleuth bank build --format 2 --pairs" makes such a bank.'
            )
        extra = replace(extra, repairs=np.where(extra.repairs == ABSENT, ABSENT, extra.repairs + len(self)))
        arrays = [name for name, value in vars(extra).items() if isinstance(value, np.ndarray)]
        joined: dict[str, Any] = {name: np.concatenate([getattr(self, name), getattr(extra, name)]) for name in arrays}
        table = pa.concat_tables([self.table, extra.table], promote_options="default")
        sha256 = hashlib.sha256((self.sha256 + extra.sha256).encode()).hexdigest()
        return replace(self, **joined, table=table, sha256=sha256, _decoded={})

    def select(self, split: str, min_faults: int, max_faults: int) -> NDArray[np.int64]:
        """Return the indices of a split's cases with `min_faults` to `max_faults` faults, in a fixed order."""
        in_range = (min_faults <= self.fault_count) & (self.fault_count <= max_faults)
        chosen = np.flatnonzero(self._in_split[split] & in_range)
        if not chosen.size:
            raise InputError(f'the bank {self.path} has no "{split}" case with {min_faults} to {max_faults} faults')
        return chosen
