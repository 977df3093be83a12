"""Callbacks that pool reward components over all runners, and advance a curriculum. They work on any env."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core import COMPONENT_METRICS_LOGGER
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS

from runsleuth.agents.envs import COMPONENTS_KEY
from runsleuth.errors import InputError
from runsleuth.rllib.curriculum import FIRST_STATE, Curriculum
from runsleuth.rllib.tally import EpisodeTally, Totals, pool

TOTALS_KEY = "episode_totals"
CURRICULUM_STATE_KEY = "curriculum_state"
NO_PHASE = -2  # no curriculum counts the episodes of a runner that has not been told one


def phase_of(runner: Any) -> int:
    return int(getattr(runner, "curriculum_phase", NO_PHASE))


def is_told(runner: Any) -> bool:
    """False for a runner that Ray has restarted, until it hears of the phase again."""
    return hasattr(runner, "curriculum_phase")


def send_totals(runner: Any, totals: Totals) -> None:
    """Totals travel with the runner's metrics, as items, which RLlib passes on without averaging."""
    totals.worker, totals.untold = runner.worker_index or 0, int(not is_told(runner))
    runner.metrics.log_value(TOTALS_KEY, totals, reduce="item_series")


def _received_totals(algorithm: Any, result: dict[str, Any]) -> list[Totals]:
    """Taken out of the result, which must stay plain data, and kept for whichever callback comes second."""
    sent = result.get(ENV_RUNNER_RESULTS, {}).pop(TOTALS_KEY, None)
    if sent is not None:
        algorithm.episode_totals = sent if isinstance(sent, list) else [sent]
    return list(getattr(algorithm, "episode_totals", []))


class _TallyCallback(RLlibCallback):
    """Feeds a tally on RLlib's stock runner. Where two of these run, the first does it for both."""

    _tally: EpisodeTally | None = None

    def on_episode_start(self, *, env_runner: Any = None, env_index: int, **kwargs: Any) -> None:
        if not hasattr(env_runner, "episode_tally"):
            self._tally = env_runner.episode_tally = EpisodeTally()
        if self._tally:
            self._tally.begin(env_index, phase_of(env_runner))

    def on_episode_step(self, *, episode: Any, env_index: int, **kwargs: Any) -> None:
        if self._tally:
            self._tally.step(env_index, episode.get_rewards(-1), episode.get_infos(-1), episode.is_done)

    def on_sample_end(self, *, env_runner: Any = None, **kwargs: Any) -> None:
        if self._tally:
            totals = self._tally.take()
            if not env_runner.config.in_evaluation:
                send_totals(env_runner, totals)


def callback_class(factory: Callable[[], Any]) -> type:
    """Return the class of the callbacks that an entry of RLlib's `callbacks_class` makes."""
    maker = factory.func if isinstance(factory, partial) else factory
    return maker if isinstance(maker, type) else type(factory())


def is_own_callback(factory: Callable[[], Any]) -> bool:
    """Say whether the entry makes one of the callbacks in this file, or a subclass of one."""
    return issubclass(callback_class(factory), _TallyCallback)


class RewardComponentCallback(_TallyCallback):
    """Adds to each result, over the episodes that ended in the iteration on any runner:

    `episodes`, `episode_return`, `success_rate`, `reward_components` (each a mean for one episode, with what
    the env left unexplained as `unattributed`), and `best_worker` (its `index` and its `reward_per_step`).
    """

    def on_train_result(self, *, algorithm: Any, result: dict[str, Any], **kwargs: Any) -> None:
        by_worker = defaultdict(list)
        for totals in _received_totals(algorithm, result):
            by_worker[totals.worker].append(totals)
        workers = {index: pool(parts) for index, parts in by_worker.items()}
        everyone = pool(workers.values())
        result["episodes"] = everyone.episodes
        if not everyone.episodes:
            return
        result["episode_return"] = everyone.returns / everyone.episodes
        result[COMPONENTS_KEY] = {name: total / everyone.episodes for name, total in everyone.attributed().items()}
        if everyone.judged:
            result["success_rate"] = everyone.successes / everyone.judged
        finishers = [index for index, totals in workers.items() if totals.steps]
        best = max(finishers, key=lambda index: workers[index].returns / workers[index].steps)
        per_step = {name: total / workers[best].steps for name, total in workers[best].attributed().items()}
        result["best_worker"] = {"index": best, "reward_per_step": per_step}


def _enter_phase(phase: int, settings: Mapping[str, Any], runner: Any) -> None:
    left_over = getattr(runner, "curriculum_settings", {}).keys() - settings.keys()
    runner.curriculum_phase = phase
    runner.curriculum_settings = settings
    if runner.env is None or runner.env.unwrapped.closed:  # Its next envs will be told as they are made.
        return
    if left_over:  # A checkpoint has gone back to an earlier phase, and only a new env forgets a later one's settings.
        runner.make_env()
    envs = runner.env.unwrapped
    if hasattr(envs, "set_phase"):
        envs.set_phase(**settings)
    elif hasattr(envs, "call") and all(envs.call("has_wrapper_attr", "set_phase")):
        envs.call("set_phase", **settings)
    else:
        raise InputError(f'a curriculum needs set_phase(**settings), and env "{runner.config.env}" has none')


def phase_entry(algorithm: Any) -> Callable[[Any], None] | None:
    """What puts a runner into the current phase, if there is a curriculum."""
    curriculum = getattr(algorithm, "curriculum", None)
    return curriculum and partial(_enter_phase, curriculum.phase, curriculum.settings())


def announce_phase(algorithm: Any) -> None:
    algorithm.env_runner_group.foreach_env_runner(phase_entry(algorithm))


def _keep_in_checkpoints(algorithm: Any, curriculum: Curriculum) -> None:
    """Make the curriculum part of the algorithm's state.

    RLlib stores nothing of a callback, and tells one of a restore only under `restore`. But every way to save or to
    restore goes through `get_state` and `set_state`.
    """
    get_rest = algorithm.get_state
    set_rest = algorithm.set_state

    def get_state(*args: Any, **options: Any) -> dict[str, Any]:
        return {**get_rest(*args, **options), CURRICULUM_STATE_KEY: curriculum.get_state()}

    def set_state(state: Mapping[str, Any]) -> None:
        set_rest(state)
        if CURRICULUM_STATE_KEY in state:
            curriculum.set_state(state[CURRICULUM_STATE_KEY])
        elif COMPONENT_METRICS_LOGGER in state:  # Older checkpoints have it among the metrics, after a first iteration.
            logged = algorithm.metrics.peek(CURRICULUM_STATE_KEY, default="")
            curriculum.set_state(json.loads(logged) if logged else FIRST_STATE)
        announce_phase(algorithm)

    algorithm.get_state = get_state
    algorithm.set_state = set_state


class CurriculumCallback(_TallyCallback):
    """Promotes when the latest `window` episodes begun in a phase reach its `promote_at`, and tells every env.

    Give it to RLlib as `functools.partial(CurriculumCallback, phases=[...], window=50)`. It adds to each
    result the `phase` in which the iteration was sampled. Evaluation runners are left alone.
    """

    def __init__(self, phases: Sequence[Mapping[str, Any]], window: int = 50) -> None:
        super().__init__()
        self._curriculum = Curriculum(phases, window)

    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        algorithm.curriculum = self._curriculum
        _keep_in_checkpoints(algorithm, self._curriculum)
        announce_phase(algorithm)

    def on_env_runners_recreated(self, *, algorithm: Any, is_evaluation: bool, **kwargs: Any) -> None:
        if not is_evaluation:
            announce_phase(algorithm)

    def on_environment_created(self, *, env_runner: Any, **kwargs: Any) -> None:
        if hasattr(env_runner, "curriculum_settings"):  # the runner has replaced an env that failed
            _enter_phase(phase_of(env_runner), env_runner.curriculum_settings, env_runner)

    def on_train_result(self, *, algorithm: Any, result: dict[str, Any], **kwargs: Any) -> None:
        curriculum, totals = self._curriculum, pool(_received_totals(algorithm, result))
        result["phase"] = curriculum.name
        phase = curriculum.phase
        # RLlib does not notice a runner that Ray restarts between two requests.
        if curriculum.observe(totals.episodes_by_phase[phase], totals.returns_by_phase[phase]) or totals.untold:
            announce_phase(algorithm)
        result.pop(CURRICULUM_STATE_KEY, None)  # an older checkpoint brings it along among the metrics
