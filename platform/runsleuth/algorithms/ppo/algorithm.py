"""PPO's configs and algorithms. `StockPPO` uses RLlib's runner and learner, and the faster `ArrayPPO` uses ours.

Under `TensorPPO`, the learner steps the env itself.

See Schulman et al. (2017), "Proximal Policy Optimization Algorithms".
"""

from collections.abc import Iterator
from typing import ClassVar

from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.utils.typing import LearningRateOrSchedule

from runsleuth.agents.teachers import TeacherConfig
from runsleuth.algorithms import settings
from runsleuth.algorithms.base import BaseAlgorithm
from runsleuth.algorithms.config import CheckedConfig
from runsleuth.algorithms.ppo.keys import ARRAY_PATH_KEYS, PPOTraining
from runsleuth.algorithms.ppo.learner import ArrayPPOLearner
from runsleuth.algorithms.ppo.tensor_learner import TensorPPOLearner
from runsleuth.algorithms.sampling import ArraySampling
from runsleuth.algorithms.tensor_sampling import TensorSampling
from runsleuth.callbacks.state import announce_phase
from runsleuth.models.base import PolicyModule
from runsleuth.runners.array_runner import ArrayEnvRunner, Fragment, merged_moments
from runsleuth.runners.nonfinite import check_rows
from runsleuth.runners.tensor_runner import TensorEnvRunner

ON_BOTH_PATHS = (
    settings.WITH_ENV
    | settings.POLICY_MODULE
    | settings.keys_of(PPOTraining) - set(ARRAY_PATH_KEYS)
    | settings.names("train_batch_size")
    | settings.model_keys("memory memory_size max_seq_len")
)


class StockPPOConfig(CheckedConfig, PPOConfig):
    """Holds RLlib's PPO settings, and the keys of an experiment's `training` that RLlib has no place for."""

    overlap_sampling: bool

    TRAINING = PPOTraining
    READS = (
        ON_BOTH_PATHS
        | settings.STOCK_RUNNER
        | settings.STOCK_LEARNER
        | settings.names("use_critic sample_timeout_s count_steps_by")
    )
    TITLE = "PPO"

    # These are class defaults too, since a config that the first release stored has none of them.
    adam_epsilon = 1e-8
    target_kl: float | None = None
    vf_clip_range: LearningRateOrSchedule | None = None
    standardize_advantages = "batch"

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or StockPPO)
        self.training(use_kl_loss=False, kl_coeff=0.0)


class ArrayPPOConfig(StockPPOConfig):
    """Holds the same settings, and refuses those that the array path does not read."""

    teacher: TeacherConfig | None = None

    READS = (
        ON_BOTH_PATHS | settings.keys_of(PPOTraining) | settings.model_keys("normalize_observations normalize_rewards")
    )
    TITLE = "PPO on the array path"
    REQUIRED_PARTS: ClassVar = {
        "env_runner_cls": ArrayEnvRunner,
        "learner_class": ArrayPPOLearner,
        "rl_module_spec": PolicyModule,
    }

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or ArrayPPO)

    def objections(self) -> Iterator[str]:
        """Also refuse RLlib's way of asking for one minibatch."""
        yield from super().objections()
        if self.minibatch_size is None:
            yield "minibatch_size must be a number. For one step an epoch, make it the size of the batch."


class TensorPPOConfig(ArrayPPOConfig):
    """Holds the same settings for a tensor env, whose sampling cannot overlap the update."""

    READS = ArrayPPOConfig.READS - {"overlap_sampling"}
    TITLE = "PPO on a tensor env"
    REQUIRED_PARTS: ClassVar = {
        "env_runner_cls": TensorEnvRunner,
        "learner_class": TensorPPOLearner,
        "rl_module_spec": PolicyModule,
    }

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or TensorPPO)


class StockPPO(BaseAlgorithm, PPO):
    """Runs RLlib's PPO, and needs no Ray cluster when all its work is in this process."""

    @classmethod
    def get_default_config(cls) -> StockPPOConfig:
        """Return a new config for this algorithm."""
        return StockPPOConfig(cls)

    def training_step(self) -> None:
        """Wait until some runner is healthy, and then sample and train as RLlib does."""
        while self.config.num_env_runners and not self.env_runner_group.num_healthy_remote_workers():
            self.check_for_runners()
            if self.restore_env_runners(self.env_runner_group):
                announce_phase(self)
        super().training_step()
        check_rows(self.metrics, self.config.env)
        self.check_for_runners()


class ArrayPPO(ArraySampling, StockPPO):
    """Runs PPO with runners that return arrays, in which the advantages are already computed."""

    config: ArrayPPOConfig  # type: ignore[assignment]

    @classmethod
    def get_default_config(cls) -> ArrayPPOConfig:
        """Return a new config for this algorithm."""
        return ArrayPPOConfig(cls)

    @property
    def overlaps_sampling(self) -> bool:
        """Say whether the config asks for the next batch to be sampled during the update."""
        return self.config.overlap_sampling

    def training_step(self) -> None:
        """Sample a batch, and train on it."""
        options = {"env_steps": self.env_steps} if self.config.teacher else {}
        fragments: list[Fragment] = self.sample_batch(self.config.total_train_batch_size, **options)
        check_rows(self.metrics, self.config.env)
        self.learn_from(*(fragment.columns for fragment in fragments), moments=merged_moments(fragments))


class TensorPPO(TensorSampling, StockPPO):
    """Runs PPO with learners that each step their own copies of a tensor env."""

    config: TensorPPOConfig  # type: ignore[assignment]

    @classmethod
    def get_default_config(cls) -> TensorPPOConfig:
        """Return a new config for this algorithm."""
        return TensorPPOConfig(cls)

    def training_step(self) -> None:
        """Tell any teacher how far the run is, and then sample and train."""
        env_steps = self.env_steps
        if self.config.teacher:
            self.ask_learners(lambda learner: learner.env_runner.reach(env_steps))
        super().training_step()
