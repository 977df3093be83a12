"""The base of our RLlib configs. It refuses, by name, any setting that the algorithm would ignore."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from ray.rllib.algorithms.algorithm_config import DEPRECATED_VALUE, AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils import force_list
from ray.rllib.utils.from_config import NotProvided

from runsleuth.algorithms.setting_checks import is_ours, settings_of, unread_settings
from runsleuth.algorithms.settings import EVALUATION_RUNNER, STOCK_LEARNER, STOCK_RUNNER, Names, keys_of
from runsleuth.callbacks.base import is_runsleuth_callback
from runsleuth.errors import InputError, suggest
from runsleuth.learners.adjoint_clip import LIMIT_KEY
from runsleuth.learners.group import CachingLearnerGroup
from runsleuth.models.actor_critic import ActorCritic
from runsleuth.runners.array_runner import ArrayEnvRunner
from runsleuth.runners.stock_runner import StockEnvRunner
from runsleuth.runners.tensor_runner import TensorEnvRunner
from runsleuth.schema.fields import Section

logger = logging.getLogger(__name__)


class CheckedConfig(AlgorithmConfig):
    """Refuses the settings that would have no effect. List it before the RLlib config that it extends.

    A setting that is not in `READS` must keep the value that `__init__` gives it.
    """

    TRAINING: ClassVar[type[Section]]  # the keys of an experiment's `training`, each of which is an attribute here
    READS: ClassVar[Names]  # the settings that its algorithm, runner and learner read
    TITLE: ClassVar[str]  # the algorithm's name in messages
    REQUIRED_PARTS: ClassVar[Mapping[str, type]] = {}  # by setting, the base class that its value must have

    env: str  # type: ignore[assignment]  # `validate` refuses any other type. Seq2Slate has no env, and leaves it None.

    # False in a config that was stored before settings were checked. It may hold ignored ones, and must still load.
    refuses_ignored_settings = False

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class)
        self.refuses_ignored_settings = True
        for key in keys_of(self.TRAINING) - settings_of(self).keys():  # those that RLlib does not have
            setattr(self, key, self.TRAINING.model_fields[key].get_default())
        self.env_runners(sample_timeout_s=None)
        if not self.READS >= STOCK_RUNNER:  # No connector runs, so there is no connector state to synchronise.
            self.env_runners(merge_env_runner_states=False, broadcast_env_runner_states=False)

    def get_state(self) -> dict[str, Any]:
        """Return the settings, including any that is -1, which RLlib would take for its deprecation marker and drop."""
        defaults = vars(type(self)())
        numbers = {name: value for name, value in vars(self).items() if isinstance(value, int | float)}
        dropped = {name: value for name, value in numbers.items() if value == DEPRECATED_VALUE != defaults.get(name)}
        return super().get_state() | dropped

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Any:
        """Rebuild a stored config. An older checkpoint may name a base class of the algorithm's current config."""
        stored_class = state["class"]
        config_class = cls if issubclass(cls, stored_class) else stored_class
        return super().from_state({"refuses_ignored_settings": False, **state, "class": config_class})

    def validate(self) -> None:
        """Raise a `ValueError` that names each setting which would have no effect."""
        sentences = list(self.objections())
        if sentences:
            message = f"runsleuth's {self.TITLE} cannot honour this config: " + " ".join(sentences)
            if self.refuses_ignored_settings and settings_of(self)["validate_config"]:
                raise InputError(message)
            if not self.in_evaluation:
                logger.warning(message)
        super().validate()

    def objections(self) -> Iterator[str]:
        """Yield a sentence for each setting that cannot be honoured. A subclass adds those of its own algorithm."""
        if self.in_evaluation:
            yield from unread_settings(self, self.READS | EVALUATION_RUNNER | {"in_evaluation"})
        else:
            yield from unread_settings(self, self.READS)
            yield from self._wrong_classes()
        if not isinstance(self.env, str | None):
            yield 'env must be an id, as in an experiment file: "CartPole-v1", "module:Class" or "./file.py:Class".'
        if is_ours(settings_of(self)["learner_class"]):
            for key in self.learner_config_dict.keys() - {LIMIT_KEY}:
                yield f'learner_config_dict["{key}"] would have no effect. {suggest(key, [LIMIT_KEY])}'
        was_set = "train_batch_size" in self.READS and self.train_batch_size != type(self)().train_batch_size
        if was_set and self.train_batch_size != self.total_train_batch_size:
            yield "train_batch_size would have no effect. Use train_batch_size_per_learner."
        if self.READS >= STOCK_LEARNER:
            yield from self._objections_of_stock_learner()

    def _wrong_classes(self) -> Iterator[str]:
        settings = settings_of(self) | {"rl_module_spec": getattr(self.rl_module_spec, "module_class", None)}
        for name, base in self.REQUIRED_PARTS.items():
            given = settings[name]
            if not (isinstance(given, type) and issubclass(given, base)):
                yield f"{name} must have {base.__module__}.{base.__name__} or a subclass of it."

    def _objections_of_stock_learner(self) -> Iterator[str]:
        settings = settings_of(self)
        if settings["use_kl_loss"] and not settings["kl_coeff"]:
            yield "use_kl_loss would have no effect while kl_coeff is 0. Set that too."
        if self.torch_compile_learner and self.torch_compile_learner_what_to_compile != "complete_update":
            yield 'torch_compile_learner would have no effect unless its what_to_compile is "complete_update".'
        if isinstance(settings["clip_param"], list):
            yield "clip_param can be a schedule only on PPO's array path."

    def get_default_rl_module_spec(self) -> Any:
        """Return the spec of our built-in module, or of RLlib's own where its learner trains it."""
        return super().get_default_rl_module_spec() if self.READS >= STOCK_LEARNER else RLModuleSpec(ActorCritic)

    def rl_module(self, *, model_config: Any = NotProvided, rl_module_spec: Any = NotProvided, **others: Any) -> Self:
        """Merge a `model_config` dict into the current one. RLlib would replace it."""
        if isinstance(rl_module_spec, RLModuleSpec) and rl_module_spec.model_config == model_config:
            # The spec's copy would override every later `model_config`.
            rl_module_spec = replace(rl_module_spec, model_config=None)
        if isinstance(model_config, dict):
            model_config = self.model_config | model_config
        return super().rl_module(model_config=model_config, rl_module_spec=rl_module_spec, **others)

    def callbacks(self, callbacks_class: Any = NotProvided, **functions: Any) -> Self:
        """Set the callbacks. Ours, which run the curriculum, are kept unless the given classes include one of them."""
        if callbacks_class is not NotProvided:
            given = force_list(callbacks_class)
            ours = [factory for factory in force_list(self.callbacks_class) if is_runsleuth_callback(factory)]
            if ours and not any(is_runsleuth_callback(factory) for factory in given if callable(factory)):
                callbacks_class = [*ours, *given]
        return super().callbacks(callbacks_class, **functions)

    def build_learner_group(
        self, *, env: Any = None, spaces: Any = None, rl_module_spec: Any = None, **options: Any
    ) -> CachingLearnerGroup:
        """Build our own subclass of RLlib's learner group."""
        spec = rl_module_spec or self.get_multi_rl_module_spec(env=env, spaces=spaces)
        return CachingLearnerGroup(config=self.copy(), module_spec=spec, update_rows=self.update_rows(), **options)

    def update_rows(self) -> int | None:
        """Return the number of rows in one optimizer step, or None if it varies. It sets an update's threads."""
        keys = ("minibatch_size", "batch_size", "train_batch_size_per_learner")
        return next((getattr(self, key) for key in keys if key in self.TRAINING.model_fields), None)

    def get_evaluation_config_object(self) -> AlgorithmConfig | None:
        """Return the config of the evaluation's runners, which must produce RLlib's episodes."""
        evaluation = super().get_evaluation_config_object()
        if evaluation is None:
            return None
        if evaluation.env_runner_cls and issubclass(evaluation.env_runner_cls, ArrayEnvRunner | TensorEnvRunner):
            evaluation.env_runner_cls = StockEnvRunner
        overrides: object = self.evaluation_config or {}
        if isinstance(overrides, dict) and "num_envs_per_env_runner" not in overrides:
            # RLlib takes the first episodes that end. Among many envs, those are the shortest.
            evaluation.num_envs_per_env_runner = 1
        return evaluation
