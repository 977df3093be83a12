"""From an experiment file and `--set` overrides to a checked `Experiment`."""

import copy
import inspect
import os
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from runsleuth.agents.envs import env_class, path_settings
from runsleuth.errors import InputError, suggest
from runsleuth.experiment.document import Document, Location, read_document
from runsleuth.experiment.fields import Section
from runsleuth.experiment.schema import KINDS, Dimension, Experiment, Origin, SlateExperiment, checked, kind_of
from runsleuth.files import user_path
from runsleuth.runs.folder import flattened
from runsleuth.shipped import localized

QUICKSTART = Path(__file__).with_name("quickstart.yaml")
SPACE = ("sweep", "space")
GYMNASIUMS_SETTINGS = ("max_episode_steps",)  # which `gymnasium.make` takes for any env


class Draft:
    """An experiment before it is checked, which knows where each of its values came from."""

    def __init__(self, document: Document, folder: Path) -> None:
        if not isinstance(document.data, dict):
            raise document.error(None, "an experiment is a mapping with at least the keys env and stop")
        self._document, self._folder = document, folder
        self._data = copy.deepcopy(document.data)
        self._overrides: dict[Location, str] = {}

    def _place(self, key: str, source: str) -> tuple[Any, Location]:
        """The mapping or list in which a dotted key lies, made if need be, and the key's location."""
        location: Location = ()
        parent = self._data
        for word in key.split("."):
            if location:
                if parent[location[-1]] is None:
                    parent[location[-1]] = {}
                parent = parent[location[-1]]
            if location == SPACE:  # whose own keys are dotted
                rest = key.split(".", len(SPACE))[-1]
                inner, _, kind = rest.rpartition(".")
                if kind in Dimension.model_fields:
                    parent[inner] = {}
                return (
                    (parent[inner], (*SPACE, inner, kind))
                    if kind in Dimension.model_fields
                    else (parent, (*SPACE, rest))
                )
            if isinstance(parent, list) and word.isdecimal() and int(word) < len(parent):
                location += (int(word),)
            elif isinstance(parent, dict):
                location += (word,)
                if word not in parent:
                    parent[word], self._overrides[location] = None, source
            else:
                raise InputError(f'{source}: "{_dotted(location)}" has no part "{word}"')
        return parent, location

    def override(self, assignment: str) -> None:
        key, equals, text = assignment.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in training.lr=1e-3")
        value = Document(f"--set {key if key.startswith('runtime_env') else assignment}", numbered=False)
        parent, location = self._place(key.strip(), value.source)
        value.parse(text, root=location)
        parent[location[-1]], self._overrides[location] = value.data, value.source

    def lay(self, key: str, value: Any) -> None:
        """Give a dotted key a swept value. A mapping is laid over the block that is there."""
        parent, location = self._place(key, self._document.source)
        parent[location[-1]] = _laid_over(parent[location[-1]], copy.deepcopy(value))

    def fit_to_algorithm(self, swept: set[str]) -> None:
        """Drop the file's keys of `training` that the present algorithm does not have."""
        known = {name for where, name in _known_keys(kind_of(self._data)) if where == ("training",)}
        _keep_only(self._data.get("training"), known | _names_under("training", swept))

    def fit_to_env(self, swept: set[str]) -> None:
        """Drop the file's keys of `env.config` that the present env does not take."""
        env = self._data["env"]
        if isinstance(env, dict) and isinstance(env.get("id"), str) and isinstance(env.get("config"), dict):
            taken = accepted_settings(self._anchored_id(("env", "id"), env["id"]), env["config"])
            _keep_only(env["config"], taken.keys() | _names_under("env.config", swept))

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
            return checked(self._data)
        except ValidationError as error:
            # A misspelt key also leaves the right one missing, and is the better thing to report.
            first = min(
                error.errors(), key=lambda own: (own["loc"] != ("algorithm",), own["type"] != "extra_forbidden")
            )
            raise self._error(first["loc"], _explain(first, kind_of(self._data))) from error

    def _anchored_id(self, location: Location, env_id: str) -> str:
        source, _, name = env_id.rpartition(":")
        file = self._anchored(location, source if source.endswith(".py") else f"{source}.py")
        env_id = f"{file}:{name}" if source.endswith(".py") or (source and file.is_file()) else env_id
        try:
            env_class(env_id)
        except InputError as error:
            raise self._error(location, str(error)) from error
        return env_id

    def _option_places(self, key: str) -> Iterator[tuple[Any, Location, Any]]:
        """Find a dotted key among the sweep's options, swept alone or inside a block.

        Each place is the list or mapping that holds the value, the value's location, and the whole option.
        """
        space = (self._data.get("sweep") or {}).get("space") or {}
        for swept_key, dimension in space.items():
            if not f"{key}.".startswith(f"{swept_key}."):
                continue
            inner = key.split(".")[len(swept_key.split(".")) :]
            for kind, options in dimension.items():
                for index, option in enumerate(options or ()):
                    parent = _parent_of(options, (index, *inner))
                    if parent is not None:
                        yield parent, (*SPACE, swept_key, kind, index, *inner), option

    def _anchor(self, parent: Any, location: Location, anchored: Callable[[Location, str], object]) -> None:
        if parent is not None and isinstance(parent[location[-1]], str):
            parent[location[-1]] = str(anchored(location, parent[location[-1]]))

    def _anchor_all(self, key: str, anchored: Callable[[Location, str], object]) -> None:
        """Rewrite a dotted key's text wherever it is given: in its place, and among the sweep's options."""
        location = tuple(key.split("."))
        self._anchor(_parent_of(self._data, location), location, anchored)
        for parent, option_location, _ in self._option_places(key):
            self._anchor(parent, option_location, anchored)

    def _anchor_path_settings(self) -> None:
        """Anchor the settings that an env calls paths. An option that names its own env goes by that env."""
        file_id = self._data["env"]["id"]
        for setting in path_settings(file_id):
            for place in (("env", "config", setting), ("evaluation", "env", setting)):
                self._anchor(_parent_of(self._data, place), place, self._anchored)
        swept_ids = [parent[location[-1]] for parent, location, _ in self._option_places("env.id")]
        env_ids = {env_id for env_id in (file_id, *swept_ids) if isinstance(env_id, str)}
        for env_id in env_ids:
            for setting in path_settings(env_id):
                for parent, location, option in self._option_places(f"env.config.{setting}"):
                    is_env_block = location[len(SPACE)] == "env"
                    if not is_env_block or option.get("id", env_id) == env_id:
                        self._anchor(parent, location, self._anchored)

    def _anchor_runtime_env(self) -> None:
        own = self._data.get("runtime_env") or {}

        def anchored(key: str, path: Any) -> Any:
            local = isinstance(path, str) and "://" not in path
            return str(self._anchored(("runtime_env", key), path)) if local else path

        for key in own.keys() & {"working_dir", "pip", "uv"}:
            own[key] = anchored(key, own[key])
        if isinstance(own.get("py_modules"), list):
            own["py_modules"] = [anchored("py_modules", path) for path in own["py_modules"]]

    def finish(self, home: Path | None = None) -> Experiment:
        """Check the experiment, and make its paths absolute. `home` is the folder of its file, if it has one."""
        experiment = self._validated()
        self._anchor_runtime_env()
        if isinstance(experiment, SlateExperiment):
            self._anchor_all("logs", self._anchored)
        else:
            self._anchor_all("env.id", self._anchored_id)
            self._anchor_path_settings()
        defaults = type(experiment.training).model_fields.keys() - (self._data.get("training") or {}).keys()
        return self._validated().with_origin(Origin(home, frozenset(defaults)))


def _parent_of(data: Any, location: Location) -> Any:
    """Return the mapping or list that holds the value at a location, or None if there is no such value."""
    parent = None
    for part in location:
        if isinstance(part, str) and not (isinstance(data, dict) and part in data):
            return None
        parent = data
        data = data[part]
    return parent


def _laid_over(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _laid_over(below.get(key), value) for key, value in above.items()}


def _names_under(block: str, keys: set[str]) -> set[str]:
    return {key.removeprefix(f"{block}.").partition(".")[0] for key in keys if key.startswith(f"{block}.")}


def _keep_only(block: Any, names: set[str]) -> None:
    if isinstance(block, dict):
        for name in block.keys() - names:
            del block[name]


def accepted_settings(env_id: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the settings that the env's constructor takes."""
    parameters = inspect.signature(env_class(env_id)).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(settings)
    return {name: value for name, value in settings.items() if name in parameters or name in GYMNASIUMS_SETTINGS}


def _dotted(location: Location) -> str:
    return ".".join(map(str, location))


def _sections(annotation: Any) -> list[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in typing.get_args(annotation) for section in _sections(argument)]


def _known_keys(section: type[Section], location: Location = ()) -> list[tuple[Location, str]]:
    keys = [(location, name) for name in section.model_fields]
    for name, field in section.model_fields.items():
        keys += [key for inner in _sections(field.annotation) for key in _known_keys(inner, (*location, name))]
    return keys


def _explain(details: ErrorDetails, experiment: type[Experiment]) -> str:
    location, kind, given = details["loc"], details["type"], details["input"]
    name = _dotted(location)
    if kind == "extra_forbidden":
        parent, key = tuple(part for part in location[:-1] if isinstance(part, str)), str(location[-1])
        parent = parent[: len(SPACE)] if parent[: len(SPACE)] == SPACE else parent
        hint = suggest(key, [known for where, known in _known_keys(experiment) if where == parent])
        elsewhere = [_dotted(where) for where, known in _known_keys(experiment) if known == key and where]
        others = [name for name, kind in KINDS.items() if (parent, key) in _known_keys(kind)]
        if parent == SPACE and not hint.startswith("Did"):
            hint = f'Write a dotted key, as in "{location[len(SPACE)]}.{key}: {{grid: [1, 2]}}".'
        elif others:
            hint = f"It is only for algorithm {' or '.join(others)}."
        elif elsewhere and not hint.startswith("Did"):
            hint = f'It belongs under "{elsewhere[0]}".'
        return f'unknown key "{name}". {hint}'
    if kind == "missing":
        return f'the key "{name}" is required'
    if kind == "value_error":
        return f'"{name}" {details["ctx"]["error"]}'
    wanted = (
        details["msg"].removeprefix("Input should ").replace("a valid integer", "a whole number").replace("valid ", "")
    )
    if (
        location[: len(SPACE)] == SPACE and len(location) > len(SPACE) and kind != "too_short"
    ) or "uniform" in location:
        name, wanted = _dotted(location[: len(SPACE) + 1]), "be like {grid: [1, 2, 3]} or {uniform: [0, 1]}"
    elif kind in ("model_type", "dict_type"):
        wanted = "be a mapping of keys to values"
    elif wanted == details["msg"]:
        wanted = "not be empty"
    return f'"{name}" must {wanted}, not {"empty" if given is None else f"{given!r:.60}"}'


def load_experiment(file: str | os.PathLike[str] | None, overrides: Sequence[str] = ()) -> Experiment:
    """No file is the quickstart."""
    path = QUICKSTART if file is None else user_path(file)
    document = read_document(localized(path), source=QUICKSTART.name if file is None else os.fspath(file))
    if isinstance(document.data, dict):
        document.data.setdefault("name", path.stem)
    return revise(document, path.parent, overrides, home=None if file is None else path.parent)


def revise(document: Document, folder: Path, overrides: Sequence[str], home: Path | None = None) -> Experiment:
    """Apply `--set` to a document whose paths are relative to `folder`. `home` is where its file lies, if anywhere."""
    draft = Draft(document, folder)
    for assignment in overrides:
        draft.override(assignment)
    return draft.finish(home)


def varied(experiment: Experiment, values: Mapping[str, Any]) -> Experiment:
    """Return the experiment without its sweep, with swept values laid over it by dotted key, and checked again."""
    home = experiment.origin.folder
    draft = Draft(Document("sweep.space", experiment.as_written() | {"sweep": None}), home or Path.cwd())
    for key in sorted(values, key=lambda key: key.count(".")):  # a block goes under the keys inside it
        draft.lay(key, values[key])
    swept = flattened(values, ".")
    if swept.get("algorithm", experiment.algorithm) != experiment.algorithm:
        draft.fit_to_algorithm(set(swept))
    if experiment.env and swept.get("env.id", experiment.env.id) != experiment.env.id:
        draft.fit_to_env(set(swept))
    return draft.finish(home)


def data_paths(experiment: Experiment) -> set[str]:
    """The files and folders that the experiment reads, other than code."""
    if isinstance(experiment, SlateExperiment):
        return {experiment.logs}
    settings = (experiment.env.config, experiment.evaluation.env)
    return {
        own[name] for own in settings for name in path_settings(experiment.env.id) if isinstance(own.get(name), str)
    }
