"""A run folder's record of what was run, and its results, one line for each iteration."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from runsleuth.errors import InputError, one_line
from runsleuth.files import make_writable_folder, read_json, write_whole

FORMAT_VERSION = 1
RECORD_FILE = "run.json"
EXPERIMENT_FILE = "experiment.yaml"
RESULTS_FILE = "results.jsonl"
ERROR_FILE = "error.txt"
CHECKPOINTS_FOLDER = "checkpoints"
EVENTS_FOLDER = "tensorboard"


def unused_folder(parent: Path, name: str) -> Path:
    """`parent/name`, or `name-2` and so on where that is taken."""
    stem = "".join(letter if letter.isalnum() or letter in "-_" else "-" for letter in name)[:80].strip("-") or "run"
    candidates = (parent / (stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(folder for folder in candidates if not os.path.exists(folder))


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make sure that a run can go into `folder`. If none does, a folder made here is removed again."""
    existed = os.path.exists(folder)
    make_writable_folder(folder)
    if (folder / RECORD_FILE).exists():
        raise InputError(f"{folder} already holds a run, and a run is never overwritten. Choose another --out.")
    for name in (EXPERIMENT_FILE, RESULTS_FILE, ERROR_FILE, CHECKPOINTS_FOLDER):
        if (folder / name).exists():
            raise InputError(f"{folder} already holds {name}, which a run would overwrite. Choose another --out.")
    try:
        yield
    finally:
        if not existed and not any(folder.iterdir()):
            folder.rmdir()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def create(self, record: Mapping[str, Any], experiment_text: str) -> None:
        try:
            (self.path / RESULTS_FILE).touch(exist_ok=False)  # of two runs started at once, one loses here
        except FileExistsError as error:
            raise InputError(f"{self.path} already holds a run. Choose another --out.") from error
        write_whole(self.path / EXPERIMENT_FILE, experiment_text.encode())
        self._write_record({"format_version": FORMAT_VERSION, "status": "running", **record})

    def _write_record(self, record: Mapping[str, Any]) -> None:
        write_whole(self.path / RECORD_FILE, json.dumps(record, indent=2).encode())

    def record(self) -> dict[str, Any]:
        path = self.path / RECORD_FILE
        if not path.exists():
            raise InputError(f"{self.path} is not a run folder: it has no {RECORD_FILE}")
        record = read_json(path, FORMAT_VERSION)
        if not isinstance(record.get("experiment"), dict):
            raise InputError(f"{path} is damaged: it holds no experiment")
        return record

    def set_status(self, status: str) -> None:
        self._write_record(self.record() | {"status": status})

    def append(self, row: Mapping[str, Any]) -> None:
        with (self.path / RESULTS_FILE).open("a", encoding="utf-8") as results:
            results.write(json.dumps(strict_json(row)) + "\n")

    def results(self) -> list[dict[str, Any]]:
        path = self.path / RESULTS_FILE
        try:
            *lines, _being_written = path.read_bytes().split(b"\n")
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        rows = []
        for number, line in enumerate(lines, start=1):
            try:
                rows += [dict(json.loads(line))] if line.strip() else []
            except (TypeError, ValueError) as error:
                raise InputError(f"{path}, line {number} is damaged: {one_line(error)}") from error
        return rows


def strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, and many readers refuse Python's spelling of them. They become null."""
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flattened(nested: Mapping[str, Any], separator: str, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        name = f"{prefix}{key}"
        flat |= flattened(value, separator, name + separator) if isinstance(value, Mapping) else {name: value}
    return flat
