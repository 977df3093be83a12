"""The runs in and below some folders, each with the name and the setting that tell it from the others."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from runsleuth.analysis.aliases import Aliases
from runsleuth.analysis.stored_runs import StoredRun, stored_runs
from runsleuth.errors import InputError
from runsleuth.files import warn_of_damage
from runsleuth.runs import folder as names
from runsleuth.runs.folder import RunFolder, flattened
from runsleuth.runs.location import Location, mirrored

# Runs that differ only in these are seeds of one setting.
INCIDENTAL = ("seed", "name", "workers.", "checkpoint.", "runtime_env", "sweep", "stop.", "evaluation.every_iterations")


@dataclass(frozen=True)
class Trial:
    name: str
    setting: str
    values: dict[str, Any]  # that the setting stands for
    env: str  # its id, or the path of its logs. Scores compare only within one.
    status: str
    folder: RunFolder
    record: dict[str, Any]
    config: dict[str, Any]  # by dotted key
    rows: pa.Table

    @property
    def cloned_from(self) -> str | None:
        return self.record["clones"][-1]["of"] if self.record.get("clones") else None


def by_env(trials: Sequence[Trial]) -> dict[str, list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.env].append(trial)
    return dict(groups)


def describe_values(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items())


def _overlap(first: str, second: str) -> bool:
    return f"{first}.".startswith(f"{second}.") or second.startswith(f"{first}.")


def _varied_keys(configs: Sequence[dict[str, Any]]) -> list[str]:
    keys = (key for key in dict.fromkeys(key for config in configs for key in config) if not key.startswith(INCIDENTAL))
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]


def _settings(swept: Sequence[dict[str, Any]], configs: Sequence[dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """Return for each run a label, and the values in which it differs from others of its name."""
    kin = defaultdict(list)  # by name and algorithm, since another algorithm has other keys altogether
    for config in configs:
        kin[config.get("name"), config.get("algorithm")].append(config)
    varied = {family: _varied_keys(group) for family, group in kin.items()}
    algorithms = Counter(name for name, _ in kin)
    labels = []
    for sweep_values, config in zip(swept, configs, strict=True):
        name = config.get("name")
        keys = varied[name, config.get("algorithm")]
        if algorithms[name] > 1:
            keys = ["algorithm", *keys]
        unswept = [key for key in keys if key in config and not any(_overlap(key, other) for other in sweep_values)]
        values = sweep_values | {key: config[key] for key in unswept}
        label = describe_values(values)
        if not label:
            label = str(name)
        elif len(algorithms) > 1:
            label = f"{name}: {label}"
        labels.append((label, values))
    return labels


def _trials(runs: Mapping[str, StoredRun]) -> list[Trial]:
    """`runs` are by location. A trial's name is its folder's, or its whole location where two share a name."""
    configs = [flattened(run.record["experiment"], ".") for run in runs.values()]
    aliases = Aliases(list(runs.values()), configs)
    comparable = [aliases.named(config) for config in configs]
    settings = _settings([aliases.named(run.record.get("values", {})) for run in runs.values()], comparable)
    counts = Counter(run.folder.path.name for run in runs.values())
    trials = []
    for index, (place, run) in enumerate(runs.items()):
        setting, values = settings[index]
        trial = Trial(
            name=run.folder.path.name if counts[run.folder.path.name] == 1 else place,
            setting=setting,
            values=values,
            env=comparable[index].get("env.id") or comparable[index].get("logs") or "",
            status=run.status,
            folder=run.folder,
            record=run.record,
            config=configs[index],
            rows=run.rows,
        )
        trials.append(trial)
    return trials


@contextmanager
def opened(
    paths: Sequence[str | os.PathLike[str]], *, episodes: bool = False, warn: Callable[[str], None] = warn_of_damage
) -> Iterator[list[Trial]]:
    """Give the sound runs in and below the paths, and warn of each damaged one below them."""
    wanted = {names.RECORD_FILE, names.RESULTS_FILE, names.SWEEP_FILE}
    if episodes:
        wanted.add(names.EPISODES_FILE)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError("give each folder as an argument of its own, as in load(*folders)")
    with ExitStack() as stack:
        runs: dict[str, StoredRun] = {}
        warnings = []
        for location in map(Location.of, paths):
            mirror = stack.enter_context(mirrored(location, lambda name: name.rpartition("/")[2] in wanted))
            if not mirror.path.is_dir():
                raise InputError(f"{location} is not a folder")
            sound, damage = stored_runs(mirror.path, episodes)
            runs |= {mirror.named(str(run.folder.path)): run for run in sound}
            for found in damage:
                outcome = f"Skipping {found.folder.name}" if found.skipped else "Reading its trials without it"
                warnings.append(mirror.named(f"{str(found.error).rstrip('.')}. {outcome}."))
        for warning in dict.fromkeys(warnings):
            warn(warning)
        yield _trials(runs)
