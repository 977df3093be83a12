"""A supervised classifier of the evidence. Its probabilities are calibrated, which a policy's are not."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runsleuth.catalog import CODE_BUG, CODE_BUGS
from runsleuth.files import read_json, write_whole
from runsleuth.runs.checkpoint import pack_tensors, unpack_tensors

Array = NDArray[Any]
FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("shipped")
HEAD_FILE, WEIGHTS_FILE = "head.json", "head.safetensors"


def cause_of(fault: str) -> str:
    """A fault is a cause, or in place of `code_bug` one of the bugs."""
    return CODE_BUG if fault in CODE_BUGS else fault


@dataclass(frozen=True)
class Head:
    """An ensemble of networks with one hidden layer. Each weight's first axis is the members."""

    features: Sequence[str]
    faults: Sequence[str]
    temperature: float
    weights: dict[str, Array]

    def chances(self, rows: Array) -> Array:
        hidden = np.maximum(rows @ self.weights["first"] + self.weights["first_bias"], 0)
        logits = (hidden @ self.weights["second"] + self.weights["second_bias"]).mean(axis=0) / self.temperature
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    def by_fault(self, features: Mapping[str, float]) -> dict[str, float]:
        [row] = self.chances(np.array([[features[name] for name in self.features]]))
        return dict(zip(self.faults, row.tolist(), strict=True))

    def save(self, folder: Path) -> None:
        content, digest = pack_tensors(self.weights)
        header = {"format_version": FORMAT_VERSION, "tensors_sha256": digest, "temperature": self.temperature}
        write_whole(folder / WEIGHTS_FILE, content)
        write_whole(
            folder / HEAD_FILE, json.dumps(header | {"faults": self.faults, "features": self.features}).encode()
        )


def shipped_head() -> Head:
    header = read_json(SHIPPED / HEAD_FILE, FORMAT_VERSION)
    weights = unpack_tensors(SHIPPED / WEIGHTS_FILE, header["tensors_sha256"])
    return Head(header["features"], header["faults"], header["temperature"], weights)
