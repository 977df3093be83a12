"""Rebuilds a trained agent's torch module from its stored weights."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from runsleuth.agents.exported import FOR_TRAINING_ONLY
from runsleuth.agents.trained import TrainedAgent
from runsleuth.envs.adapter import SpaceAdapter, describe_interface, first_difference
from runsleuth.envs.critic_only import CRITIC_ONLY, policy_interface, policy_space
from runsleuth.envs.resolver import make_env
from runsleuth.errors import InputError
from runsleuth.models.architecture import has_user_encoder, has_user_network, stored_image_keys

if TYPE_CHECKING:
    from runsleuth.models.base import PolicyModule


def network_name(model: Mapping[str, Any]) -> str:
    """Name a network in a message, from the keys of `model` or a stored description."""
    if model.get("module"):
        return f'the module "{model["module"]["id"]}"'
    return f'the encoder "{model["encoder"]["id"]}"' if has_user_encoder(model) else "the built-in network"


def weight_difference(stored: Mapping[str, Any], module: "PolicyModule") -> str | None:
    """Describe the first way in which stored weights do not fit a module's policy. None means that they fit."""
    from torch.nn.parameter import is_lazy

    before = {name: value for name, value in stored.items() if not name.startswith(FOR_TRAINING_ONLY)}
    now = {name: value for name, value in module.state_dict().items() if not name.startswith(FOR_TRAINING_ONLY)}
    for name in sorted(now | before, key=lambda name: "network." not in name):  # The user's layers come first.
        shown = name.split("network.", 1)[-1]
        if name not in before:
            return f'its weight "{shown}" was not there in training'
        if name not in now:
            return f'its weight "{shown}" was there only in training'
        if not is_lazy(now[name]) and before[name].shape != now[name].shape:
            return f'its weight "{shown}" was {list(before[name].shape)} in training and is {list(now[name].shape)} now'
    return None


def _users_network(trained: TrainedAgent) -> dict[str, Any]:
    """Return the keys of a `model_config` that name the user's class, and the training env's observation space."""
    experiment = trained.source["experiment"]  # Unlike the description, it follows a project that has moved.
    stored_env = experiment["env"]
    with make_env(stored_env["id"], stored_env["config"], wrappers=stored_env["wrappers"]) as env:
        difference = first_difference(trained.description, describe_interface(env))
        if difference:
            raise InputError(f'env "{stored_env["id"]}" has changed since training: {difference}')
        parts = {key: experiment["model"][key] for key in ("encoder", "module")}
        critic_only = trained.description.get(CRITIC_ONLY, ())
        return parts | {"env_observation_space": policy_space(env.observation_space, critic_only)}


def stored_module(trained: TrainedAgent) -> "PolicyModule":
    """Return the agent's module for `policy_interface`, in evaluation mode. Only a user's network needs the env."""
    from runsleuth.models.actor_critic import ActorCritic  # Imported late, since torch and Ray load slowly.
    from runsleuth.models.user_module import UserModule

    interface = policy_interface(trained.description)
    config = interface | {
        CRITIC_ONLY: [],
        "hidden": trained.hidden,
        "critic": False,
        "normalize_observations": "observation_moments.mean" in trained.weights,
        **stored_image_keys(interface["observation"], trained.weights),
    }
    if has_user_network(config) and "env_observation_space" not in config:
        config |= _users_network(trained)
    adapter = SpaceAdapter(interface)
    module_class = UserModule if config.get("module") else ActorCritic
    module = module_class(
        observation_space=adapter.observations.space, action_space=adapter.actions.space, model_config=config
    )
    difference = weight_difference(trained.weights, module)
    if difference:
        raise InputError(f"{network_name(config)} has changed since training: {difference}")
    module.set_state({name: trained.weights[name] for name in module.state_dict()})
    module.eval()
    return module
