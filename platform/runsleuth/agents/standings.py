"""Ranks agents that have played the same episodes, and compares each with the best, episode by episode."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from runsleuth.agents.evaluation import AgentEpisodes, mean_scores
from runsleuth.runs.scores import POLICY_RETURNS

RANKED_BY = "episode_return"
LARGEST_DIFFERENCE = {RANKED_BY: math.inf, "success_rate": 1}  # of each score that is compared
CONFIDENCE = 0.95


def mean_with_interval(values: Sequence[float], groups: Sequence[Hashable]) -> dict[str, float]:
    """Return the mean of the values, with its 95% interval from `low` to `high`. One group gives NaN for both.

    Values of one group may depend on each other, so the variance comes from each group's sum of residuals. With one
    value in each group, this is Student's interval. See Cameron and Miller (2015), "A Practitioner's Guide to
    Cluster-Robust Inference".
    """
    from scipy import special  # It is slow to import, and one agent alone needs no interval.

    mean = float(np.mean(values))
    number_of = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    count = len(number_of)
    if count < 2:
        return {"mean": mean, "low": math.nan, "high": math.nan}
    residuals = np.bincount([number_of[group] for group in groups], weights=np.subtract(values, mean))
    standard_error = math.sqrt(count / (count - 1) * np.square(residuals).sum()) / len(values)
    margin = float(special.stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * standard_error
    return {"mean": mean, "low": mean - margin, "high": mean + margin}


def paired_difference(played: AgentEpisodes, rival: AgentEpisodes, score: str) -> dict[str, float] | None:
    """Return how far an agent's score is above a rival's on the same episodes, or None unless all are finite."""
    differences = []
    for episode, rival_episode in zip(played.episodes, rival.episodes, strict=True):
        value = episode.scores.get(score)
        rival_value = rival_episode.scores.get(score)
        if value is None or rival_value is None or not math.isfinite(value - rival_value):
            return None
        differences.append(float(value) - float(rival_value))
    groups = played.groups or range(len(differences))
    difference = mean_with_interval(differences, groups[: len(differences)])
    most = LARGEST_DIFFERENCE[score.rpartition("/")[2]]
    return {name: float(np.clip(estimate, -most, most)) for name, estimate in difference.items()}


def standings(played: Mapping[str, AgentEpisodes]) -> list[dict[str, Any]]:
    """Return each agent's mean scores, the best return first, and one that is not finite last.

    `against_best` holds the agent's paired differences.
    """
    means = {name: mean_scores(results.episodes) for name, results in played.items()}
    returns = {name: scores[RANKED_BY] for name, scores in means.items()}
    ranked = sorted(played, key=lambda name: -returns[name] if math.isfinite(returns[name]) else math.inf)
    compared = [*LARGEST_DIFFERENCE, *(score for score in means[ranked[0]] if score.startswith(POLICY_RETURNS))]
    rows = []
    for name in ranked:
        differences = {score: paired_difference(played[name], played[ranked[0]], score) for score in compared}
        against_best = {score: difference for score, difference in differences.items() if difference}
        rows.append({"agent": name, **means[name], "against_best": against_best})
    return rows
