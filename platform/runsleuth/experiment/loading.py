"""From an experiment file and `--set` overrides to a checked `Experiment`."""

import copy
import os
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from runsleuth.agents.envs import env_class
from runsleuth.errors import InputError, suggest
from runsleuth.experiment.document import Document, Location, read_document
from runsleuth.experiment.schema import Experiment, Section
from runsleuth.files import user_path

QUICKSTART = Path(__file__).with_name("quickstart.yaml")


class Draft:
    """An experiment before it is checked, which knows where each of its values came from."""

    def __init__(self, document: Document, folder: Path) -> None:
        if not isinstance(document.data, dict):
            raise document.error(None, "an experiment is a mapping with at least the keys env and stop")
        self._document, self._folder = document, folder
        self._data = copy.deepcopy(document.data)
        self._overrides: dict[Location, str] = {}

    def override(self, assignment: str) -> None:
        key, equals, text = assignment.partition("=")
        words = key.strip().split(".")
        if not equals or not all(words):
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in training.lr=1e-3")
        value = Document(f"--set {assignment}", numbered=False)
        location: Location = ()
        parent = self._data
        for word in words:
            if location:
                if parent[location[-1]] is None:
                    parent[location[-1]] = {}
                parent = parent[location[-1]]
            if isinstance(parent, list) and word.isdecimal() and int(word) < len(parent):
                location += (int(word),)
            elif isinstance(parent, dict):
                location += (word,)
                if word not in parent:
                    parent[word], self._overrides[location] = None, value.source
            else:
                raise value.error(None, f'"{_dotted(location)}" has no part "{word}"')
        value.parse(text, root=location)
        parent[location[-1]], self._overrides[location] = value.data, value.source

    def _override_of(self, location: Location) -> str | None:
        prefixes = (location[:length] for length in range(len(location), 0, -1))
        return next((self._overrides[prefix] for prefix in prefixes if prefix in self._overrides), None)

    def _error(self, location: Location, problem: str) -> InputError:
        if source := self._override_of(location):
            return InputError(f"{source}: {problem}")
        while location and location not in self._document.lines:
            location = location[:-1]
        return self._document.error(self._document.lines[location] if location else None, problem)

    def _anchored(self, location: Location, path: str) -> Path:
        """Paths in a file are relative to the file, and those on the command line to the current folder."""
        return user_path((Path() if self._override_of(location) else self._folder) / os.path.expanduser(path))

    def _validated(self) -> Experiment:
        try:
            return Experiment.model_validate(self._data)
        except ValidationError as error:
            # A misspelt key also leaves the right one missing, and is the better thing to report.
            first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
            raise self._error(first["loc"], _explain(first)) from error

    def finish(self) -> Experiment:
        experiment = self._validated()
        source, _, name = experiment.env.id.rpartition(":")
        file = self._anchored(("env", "id"), source if source.endswith(".py") else f"{source}.py")
        if source.endswith(".py") or (source and file.is_file()):
            self._data["env"]["id"] = f"{file}:{name}"
        try:
            path_settings = getattr(env_class(self._data["env"]["id"]), "path_settings", ())
        except InputError as error:
            raise self._error(("env", "id"), str(error)) from error
        for section, key in (("env", "config"), ("evaluation", "env")):
            settings = (self._data.get(section) or {}).get(key) or {}
            for setting in path_settings:
                if isinstance(settings.get(setting), str):
                    settings[setting] = str(self._anchored((section, key, setting), settings[setting]))
        return self._validated()


def _dotted(location: Location) -> str:
    return ".".join(map(str, location))


def _sections(annotation: Any) -> list[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in typing.get_args(annotation) for section in _sections(argument)]


def _known_keys(section: type[Section] = Experiment, location: Location = ()) -> list[tuple[Location, str]]:
    keys = [(location, name) for name in section.model_fields]
    for name, field in section.model_fields.items():
        keys += [key for inner in _sections(field.annotation) for key in _known_keys(inner, (*location, name))]
    return keys


def _explain(details: ErrorDetails) -> str:
    location, kind, given = details["loc"], details["type"], details["input"]
    name = _dotted(location)
    if kind == "extra_forbidden":
        parent, key = tuple(part for part in location[:-1] if isinstance(part, str)), str(location[-1])
        hint = suggest(key, [known for where, known in _known_keys() if where == parent])
        elsewhere = [_dotted(where) for where, known in _known_keys() if known == key and where]
        if elsewhere and not hint.startswith("Did"):
            hint = f'It belongs under "{elsewhere[0]}".'
        return f'unknown key "{name}". {hint}'
    if kind == "missing":
        return f'the key "{name}" is required'
    if kind == "value_error":
        return f'"{name}" {details["ctx"]["error"]}'
    wanted = (
        details["msg"].removeprefix("Input should ").replace("a valid integer", "a whole number").replace("valid ", "")
    )
    if kind in ("model_type", "dict_type"):
        wanted = "be a mapping of keys to values"
    elif wanted == details["msg"]:
        wanted = "not be empty"
    return f'"{name}" must {wanted}, not {"empty" if given is None else f"{given!r:.60}"}'


def load_experiment(file: str | os.PathLike[str] | None, overrides: Sequence[str] = ()) -> Experiment:
    """No file is the quickstart."""
    path = QUICKSTART if file is None else user_path(file)
    document = read_document(path, source=QUICKSTART.name if file is None else os.fspath(file))
    if isinstance(document.data, dict):
        document.data.setdefault("name", path.stem)
    return revise(document, path.parent, overrides)


def revise(document: Document, folder: Path, overrides: Sequence[str]) -> Experiment:
    draft = Draft(document, folder)
    for assignment in overrides:
        draft.override(assignment)
    return draft.finish()
