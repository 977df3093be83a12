"""A run folder's record of what was run, and its results, one line for each iteration."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from runsleuth.errors import InputError, one_line
from runsleuth.files import read_json, write_whole

FORMAT_VERSION = 1
RECORD_FILE = "run.json"
EXPERIMENT_FILE = "experiment.yaml"
RESULTS_FILE = "results.jsonl"
ERROR_FILE = "error.txt"
EPISODES_FILE = "episodes.json"
SWEEP_FILE = "sweep.json"
CHECKPOINTS_FOLDER = "checkpoints"
EVENTS_FOLDER = "tensorboard"


class RunFolder:
    """`publish` copies the folder to wherever the run is really kept, if that is elsewhere."""

    def __init__(self, path: Path, publish: Callable[[], None] = lambda: None) -> None:
        self.path, self.publish = path, publish

    def exists(self) -> bool:
        return (self.path / RECORD_FILE).exists()

    def record(self) -> dict[str, Any]:
        path = self.path / RECORD_FILE
        if not path.exists():
            raise InputError(f"{self.path} is not a run folder: it has no {RECORD_FILE}")
        record = read_json(path, FORMAT_VERSION)
        if not isinstance(record.get("experiment"), dict):
            raise InputError(f"{path} is damaged: it holds no experiment")
        return record

    def update(self, **entries: Any) -> None:
        """Change the record, or begin it."""
        record = (self.record() if self.exists() else {}) | entries | {"format_version": FORMAT_VERSION}
        write_whole(self.path / RECORD_FILE, json.dumps(record, indent=2).encode())
        self.publish()

    def append(self, row: Mapping[str, Any]) -> None:
        with (self.path / RESULTS_FILE).open("a", encoding="utf-8") as results:
            results.write(json.dumps(strict_json(row)) + "\n")

    def sync_results(self) -> None:
        with (self.path / RESULTS_FILE).open("ab") as results:
            os.fsync(results.fileno())

    def whole_lines(self) -> bytes:
        """The results, less a last line that is still being written or was cut off."""
        path = self.path / RESULTS_FILE
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return b""
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        return content[: content.rfind(b"\n") + 1]

    def _rows(self) -> Iterator[dict[str, Any]]:
        for number, line in enumerate(self.whole_lines().splitlines(), start=1):
            try:
                if line.strip():
                    row = dict(json.loads(line))
                    yield row | {"iteration": int(row["iteration"]), "env_steps": int(row["env_steps"])}
            except (KeyError, TypeError, ValueError) as error:
                raise InputError(f"{self.path / RESULTS_FILE}, line {number} is damaged: {one_line(error)}") from error

    def results(self) -> list[dict[str, Any]]:
        return list(self._rows())

    def keep_results_until(self, iteration: int) -> list[dict[str, Any]]:
        """What follows is not even read: a power cut can leave anything there."""
        rows = list(islice(self._rows(), iteration))
        if [row["iteration"] for row in rows] != list(range(1, iteration + 1)):
            raise InputError(f"{self.path / RESULTS_FILE} is damaged: it lacks rows up to iteration {iteration}")
        write_whole(self.path / RESULTS_FILE, "".join(json.dumps(row) + "\n" for row in rows).encode())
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
