"""These functions find the settings of a config that would have no effect, by the tables in `setting_verdicts`.

Each `_objections_to_...` function looks at one kind of setting, and yields a sentence for each that it refuses.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils import force_list

from runsleuth.errors import suggest
from runsleuth.rllib.callbacks import RewardComponentCallback, callback_class
from runsleuth.rllib.clip_mixin import LIMIT_KEY
from runsleuth.rllib.own_callbacks import NamedCallback
from runsleuth.rllib.setting_verdicts import (
    ADVICE,
    CALLBACKS,
    HARMLESS_VALUES,
    MODEL_KEYS,
    NOWHERE,
    SETTINGS,
    STOCK_LEARNER,
    STOCK_RUNNER,
    Route,
)

SET_FOR_EVALUATION = ("in_evaluation", "batch_mode", "rollout_fragment_length")  # by RLlib, in its copy of a config
STOCK_ADVICE = "It needs RLlib's own runner and learner, which appo has."


def objections(config: AlgorithmConfig, route: Route, required: Mapping[str, type]) -> list[str]:
    """Return a sentence for each setting that `route` cannot honour. `required` has the base class of each part."""
    if config.in_evaluation:
        route |= Route.EVALUATION
        required = {}
    return [
        *_objections_to_attributes(config, route),
        *_objections_to_evaluation_overrides(config),
        *_objections_to_callbacks(config, route),
        *_objections_to_model(config, route),
        *_objections_to_parts(config, required),
        *_objections_to_values(config, route),
    ]


def settings_of(config: AlgorithmConfig) -> dict[str, Any]:
    """Return a config's attributes under the names that the tables use, which have no leading underscore."""
    settings = {name.lstrip("_"): value for name, value in vars(config).items()}
    settings["policies"] = set(config.policies)  # Only their names are compared. Their specs change form when stored.
    return settings


def _is_ours(cls: type | None) -> bool:
    """Say whether the class is one of ours. A user's own, even a subclass, may read any key that it likes."""
    return cls is not None and cls.__module__.startswith("runsleuth.")


def _is_harmless(name: str, value: object) -> bool:
    """Say whether the value only asks for what happens anyway."""
    return name in HARMLESS_VALUES and value is HARMLESS_VALUES[name]


def _no_effect(shown: str, name: str, works_on: Route = NOWHERE) -> str:
    """Return the sentence that refuses the setting `name`, which the user wrote as `shown`."""
    sentence = f"{shown} would have no effect."
    if name in ADVICE:
        return f"{sentence} {ADVICE[name]}"
    if works_on in (STOCK_RUNNER, STOCK_LEARNER):
        return f"{sentence} {STOCK_ADVICE}"
    return sentence


def _objections_to_attributes(config: AlgorithmConfig, route: Route) -> Iterator[str]:
    defaults = settings_of(type(config)())
    for name, value in settings_of(config).items():
        if name not in defaults or name not in SETTINGS:
            continue  # The user has added this attribute.
        if route & SETTINGS[name] or value == defaults[name] or _is_harmless(name, value):
            continue
        if config.in_evaluation and name in SET_FOR_EVALUATION:
            continue
        if name == "model":
            yield from _objections_to_old_model_dict(value, defaults[name])
        else:
            yield _no_effect(name, name, works_on=SETTINGS[name])


def _objections_to_old_model_dict(model: Mapping[str, Any], defaults: Mapping[str, Any]) -> Iterator[str]:
    """Name each changed key of `model`, which only RLlib's old API stack reads."""
    for key in model:
        if model[key] != defaults.get(key) and not _is_harmless(key, model[key]):
            yield _no_effect(f'model["{key}"]', key)


def _objections_to_evaluation_overrides(config: AlgorithmConfig) -> Iterator[str]:
    if not isinstance(config.evaluation_config, dict):
        return  # A whole config is checked when RLlib validates it.
    settings = settings_of(config)
    for key, value in config.evaluation_config.items():
        name = key.lstrip("_")
        if name not in settings or name not in SETTINGS or Route.EVALUATION in SETTINGS[name]:
            continue
        if value != settings[name] and not _is_harmless(name, value):
            yield _no_effect(f'evaluation_config["{name}"]', name)


def _objections_to_callbacks(config: AlgorithmConfig, route: Route) -> Iterator[str]:
    for factory in force_list(config.callbacks_class):
        cls = factory.callback_class() if isinstance(factory, NamedCallback) else callback_class(factory)
        for method in uncalled_methods(cls, route):
            yield _no_effect(f"{cls.__name__}.{method}", method, works_on=CALLBACKS[method])


def uncalled_methods(callback: type, route: Route) -> list[str]:
    """Return the methods of a user's callback that the route would never call."""
    return [
        name for name, works_on in CALLBACKS.items() if not route & works_on and _is_written_by_user(callback, name)
    ]


def _is_written_by_user(callback: type, method: str) -> bool:
    """Say whether the callback's method is neither RLlib's nor ours.

    Ours have episode methods for the stock runner's sake. The other runners keep the same tally themselves.
    """
    if _is_ours(callback) or not hasattr(callback, method):
        return False
    inherited = [getattr(RLlibCallback, method), getattr(RewardComponentCallback, method)]
    return getattr(callback, method) not in inherited


def _objections_to_model(config: AlgorithmConfig, route: Route) -> Iterator[str]:
    spec = config.rl_module_spec
    if not isinstance(spec, RLModuleSpec) or not _is_ours(spec.module_class):
        return
    spec_as_given = settings_of(config)["rl_module_spec"]  # `spec` has RLlib's default catalog filled in.
    if isinstance(spec_as_given, RLModuleSpec) and spec_as_given.catalog_class:
        yield _no_effect("rl_module_spec.catalog_class", "catalog_class")

    model = config.get_rl_module_spec().model_config
    assert isinstance(model, dict)
    unread = [key for key in model if not route & MODEL_KEYS.get(key, NOWHERE) and not _is_harmless(key, model[key])]
    # A `DefaultModelConfig` brings all its keys along. Name those that the user changed, or else only the first.
    defaults = asdict(DefaultModelConfig())
    changed = [key for key in unread if key not in defaults or model[key] != defaults[key]]
    for key in changed or unread[:1]:
        yield _no_effect(f'model_config["{key}"]', key)


def _objections_to_parts(config: AlgorithmConfig, required: Mapping[str, type]) -> Iterator[str]:
    spec = config.rl_module_spec
    given = {
        "env_runner_cls": config.env_runner_cls,
        "learner_class": settings_of(config)["learner_class"],
        "rl_module_spec": spec.module_class if isinstance(spec, RLModuleSpec) else None,
    }
    for name, base in required.items():
        cls = given[name]
        if not (isinstance(cls, type) and issubclass(cls, base)):
            yield f"{name} must have {base.__module__}.{base.__name__} or a subclass of it."


def _objections_to_values(config: AlgorithmConfig, route: Route) -> Iterator[str]:
    """Refuse settings that this route does read, but that have no effect with this value or beside another setting."""
    settings = settings_of(config)
    if not isinstance(config.env, str | None):
        yield 'env must be an id, as in an experiment file: "CartPole-v1", "module:Class" or "./file.py:Class".'

    if route & SETTINGS["train_batch_size"]:
        was_set = config.train_batch_size != type(config)().train_batch_size
        if was_set and config.train_batch_size != config.total_train_batch_size:
            yield "train_batch_size would have no effect. Use train_batch_size_per_learner."

    if _is_ours(settings["learner_class"]):
        for key in config.learner_config_dict.keys() - {LIMIT_KEY}:
            yield f'learner_config_dict["{key}"] would have no effect. {suggest(key, [LIMIT_KEY])}'

    if route & STOCK_LEARNER:
        if settings["use_kl_loss"] and not settings["kl_coeff"]:
            yield "use_kl_loss would have no effect while kl_coeff is 0. Set that too."
        if config.torch_compile_learner and config.torch_compile_learner_what_to_compile != "complete_update":
            yield 'torch_compile_learner would have no effect unless its what_to_compile is "complete_update".'

    if route & STOCK_LEARNER and isinstance(settings["clip_param"], list):
        yield "clip_param can be a schedule only on PPO's array path."

    if Route.ARRAY_PPO in route and config.minibatch_size is None:
        yield "minibatch_size must be a number. For one step an epoch, make it the size of the batch."

    if Route.SEQ2SLATE in route:
        if config.num_learners > 1:
            yield "num_learners may be 1 at most."
        has_baseline_network = config.model_config.get("hidden") is not None
        if settings["baseline"] != has_baseline_network:
            yield 'baseline would have no effect. There is a baseline unless model_config["hidden"] is None.'
