"""Finds and makes the env that an id names: a Gymnasium id, `module:Class` or `./file.py:Class`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from runsleuth.errors import InputError, WorkError, one_line, suggest
from runsleuth.files import user_path
from runsleuth.shipped import localized

DEBUGGER = "runsleuth.env:TrainingDebugger-v0"
COMPONENTS_KEY, SUCCESS_KEY = "reward_components", "is_success"  # what any env may put in `info`
ENV_INDEX = "env_index"  # a constructor that names this is given a number of its own
GYMNASIUMS_POSTSCRIPT = " was raised from the environment creator"  # which goes on to name our internal id
Env = gymnasium.Env[Any, Any]


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Report a failure in the user's own code as bad input."""
    try:
        yield
    except (InputError, WorkError) as error:
        raise InputError(f"{subject}: {error}") from error
    except SystemExit as error:
        raise InputError(f"{subject}: it called sys.exit({error.code!r})") from error
    except Exception as error:
        raise InputError(f"{subject}: {one_line(error).partition(GYMNASIUMS_POSTSCRIPT)[0]}") from error


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def import_source(source: str) -> Any:
    """A module by its name or by the path of its file."""
    with blaming(f'cannot import "{source}"'):
        if not source.endswith(".py"):
            if (here := str(Path.cwd())) not in sys.path:
                sys.path.append(here)  # `python` would look here, but an installed command does not
            return importlib.import_module(source)
        path = localized(user_path(source)).resolve()
        name = f"{path.stem}_{_short_hash(str(path))}"
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec
            assert spec.loader
            sys.path.append(str(path.parent))  # for the file's own imports of its neighbours
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


def find_spec(env_id: str) -> EnvSpec:
    source, _, name = env_id.rpartition(":")
    module = import_source(source) if source else None
    if callable(creator := getattr(module, name, None)):
        return EnvSpec(f"runsleuth/{name}", entry_point=creator)
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    if name.startswith("TrainingDebugger"):
        raise InputError(f'unknown env "{env_id}". Did you mean "{DEBUGGER}"?')
    classes = [key for key, value in vars(module).items() if inspect.isclass(value)] if module else []
    hint = suggest(name, [*classes, *gymnasium.registry])
    fallback = "Give a Gymnasium id, my_module:MyEnv or ./my_env.py:MyEnv."
    raise InputError(f'unknown env "{env_id}". {hint if hint.startswith("Did") else fallback}')


def env_class(env_id: str) -> Any:
    entry_point = find_spec(env_id).entry_point
    with blaming(f'cannot load env "{env_id}"'):
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def path_settings(env_id: str) -> tuple[str, ...]:
    """The settings that the env's class declares to be paths."""
    return tuple(getattr(env_class(env_id), "path_settings", ()))


def with_local_paths(env_id: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings, with each path replaced by its shipped copy where this process has one."""
    paths = [name for name in path_settings(env_id) if isinstance(settings.get(name), str)]
    return {**settings, **{name: str(localized(user_path(settings[name]))) for name in paths}}


def takes_env_index(env_id: str) -> bool:
    """Say whether the env's constructor names `env_index`, itself or in a base class that gets its `**kwargs`."""
    creator = env_class(env_id)
    for constructor in getattr(creator, "__mro__", [creator]):
        try:
            parameters = inspect.signature(constructor).parameters
        except (TypeError, ValueError):  # A constructor written in C has no signature.
            return False
        if ENV_INDEX in parameters:
            return True
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return False
    return False


def make_env(env_id: str, settings: Mapping[str, Any], env_index: int = 0) -> Env:
    """Make one env. A constructor that names `env_index` gets it, unless the settings give their own."""
    with blaming(f'cannot make env "{env_id}"'):
        spec = find_spec(env_id)
        creator = env_class(env_id)
        if isinstance(getattr(creator, "metadata", None), property):
            # A Wrapper's metadata is a property of its instances, and Gymnasium expects a dict on the class.
            spec = replace(spec, entry_point=partial(creator))
        arguments = with_local_paths(env_id, settings)
        if takes_env_index(env_id):
            arguments.setdefault(ENV_INDEX, env_index)
        return gymnasium.make(spec, disable_env_checker=True, **arguments)
