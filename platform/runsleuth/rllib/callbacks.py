"""These callbacks pool reward components over all runners, and advance a curriculum. They work on any env.

RLlib builds each callback once on the driver and once in every env runner. What they share is in `callback_state`.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core import COMPONENT_METRICS_LOGGER

from runsleuth.environments.resolver import COMPONENTS_KEY, METRICS_KEY
from runsleuth.rllib.callback_state import announce_phase, driver_state, enter_phase, runner_state, send_totals
from runsleuth.rllib.curriculum import FIRST_STATE, Curriculum
from runsleuth.rllib.tally import EpisodeTally, Totals, pool

CURRICULUM_STATE_KEY = "curriculum_state"  # in RLlib's checkpoints

CallbackFactory = Callable[[], RLlibCallback]  # an entry of a config's `callbacks_class`


class _TallyCallback(RLlibCallback):
    """Feeds the tally of RLlib's stock runner, one step at a time. Our array runners call none of these methods."""

    _tally: EpisodeTally | None = None  # This stays None where another callback feeds the runner's tally.

    def on_episode_start(self, *, env_runner: Any = None, env_index: int, **kwargs: Any) -> None:
        """Begin counting an episode, under the runner's present phase."""
        state = runner_state(env_runner)
        if self._tally is None:
            self._tally = state.claim_tally()
        if self._tally is not None:
            self._tally.begin(env_index, state.phase_index)

    def on_episode_step(self, *, episode: Any, env_index: int, **kwargs: Any) -> None:
        """Count the episode's latest step."""
        if self._tally is not None:
            self._tally.step(
                env_index, reward=episode.get_rewards(-1), info=episode.get_infos(-1), ended=episode.is_done
            )

    def on_sample_end(self, *, env_runner: Any = None, **kwargs: Any) -> None:
        """Send the driver the totals of the episodes that have ended, unless they were played for an evaluation."""
        if self._tally is not None:
            totals = self._tally.take()
            if not env_runner.config.in_evaluation:
                send_totals(env_runner, totals)


class RewardComponentCallback(_TallyCallback):
    """Adds these keys to each result. They cover the episodes that ended in the iteration, on any runner.

    - `episodes` is their number. If it is 0, the other keys are absent.
    - `episode_return` is their mean return, and `episode_length` their mean number of steps.
    - `reward_components` has each component's mean for one episode. What the env left unexplained is `unattributed`.
    - `success_rate` is the share of successes, among the episodes that said whether they succeeded.
    - `metrics` has the mean of each entry of `info["metrics"]`, among the episodes whose last step had it.
    - `best_worker` has the `index` of the runner that earned most for each step, and its `reward_per_step`.
    """

    def on_train_result(self, *, algorithm: Algorithm, result: dict[str, Any], **kwargs: Any) -> None:
        """Pool the runners' totals, and add their means to the result."""
        by_worker = _pool_by_worker(driver_state(algorithm).receive_totals(result))
        pooled = pool(by_worker.values())
        result["episodes"] = pooled.episodes
        if not pooled.episodes:
            return
        result["episode_return"] = pooled.returns / pooled.episodes
        result["episode_length"] = pooled.steps / pooled.episodes
        result[METRICS_KEY] = {name: total / pooled.metric_counts[name] for name, total in pooled.metric_sums.items()}
        result[COMPONENTS_KEY] = {name: total / pooled.episodes for name, total in pooled.attributed().items()}
        if pooled.judged:
            result["success_rate"] = pooled.successes / pooled.judged
        result["best_worker"] = _best_worker(by_worker)


def _pool_by_worker(received: list[Totals]) -> dict[int, Totals]:
    parts_by_worker = defaultdict(list)
    for totals in received:
        parts_by_worker[totals.worker].append(totals)
    return {worker: pool(parts) for worker, parts in parts_by_worker.items()}


def _best_worker(by_worker: dict[int, Totals]) -> dict[str, object]:
    with_episodes = [worker for worker, totals in by_worker.items() if totals.steps]
    index = max(with_episodes, key=lambda worker: by_worker[worker].returns / by_worker[worker].steps)
    best = by_worker[index]
    reward_per_step = {name: total / best.steps for name, total in best.attributed().items()}
    return {"index": index, "reward_per_step": reward_per_step}


class CurriculumCallback(_TallyCallback):
    """Promotes when the latest `window` episodes begun in a phase reach its `promote_at`, and tells every env.

    Give it to RLlib as `functools.partial(CurriculumCallback, phases=[...], window=50)`. It adds to each
    result the `phase` in which the iteration was sampled. Evaluation runners are left alone.
    """

    def __init__(self, phases: Sequence[Mapping[str, Any]], window: int = 50) -> None:
        super().__init__()
        self._curriculum = Curriculum(phases, window)

    def on_algorithm_init(self, *, algorithm: Algorithm, **kwargs: Any) -> None:
        """Make this the algorithm's curriculum, and put the runners into its first phase."""
        driver_state(algorithm).curriculum = self._curriculum
        _keep_in_checkpoints(algorithm, self._curriculum)
        announce_phase(algorithm)

    def on_env_runners_recreated(self, *, algorithm: Algorithm, is_evaluation: bool, **kwargs: Any) -> None:
        """Send the phase again, since a restarted runner has forgotten it."""
        if not is_evaluation:
            announce_phase(algorithm)

    def on_environment_created(self, *, env_runner: Any, **kwargs: Any) -> None:
        """Give the runner's phase to the envs with which it has replaced earlier ones."""
        phase = runner_state(env_runner).phase
        if phase is not None:
            enter_phase(env_runner, phase)

    def on_train_result(self, *, algorithm: Algorithm, result: dict[str, Any], **kwargs: Any) -> None:
        """Add the phase to the result, and promote if the iteration's episodes have earned it."""
        totals = pool(driver_state(algorithm).receive_totals(result))
        result["phase"] = self._curriculum.name
        phase = self._curriculum.phase
        promoted = self._curriculum.observe(totals.episodes_by_phase[phase], totals.returns_by_phase[phase])
        # RLlib does not notice a runner that Ray restarts between two requests, so the totals report those.
        if promoted or totals.runners_without_phase:
            announce_phase(algorithm)
        result.pop(CURRICULUM_STATE_KEY, None)  # An older checkpoint brings it along among the metrics.


def _keep_in_checkpoints(algorithm: Algorithm, curriculum: Curriculum) -> None:
    """Make the curriculum part of the algorithm's state.

    RLlib stores nothing of a callback, and tells one of a restore only under `restore`. But every way to save or to
    restore goes through `get_state` and `set_state`, so those two are wrapped.
    """
    get_other_state = algorithm.get_state
    set_other_state = algorithm.set_state

    def get_state(*args: Any, **options: Any) -> dict[str, Any]:
        return {**get_other_state(*args, **options), CURRICULUM_STATE_KEY: curriculum.get_state()}

    def set_state(state: dict[str, Any]) -> None:
        set_other_state(state)
        if CURRICULUM_STATE_KEY in state:
            curriculum.set_state(state[CURRICULUM_STATE_KEY])
        elif COMPONENT_METRICS_LOGGER in state:  # Older checkpoints have it among the metrics, after a first iteration.
            assert algorithm.metrics is not None
            logged = algorithm.metrics.peek(CURRICULUM_STATE_KEY, default="")
            curriculum.set_state(json.loads(logged) if logged else FIRST_STATE)
        announce_phase(algorithm)

    algorithm.get_state = get_state  # type: ignore[method-assign]
    algorithm.set_state = set_state  # type: ignore[method-assign]


def callback_class(factory: CallbackFactory) -> type:
    """Return the class of the callbacks that an entry of RLlib's `callbacks_class` makes."""
    maker = factory.func if isinstance(factory, partial) else factory
    return maker if isinstance(maker, type) else type(factory())


def is_runsleuth_callback(factory: CallbackFactory) -> bool:
    """Say whether the entry makes one of the callbacks in this file, or a subclass of one."""
    return issubclass(callback_class(factory), _TallyCallback)
