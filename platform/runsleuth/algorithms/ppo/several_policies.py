"""PPO for several policies. They are one module, so that weights, optimizer and checkpoints are those of any run.

Each policy is trained on its own agents' rows alone, as in Yu et al. (2022), "The Surprising Effectiveness of PPO in
Cooperative Multi-Agent Games".
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any, cast

from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from torch import Tensor, nn

from runsleuth.algorithms import settings
from runsleuth.algorithms.ppo.algorithm import ArrayPPO, ArrayPPOConfig
from runsleuth.algorithms.ppo.learner import ArrayPPOLearner
from runsleuth.envs.adapter import POLICIES, SpaceAdapter
from runsleuth.envs.critic_only import CRITIC_ONLY
from runsleuth.models.actor_critic import ActorCritic
from runsleuth.models.base import PolicyModule
from runsleuth.runners.array_runner import Fragment, merged_moments
from runsleuth.runners.nonfinite import check_rows
from runsleuth.runners.transport import Table, concatenated


class SeveralPolicies(PolicyModule):
    """Holds an `ActorCritic` for each interface in `model_config["policies"]`. They share the other settings."""

    in_training: int | None = None  # the index of the policy that the learner is updating

    def setup(self) -> None:
        """Build the policies."""
        self.initial_state = None
        self.policies = nn.ModuleList()
        for interface in self.model_config[POLICIES].values():
            adapter = SpaceAdapter(interface)
            own = {"observation": interface["observation"], CRITIC_ONLY: interface[CRITIC_ONLY]}
            spaces = {"observation_space": adapter.observations.space, "action_space": adapter.actions.space}
            self.policies.append(ActorCritic(**spaces, model_config=self.model_config | own))

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        assert self.in_training is not None
        return cast(ActorCritic, self.policies[self.in_training]).forward_train(batch)


class SeveralPoliciesLearner(ArrayPPOLearner):
    """Runs PPO's epochs for one policy after another, and reports each metric's mean over them."""

    @property
    def network(self) -> nn.Module:
        """Return the policy that is being updated, or at other times the whole module."""
        whole = cast(SeveralPolicies, super().network)
        return whole if whole.in_training is None else whole.policies[whole.in_training]

    def _each_policy(self) -> Iterator[int]:
        """Make each policy the `network` in turn."""
        whole = cast(SeveralPolicies, self.network)
        try:
            for whole.in_training in range(len(whole.policies)):  # noqa: B020
                yield whole.in_training
        finally:
            whole.in_training = None

    def build(self) -> None:
        """Build the learner, and a fused update for each policy that can have one."""
        super().build()
        self._fused_updates = [self._new_fused_update() for _ in self._each_policy()]

    def update(self, *, training_data: TrainingData, timesteps: dict[str, Any], moments: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Train on one batch. Its rows and its `moments` are by the policy's index."""
        assert training_data.batch is not None
        self._reported: dict[str, list[float]] = defaultdict(list)
        for index in self._each_policy():
            self._fused = self._fused_updates[index]
            self.train_on(self.on_device(dict(training_data.batch[str(index)])), timesteps, moments[index])
        super().report({name: fmean(values) for name, values in self._reported.items()})
        return super().end_arrays({}, timesteps)

    def report(self, values: dict[str, float]) -> None:
        """Keep one policy's values for the mean."""
        for name, value in values.items():
            self._reported[name].append(value)

    def end_arrays(self, metrics: Mapping[str, Tensor], timesteps: dict[str, Any]) -> dict[str, Any]:
        """Finish one policy's update. The schedules advance only after the last."""
        self.report({name: value.item() for name, value in metrics.items()})
        return {}


class SeveralPoliciesPPOConfig(ArrayPPOConfig):
    """Holds the same settings, and the policies' interfaces."""

    READS = ArrayPPOConfig.READS | settings.model_keys(POLICIES)


class SeveralPoliciesPPO(ArrayPPO):
    """Runs PPO with runners that return a fragment for each policy."""

    @classmethod
    def get_default_config(cls) -> SeveralPoliciesPPOConfig:
        """Return a new config for this algorithm."""
        return SeveralPoliciesPPOConfig(cls)

    def training_step(self) -> None:
        """Sample a batch, and train on it."""
        steps = self.config.total_train_batch_size
        by_policy: list[tuple[Fragment, ...]] = list(zip(*self.sample_batch(steps), strict=True))
        check_rows(self.metrics, self.config.env)
        tables = [concatenated([cast(Table, fragment.columns) for fragment in each]) for each in by_policy]
        batch = MultiAgentBatch({str(index): SampleBatch(table) for index, table in enumerate(tables)}, steps)
        self.update_learners(TrainingData(batch=batch), moments=list(map(merged_moments, by_policy)))
