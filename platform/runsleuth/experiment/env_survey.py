"""Tries an experiment's env in this process, so that a mistake shows before Ray starts."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from gymnasium import RewardWrapper, spaces
from gymnasium.vector import VectorRewardWrapper

from runsleuth.agents.evaluation import COMMON_SCORES
from runsleuth.algorithms.ppo.teacher import try_teacher, vector_form_problem
from runsleuth.envs.adapter import OFFERED_MASK, SpaceAdapter, describe_interface, first_difference, with_offered_mask
from runsleuth.envs.copies import EnvFactory
from runsleuth.envs.critic_only import CRITIC_ONLY
from runsleuth.envs.hangs import watching_env
from runsleuth.envs.held_out import SPLIT, held_out_settings
from runsleuth.envs.layers import layers_of
from runsleuth.envs.mask_order import mask_order_problem
from runsleuth.envs.masks import MaskedVectorEnv, MaskError
from runsleuth.envs.offer import offer_of
from runsleuth.envs.parallel_view import AgentSpaces
from runsleuth.envs.parts import blaming
from runsleuth.envs.resolver import Env, is_vector_only
from runsleuth.envs.rewards import UNATTRIBUTED
from runsleuth.envs.spaces import MASK, choice_counts, describe, is_masked
from runsleuth.envs.subprocess_vector import SubprocessVectorEnv
from runsleuth.envs.time_limits import unreachable_limit
from runsleuth.envs.vector import VectorEnv, native_vector_env
from runsleuth.envs.wrappers import blaming_layer, running_statistics_problem
from runsleuth.errors import InputError
from runsleuth.experiment.agents_survey import summary_of_policies, with_policies
from runsleuth.experiment.env_evaluator import EnvEvaluator, make_evaluation_env
from runsleuth.experiment.first_steps import finding_faulty_layer, try_steps
from runsleuth.experiment.reported_names import check_before_launch
from runsleuth.experiment.vector_survey import survey_vector_env
from runsleuth.schema.data_source import AGENT, EnvFacts, EvaluationBase, Source
from runsleuth.schema.experiment import Experiment
from runsleuth.schema.fields import AUTO
from runsleuth.schema.metric_names import check_metric
from runsleuth.variables import with_variables

ACTION_KINDS = ("Discrete", "MultiBinary", "MultiDiscrete", "Box", "Tuple", "Dict")


def _check_mask(env_id: str, env: Env) -> None:
    space = env.observation_space
    actions = env.action_space
    if not isinstance(space, spaces.Dict) or MASK not in space.spaces:
        return
    if not is_masked(space):
        raise InputError(f'env "{env_id}": an observation with "{MASK}" must hold only "observations" beside it')
    counts = choice_counts(describe(actions, actions=True))
    if counts is None:
        raise InputError(
            f'env "{env_id}": a mask needs Discrete, MultiDiscrete or MultiBinary actions, and these are {actions}'
        )
    if _mask_shapes(space[MASK]) not in ([(sum(counts),)], [(count,) for count in counts]):
        raise InputError(
            f'env "{env_id}": a mask needs one entry for each value of each choice, which is {sum(counts)} for '
            f"{actions}, in one vector or in a Tuple of one for each choice. It is {space[MASK]}"
        )


def _mask_shapes(space: spaces.Space[Any]) -> list[tuple[int, ...] | None]:
    if isinstance(space, spaces.Tuple):
        return [shape for part in space for shape in _mask_shapes(part)]
    return [space.shape]


def _check_phases(experiment: Experiment, env: Env) -> None:
    if experiment.curriculum is None:
        return
    settings_by_name = experiment.curriculum.env_settings()
    if any(experiment.curriculum.weights()) and not any(settings_by_name.values()):
        return
    is_misplaced = any("reward_weights" in settings for settings in settings_by_name.values())
    hint = (
        """ (to weigh components, put reward_weights beside a phase's "env", and not in it)""" if is_misplaced else ""
    )
    if not env.has_wrapper_attr("set_phase"):
        raise InputError(f'a curriculum needs set_phase(**settings), and env "{experiment.env.id}" has none{hint}')
    for name, settings in settings_by_name.items():
        if settings:
            with blaming(f"the env refuses {name}{hint}"):
                env.get_wrapper_attr("set_phase")(**with_variables(settings))


def _check_weights(experiment: Experiment, layers: list[Any]) -> None:
    """Refuse weights where the reward is rescaled or clipped, since a component is then no longer a part of it."""
    if not experiment.assumes_summands:
        return
    for layer in layers:
        if isinstance(layer, RewardWrapper | VectorRewardWrapper):
            raise InputError(
                f"reward_weights cannot apply, since {type(layer).__name__} changes the reward and not its components. "
                f"Remove it, or train on the weighted components alone with env.reward_weights.{UNATTRIBUTED}=0."
            )


def _try_a_process(experiment: Experiment, env_index: int) -> int | None:
    """Return the bytes that the env takes in a subprocess. If it fails there, return None for `auto`, else raise."""
    env_keys = experiment.env
    problem = "fails in a process of its own"
    try:
        with (
            blaming(f'env.vectorization cannot be {env_keys.vectorization}, since env "{env_keys.id}" {problem}'),
            watching_env(env_keys.id, experiment.workers.hang_seconds),
        ):
            factory = EnvFactory(env_keys.id, env_keys.config, env_keys.named_wrappers)
            with closing(SubprocessVectorEnv(factory, range(env_index, env_index + 1), experiment.seed)) as envs:
                envs.reset(seed=experiment.seed)
                return envs.bytes_each()
    except InputError:
        if env_keys.vectorization == AUTO:
            return None
        raise


def _kind_of(space: spaces.Space[Any]) -> str:
    """Return the name of Gymnasium's own class for a space, which may be of a subclass.

    Among the spaces of several agents, it is the kind that rules out most.
    """
    if isinstance(space, AgentSpaces):
        return max(map(_kind_of, space.values()), key=ACTION_KINDS.index)
    return next(kind.__name__ for kind in type(space).__mro__ if kind.__module__.startswith("gymnasium.spaces"))


def _check_offer(experiment: Experiment, env: Env) -> None:
    offer = offer_of(env)
    for key, metric in experiment.named_metrics():
        check_metric(key, metric, [*COMMON_SCORES, *offer.scores])
    taken = (offer.scores.keys() & {"episodes", *COMMON_SCORES}) | (offer.baselines.keys() & {AGENT})
    if taken:
        raise InputError(
            f'env "{experiment.env.id}" offers "{min(taken)}", a name that runsleuth uses. Choose another.'
        )
    if offer.cases is not None and not offer.cases:
        raise InputError(f'env "{experiment.env.id}" offers no cases. Give None to be evaluated on random episodes.')


def _native_form(experiment: Experiment) -> VectorEnv | None:
    """Return the env's native vector env, or None if it has none or the experiment cannot use it."""
    env_keys = experiment.env
    if env_keys.vectorization in ("sync", "pooled", "async"):
        return None
    reason = "env.wrappers go around single envs"
    if not env_keys.wrappers:
        with blaming(f'cannot make the vector form of env "{env_keys.id}"'):
            native = native_vector_env(env_keys.id, env_keys.config, count=1)
        reason = f'env "{env_keys.id}" has no vector form that can stand in for it'
        if native:
            problem = vector_form_problem(experiment, native)
            if not problem:
                return native
            native.close()
            reason = problem
    if env_keys.vectorization == "native":
        raise InputError(f"env.vectorization cannot be native: {reason}. Use auto, sync or async.")
    return None


def _native_metadata(experiment: Experiment, needs_mask: bool) -> tuple[dict[str, Any] | None, str | None]:
    """Return the native vector env's metadata, if it will be used, and any reason why it cannot give action masks."""
    native = _native_form(experiment)
    if native is None:
        return None, None
    with closing(native), blaming(f'the vector form of env "{experiment.env.id}" fails its first reset'):
        try:
            if needs_mask:
                MaskedVectorEnv(native).reset(seed=experiment.seed)
        except MaskError as error:
            if experiment.env.vectorization == AUTO:
                return None, None
            return dict(native.metadata), f"env.vectorization cannot be native: {error}. Use auto, sync or async"
        return dict(native.metadata), None


def survey_env(experiment: Experiment, evaluation_base: EvaluationBase, env_index: int) -> EnvFacts:
    """Check the training env and the evaluation env. Only one of them is open at a time."""
    env_id = experiment.env.id
    vector_facts, vector_layers = survey_vector_env(experiment, env_index) if is_vector_only(env_id) else ({}, [])
    with finding_faulty_layer(experiment, env_index), experiment.env.make(env_index) as made:
        env = with_policies(experiment, made)
        _check_mask(env_id, env)
        with blaming(f'env "{env_id}" cannot be trained on'):
            interface = describe_interface(env)
            SpaceAdapter(interface)
        named = {CRITIC_ONLY: env.metadata[CRITIC_ONLY]} if env.metadata.get(CRITIC_ONLY) else {}
        observation_space = env.observation_space
        policies_summary = summary_of_policies(experiment, env)
        action_space = _kind_of(env.action_space)
        provenance: dict[str, Any] = getattr(env.unwrapped, "provenance", dict)()
        _check_phases(experiment, env)
        slow_step, offers_mask, mask_problem = try_steps(experiment, env)
        layers = [*layers_of(env), *vector_layers]
        wrapper_problem = unreachable_limit(env) or running_statistics_problem(layers)
        _check_weights(experiment, layers)
        info_keys = () if mask_problem else check_before_launch(experiment, env)
        try_teacher(experiment, env, offers_mask)
    with make_evaluation_env(experiment, evaluation_base, env_index) as env:
        _check_offer(experiment, env)
        split = held_out_settings(env, experiment.evaluation.env).get(SPLIT)
        difference = first_difference(interface, describe_interface(env))
        if experiment.evaluation.wrappers and (offers_mask or interface["masked"]) and not difference:
            with blaming_layer("fails"), watching_env(env_id, experiment.workers.hang_seconds):
                mask_problem = mask_problem or mask_order_problem(env, experiment.seed)
    if difference:
        raise InputError(f"the evaluation env does not fit: {difference}")
    facts = EnvFacts(
        subject=env_id,
        interface=with_offered_mask(interface | named, offers_mask),
        provenance=provenance,
        split=split,
        observation_space=observation_space,
        action_space=action_space,
        policies_summary=policies_summary,
        ineffective_setting=mask_problem or wrapper_problem,
        info_keys=info_keys,
    )
    if vector_facts:
        return replace(facts, **vector_facts)
    native_metadata, native_problem = _native_metadata(experiment, offers_mask)
    may_be_async = slow_step is not None or experiment.env.vectorization in ("pooled", "async")
    return replace(
        facts,
        has_native_vector_env=native_metadata is not None,
        native_metadata=native_metadata or {},
        slow_step=slow_step,
        process_bytes=_try_a_process(experiment, env_index) if may_be_async else None,
        ineffective_setting=facts.ineffective_setting or native_problem,
    )


def check_new_run(facts: EnvFacts) -> None:
    """Refuse to begin a run in which a mask, a time limit or a wrapper's statistics would not hold."""
    if facts.ineffective_setting:
        raise InputError(f'env "{facts.subject}": {facts.ineffective_setting}.')


def facts_for_resume(facts: EnvFacts, policy: Mapping[str, Any]) -> EnvFacts:
    """Return the facts for a run that goes on from a stored policy.

    A run that began without the env's action mask resumes without it, since its replay buffer and scores have none.
    """
    return replace(
        facts, interface=with_offered_mask(facts.interface, OFFERED_MASK in policy), ineffective_setting=None
    )


ENV = Source(survey_env, EnvEvaluator)
