"""Makes the vector env that a runner steps. Whatever the env's own spaces are, it has the network's."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, cast

import gymnasium
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import TransformObservation

from runsleuth.environments.adapter import SpaceAdapter, describe_spaces
from runsleuth.environments.hangs import note_answer
from runsleuth.environments.parts import NamedPart
from runsleuth.environments.resolver import Env, find_spec, make_env, takes_env_index, with_local_paths
from runsleuth.environments.spaces import MASK, Description, is_masked, unmasked
from runsleuth.environments.steps import PlainSteps
from runsleuth.errors import InputError

VectorEnv = gymnasium.vector.VectorEnv[Any, Any, Any]
SHARING_ADVICE = (
    "If two copies cannot be open at once, as with a port, let its constructor take env_index, "
    "or set workers.envs_per_runner to 1"
)


def _adapter(observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> SpaceAdapter:
    return SpaceAdapter(describe_spaces(observation_space, action_space))


class AdaptedVectorEnv(VectorWrapper):
    """Takes the network's actions. `actions` describes how stored weights scale them, if that is not as today."""

    def __init__(self, envs: VectorEnv, actions: Description | None = None) -> None:
        super().__init__(envs)
        interface = describe_spaces(envs.single_observation_space, envs.single_action_space)
        self._actions = SpaceAdapter(interface | {"action": actions or interface["action"]}).actions
        self.single_action_space = self._actions.space
        self.action_space = batch_space(self._actions.space, envs.num_envs)

    def step(self, actions: Any) -> Any:
        """Step every env with the network's action, mapped into the env's own space."""
        stepped = self.env.step(self._actions.for_envs(actions))
        note_answer()
        return stepped


def native_vector_env(env_id: str, settings: Mapping[str, Any], count: int) -> VectorEnv | None:
    """Return the env's own vector form, if it has one that can stand in for its single form.

    Evaluation plays the single form. So the two must have the same spaces, which Atari's do not.
    """
    spec = find_spec(env_id)
    if spec.vector_entry_point is None or spec.additional_wrappers or takes_env_index(env_id):
        return None
    with make_env(env_id, settings) as single:
        single_spaces = (single.observation_space, single.action_space)
    observations = unmasked(single_spaces[0])
    if not isinstance(observations, spaces.Box) or not observations.shape:
        return None  # Other observations are flattened one env at a time.
    if is_masked(single_spaces[0]) and isinstance(cast(spaces.Dict, single_spaces[0])[MASK], spaces.Tuple):
        return None  # So is a mask for each choice.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*autoreset_mode.*")  # A missing one is handled just below.
            envs = gymnasium.make_vec(spec.id, count, **with_local_paths(env_id, settings))
    except TypeError:
        return None  # It does not take the single form's settings.
    resets_on_next_step = envs.metadata.get("autoreset_mode") == AutoresetMode.NEXT_STEP
    if resets_on_next_step and (envs.single_observation_space, envs.single_action_space) == single_spaces:
        return envs
    envs.close()
    return None


def network_view(env: Env) -> Env:
    """Wrap one env so that its steps are plain and its observations are those that the network reads."""
    observations = _adapter(env.observation_space, env.action_space).observations
    return TransformObservation(PlainSteps(env), observations.for_network, observations.space)


def looped_vector_env(
    env_id: str,
    settings: Mapping[str, Any],
    env_indices: range,
    wrap: Callable[[Env], Env] = lambda env: env,
    wrappers: Sequence[NamedPart] = (),
) -> SyncVectorEnv:
    """Return single envs that are stepped in turn, one for each index. Each is seen through `network_view`.

    Every step writes its observations into the same array.
    """
    with ExitStack() as opened:
        envs: list[Env] = []
        for env_index in env_indices:
            try:
                envs.append(opened.enter_context(make_env(env_id, settings, env_index, wrappers)))
            except InputError as error:
                if not envs:
                    raise
                raise InputError(f"{error}. That was its copy number {len(envs) + 1}. {SHARING_ADVICE}") from error
            note_answer()
        looped = SyncVectorEnv([_given(wrap(network_view(env))) for env in envs], copy=False)
        opened.pop_all()
    return looped


def _given(env: Env) -> Callable[[], Env]:
    return lambda: env
