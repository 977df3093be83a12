"""Turns an experiment file and its `--set` overrides into a checked `Experiment`."""

import copy
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from runsleuth.agents.exported import POLICY_FILE
from runsleuth.algorithms.bc.keys import MINARI_ID
from runsleuth.algorithms.registry import checked, keys_for
from runsleuth.cluster.shipped import path_on_node
from runsleuth.envs.parts import find_part
from runsleuth.envs.resolver import accepted_settings, env_class, path_settings
from runsleuth.errors import InputError
from runsleuth.experiment.explanations import SPACE, dotted, explain, known_keys
from runsleuth.experiment.yaml_reader import Document, KeyPath, read_document
from runsleuth.files import user_path
from runsleuth.models.architecture import NATURE_CNN
from runsleuth.redaction import secrets_in
from runsleuth.runs.folder import RECORD_FILE, flattened
from runsleuth.runs.relocation import with_moves_followed
from runsleuth.runs.storage import Location
from runsleuth.schema.experiment import ALGORITHM_SECTIONS, Experiment, Origin
from runsleuth.schema.sweep import Dimension

QUICKSTART = Path(__file__).with_name("quickstart.yaml")
# The keys that name parts, with what a message calls each. A key may hold one part, or a list of them.
PART_KEYS = {
    "env.wrappers": "wrapper",
    "evaluation.wrappers": "wrapper",
    "model.encoder": "encoder",
    "model.module": "module",
    "callbacks": "callback",
}


class Draft:
    """An experiment before it is checked, which knows where each of its values came from."""

    def __init__(self, document: Document, folder: Path) -> None:
        if not isinstance(document.data, dict):
            raise document.error(None, "an experiment is a mapping with at least the keys env and stop")
        self._document = document
        self._folder = folder
        self._data = copy.deepcopy(document.data)
        if isinstance(self._data.get("teacher"), str):  # so that `--set teacher.weight` has a block to go into
            self._data["teacher"] = {"agent": self._data["teacher"]}
        self._overrides: dict[KeyPath, str] = {}

    def _place(self, key: str, source: str) -> tuple[Any, KeyPath]:
        """Return the mapping or list in which a dotted key lies, made if need be, and the key's location."""
        location: KeyPath = ()
        parent = self._data
        for word in key.split("."):
            if location:
                if parent[location[-1]] is None:
                    parent[location[-1]] = {}
                if isinstance(parent[location[-1]], str) and _holds_a_part(location):
                    parent[location[-1]] = {"id": parent[location[-1]]}
                parent = parent[location[-1]]
            if location == SPACE:
                return _place_in_space(parent, key.split(".", len(SPACE))[-1])
            if isinstance(parent, list) and word.isdecimal() and int(word) < len(parent):
                location += (int(word),)
            elif isinstance(parent, dict):
                location += (word,)
                if word not in parent:
                    parent[word] = None
                    self._overrides[location] = source
            else:
                raise InputError(f'{source}: "{dotted(location)}" has no part "{word}"')
        return parent, location

    def override(self, assignment: str) -> None:
        """Apply one `--set KEY=VALUE`."""
        key, equals, text = assignment.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in training.lr=1e-3")
        may_be_secret = key.startswith(("runtime_env", "trackers")) or secrets_in(text, key.strip())
        value = Document(f"--set {key if may_be_secret else assignment}", numbered=False)
        parent, location = self._place(key.strip(), value.source)
        value.parse(text, root=location)
        parent[location[-1]] = value.data
        self._overrides[location] = value.source

    def lay(self, key: str, value: Any) -> None:
        """Give a dotted key a swept value. A mapping is laid over the block that is there."""
        parent, location = self._place(key, self._document.source)
        parent[location[-1]] = _laid_over(parent[location[-1]], copy.deepcopy(value), location)

    def fit_to_algorithm(self, swept: set[str]) -> None:
        """Drop the file's keys of `model` and `training` that the present algorithm does not have."""
        for section in ALGORITHM_SECTIONS:
            known = {name for where, name in known_keys(keys_for(self._data)) if where == (section,)}
            _keep_only(self._data.get(section), known | _names_under(section, swept))

    def fit_to_env(self, swept: set[str]) -> None:
        """Drop the file's keys of `env.config` that the present env does not take."""
        env = self._data["env"]
        if isinstance(env, dict) and isinstance(env.get("id"), str) and isinstance(env.get("config"), dict):
            taken = accepted_settings(self._anchored_id(("env", "id"), env["id"]), env["config"])
            _keep_only(env["config"], taken.keys() | _names_under("env.config", swept))

    def _override_of(self, location: KeyPath) -> str | None:
        prefixes = (location[:length] for length in range(len(location), 0, -1))
        return next((self._overrides[prefix] for prefix in prefixes if prefix in self._overrides), None)

    def _error(self, location: KeyPath, problem: str) -> InputError:
        source = self._override_of(location)
        if source:
            return InputError(f"{source}: {problem}")
        # A block's keys are checked together, so the fault may lie with an override of any of them.
        inside = [text for place, text in self._overrides.items() if location and place[: len(location)] == location]
        if inside:
            problem = f"after {' and '.join(inside)}, {problem}"
        while location and location not in self._document.lines:
            location = location[:-1]
        return self._document.error(self._document.lines[location] if location else None, problem)

    def _anchored(self, location: KeyPath, path: str) -> Path:
        """Paths in a file are relative to the file, and those on the command line to the current folder."""
        return user_path((Path() if self._override_of(location) else self._folder) / os.path.expanduser(path))

    def _anchored_setting(self, location: KeyPath, path: str) -> Path | str:
        """An env's path that begins with a variable is known only when the env is made."""
        return path if path.startswith("${") else self._anchored(location, path)

    def _anchored_logs(self, location: KeyPath, name: str) -> Path:
        """Return the path of some logs. A Minari dataset's id stands for its folder among the local datasets."""
        path = self._anchored(location, name)
        if MINARI_ID.search(name) and not name.startswith((".", "~")) and not path_on_node(path).exists():
            return user_path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")) / name
        return path

    def _anchored_location(self, location: KeyPath, place: str) -> str:
        """Return a folder's absolute path, or an S3 address as it is."""
        try:
            return Location.of(place if "://" in place else self._anchored(location, place)).text
        except InputError as error:
            raise self._error(location, str(error)) from error

    def _validated(self) -> Experiment:
        try:
            return checked(self._data)
        except ValidationError as error:
            raise self._error(*explain(error, keys_for(self._data))) from error

    def _anchored_id(self, location: KeyPath, code_id: str, find: Callable[[str], object] = env_class) -> str:
        """Return the id with its file's absolute path, if it names a file. `find` must find what it names."""
        source, _, name = code_id.rpartition(":")
        file = self._anchored(location, source if source.endswith(".py") else f"{source}.py")
        code_id = f"{file}:{name}" if source.endswith(".py") or (source and os.path.isfile(file)) else code_id
        try:
            find(code_id)
        except InputError as error:
            is_lost = os.path.isabs(source) and not os.path.exists(path_on_node(file))
            if is_lost and not self._override_of(location) and location[: len(SPACE)] != SPACE:
                remedy = f"If it has moved, add --set {dotted(location)}=PATH/TO/FILE.py:{name}"
                raise self._error(location, f"{str(error).rstrip('.')}. {remedy}") from error
            raise self._error(location, str(error)) from error
        return code_id

    def _anchored_agent(self, location: KeyPath, name: str) -> str:
        """Make any path in a teacher's name absolute. A bare word is a baseline, unless a run has that name."""
        folder = self._anchored(location, name)
        if "://" not in name and ":" in name and not os.path.isdir(folder):
            return self._anchored_id(location, name, partial(find_part, "teacher"))
        is_trained = "/" in name or any(os.path.exists(folder / file) for file in (RECORD_FILE, POLICY_FILE))
        return self._anchored_location(location, name) if is_trained else name

    def _anchor_parts_at(self, parent: Any, location: KeyPath, kind: str) -> None:
        """Anchor the ids in one value: an id, a mapping with an id, or a list of either."""
        value = parent[location[-1]]
        if isinstance(value, list):
            for index in range(len(value)):
                self._anchor_parts_at(value, (*location, index), kind)
        elif isinstance(value, dict) and "id" in value:
            self._anchor_parts_at(value, (*location, "id"), kind)
        elif isinstance(value, str) and kind == "encoder" and ":" not in value:
            if value != NATURE_CNN:
                raise self._error(
                    location, f'the encoder "{value}" must be {NATURE_CNN}, or your own as ./my_file.py:Name'
                )
        elif isinstance(value, str):
            parent[location[-1]] = self._anchored_id(location, value, partial(find_part, kind))

    def _anchor_parts(self, key: str, kind: str) -> None:
        """Anchor the parts of a dotted key, in its place and among the sweep's options."""
        location = tuple(key.split("."))
        parent = _parent_of(self._data, location)
        if parent is not None:
            self._anchor_parts_at(parent, location, kind)
        inner_keys = [swept for swept in self._space() if re.fullmatch(rf"{key}(\.\d+|\.id|\.\d+\.id)", swept)]
        places = {place: parent for name in (key, *inner_keys) for parent, place, _ in self._option_places(name)}
        for place, parent in places.items():
            self._anchor_parts_at(parent, place, kind)

    def _space(self) -> dict[str, Any]:
        return (self._data.get("sweep") or {}).get("space") or {}

    def _option_places(self, key: str) -> Iterator[tuple[Any, KeyPath, Any]]:
        """Find a dotted key among the sweep's options, swept alone or inside a block.

        Each place is the list or mapping that holds the value, the value's location, and the whole option.
        """
        words = key.split(".")
        for length in range(1, len(words) + 1):
            swept_key, inner = ".".join(words[:length]), words[length:]
            for kind, options in self._space().get(swept_key, {}).items():
                for index, option in enumerate(options or ()):
                    parent = _parent_of(options, (index, *inner))
                    if parent is not None:
                        yield parent, (*SPACE, swept_key, kind, index, *inner), option

    def _anchor(self, parent: Any, location: KeyPath, anchored: Callable[[KeyPath, str], object]) -> None:
        if parent is not None and isinstance(parent[location[-1]], str):
            parent[location[-1]] = str(anchored(location, parent[location[-1]]))

    def _anchor_all(self, key: str, anchored: Callable[[KeyPath, str], object]) -> None:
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
                self._anchor(_parent_of(self._data, place), place, self._anchored_setting)
        swept_ids = [parent[location[-1]] for parent, location, _ in self._option_places("env.id")]
        env_ids = {env_id for env_id in (file_id, *swept_ids) if isinstance(env_id, str)}
        for env_id in env_ids:
            for setting in path_settings(env_id):
                for parent, location, option in self._option_places(f"env.config.{setting}"):
                    is_env_block = location[len(SPACE)] == "env"
                    if not is_env_block or option.get("id", env_id) == env_id:
                        self._anchor(parent, location, self._anchored_setting)

    def _anchor_runtime_env(self) -> None:
        runtime_env = self._data.get("runtime_env") or {}

        def anchored(key: str, path: Any) -> Any:
            local = isinstance(path, str) and "://" not in path
            return str(self._anchored(("runtime_env", key), path)) if local else path

        for key in runtime_env.keys() & {"working_dir", "pip", "uv"}:
            runtime_env[key] = anchored(key, runtime_env[key])
        if isinstance(runtime_env.get("py_modules"), list):
            runtime_env["py_modules"] = [anchored("py_modules", path) for path in runtime_env["py_modules"]]

    def _settings_for_code(self) -> Iterator[tuple[KeyPath, Callable[[], Any]]]:
        """Yield the place of each block of keyword arguments, with a way to find the class that takes them."""
        if self._data.get("env"):
            for block in (("env", "config"), ("evaluation", "env")):
                yield block, partial(env_class, self._data["env"]["id"])
        for key, kind in PART_KEYS.items():
            location = tuple(key.split("."))
            value = _value_at(self._data, location)
            places: list[KeyPath] = [location]
            if isinstance(value, list):
                places = [(*location, index) for index in range(len(value))]
            for place in places:
                yield (*place, "config"), partial(find_part, kind, _value_at(self._data, (*place, "id")))

    def _refuse_text_for_switches(self) -> None:
        """Refuse `NO` for an argument whose default is true or false. It is text, so Python would take it for true."""
        for location, find_class in self._settings_for_code():
            for name, value in (_value_at(self._data, location) or {}).items():
                if value == "NO" and isinstance(_default_of(find_class, name), bool):
                    raise self._error((*location, name), f'"{name}" is a switch, and NO is read as text. Write false.')

    def finish(self, home: Path | None = None) -> Experiment:
        """Check the experiment, and make its paths absolute. `home` is the folder of its file, if it has one."""
        experiment = self._validated()
        self._anchor_runtime_env()
        for key in experiment.PATH_KEYS:
            self._anchor_all(key, self._anchored_logs)
        self._anchor_all("init_from", self._anchored_location)
        for key in ("teacher", "teacher.agent"):
            self._anchor_all(key, self._anchored_agent)
        if experiment.env:
            self._anchor_all("env.id", self._anchored_id)
            self._anchor_path_settings()
        for key, kind in PART_KEYS.items():
            self._anchor_parts(key, kind)
        defaults = {
            name: type(getattr(experiment, name)).model_fields.keys() - (self._data.get(name) or {}).keys()
            for name in ALGORITHM_SECTIONS
        }
        experiment = self._validated()
        self._refuse_text_for_switches()
        return experiment.with_origin(Origin(home, defaults))


def _holds_a_part(location: KeyPath) -> bool:
    return dotted(location[:-1] if isinstance(location[-1], int) else location) in PART_KEYS


def _place_in_space(space: dict[str, Any], key: str) -> tuple[Any, KeyPath]:
    """The keys of a sweep's space are dotted themselves. A last word such as `grid` starts that dimension afresh."""
    swept_key, _, kind = key.rpartition(".")
    if kind not in Dimension.model_fields:
        return space, (*SPACE, key)
    space[swept_key] = {}
    return space[swept_key], (*SPACE, swept_key, kind)


def _parent_of(data: Any, location: KeyPath) -> Any:
    """Return the mapping or list that holds the value at a location, or None if there is no such value."""
    parent = None
    for part in location:
        if isinstance(part, str) and not (isinstance(data, dict) and part in data):
            return None
        parent = data
        data = data[part]
    return parent


def _value_at(data: Any, location: KeyPath) -> Any:
    parent = _parent_of(data, location)
    return None if parent is None else parent[location[-1]]


def _default_of(find_class: Callable[[], Any], argument: str) -> object:
    with suppress(KeyError, ValueError):  # It may go to **kwargs, or to a constructor in C, which has no signature.
        return inspect.signature(find_class()).parameters[argument].default
    return None


def _laid_over(below: Any, above: Any, location: KeyPath) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    if _holds_a_part(location) and above.get("id", below.get("id")) != below.get("id"):
        return above  # The settings of one class mean nothing to another.
    return below | {key: _laid_over(below.get(key), value, (*location, key)) for key, value in above.items()}


def _names_under(block: str, keys: set[str]) -> set[str]:
    return {key.removeprefix(f"{block}.").partition(".")[0] for key in keys if key.startswith(f"{block}.")}


def _keep_only(block: Any, names: set[str]) -> None:
    if isinstance(block, dict):
        for name in block.keys() - names:
            del block[name]


def load_experiment(file: str | os.PathLike[str] | None, overrides: Sequence[str] = ()) -> Experiment:
    """Read and check an experiment file, with `--set` applied. With no file, it is the quickstart."""
    path = QUICKSTART if file is None else user_path(file)
    document = read_document(path_on_node(path), source=QUICKSTART.name if file is None else os.fspath(file))
    if isinstance(document.data, dict):
        document.data.setdefault("name", path.stem)
        document.data = with_moves_followed(document.data, path)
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
    """Return the files and folders that the experiment reads, other than code."""
    paths = [getattr(experiment, key) for key in experiment.PATH_KEYS]
    if experiment.env:
        for settings in (experiment.env.config, experiment.evaluation.env):
            paths += [settings.get(name) for name in path_settings(experiment.env.id)]
    return {path for path in paths if isinstance(path, str)}


def code_ids(experiment: Experiment) -> set[str]:
    """Return the ids of the env and of all the parts that the experiment names."""
    values = flattened(experiment.model_dump(), ".")
    ids = {values.get("env.id")}
    if experiment.teacher and not experiment.teacher.is_trained and ":" in experiment.teacher.agent:
        ids.add(experiment.teacher.agent)
    for key in PART_KEYS:
        ids.add(values.get(f"{key}.id"))
        ids.update(part["id"] for part in values.get(key) or ())
    return {code_id for code_id in ids if code_id and code_id != NATURE_CNN}
