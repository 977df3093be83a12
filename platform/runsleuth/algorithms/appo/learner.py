"""APPO's learner: RLlib's own, with the adjoint clip."""

from typing import Any, cast

import torch
from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from runsleuth.algorithms.ppo.stock_metrics import StockMetricsLearner
from runsleuth.cluster.ray_private import WEIGHTS_AFTER_UPDATE
from runsleuth.learners.base import module_inputs
from runsleuth.runners.array_runner import Fragment
from runsleuth.runners.transport import Table, concatenated


class ClippedAPPOLearner(StockMetricsLearner, APPOTorchLearner):  # type: ignore[misc]
    """RLlib's APPO learner, with the adjoint clip and without its background thread."""

    def update(  # type: ignore[override]
        self, training_data: TrainingData, *, return_state: bool = False, **options: Any
    ) -> dict[str, Any]:
        """Update in the caller's thread, and always return the new weights with the results.

        In RLlib's learner thread an error would hang the run, and a checkpoint could catch the weights and the
        optimizer at different steps. The runners still never wait for an update.
        """
        training_data.solve_refs()
        samples: list[Any] = training_data.episodes or []
        if samples and isinstance(samples[0], Fragment):
            training_data = TrainingData(batch=self._batch_of(samples))
        results = Learner.update(self, training_data=training_data, **options)
        return results | {WEIGHTS_AFTER_UPDATE: self.get_state(components=COMPONENT_RL_MODULE)}

    def _batch_of(self, fragments: list[Fragment]) -> MultiAgentBatch:
        """Join a `TrajectoryRunner`'s fragments into the batch that RLlib's connectors make of episodes."""
        columns = self.on_device(concatenated([cast(Table, fragment.columns) for fragment in fragments]))
        inputs = module_inputs(columns)
        batch = SampleBatch(columns | inputs | {Columns.LOSS_MASK: torch.ones_like(columns[Columns.TERMINATEDS])})
        return MultiAgentBatch({DEFAULT_MODULE_ID: batch}, len(batch))
