"""Finds and makes the env that an id names: a Gymnasium id, `module:Class` or `./file.py:Class`."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from runsleuth.cluster.shipped import path_on_node
from runsleuth.envs.layers import Env as Env
from runsleuth.envs.numpy_views import SingleView
from runsleuth.envs.parallel_view import as_gymnasium_env, is_multi_agent
from runsleuth.envs.parts import MAIN_MODULE, NamedPart, blaming, import_source, remedy_for_main
from runsleuth.envs.rsl_rl import RslRlAdapter, is_rsl_rl_env
from runsleuth.envs.time_limits import LIMIT_SETTING, mark_default_limit
from runsleuth.envs.tuples import Made, call_with_tuples, named_parameters
from runsleuth.envs.vector_contract import CheckedVectorEnv
from runsleuth.envs.wrappers import wrapped
from runsleuth.errors import InputError, one_line
from runsleuth.files import user_path
from runsleuth.variables import with_variables

# Any env may put these in `info`.
COMPONENTS_KEY = "reward_components"
SUCCESS_KEY = "is_success"
METRICS_KEY = "metrics"
OUR_ENVS = "runsleuth.env"  # the module that registers them
ENV_INDEX = "env_index"  # a constructor that names this is given a number of its own
NUM_ENVS = "num_envs"
DEVICE = "device"


def _unknown_env(env_id: str, name: str, module: object) -> InputError:
    if name.startswith("TrainingDebugger"):
        version = "v1" if name.endswith("1") else "v0"
        return InputError(f'unknown env "{env_id}". Did you mean "{OUR_ENVS}:TrainingDebugger-{version}"?')
    if re.fullmatch(r"\w+(\.\w+)+", env_id) and not env_id.endswith(".py"):
        return InputError(f'unknown env "{env_id}". Did you mean "{":".join(env_id.rsplit(".", 1))}"?')
    classes = [key for key, value in vars(module).items() if inspect.isclass(value)] if module else []
    nearest = get_close_matches(name, [*classes, *gymnasium.registry], n=1)
    hint = f'Did you mean "{nearest[0]}"?' if nearest else "Give a Gymnasium id, my_module:MyEnv or ./my_env.py:MyEnv."
    if env_id.startswith(f"{MAIN_MODULE}:"):
        hint += f" {remedy_for_main(name)}"
    return InputError(f'unknown env "{env_id}". {hint}')


def find_spec(env_id: str) -> EnvSpec:
    """Return Gymnasium's spec for an id, after importing the module or file that the id names."""
    source, _, name = env_id.rpartition(":")
    module = import_source(source) if source else None
    with blaming(f'cannot load env "{env_id}"'):  # A package may import its envs only when asked.
        creator = getattr(module, name, None)
    if not callable(creator):  # PettingZoo's envs are modules, as in `from mpe2 import simple_tag_v4`.
        creator = getattr(creator, "parallel_env", None) or getattr(creator, "env", None)
    if callable(creator):
        return EnvSpec(f"runsleuth/{name}", entry_point=creator)
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    pettingzoo: Any = sys.modules.get("pettingzoo") if source else None
    for kind in ("parallel", "aec"):
        if name in getattr(pettingzoo, f"{kind}_registry", ()):
            return EnvSpec(name, entry_point=partial(pettingzoo.make, kind, name))
    raise _unknown_env(env_id, name, module)


def env_class(env_id: str) -> Any:
    """Return the class or function that makes the env."""
    spec = find_spec(env_id)
    entry_point = spec.entry_point or spec.vector_entry_point
    with blaming(f'cannot load env "{env_id}"'):
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def is_vector_only(env_id: str) -> bool:
    """Say whether the id names a vector env that has no single form: one that takes `num_envs` and is no `Env`."""
    creator = env_class(env_id)
    if inspect.isclass(creator) and issubclass(creator, gymnasium.Env | gymnasium.vector.VectorEnv):
        return issubclass(creator, gymnasium.vector.VectorEnv)
    return find_spec(env_id).entry_point is None or NUM_ENVS in named_parameters(creator)


def path_settings(env_id: str) -> tuple[str, ...]:
    """Return the settings that the env's class declares to be paths."""
    return tuple(getattr(env_class(env_id), "path_settings", ()))


def with_local_paths(env_id: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings, with `${NAME}` filled in, and each path replaced by any shipped copy of it."""
    settings = with_variables(settings)
    paths = [name for name in path_settings(env_id) if isinstance(settings.get(name), str)]
    return {**settings, **{name: str(path_on_node(user_path(settings[name]))) for name in paths}}


def accepted_settings(env_id: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the settings that the env's constructor takes."""
    if not settings:
        return {}
    parameters = inspect.signature(env_class(env_id)).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(settings)
    return {name: value for name, value in settings.items() if name in parameters or name == LIMIT_SETTING}


def training_env_count(runners: int, envs_per_runner: int) -> int:
    """Count the env indices that training may use: the remote runners' and then the driver's. Evaluation's follow."""
    return (runners + 1) * envs_per_runner


def takes_env_index(env_id: str) -> bool:
    """Say whether the env's constructor names `env_index`, itself or in a base class that gets its `**kwargs`."""
    return ENV_INDEX in named_parameters(env_class(env_id))


def _is_missing_path(text: str, error: FileNotFoundError) -> bool:
    """Say whether a setting's text is a path that does not exist, and that the error quotes."""
    quoted = re.search(rf"(?<![\w-]){re.escape(os.path.normpath(text))}(?![\w-])", str(error))
    return bool(text and quoted) and not os.path.exists(text)


def _remedy_for_missing(name: str, path: str) -> str:
    if os.path.isabs(path):
        return f"If it has moved, add --set env.config.{name}=PATH"
    return (
        f"env.config.{name} is read from the current folder, {os.getcwd()}. Give an absolute path, or add "
        f'path_settings = ("{name}",) to the env\'s class to make it relative to the experiment file.'
    )


def _arguments(env_id: str, settings: Mapping[str, Any], env_index: int) -> dict[str, Any]:
    """Return the keyword arguments for the env's constructor."""
    return ({ENV_INDEX: env_index} if takes_env_index(env_id) else {}) | with_local_paths(env_id, settings)


def _construct(make: Callable[..., Made], arguments: Mapping[str, Any], creator: Any) -> Made:
    """Return `make(**arguments)`. If a file is missing, name the setting that leads to it."""
    try:
        return call_with_tuples(make, arguments, creator)
    except FileNotFoundError as error:
        for name, path in arguments.items():
            if isinstance(path, str) and _is_missing_path(path, error):
                raise InputError(f"{one_line(error)}. {_remedy_for_missing(name, path)}") from error
        raise


def open_vector_env(
    kind: type[CheckedVectorEnv], env_id: str, settings: Mapping[str, Any], num_envs: int, device: str, env_index: int
) -> CheckedVectorEnv:
    """Make a vector env that has no single form, inside a `kind` of `CheckedVectorEnv`."""
    with blaming(f'cannot make env "{env_id}"'):
        spec = find_spec(env_id)
        creator = env_class(env_id)
        placement = {NUM_ENVS: num_envs} | ({DEVICE: device} if DEVICE in named_parameters(creator) else {})
        for name in placement.keys() & settings.keys():
            key = "envs_per_runner" if name == NUM_ENVS else "gpus_per_learner"
            raise InputError(f"a vector env is given its {name}, so env.config cannot set it. Use workers.{key}")
        registered = spec.kwargs | ({LIMIT_SETTING: spec.max_episode_steps} if spec.max_episode_steps else {})
        arguments = registered | _arguments(env_id, settings, env_index) | placement
        make = partial(_construct, creator, arguments, creator)
        env = make()
        return kind(RslRlAdapter(env, make) if is_rsl_rl_env(env) else env, num_envs)


def _bare_env(env_id: str, settings: Mapping[str, Any], env_index: int) -> Env:
    with blaming(f'cannot make env "{env_id}"'):
        spec = find_spec(env_id)
        creator = env_class(env_id)
        if not is_vector_only(env_id):
            if not (inspect.isclass(creator) and issubclass(creator, gymnasium.Env)):
                spec = replace(spec, entry_point=partial(as_gymnasium_env, creator))
            elif isinstance(getattr(creator, "metadata", None), property):
                # A Wrapper's metadata is a property of its instances, and Gymnasium expects a dict on the class.
                spec = replace(spec, entry_point=partial(creator))
            arguments = _arguments(env_id, settings, env_index)
            if arguments.get(LIMIT_SETTING) is not None and LIMIT_SETTING in named_parameters(creator):
                # Gymnasium keeps this one for its own wrapper, and the env would still count to its default.
                spec = replace(spec, kwargs=spec.kwargs | {LIMIT_SETTING: arguments[LIMIT_SETTING]})
            return _construct(partial(gymnasium.make, spec, disable_env_checker=True), arguments, creator)
    view = SingleView(lambda count: open_vector_env(CheckedVectorEnv, env_id, settings, count, "cpu", env_index))
    view.spec = spec
    return view


def make_env(env_id: str, settings: Mapping[str, Any], env_index: int = 0, wrappers: Sequence[NamedPart] = ()) -> Env:
    """Make one env inside its wrappers. A constructor that names `env_index` gets it, unless the settings have one."""
    with ExitStack() as close_on_failure:
        env: Env = close_on_failure.enter_context(_bare_env(env_id, settings, env_index))
        if settings.get(LIMIT_SETTING) is None:
            mark_default_limit(env)
        if wrappers and is_multi_agent(env):
            raise InputError(
                f'wrappers go around single envs, and env "{env_id}" is PettingZoo\'s. '
                "Wrap it in the function that makes it."
            )
        for wrapper in wrappers:
            env = wrapped(env, wrapper)
        close_on_failure.pop_all()
    return env
