"""SHAC's RLlib config and algorithm."""

from typing import ClassVar

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import ALL_MODULES
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.metrics import LEARNER_RESULTS

from runsleuth.algorithms import settings
from runsleuth.algorithms.config import CheckedConfig
from runsleuth.algorithms.shac.keys import SHACTraining
from runsleuth.algorithms.shac.learner import SHACLearner
from runsleuth.algorithms.shac.module import SHACModule
from runsleuth.algorithms.tensor_sampling import TensorSampling
from runsleuth.errors import InputError, WorkError
from runsleuth.runners.tensor_runner import TensorEnvRunner


class SHACConfig(CheckedConfig):
    """Holds the keys of an experiment's `training` as attributes."""

    windows_per_iteration: int

    TRAINING = SHACTraining
    READS = (
        settings.WITH_ENV
        | settings.keys_of(TRAINING)
        | settings.model_keys("log_std_init normalize_observations normalize_rewards")
    )
    TITLE = "SHAC"
    REQUIRED_PARTS: ClassVar = {
        "env_runner_cls": TensorEnvRunner,
        "learner_class": SHACLearner,
        "rl_module_spec": SHACModule,
    }

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or SHAC)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        """Return the spec of our own module."""
        return RLModuleSpec(SHACModule)


class SHAC(TensorSampling, Algorithm):
    """Short-horizon actor-critic, which differentiates through the env's own steps."""

    config: SHACConfig
    _had_gradient: bool | None = None  # None before this process's first iteration

    @classmethod
    def get_default_config(cls) -> SHACConfig:
        """Return a new config for this algorithm."""
        return SHACConfig(cls)

    def training_step(self) -> None:
        """Sample and train on each of an iteration's windows in turn."""
        try:
            for _ in range(self.config.windows_per_iteration):
                self.sample_and_learn()
        except (InputError, WorkError):
            self._sync_weights()  # If they are not finite, this raises an error that does not blame the env.
            raise
        self._sync_weights()
        largest_adjoint = self.metrics.peek((LEARNER_RESULTS, ALL_MODULES, "action_adjoint_preclip_max_norm"))
        self._had_gradient = self._had_gradient or bool(largest_adjoint > 0)

    def closing_warning(self) -> str | None:
        """Warn if no action has had a gradient."""
        if self._had_gradient is False:
            return "No action changed a reward within its window, so nothing was learned. Raise training.horizon."
        return None
