"""Makes the vector env that a runner steps, with the network's spaces in place of the env's own."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import gymnasium
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from runsleuth.envs.adapter import SpaceAdapter, describe_spaces
from runsleuth.envs.batches import AutoresetEnv, Seeds, each_action, joined, seed_for_each
from runsleuth.envs.copies import EnvFactory
from runsleuth.envs.hangs import note_answer
from runsleuth.envs.masks import MaskedVectorEnv
from runsleuth.envs.random_state import SpaceSeeder
from runsleuth.envs.resolver import Env, env_class, find_spec, make_env, takes_env_index, with_local_paths
from runsleuth.envs.spaces import MASK, Description, is_masked, unmasked
from runsleuth.envs.tuples import call_with_tuples
from runsleuth.envs.vector_only import NetworkVectorEnv

VectorEnv = gymnasium.vector.VectorEnv[Any, Any, Any]


class AdaptedVectorEnv(VectorWrapper):
    """A vector env that takes the network's actions. `actions` overrides their scaling, for stored weights."""

    def __init__(self, envs: VectorEnv, actions: Description | None = None) -> None:
        super().__init__(envs)
        interface = describe_spaces(envs.single_observation_space, envs.single_action_space)
        adapter = SpaceAdapter(interface | {"action": actions or interface["action"]}).actions
        self.for_envs = adapter.for_envs
        self.single_action_space = adapter.space
        self.action_space = batch_space(adapter.space, envs.num_envs)
        if not hasattr(envs, "observation_space"):  # RLlib reads it, and an env need have only the single one.
            self.observation_space = batch_space(envs.single_observation_space, envs.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Reset every env. A native vector env may sample its spaces, as a single one may."""
        if isinstance(seed, int):
            SpaceSeeder([self.unwrapped]).before_reset(seed)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        """Step every env with the network's action, mapped into the env's own space."""
        stepped = self.env.step(self.for_envs(actions))
        note_answer()
        return stepped


def native_vector_env(
    env_id: str, settings: Mapping[str, Any], count: int, adds_mask: bool = False
) -> VectorEnv | None:
    """Return the env's native vector implementation, if it has one that matches the single env.

    Evaluation uses the single env. So the two must have the same spaces, which Atari's do not.
    """
    spec = find_spec(env_id)
    if spec.vector_entry_point is None or spec.additional_wrappers or takes_env_index(env_id):
        return None
    with make_env(env_id, settings) as single:
        single_spaces = (single.observation_space, single.action_space)
    observations = unmasked(single_spaces[0])
    is_dict = isinstance(observations, spaces.Dict)
    if not (is_dict or (isinstance(observations, spaces.Box) and observations.shape)):
        return None  # Other observations are flattened one env at a time.
    if is_masked(single_spaces[0]) and isinstance(cast(spaces.Dict, single_spaces[0])[MASK], spaces.Tuple):
        return None  # So is a mask for each choice.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*autoreset_mode.*")  # A missing one is handled just below.
            make = partial(gymnasium.make_vec, spec, count)
            envs = call_with_tuples(make, with_local_paths(env_id, settings), env_class(env_id))
    except TypeError:
        return None  # It does not take the single form's settings.
    resets_on_next_step = envs.metadata.get("autoreset_mode") == AutoresetMode.NEXT_STEP
    if resets_on_next_step and (envs.single_observation_space, envs.single_action_space) == single_spaces:
        envs = NetworkVectorEnv(envs, count) if is_dict else envs
        return MaskedVectorEnv(envs) if adds_mask else envs
    envs.close()
    return None


class LoopedEnvs(SyncVectorEnv):
    """Steps single envs in turn, one for each index. With `list_infos`, each env's info stays as it is, in a list."""

    def __init__(self, factory: EnvFactory, env_indices: range, list_infos: bool = False) -> None:
        with ExitStack() as opened:
            envs: list[Env] = []
            for env_index in env_indices:
                envs.append(opened.enter_context(factory.make(env_index, earlier_copies=len(envs))))
                note_answer()
            super().__init__([_given(env) for env in envs])
            opened.pop_all()
        self._resetting_envs = [AutoresetEnv(env) for env in envs]
        self._list_infos = list_infos

    def reset(self, *, seed: Seeds = None, options: dict[str, Any] | None = None) -> Any:
        """Reset every env."""
        seeds = seed_for_each(seed, self.num_envs)
        steps = [env.reset(env_seed, options) for env, env_seed in zip(self._resetting_envs, seeds, strict=True)]
        observations, *_, infos = joined(self.single_observation_space, steps, self._list_infos)
        return observations, infos

    def step(self, actions: Any) -> Any:
        """Step every env, or reset it if its episode has just ended."""
        steps = [env.step(action) for env, action in zip(self._resetting_envs, each_action(self, actions), strict=True)]
        return joined(self.single_observation_space, steps, self._list_infos)


def _given(env: Env) -> Callable[[], Env]:
    return lambda: env
