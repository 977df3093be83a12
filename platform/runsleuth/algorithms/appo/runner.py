"""APPO's array runner. It lays a rollout out as RLlib's V-trace reads it: one trajectory after another."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
from ray.rllib.core.columns import Columns
from torch import Tensor

from runsleuth.runners.array_runner import Array, ArrayEnvRunner, Fragment
from runsleuth.runners.fragments import Transitions
from runsleuth.runners.transport import Table

PLACE = "place"  # rises by 1 from a step to the next of its episode, and by more to any other
NEXT_VALUE = "next_value"


class TrajectoryRunner(ArrayEnvRunner):
    """Returns its rows env by env, in order of time, with their rewards and the ends of their trajectories."""

    def added_columns(self, columns: dict[str, Array], inputs: Tensor, steps: Transitions) -> dict[str, Array]:
        """Return what `sample` needs to cut the rows into trajectories. Each column is [steps * envs]."""
        ended = steps.ended.T.clone()  # [envs, steps]
        ended[:, -1] = True
        places = (1 + ended.long()).flatten().cumsum(dim=0).view(ended.shape) - ended.long()
        return {
            PLACE: places.T.flatten().numpy(),
            NEXT_VALUE: steps.next_values.masked_fill(steps.terminated, 0).flatten().numpy(),
            Columns.REWARDS: steps.rewards.float().flatten().numpy(),
        }

    def sample(self, *, num_timesteps: int | None = None, **options: Any) -> Fragment:  # type: ignore[override]
        """Return a fragment in which every trajectory ends as if its episode had terminated.

        Where it has not, as at a time limit or the rollout's end, the last reward includes the discounted value of
        what follows. The runner's weights give that value.
        """
        envs = self.config.num_envs_per_env_runner  # `num_envs` is 0 when the driver first stands in for dead runners.
        fragment = super().sample(num_timesteps=num_timesteps or self.config.get_rollout_fragment_length() * envs)
        table = cast(Table, fragment.columns)
        order = table[PLACE].argsort()
        rows = {name: column[order] for name, column in table.items()}
        is_last = np.diff(rows.pop(PLACE), append=0) != 1
        rows[Columns.REWARDS] += self.config.gamma * rows.pop(NEXT_VALUE) * is_last
        rows[Columns.TERMINATEDS] = is_last
        return replace(fragment, columns=rows)
