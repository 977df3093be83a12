"""RLlib's APPO on its stock runners, with our module and the clip."""

import copy
from typing import Any

from ray.rllib.algorithms.appo import APPO, APPOConfig
from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
from ray.rllib.core import COMPONENT_RL_MODULE
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.rl_module.apis import TARGET_NETWORK_ACTION_DIST_INPUTS, TargetNetworkAPI
from torch import nn

from runsleuth.ray_private import WEIGHTS_AFTER_UPDATE
from runsleuth.rllib.algorithm_base import OwnAlgorithm
from runsleuth.rllib.config_base import CheckedConfig
from runsleuth.rllib.learner_base import OwnLearner
from runsleuth.rllib.module import ActorCritic
from runsleuth.rllib.nonfinite import check_rows
from runsleuth.rllib.setting_verdicts import Route


class TargetedActorCritic(ActorCritic, TargetNetworkAPI):
    """The target is made with the module, so that every copy has the same weights, and checkpoints keep it."""

    def setup(self) -> None:
        super().setup()
        self.target = copy.deepcopy(self).requires_grad_(False)

    def make_target_networks(self) -> None:
        pass

    def get_target_network_pairs(self) -> list[tuple[Any, Any]]:
        return [(_WithoutTarget(self), self.target)]

    def forward_target(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {TARGET_NETWORK_ACTION_DIST_INPUTS: self.target.forward_inference(batch)[Columns.ACTION_DIST_INPUTS]}


class _WithoutTarget(nn.Module):
    def __init__(self, module: TargetedActorCritic) -> None:
        super().__init__()
        self._module = module

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: value for name, value in self._module.state_dict().items() if not name.startswith("target.")}


class ClippedAPPOLearner(OwnLearner, APPOTorchLearner):  # type: ignore[misc]
    def update(self, training_data: Any, *, return_state: bool = False, **options: Any) -> Any:  # type: ignore[override]
        """In the caller's thread. In RLlib's learner thread an error would hang the run, and a checkpoint could
        catch the weights and the optimizer at different steps. The runners still never wait for it.
        """
        results = Learner.update(self, training_data=training_data, **options)
        return results | {WEIGHTS_AFTER_UPDATE: self.get_state(components=COMPONENT_RL_MODULE)}


class ClippedAPPOConfig(CheckedConfig, APPOConfig):
    """RLlib's settings, for a learner that has no queue."""

    ROUTE = Route.APPO
    TITLE = "APPO"

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or ClippedAPPO)
        # With these, `target_network_update_freq` counts updates.
        self.training(use_circular_buffer=False, circular_buffer_num_batches=1, circular_buffer_iterations_per_batch=1)


class ClippedAPPO(OwnAlgorithm, APPO):
    @classmethod
    def get_default_config(cls) -> ClippedAPPOConfig:
        return ClippedAPPOConfig(cls)

    def training_step(self) -> None:
        super().training_step()
        check_rows(self)
        self.check_for_runners()
