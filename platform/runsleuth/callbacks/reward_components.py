"""The callback that pools reward components over all runners. It works on any env."""

from collections import defaultdict
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm

from runsleuth.callbacks.base import TallyCallback
from runsleuth.callbacks.state import driver_state
from runsleuth.callbacks.totals import EpisodeTotals, pool
from runsleuth.envs.resolver import COMPONENTS_KEY, METRICS_KEY


class RewardComponentCallback(TallyCallback):
    """Adds these keys to each result. They cover the episodes that ended in the iteration, on any runner.

    - `episodes` is their number. If it is 0, the other keys are absent.
    - `episode_return` is their mean return, and `episode_length` their mean number of steps.
    - `reward_components` has each component's mean for one episode. What the env left unexplained is `unattributed`.
    - `success_rate` is the share of successes, among the episodes that said whether they succeeded.
    - `metrics` has the mean of each entry of `info["metrics"]`, among the episodes whose last step had it.
    - `policies` has each policy's `<name>/episode_return` and `<name>/success_rate`, on a PettingZoo env.
    - `best_worker` has the `index` of the runner that earned most for each step, and its `reward_per_step`.
    """

    def on_train_result(self, *, algorithm: Algorithm, result: dict[str, Any], **kwargs: Any) -> None:
        """Pool the runners' totals, and add their means to the result."""
        by_worker = _pool_by_worker(driver_state(algorithm).receive_totals(result))
        pooled = pool(by_worker.values())
        result["episodes"] = pooled.episodes
        if not pooled.episodes:
            return
        result[METRICS_KEY] = {}
        for column, mean in pooled.means().items():
            group, _, name = column.partition("/")
            (result.setdefault(group, {}) if name else result)[name or column] = mean
        result[COMPONENTS_KEY] = {name: total / pooled.episodes for name, total in pooled.attributed().items()}
        result["best_worker"] = _best_worker(by_worker)


def _pool_by_worker(received: list[EpisodeTotals]) -> dict[int, EpisodeTotals]:
    parts_by_worker = defaultdict(list)
    for totals in received:
        parts_by_worker[totals.worker].append(totals)
    return {worker: pool(parts) for worker, parts in parts_by_worker.items()}


def _best_worker(by_worker: dict[int, EpisodeTotals]) -> dict[str, object]:
    with_episodes = [worker for worker, totals in by_worker.items() if totals.steps]
    index = max(with_episodes, key=lambda worker: by_worker[worker].returns / by_worker[worker].steps)
    best = by_worker[index]
    reward_per_step = {name: total / best.steps for name, total in best.attributed().items()}
    return {"index": index, "reward_per_step": reward_per_step}
