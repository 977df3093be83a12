"""RLlib's asynchronous PPO, with our runners, our module and the adjoint clip.

See Luo et al. (2020), "IMPACT: Importance Weighted Asynchronous Architectures with Clipped Target Networks".
"""

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.appo import APPO, APPOConfig

from runsleuth.algorithms import settings
from runsleuth.algorithms.appo.keys import APPOTraining
from runsleuth.algorithms.appo.runner import TrajectoryRunner
from runsleuth.algorithms.base import BaseAlgorithm
from runsleuth.algorithms.config import CheckedConfig
from runsleuth.algorithms.setting_checks import unread_settings
from runsleuth.models.base import PolicyModule
from runsleuth.runners.nonfinite import check_rows
from runsleuth.runners.stock_runner import StockEnvRunner

NEED_EPISODES = (settings.STOCK_RUNNER - {"rollout_fragment_length"}) | settings.names(
    "learner_connector add_default_connectors_to_learner_pipeline num_aggregator_actors_per_learner"
)


class ClippedAPPOConfig(CheckedConfig, APPOConfig):
    """Holds RLlib's APPO settings, for a learner that has no queue."""

    TRAINING = APPOTraining
    READS = (
        settings.WITH_ENV
        | settings.POLICY_MODULE
        | settings.STOCK_RUNNER
        | settings.STOCK_LEARNER
        | settings.keys_of(TRAINING)
        | settings.names(
            """tau vtrace_clip_rho_threshold vtrace_clip_pg_rho_threshold timeout_s_sampler_manager
            max_requests_in_flight_per_env_runner max_requests_in_flight_per_learner num_aggregator_actors_per_learner
            max_requests_in_flight_per_aggregator_actor use_env_runner_state_server
            env_runner_state_server_max_concurrency"""
        )
    )
    TITLE = "APPO"

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or ClippedAPPO)
        # With these, `target_network_update_freq` counts updates.
        self.training(use_circular_buffer=False, circular_buffer_num_batches=1, circular_buffer_iterations_per_batch=1)

    def validate(self) -> None:
        """Change to RLlib's own runner if a setting or the module needs it, and then check the settings."""
        if self.env_runner_cls is TrajectoryRunner and self._needs_episodes():
            self.env_runners(env_runner_cls=StockEnvRunner)
        super().validate()

    def _needs_episodes(self) -> bool:
        module_class = getattr(self.rl_module_spec, "module_class", object)
        return not issubclass(module_class, PolicyModule) or any(unread_settings(self, self.READS - NEED_EPISODES))


class ClippedAPPO(BaseAlgorithm, APPO):
    """Runs RLlib's APPO, and stops when its samples are mostly non-finite or its runners are gone for good."""

    @classmethod
    def get_default_config(cls) -> ClippedAPPOConfig:
        """Return a new config for this algorithm."""
        return ClippedAPPOConfig(cls)

    @staticmethod
    def needs_ray(config: AlgorithmConfig) -> bool:
        """Say yes, since RLlib's APPO passes even local samples through Ray's object store."""
        return True

    def training_step(self) -> None:
        """Sample and train as RLlib does, and then check the rows and the runners."""
        super().training_step()
        check_rows(self.metrics, self.config.env)
        self.check_for_runners()
