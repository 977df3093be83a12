"""Builds an experiment's `model_config` and module, and tests any network of the user's before launch."""

from functools import partial
from typing import TYPE_CHECKING, Any

from runsleuth.envs.adapter import SpaceAdapter
from runsleuth.envs.critic_only import CRITIC_ONLY, policy_space
from runsleuth.envs.layout import images_in
from runsleuth.envs.parts import blaming
from runsleuth.errors import InputError
from runsleuth.models.architecture import NATURE_CNN, cnn_for, has_user_encoder, has_user_network
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import MODULE_KEYS, Experiment

if TYPE_CHECKING:
    from runsleuth.models.base import PolicyModule, PolicyOutput

DEFAULT_SEQUENCE_STEPS = 64
TRIAL_ROWS = 4
COPY_TOLERANCE = 1e-6


def sequence_steps(experiment: Experiment) -> int:
    """Return the length of truncated backpropagation through time, in steps."""
    module = experiment.model.module
    in_module = module.config.get("max_seq_len") if module else None  # RLlib's users write it there.
    asked: int | None = getattr(experiment.training, "max_seq_len", None)
    if in_module is not None and (type(in_module) is not int or in_module < 1):
        raise InputError(f"model.module.config.max_seq_len must be a whole number from 1 up, not {in_module!r}")
    if asked and in_module and asked != in_module:
        raise InputError(f"max_seq_len is {asked} under training, and {in_module} in the module's config. Keep one.")
    return asked or in_module or DEFAULT_SEQUENCE_STEPS


def model_config(experiment: Experiment, facts: EnvFacts) -> dict[str, Any]:
    """Return the `model_config` of the experiment's module. It leaves out the optional keys that are not in use."""
    model = experiment.model
    config = model.model_dump(exclude_defaults=True) | model.model_dump(include={"hidden", "activation"})
    config |= model.implied
    config |= {key: part.named() for key, part in (("encoder", model.encoder), ("module", model.module)) if part}
    config |= experiment.training.model_dump(include=MODULE_KEYS - {"max_seq_len"})
    config.pop("memory_size", None)
    if model.memory:
        config["memory_size"] = model.memory_size
    if facts.has_memory:
        config["max_seq_len"] = sequence_steps(experiment)
    config |= {"observation": facts.interface["observation"]}
    config |= {"separate_images": True, "stacked_images": True, "square_images": True}
    critic_only = facts.interface.get(CRITIC_ONLY, [])
    if critic_only:
        config[CRITIC_ONLY] = critic_only
    if has_user_network(config):
        assert facts.observation_space is not None
        config["env_observation_space"] = policy_space(facts.observation_space, critic_only)
    return config


def module_class(experiment: Experiment) -> "type[PolicyModule]":
    """Return the built-in module, or the wrapper around the user's."""
    from runsleuth.models.actor_critic import ActorCritic  # Checking a file must not wait for torch.
    from runsleuth.models.user_module import UserModule

    return UserModule if experiment.model.module else ActorCritic


def new_module(experiment: Experiment, facts: EnvFacts, **changes: Any) -> "PolicyModule":
    """Build the experiment's module in this process, with new weights. `changes` override its `model_config`."""
    adapter = SpaceAdapter(facts.interface)
    return module_class(experiment)(
        observation_space=adapter.observations.space,
        action_space=adapter.actions.space,
        model_config=model_config(experiment, facts) | changes,
    )


def check_model(experiment: Experiment, facts: EnvFacts) -> None:
    """Refuse keys of `model` that mean nothing for this env."""
    model = experiment.model
    if model.log_std_init and facts.action_space != "Box":
        raise InputError(
            f'model.log_std_init needs Box actions, and env "{facts.subject}" has {facts.action_space} ones'
        )
    if model.encoder and not has_user_encoder(model.model_dump()):
        images = images_in(facts.interface["observation"])
        if not images:
            raise InputError(
                f"{NATURE_CNN} needs an image, which is a Box with a height, a width and channels. "
                f'Env "{facts.subject}" gives {facts.observation_space!s:.100}'
            )
        for image in images:
            cnn_for(image, model.encoder.named())


def _trial_pass(module: "PolicyModule") -> "PolicyOutput":
    """Pass the same few rows through a module each time, with the same random draws."""
    import torch

    from runsleuth.models.recurrent import Sequences

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        mask = torch.ones(TRIAL_ROWS, module.input_width) if module.masked else None
        state = None if module.initial_state is None else module.initial_state[None]
        sequences = None if state is None else Sequences(count=1, steps=TRIAL_ROWS)
        return module.run(torch.rand(TRIAL_ROWS, module.entries), mask, state, sequences)


def _check_copy(module: "PolicyModule", copy: "PolicyModule") -> None:
    """Refuse a network that its weights do not fully restore. Runners, checkpoints and exports all rely on that."""
    import torch

    copy.set_state(module.get_state())
    ours = _trial_pass(module.eval())
    theirs = _trial_pass(copy.eval())
    pairs = ((ours.inputs, theirs.inputs), (ours.value_features, theirs.value_features))
    if not all(torch.allclose(first, second, atol=COPY_TOLERANCE, equal_nan=True) for first, second in pairs):
        raise InputError(
            "two copies with the same weights give different outputs. Keep any random tensor in a buffer "
            "(register_buffer), and any list of layers in an nn.ModuleList."
        )


def try_user_network(experiment: Experiment, facts: EnvFacts, *, critic: bool) -> bool:
    """Run a few rows forwards and backwards through the user's network. Return whether it is recurrent.

    Our own layers are kept tiny here, since their size has not yet been checked against the memory at hand.
    """
    kind = "module" if experiment.model.module else "encoder"
    build = partial(new_module, experiment, facts, critic=critic, hidden=[], memory_size=1)
    module = build()
    with blaming(f'the {kind} "{getattr(experiment.model, kind).id}" cannot be trained'):
        inputs, value_features, _ = _trial_pass(module)
        if not inputs.requires_grad:
            raise InputError("its outputs depend on no trainable weight")
        (inputs.sum() + value_features.sum()).backward()
        _check_copy(module, build())
    return module.initial_state is not None
