"""Refuses what cannot be trained on a PettingZoo env, and gives such an env its policies."""

from textwrap import shorten

from runsleuth.algorithms.registry import algorithm_of
from runsleuth.envs.copies import AgentRows
from runsleuth.envs.parallel_view import is_multi_agent
from runsleuth.envs.parts import blaming
from runsleuth.envs.policy_groups import PolicyGroups, policy_column
from runsleuth.envs.resolver import Env
from runsleuth.envs.rewards import RewardKeys
from runsleuth.errors import InputError, suggest
from runsleuth.models.architecture import has_user_network
from runsleuth.runs.scores import EVALUATION, POLICY_RETURNS
from runsleuth.schema.experiment import Experiment


def _refuse_settings(experiment: Experiment, policies: list[str]) -> None:
    subject = f'env "{experiment.env.id}" is a PettingZoo env'
    if not algorithm_of(experiment).serves_several_agents:
        raise InputError(f"{subject}, and {experiment.algorithm} cannot train several agents. Use algorithm: ppo.")
    unserved = {
        "teacher": experiment.teacher,
        "an encoder or a module of your own": has_user_network(experiment.model.model_dump()),
        "init_from": len(policies) > 1 and experiment.init_from,
        "workers.learners above 1": len(policies) > 1 and experiment.workers.learners > 1,
    }
    for setting in filter(unserved.get, unserved):
        raise InputError(f"{setting} cannot be used here, since {subject} with the policies {policies}")


def _check_metrics(experiment: Experiment, policies: list[str]) -> None:
    columns = [policy_column(name, score) for name in policies for score in ("episode_return", "success_rate")]
    for key, metric in experiment.named_metrics():
        column = metric.removeprefix(EVALUATION)
        if column.startswith(POLICY_RETURNS) and column not in columns:
            hint = suggest(column, columns) if columns else "Only a PettingZoo env has policies."
            raise InputError(f"{key}: there is no column {metric}. {hint}")


def summary_of_policies(experiment: Experiment, env: Env) -> str | None:
    """Tell the user which agents each policy has, what critics see, and how teams are scored. None for one agent."""
    if not isinstance(env, PolicyGroups):
        return None
    groups = "; ".join(f"{name} for {shorten(', '.join(map(str, agents)), 80)}" for name, agents in env.groups.items())
    summary = f"Policies: {groups}."
    if env.view.state_space is not None:
        summary += " Critics also see the env's state()."
    if len(env.groups) > 1 and not (experiment.evaluation.metric or (experiment.sweep and experiment.sweep.metric)):
        example = policy_column(next(iter(env.groups)), "episode_return")
        summary += f" Rankings go by the mean over all agents. If they compete, set evaluation.metric, as to {example}."
    return summary


def with_policies(experiment: Experiment, env: Env) -> Env:
    """Return a PettingZoo env inside its `PolicyGroups`, and any other as it is."""
    env_id = experiment.env.id
    if not is_multi_agent(env):
        if experiment.policies:
            raise InputError(f'policies needs a PettingZoo env, and env "{env_id}" has a single agent')
        _check_metrics(experiment, [])
        return env
    grouped = PolicyGroups(
        env, experiment.policies, RewardKeys(components=experiment.env.reward_components, weights={})
    )
    _refuse_settings(experiment, list(grouped.groups))
    _check_metrics(experiment, list(grouped.groups))
    with blaming(f'env "{env_id}" cannot be trained on'):
        AgentRows(grouped).reset(seed=experiment.seed)
    return grouped
