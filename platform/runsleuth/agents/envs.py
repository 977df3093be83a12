"""Finds and makes the env that an id names: a Gymnasium id, `module:Class` or `./file.py:Class`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from runsleuth.agents.spaces import MASK, is_masked
from runsleuth.errors import InputError, WorkError, one_line, suggest
from runsleuth.files import user_path
from runsleuth.shipped import localized

DEBUGGER = "runsleuth.env:TrainingDebugger-v0"
COMPONENTS_KEY, SUCCESS_KEY = "reward_components", "is_success"  # what any env may put in `info`
GYMNASIUMS_POSTSCRIPT = " was raised from the environment creator"  # which goes on to name our internal id
Env = gymnasium.Env[Any, Any]


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Report a failure in the user's own code as bad input."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error
    except Exception as error:
        raise InputError(f"{subject}: {one_line(error).partition(GYMNASIUMS_POSTSCRIPT)[0]}") from error


def empty_mask(env_id: str) -> WorkError:
    return WorkError(f'env "{env_id}" gave an action mask with no legal action')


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
        registered = f"runsleuth-{_short_hash(env_id)}/{name}"
        if registered not in gymnasium.registry:
            gymnasium.register(registered, entry_point=creator)
        return gymnasium.registry[registered]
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


def _with_local_paths(env_id: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    paths = [name for name in path_settings(env_id) if isinstance(settings.get(name), str)]
    return {**settings, **{name: str(localized(user_path(settings[name]))) for name in paths}}


def make_env(env_id: str, settings: Mapping[str, Any]) -> Env:
    with blaming(f'cannot make env "{env_id}"'):
        return gymnasium.make(find_spec(env_id).id, disable_env_checker=True, **_with_local_paths(env_id, settings))


def is_natively_vectorised(env_id: str) -> bool:
    spec = find_spec(env_id)
    return spec.vector_entry_point is not None and not spec.additional_wrappers


class _RefusingEmptyMasks(gymnasium.Wrapper[Any, Any, Any, Any]):
    def _checked(self, observation: Any) -> Any:
        if not np.any(observation[MASK]):
            raise empty_mask(self.env.spec.name if self.env.spec else str(self.env))
        return observation

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        return self._checked(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return (
            observation if terminated or truncated else self._checked(observation),
            reward,
            terminated,
            truncated,
            info,
        )


def refusing_empty_masks(env: Env) -> Env:
    """With no legal action, whatever an agent chose would be illegal. Only an episode's last mask may be empty."""
    return _RefusingEmptyMasks(env) if is_masked(env.observation_space) else env


class _FloatComponents(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A vector env gives each entry of `info` the type of the first env's, so a 0 there would turn 0.5 into 0."""

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        if COMPONENTS_KEY in info:
            info = info | {COMPONENTS_KEY: {name: float(value) for name, value in info[COMPONENTS_KEY].items()}}
        return *result, info


def make_vector_env(
    env_id: str, settings: Mapping[str, Any], count: int, seeded: Callable[[Env], Env] | None = None
) -> gymnasium.vector.VectorEnv[Any, Any, Any]:
    """The env's own vector form if it has one that resets on the next step, else a loop over single envs.

    With `seeded`, `reset` must take a seed for each env, and that wraps the envs of a loop.
    """
    if is_natively_vectorised(env_id):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*autoreset_mode.*")  # a missing one is handled just below
            envs = gymnasium.make_vec(find_spec(env_id).id, count, **_with_local_paths(env_id, settings))
        resets_later = envs.metadata.get("autoreset_mode") == gymnasium.vector.AutoresetMode.NEXT_STEP
        if resets_later and (not seeded or envs.metadata.get("seeds_each_env")):
            return envs
        envs.close()

    def single() -> Env:
        env = _FloatComponents(make_env(env_id, settings))
        return seeded(env) if seeded else env

    return gymnasium.vector.SyncVectorEnv([single] * count, copy=False)
