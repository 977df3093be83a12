"""Finds the runs in and below some folders, and reads their records."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runsleuth.errors import InputError
from runsleuth.runs import folder as names
from runsleuth.runs.folder import RunFolder, flattened
from runsleuth.runs.location import Location, mirrored
from runsleuth.runs.sweeps import read_sweep

# Runs that differ only in these are seeds of one setting.
INCIDENTAL = ("seed", "name", "workers.", "checkpoint.", "runtime_env", "sweep", "stop.", "evaluation.every_iterations")


@dataclass(frozen=True)
class Trial:
    name: str
    setting: str
    values: dict[str, Any]  # that the setting stands for
    folder: RunFolder
    record: dict[str, Any]
    config: dict[str, Any]  # by dotted key

    @property
    def subject(self) -> str:
        """Its env or its logs. Scores compare only within one."""
        return str(self.config.get("env.id") or self.config.get("logs") or "").rpartition("/")[2]

    @property
    def cloned_from(self) -> str | None:
        return self.record["clones"][-1]["of"] if self.record.get("clones") else None


def _runs_under(path: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(path):
        if names.SWEEP_FILE in files:
            read_sweep(Path(parent))  # refuses a newer format
        if names.RECORD_FILE in files:
            yield Path(parent)
        folders[:] = [] if names.RECORD_FILE in files else sorted(name for name in folders if not name.startswith("."))


def describe_values(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items())


def _overlap(first: str, second: str) -> bool:
    return f"{first}.".startswith(f"{second}.") or second.startswith(f"{first}.")


def _varied_keys(configs: Sequence[dict[str, Any]]) -> list[str]:
    keys = (key for key in dict.fromkeys(key for config in configs for key in config) if not key.startswith(INCIDENTAL))
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]


def _settings(records: Sequence[dict[str, Any]], configs: Sequence[dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """For each run, a label and the values in which it differs from others of its name."""
    kin = defaultdict(list)  # by name and algorithm, since another algorithm has other keys altogether
    for config in configs:
        kin[config.get("name"), config.get("algorithm")].append(config)
    varied = {family: _varied_keys(group) for family, group in kin.items()}
    algorithms, labels = Counter(name for name, _ in kin), []
    for record, config in zip(records, configs, strict=True):
        name, swept = config.get("name"), record.get("values", {})
        keys = [*["algorithm"] * (algorithms[name] > 1), *varied[name, config.get("algorithm")]]
        values = swept | {
            key: config[key] for key in keys if key in config and not any(_overlap(key, own) for own in swept)
        }
        text = describe_values(values)
        labels.append((text if text and len(algorithms) == 1 else f"{name}: {text}" if text else str(name), values))
    return labels


@contextmanager
def opened(paths: Sequence[str | os.PathLike[str]], *, episodes: bool = False) -> Iterator[list[Trial]]:
    """A trial's name is its folder's, or its whole location where two share a name."""
    wanted = (names.RECORD_FILE, names.RESULTS_FILE, names.SWEEP_FILE, *[names.EPISODES_FILE] * episodes)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError("give each folder as an argument of its own, as in load(*folders)")
    with ExitStack() as stack:
        runs: dict[str, Path] = {}
        for location in map(Location.of, paths):
            root = stack.enter_context(mirrored(location, lambda name: name.rpartition("/")[2] in wanted)).path
            if not root.is_dir():
                raise InputError(f"{location} is not a folder")
            if not (found := list(_runs_under(root))):
                raise InputError(f"{location} holds no run: there is no {names.RECORD_FILE} in or below it")
            runs |= {location.text + str(run).removeprefix(str(root)): run for run in found}
        folders = [RunFolder(run) for run in runs.values()]
        records = [folder.record() for folder in folders]
        configs = [flattened(record["experiment"], ".") for record in records]
        counts = Counter(run.name for run in runs.values())
        trial_names = [run.name if counts[run.name] == 1 else place for place, run in runs.items()]
        parts = zip(trial_names, _settings(records, configs), folders, records, configs, strict=True)
        yield [Trial(name, *setting, folder, record, config) for name, setting, folder, record, config in parts]
