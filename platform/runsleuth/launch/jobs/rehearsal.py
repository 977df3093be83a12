"""Finds the files that an env reads as it starts, by making it in another process and watching Python's audit events.

A native library's own reads raise no event, and what the env first reads later in a run is not seen either.
"""

import glob
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import takewhile
from pathlib import Path
from typing import Any, TextIO

from runsleuth.cluster import shipped
from runsleuth.environments.parts import find_part
from runsleuth.environments.resolver import Env
from runsleuth.errors import one_line
from runsleuth.experiment.env_evaluator import make_evaluation_env
from runsleuth.experiment.named_parts import named_parts
from runsleuth.experiment.schema import Experiment

MOST_SECONDS = 60
IMPORT_SYSTEM = ("importlib", "_frozen_importlib", "zipimport", "pkgutil")
WRITING_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_EXCL  # A file that is opened with one of these is not an input.


class Note(StrEnum):
    """The kinds of line that the watched process writes."""

    READ = auto()
    WRITE = auto()
    LIST = auto()
    GLOB = auto()
    MODULE = auto()
    FAILURE = auto()


@dataclass(frozen=True)
class Reads:
    """The files that the envs imported and read as they started."""

    modules: set[Path]
    data: set[Path]
    problem: str | None  # why an env did not get through its start, so that it may read more


def _accesses(event: str, arguments: tuple[Any, ...]) -> list[tuple[Note, str]]:
    """Translate an audit event into kinds of access, each with a path or a glob pattern."""
    if event == "glob.glob/2":
        pattern, _, root, _ = arguments
        start = os.path.abspath(os.fsdecode(root or "."))
        return [(Note.GLOB, os.path.join(glob.escape(start), os.fsdecode(pattern)))]
    if event in ("pathlib.Path.glob", "pathlib.Path.rglob"):
        root, pattern = arguments
        depth = "**" if event.endswith("rglob") else ""
        return [(Note.GLOB, os.path.join(glob.escape(os.path.abspath(root)), depth, pattern))]
    if event in ("os.listdir", "os.scandir"):
        kind = Note.LIST
    elif event == "open" and arguments[2] & WRITING_FLAGS:
        kind = Note.WRITE
    elif event in ("open", "sqlite3.connect", "ctypes.dlopen"):
        kind = Note.READ
    else:
        return []
    path = arguments[0] or "."
    if isinstance(path, int):  # a file descriptor, whose file was noted when it was opened
        return []
    return [(kind, os.path.abspath(os.fsdecode(path)))]


def _write(log: TextIO, kind: Note, text: str) -> None:
    log.write(json.dumps([kind, text]) + "\n")


def _watch(log: TextIO) -> None:
    """Log every later access to a file by this process."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        for kind, path in _accesses(event, arguments):
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not caller.startswith(IMPORT_SYSTEM):  # modules are taken from sys.modules instead
                _write(log, kind, path)

    sys.addaudithook(note)


def _start(env: Env, phases: Sequence[Mapping[str, Any]]) -> None:
    """Reset the env, step it once, reset it in each phase, and close it."""
    with env:
        env.reset(seed=0)
        with suppress(Exception):  # the action may be illegal
            env.step(env.action_space.sample())
        phase_settings: dict[str, Any] = {}
        for phase in phases:
            phase_settings |= phase
            env.get_wrapper_attr("set_phase")(**phase_settings)
            env.reset()


def _rehearse(experiments: Sequence[Experiment], log: TextIO) -> None:
    """Import each experiment's parts and start its envs. What fails here may still work on the cluster."""
    shipped.enter()
    noted = set(sys.modules)
    _watch(log)
    for experiment in experiments:
        phases = [phase.env for phase in experiment.curriculum.phases] if experiment.curriculum else []
        try:
            for part_id, kind in named_parts(experiment).items():
                find_part(kind, part_id)
            if experiment.env:
                _start(experiment.env.make(), phases)
                _start(make_evaluation_env(experiment), phases=[])
        except Exception as error:
            _write(log, Note.FAILURE, one_line(error.__cause__ or error))
        for name in sys.modules.keys() - noted:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(file, str):
                _write(log, Note.MODULE, os.path.abspath(file))
        noted = set(sys.modules)


def _visible_files(paths: Iterable[Path]) -> set[Path]:
    return {path for path in paths if not path.name.startswith(".") and os.path.isfile(path)}


def _searches(pattern: Path, folder: Path) -> bool:
    """Tell whether a glob lists the folder on its way."""
    start = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts))
    return folder == start or (pattern.parent != start and folder.is_relative_to(start))


def _data_files(accesses: Mapping[str, set[str]], code_folders: set[Path]) -> set[Path]:
    """Return the files that were opened, and the others that a glob or a listing offered, which may be opened later."""
    opened = {Path(path) for path in accesses[Note.READ] if os.path.isfile(path)}
    patterns = [Path(pattern) for pattern in accesses[Note.GLOB] if Path(pattern).name not in ("*", "**")]
    matches = (match for pattern in patterns for match in glob.glob(str(pattern), recursive=True))
    globbed = _visible_files(Path(os.path.abspath(match)) for match in matches)

    # A listing has no pattern, so the kinds of file that the env opened from it stand in for one.
    folders = {Path(folder) for folder in accesses[Note.LIST] if os.path.isdir(folder) and os.access(folder, os.R_OK)}
    folders = {folder for folder in folders if not any(_searches(pattern, folder) for pattern in patterns)}
    offered = _visible_files(path for folder in folders for path in folder.iterdir())
    suffixes = {path.suffix for path in offered & opened}
    if suffixes:
        listed = {path for path in offered if path.suffix in suffixes}
    else:
        listed = {path for path in offered if path.parent not in code_folders}
    written = {Path(path) for path in accesses[Note.WRITE]}
    return (opened | globbed | listed) - written


def rehearse(experiments: Sequence[Experiment], python_path: Sequence[str]) -> Reads:
    """Return what the experiments' envs read as they are made, reset, stepped once and taken through their phases."""
    distinct = {}  # A sweep's trials often share their envs.
    for experiment in experiments:
        envs = repr((experiment.env, experiment.evaluation.env, experiment.curriculum, named_parts(experiment)))
        distinct[envs] = experiment
    users_variables = experiments[0].runtime_env.get("env_vars") or {}
    variables = {name: str(value) for name, value in users_variables.items()}
    variables["PYTHONPATH"] = os.pathsep.join(python_path)
    accesses: dict[str, set[str]] = defaultdict(set)
    with tempfile.NamedTemporaryFile("r", prefix="runsleuth-") as log:
        try:
            subprocess.run(
                [sys.executable, "-P", "-m", __name__, log.name],
                input=pickle.dumps(list(distinct.values())),
                env=os.environ | variables,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=MOST_SECONDS,
                check=True,
            )
        except subprocess.TimeoutExpired:
            accesses[Note.FAILURE].add(f"it was stopped after {MOST_SECONDS} s")
        except subprocess.CalledProcessError as error:
            accesses[Note.FAILURE].add(f"its process ended with status {error.returncode}")
        *whole_lines, _cut_off = log.read().split("\n")
        for line in whole_lines:
            kind, path = json.loads(line)
            accesses[kind].add(path)
    modules = {Path(path) for path in accesses[Note.MODULE] if os.path.isfile(path)}
    code_folders = {module.parent for module in modules}
    problem = min(accesses[Note.FAILURE], default=None)
    return Reads(modules=modules, data=_data_files(accesses, code_folders), problem=problem)


if __name__ == "__main__":
    # The log stays open, since the audit hook cannot be removed. Each line is written at once, in case of a crash.
    _rehearse(pickle.load(sys.stdin.buffer), open(sys.argv[1], "a", buffering=1))  # noqa: SIM115
