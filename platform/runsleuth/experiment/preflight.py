"""Tries an experiment's env in this process, so that a mistake shows before Ray starts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces

from runsleuth.agents.adapter import SpaceAdapter, describe_interface, first_difference
from runsleuth.agents.baselines import RandomAgent, baselines_for
from runsleuth.agents.envs import Env, blaming, make_env
from runsleuth.agents.evaluation import evaluation_settings
from runsleuth.agents.hangs import watching_env
from runsleuth.agents.spaces import MASK, is_masked, unmasked
from runsleuth.agents.vector import native_vector_env, network_view
from runsleuth.errors import InputError
from runsleuth.experiment.fields import AUTO
from runsleuth.experiment.schema import Experiment, SlateExperiment
from runsleuth.slates.logs import HELD_OUT, Logs

ENV_METRICS = ("episode_return", "episode_length", "success_rate")
GRADED_METRICS = (*ENV_METRICS, "diagnosis_accuracy", "recovery_rate", "score")
ARRAY_PATH_KEYS = ("log_barrier_coeff", "overlap_sampling", "normalize_observations", "normalize_rewards")


@dataclass(frozen=True)
class EnvFacts:
    interface: dict[str, Any]
    provenance: dict[str, Any]
    natively_vectorised: bool
    stock_reason: str | None  # why the array path cannot serve this env


def make_evaluation_env(
    experiment: Experiment, base: Mapping[str, Any] | None = None, env_index: int = 0, /, **changes: Any
) -> Env:
    """`base` stands in for `env.config` where a sweep has changed that."""
    env_id, base = experiment.env.id, experiment.env.config if base is None else base
    return make_env(env_id, evaluation_settings(env_id, base, experiment.evaluation.env) | changes, env_index)


def _check_metric(experiment: Experiment, offered: tuple[str, ...]) -> None:
    if experiment.metric.removeprefix("eval/") not in offered:
        raise InputError(
            f"this evaluation has no {experiment.metric}, only " + ", ".join(f"eval/{name}" for name in offered)
        )


def _check_mask(env_id: str, env: Env) -> None:
    space, actions = env.observation_space, env.action_space
    if not isinstance(space, spaces.Dict) or MASK not in space.spaces:
        return
    if not is_masked(space):
        raise InputError(f'env "{env_id}": an observation with "{MASK}" must hold only "observations" beside it')
    if not isinstance(actions, spaces.Discrete) or space[MASK].shape != (actions.n,):
        raise InputError(
            f'env "{env_id}": a mask needs one entry for each Discrete action, and the actions are {actions}'
        )


def _check_phases(experiment: Experiment, env: Env) -> None:
    if experiment.curriculum is None:
        return
    if not env.has_wrapper_attr("set_phase"):
        raise InputError(f'a curriculum needs set_phase(**settings), and env "{experiment.env.id}" has none')
    settings: dict[str, Any] = {}
    for phase in experiment.curriculum.phases:
        settings |= phase.env
        with blaming(f'the env refuses phase "{phase.name}"'):
            env.get_wrapper_attr("set_phase")(**settings)


def _try_a_step(env: Env, seed: int) -> None:
    """Reset and step the env as a runner would."""
    seen = network_view(env)
    observation, _ = seen.reset(seed=seed)
    seen.step(RandomAgent(env, seed).act(observation))


def _stock_reason(env: Env) -> str | None:
    observations = unmasked(env.observation_space)
    if not isinstance(observations, spaces.Box):
        return f"{type(observations).__name__} observations"
    if not isinstance(env.action_space, spaces.Discrete | spaces.Box):
        return f"{type(env.action_space).__name__} actions"
    return None


def held_out_split(experiment: SlateExperiment) -> str:
    if unknown := experiment.evaluation.env.keys() - {"split"}:
        raise InputError(f'evaluation.env.{min(unknown)} does not apply to seq2slate. Only "split" does.')
    return str(experiment.evaluation.env.get("split", HELD_OUT))


def _survey_logs(experiment: SlateExperiment) -> EnvFacts:
    _check_metric(experiment, ("episode_return", "ips", "snips"))
    workers = experiment.workers
    if workers.env_runners not in (AUTO, 0) or workers.envs_per_runner not in (AUTO, 1) or workers.learners > 1:
        raise InputError(
            "seq2slate reads its logs in the driver: workers may have no env runner, and one learner at most"
        )
    survey, split = Logs(experiment.logs).survey(), held_out_split(experiment)
    if not survey.rows.get(split):
        raise InputError(f'{experiment.logs} has no "{split}" rows to evaluate on')
    provenance = {"logs_sha256": survey.sha256, "logs_rows": sum(survey.rows.values())}
    return EnvFacts({"kind": "slates", "moments": survey.moments}, provenance, False, None)


def _check_algorithm_fits(experiment: Experiment, env: Env, stock_reason: str | None) -> None:
    if experiment.algorithm == "reinforce" and not isinstance(env.action_space, spaces.Discrete | spaces.Box):
        raise InputError(
            f'reinforce needs Discrete or Box actions, and env "{experiment.env.id}" has {env.action_space}'
        )
    for key in ARRAY_PATH_KEYS:
        if stock_reason and getattr(experiment.training, key, None):
            raise InputError(f"training.{key} is not available for an env with {stock_reason}")
    if getattr(experiment.training, "log_barrier_coeff", 0) and not isinstance(env.action_space, spaces.Discrete):
        raise InputError("training.log_barrier_coeff needs Discrete actions")


def preflight(experiment: Experiment, evaluation_base: Mapping[str, Any] | None = None, env_index: int = 0) -> EnvFacts:
    """Check the env or the logs, and return what launching needs to know. Only one env is open at a time."""
    if isinstance(experiment, SlateExperiment):
        return _survey_logs(experiment)
    env_id = experiment.env.id
    settings = experiment.env.config
    with make_env(env_id, settings, env_index) as env:
        _check_mask(env_id, env)
        _check_metric(experiment, GRADED_METRICS if len(baselines_for(env)) > 1 else ENV_METRICS)
        with blaming(f'env "{env_id}" cannot be trained on'):
            interface = describe_interface(env)
            SpaceAdapter(interface)
        stock_reason = _stock_reason(env)
        _check_algorithm_fits(experiment, env, stock_reason)
        provenance: dict[str, Any] = getattr(env.unwrapped, "provenance", dict)()
        _check_phases(experiment, env)
        with (
            blaming(f'env "{env_id}" fails its first reset and step'),
            watching_env(env_id, experiment.workers.hang_seconds),
        ):
            _try_a_step(env, experiment.seed)
    with make_evaluation_env(experiment, evaluation_base, env_index) as env:
        difference = first_difference(interface, describe_interface(env))
    if difference:
        raise InputError(f"the evaluation env does not fit: {difference}")
    with blaming(f'cannot make the vector form of env "{env_id}"'):
        native = native_vector_env(env_id, settings, count=1)
    if native:
        native.close()
    return EnvFacts(interface, provenance, native is not None, stock_reason if experiment.algorithm == "ppo" else None)
