"""Finds the settings of a config that would have no effect, by the verdicts in `setting_verdicts`."""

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
from runsleuth.rllib.setting_verdicts import (
    ADVICE,
    ALREADY_SO,
    CALLBACKS,
    MODEL_KEYS,
    NOWHERE,
    SETTINGS,
    STOCK_LEARNER,
    STOCK_RUNNER,
    Route,
)

SET_FOR_EVALUATION = ("in_evaluation", "batch_mode", "rollout_fragment_length")  # by RLlib, in its copy of a config
STOCK_ADVICE = "It needs RLlib's own runner and learner, which appo has."


def settings_of(config: AlgorithmConfig) -> dict[str, Any]:
    """Return a config's attributes, under the names that the verdicts use."""
    settings = {name.lstrip("_"): value for name, value in vars(config).items()}
    settings["policies"] = set(config.policies)  # their specs change form when a config is stored
    return settings


def _is_ours(kind: type | None) -> bool:
    """Say whether the class is one of ours. A user's own, even a subclass, may read any key that it likes."""
    return kind is not None and kind.__module__.startswith("runsleuth.")


def _is_already_so(name: str, value: object) -> bool:
    return name in ALREADY_SO and value is ALREADY_SO[name]


def _no_effect(shown: str, name: str, routes: Route = NOWHERE) -> str:
    advice = ADVICE.get(name, STOCK_ADVICE if routes in (STOCK_RUNNER, STOCK_LEARNER) else "")
    return f"{shown} would have no effect. {advice}".strip()


def _attributes(config: AlgorithmConfig, route: Route) -> Iterator[str]:
    defaults = settings_of(type(config)())
    for name, value in settings_of(config).items():
        if name not in defaults or name not in SETTINGS:
            continue  # It is an attribute of the user's own.
        if route & SETTINGS[name] or value == defaults[name] or _is_already_so(name, value):
            continue
        if config.in_evaluation and name in SET_FOR_EVALUATION:
            continue
        if name == "model":
            changed = [key for key in value if value[key] != defaults[name].get(key)]
            yield from (_no_effect(f'model["{key}"]', key) for key in changed if not _is_already_so(key, value[key]))
        else:
            yield _no_effect(name, name, SETTINGS[name])


def _evaluation_overrides(config: AlgorithmConfig) -> Iterator[str]:
    if not isinstance(config.evaluation_config, dict):
        return  # A whole config is checked when RLlib validates it.
    settings = settings_of(config)
    for key, value in config.evaluation_config.items():
        name = key.lstrip("_")
        if name not in settings or name not in SETTINGS or Route.EVALUATION in SETTINGS[name]:
            continue
        if value != settings[name] and not _is_already_so(name, value):
            yield _no_effect(f'evaluation_config["{name}"]', name)


def _callbacks(config: AlgorithmConfig, route: Route) -> Iterator[str]:
    # Ours have episode methods for the stock runner's sake. The other runners keep the same tally themselves.
    for factory in force_list(config.callbacks_class):
        kind = callback_class(factory)
        for name, routes in CALLBACKS.items():
            provided = [getattr(base, name) for base in (RLlibCallback, RewardComponentCallback)]
            is_users = hasattr(kind, name) and getattr(kind, name) not in provided and not _is_ours(kind)
            if is_users and not route & routes:
                yield _no_effect(f"{kind.__name__}.{name}", name, routes)


def _model(config: AlgorithmConfig, route: Route) -> Iterator[str]:
    spec = config.rl_module_spec
    if not isinstance(spec, RLModuleSpec) or not _is_ours(spec.module_class):
        return
    if getattr(settings_of(config)["rl_module_spec"], "catalog_class", None):
        yield _no_effect("rl_module_spec.catalog_class", "catalog_class")

    model = config.get_rl_module_spec().model_config
    assert isinstance(model, dict)
    unread = [key for key in model if not (route & MODEL_KEYS.get(key, NOWHERE) or _is_already_so(key, model[key]))]
    # A `DefaultModelConfig` brings all its keys along. The user will know those that were changed.
    defaults = asdict(DefaultModelConfig())
    changed = [key for key in unread if key not in defaults or model[key] != defaults[key]]
    yield from (_no_effect(f'model_config["{key}"]', key) for key in changed or unread[:1])


def _parts(config: AlgorithmConfig, required: Mapping[str, type]) -> Iterator[str]:
    given = {
        "env_runner_cls": config.env_runner_cls,
        "learner_class": settings_of(config)["learner_class"],
        "rl_module_spec": getattr(config.rl_module_spec, "module_class", None),
    }
    for name, base in required.items():
        kind = given[name]
        if not (isinstance(kind, type) and issubclass(kind, base)):
            yield f"{name} must have {base.__module__}.{base.__name__} or a subclass of it."


def _combinations(config: AlgorithmConfig, route: Route) -> Iterator[str]:
    """Yield the settings that are read on this route, and that have no effect with the value or the company given."""
    settings = settings_of(config)
    if not isinstance(config.env, str | None):
        yield 'env must be an id, as in an experiment file: "CartPole-v1", "module:Class" or "./file.py:Class".'
    total_was_set = route & SETTINGS["train_batch_size"] and config.train_batch_size != type(config)().train_batch_size
    if total_was_set and config.train_batch_size != config.total_train_batch_size:
        yield "train_batch_size would have no effect. Use train_batch_size_per_learner."
    if _is_ours(settings["learner_class"]):
        for key in config.learner_config_dict.keys() - {LIMIT_KEY}:
            yield f'learner_config_dict["{key}"] would have no effect. {suggest(key, [LIMIT_KEY])}'
    if route & STOCK_LEARNER and settings["use_kl_loss"] and not settings["kl_coeff"]:
        yield "use_kl_loss would have no effect while kl_coeff is 0. Set that too."
    compiles_update = config.torch_compile_learner_what_to_compile == "complete_update"
    if route & STOCK_LEARNER and config.torch_compile_learner and not compiles_update:
        yield 'torch_compile_learner would have no effect unless its what_to_compile is "complete_update".'
    if Route.ARRAY_PPO in route and config.minibatch_size is None:
        yield "minibatch_size must be a number. For one step an epoch, make it the size of the batch."
    if Route.SEQ2SLATE in route and config.num_learners > 1:
        yield "num_learners may be 1 at most."
    if Route.SEQ2SLATE in route and settings["baseline"] != (config.model_config.get("hidden") is not None):
        yield 'baseline would have no effect. There is a baseline unless model_config["hidden"] is None.'


def objections(config: AlgorithmConfig, route: Route, required: Mapping[str, type]) -> list[str]:
    """Return a sentence for each setting that `route` cannot honour. `required` has the base class of each part."""
    if config.in_evaluation:
        route |= Route.EVALUATION
        required = {}
    return [
        *_attributes(config, route),
        *_evaluation_overrides(config),
        *_callbacks(config, route),
        *_model(config, route),
        *_parts(config, required),
        *_combinations(config, route),
    ]
