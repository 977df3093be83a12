"""Tries a vector env that has no single form before launch, until each copy is in its second episode."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from runsleuth.envs.hangs import watching_env
from runsleuth.envs.layers import layers_of, vector_layers_of
from runsleuth.envs.masks import MASK_METHOD
from runsleuth.envs.numpy_views import NumpyView
from runsleuth.envs.parts import blaming
from runsleuth.envs.random_state import keeping_random_state
from runsleuth.envs.resolver import COMPONENTS_KEY, SUCCESS_KEY
from runsleuth.envs.rewards import ComponentKeys, components_in
from runsleuth.envs.spaces import MASK, OBSERVATIONS, is_masked
from runsleuth.envs.vector_contract import CheckedVectorEnv, resets_on_same_step
from runsleuth.envs.vector_only import make_vector_env
from runsleuth.errors import InputError
from runsleuth.experiment.autoreset_checks import (
    COMPARED_COPIES,
    ENDLESS_STEPS,
    Endings,
    check_autoreset,
    check_final_observations,
    may_hide_final_observations,
    random_steps,
)
from runsleuth.schema.experiment import Experiment

COPIES = 3  # With one, a missing or a spare axis would often pass.
# Only an episode's end shows whether `final_obs` is there. An env with longer episodes is checked as it trains.
MAX_STEPS = 2000
MAX_SECONDS = 1


def _refuse_settings_for_single_envs(experiment: Experiment) -> None:
    subject = f'env "{experiment.env.id}" is a vector env'
    if experiment.env.wrappers:
        raise InputError(f"env.wrappers go around single envs, and {subject}. Wrap it in the function that makes it.")
    if experiment.env.vectorization in ("sync", "pooled", "async"):
        raise InputError(f"env.vectorization cannot be {experiment.env.vectorization}: {subject}. Use auto or native.")


def _check_info(info: Mapping[str, Any], keys: ComponentKeys) -> None:
    components = components_in(info, keys)
    entries = {f'info["{COMPONENTS_KEY}"]["{name}"]': values for name, values in components.items()}
    if SUCCESS_KEY in info:
        entries[f'info["{SUCCESS_KEY}"]'] = info[SUCCESS_KEY]
    for name, values in entries.items():
        if np.shape(values) != (COPIES,):
            raise InputError(
                f"{name} must have the shape [{COPIES}] with num_envs={COPIES}, not {list(np.shape(values))}"
            )


def _has_mask_method(layer: Any) -> bool:
    if isinstance(layer, SyncVectorEnv | AsyncVectorEnv) and any(layer.call("has_wrapper_attr", MASK_METHOD)):
        return not all(isinstance(mask, bool | None) for mask in layer.call(MASK_METHOD))  # a switch, or no mask
    return hasattr(layer, MASK_METHOD)


def _check_first_episodes(envs: CheckedVectorEnv, seed: int, keys: ComponentKeys) -> list[Endings]:
    """Return the endings of each step, which begin with none for the reset."""
    history: list[Endings] = []
    ended: set[int] = set()
    restarted: set[int] = set()
    deadline = time.monotonic() + MAX_SECONDS
    for endings, info in random_steps(NumpyView(envs), seed, action_seed=seed):
        if history:
            _check_info(info, keys)
        has_mask = MASK in info or (not history and any(map(_has_mask_method, vector_layers_of(envs.env))))
        if has_mask and not is_masked(envs.single_observation_space):
            raise InputError(f'a vector env must give its mask in a Dict observation of "{OBSERVATIONS}" and "{MASK}"')
        history.append(endings)
        check_autoreset(history, COPIES, resets_on_same_step(envs))
        restarted |= ended - endings.keys()
        ended |= endings.keys()
        has_only_ends = len(history) > ENDLESS_STEPS and all(history[1:])
        is_late = len(history) > MAX_STEPS or (len(history) > 1 and time.monotonic() > deadline)
        if len(restarted) == COPIES or has_only_ends or is_late:
            break
    return history


def _all_layers(closed: CheckedVectorEnv) -> list[Any]:
    """Return the layers of a vector env and of the single envs in it. A copy in another process is made again here."""
    layers = list(vector_layers_of(closed.env))
    if isinstance(layers[-1], AsyncVectorEnv):
        with layers[-1].env_fns[0]() as copy:
            return [*layers, *layers_of(copy)]
    copies = layers[-1].envs if isinstance(layers[-1], SyncVectorEnv) else []
    return [*layers, *(layer for copy in copies for layer in layers_of(copy))]


@contextmanager
def _trying(experiment: Experiment, copies: int, env_index: int) -> Iterator[CheckedVectorEnv]:
    env_id = experiment.env.id
    with (
        closing(make_vector_env(env_id, experiment.env.config, copies, env_index=env_index)) as envs,
        keeping_random_state(env_id),
        blaming(f'env "{env_id}" fails its first steps'),
        watching_env(env_id, experiment.workers.hang_seconds),
    ):
        yield envs


def survey_vector_env(experiment: Experiment, env_index: int) -> tuple[dict[str, Any], list[Any]]:
    """Refuse an env that breaks the contract of vector envs. Return its fields of `EnvFacts`, and its layers."""
    _refuse_settings_for_single_envs(experiment)
    with _trying(experiment, COPIES, env_index) as envs:
        history = _check_first_episodes(envs, experiment.seed, experiment.env.reward_components)
        returns_tensors = envs.tensor_device is not None
        facts = {
            "is_vector_only": True,
            "has_native_vector_env": True,
            "native_metadata": envs.metadata,
            "returns_tensors": returns_tensors,
            "is_differentiable": returns_tensors and hasattr(envs, "detach_state"),
        }
    if resets_on_same_step(envs) and may_hide_final_observations(history):
        with _trying(experiment, COMPARED_COPIES, env_index) as more_envs:
            check_final_observations(NumpyView(more_envs), experiment.seed, len(history))
    return facts, _all_layers(envs)
