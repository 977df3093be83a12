"""Refuses a metric that the results will not have, as far as that can be known without playing the env."""

from collections.abc import Sequence

from runsleuth.errors import InputError, suggest
from runsleuth.runs.scores import COMPONENTS, DEFAULT_METRIC, EVALUATION, POLICY_RETURNS, TOTALS, is_episode_mean

NAMED_COLUMNS = (
    *TOTALS,
    "episodes",
    "episode_return",
    "episode_length",
    "success_rate",
    "nonfinite_sample_fraction",
    "action_adjoint_clipped_fraction",
    "action_adjoint_preclip_mean_norm",
    "action_adjoint_preclip_max_norm",
    "action_adjoint_nonfinite_fraction",
)
# The env or the algorithm chooses the names under these.
FAMILIES = (
    EVALUATION,
    "metrics/",
    COMPONENTS,
    POLICY_RETURNS,
    "learner/",
    "best_worker/",
    "tracking/",
    "curriculum/",
    "teacher/",
)
EVALUATED_FAMILIES = ("eval/metrics/", EVALUATION + COMPONENTS)  # known only once an episode has ended


def column_name(metric: str) -> str:
    """Return the metric, or raise `ValueError` if no run has a numeric column of such a name."""
    if metric == "env_steps":
        raise ValueError('cannot be env_steps, at which settings are compared. For speed, use "seconds" with mode: min')
    if metric in NAMED_COLUMNS or (metric.startswith(FAMILIES) and not metric.endswith("/")):
        return metric
    ending = metric.rpartition("/")[2] or "<name>"
    if "/" in metric:
        hint = suggest(metric, [family + ending for family in (*FAMILIES, *EVALUATED_FAMILIES)])
    else:
        hint = suggest(metric, [*NAMED_COLUMNS, DEFAULT_METRIC, *(f"{family}<name>" for family in FAMILIES)])
    raise ValueError(f"names no numeric column of the results. {hint}")


def episode_column(metric: str) -> str:
    """Return the metric, or raise `ValueError` unless it is a mean over training episodes."""
    if not is_episode_mean(column_name(metric)):
        raise ValueError(
            "must describe training episodes: episode_return, episode_length, success_rate, metrics/<name> "
            f"or {COMPONENTS}<name>"
        )
    return metric


def check_threshold(metric: str, threshold: float, place: str) -> None:
    """Raise `ValueError` if the metric is a share, and the threshold at this place is none, as a percentage is."""
    name = metric.removeprefix(EVALUATION)
    if name in NAMED_COLUMNS and name.endswith(("_rate", "_fraction")) and not 0 <= threshold <= 1:
        raise ValueError(f"has {threshold:g} {place}, but {metric} is a share from 0 to 1. For 95%, write 0.95")


def check_metric(key: str, metric: str, scores: Sequence[str], *, has_episodes: bool = True) -> None:
    """Refuse a key's metric if this source of data cannot give it. `scores` name its evaluation's scores."""
    offered = [EVALUATION + name for name in scores]
    if is_episode_mean(metric) and not has_episodes:
        raise InputError(
            f"{key}: learning from logs plays no episode, and so has no {metric}. Use {', '.join(offered)}"
        )
    if not metric.startswith(EVALUATION) or metric in (*offered, "eval/episodes"):
        return
    hint = ""
    if has_episodes:
        if metric.startswith((*EVALUATED_FAMILIES, EVALUATION + POLICY_RETURNS)):
            return
        offered += [f"{family}<name>" for family in EVALUATED_FAMILIES]
        name = metric.rpartition("/")[2]
        prefix = "" if key == "evaluation.metric" else EVALUATION
        hint = f'. For info["metrics"]["{name}"], write {prefix}metrics/{name}'
    raise InputError(f"{key}: this evaluation has no {metric}, only {', '.join(offered)}{hint}")
