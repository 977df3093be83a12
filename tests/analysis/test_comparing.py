import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from runsleuth.analysis import probability_of_improvement, summarize, time_to_threshold
from runsleuth.analysis.estimates import bootstrap_interval

SCORES = st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=25)


def trial(setting, seed, scores, every=100, **marks):
    steps = every * np.arange(1, len(scores) + 1)
    name = f"{setting}-{seed}-{marks}"
    return pd.DataFrame(
        {"trial": name, "lr": setting, "seed": seed, "env_steps": steps, "seconds": steps / 50, "score": scores} | marks
    )


def final(setting, scores):
    return [trial(setting, seed, [score]) for seed, score in enumerate(scores)]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([9, 0, 3], 4), ([100, 1, 0, 3], 2), ([1, 2, 3, 4, 10, -50, 99], 4), ([7, 99, 1, 2, -9, 3, 6, 0], 3)],
)
def test_the_interquartile_mean_drops_a_quarter_rounded_down_from_each_end(scores, expected):
    assert summarize(pd.concat(final("a", scores)), "lr", "score").iqm.tolist() == [expected]


@given(SCORES)
def test_the_interquartile_mean_is_scipys_trimmed_mean(scores):
    [row] = summarize(pd.concat(final("a", scores)), "lr", "score").itertuples()
    assert (row.iqm, row.seeds) == (pytest.approx(stats.trim_mean(scores, 0.25), abs=1e-9), len(scores))
    if len(scores) < 5:
        assert np.isnan([row.low, row.high]).all()
        assert "too few seeds" in row.note
    else:
        assert min(scores) - 1e-9 <= row.low <= row.iqm + 1e-9 <= row.high + 2e-9 <= max(scores) + 3e-9


@pytest.mark.parametrize("seeds", [5, 10, 20])
def test_the_interval_holds_the_truth_about_as_often_as_it_claims(seeds):
    low, high = bootstrap_interval(np.random.default_rng(0).normal(size=(400, seeds)))
    assert 0.9 < np.mean((low < 0) & (high > 0)) < 0.99


def test_trials_are_compared_at_equal_env_steps_and_a_longer_one_gains_nothing():
    frame = pd.concat([trial("long", 0, [2, np.nan, 6, 8, 99], every=200), trial("short", 0, [1, 2, 3, 5])])
    assert summarize(frame, ["lr"], "score")[["lr", "iqm", "env_steps"]].to_numpy().tolist() == [
        ["short", 5, 400],
        ["long", 4, 400],
    ]


def test_stopped_failed_and_cloned_trials_and_repeated_seeds_add_no_seed():
    others = [
        trial("a", 1, [9], status="stopped"),
        trial("a", 2, [9, 9], status="failed"),
        trial("a", 3, [9, 9], cloned_from="x"),
    ]
    frame = pd.concat(
        [trial("a", 0, [0, 1]), trial("a", 0, [0, 3], status="finished"), *others, trial("b", 0, [9], status="stopped")]
    )
    first, second = summarize(frame, "lr", "score").itertuples()
    assert (first.iqm, first.seeds, first.env_steps, second.seeds) == (2, 1, 200, 0)
    assert "3 left out" in first.note


@given(SCORES, SCORES)
def test_the_chance_to_beat_is_mann_and_whitneys(first, second):
    chances = probability_of_improvement(pd.concat(final("a", first) + final("b", second)), "lr", "score")
    expected = stats.mannwhitneyu(first, second, method="asymptotic").statistic / len(first) / len(second)
    assert chances.probability.tolist() == pytest.approx([expected, 1 - expected])


def test_a_seed_that_never_reaches_the_threshold_counts_against_its_setting():
    curves = {"a": [[1, 0, 1], [0, 1, 1], [0, 0, 0]], "b": [[1, 1, 1], [0, 0, 0], [0, 0, 0]]}
    frame = pd.concat(trial(name, seed, curve) for name in curves for seed, curve in enumerate(curves[name]))
    assert time_to_threshold(frame, "lr", "score", 1).to_numpy().tolist() == [
        ["a", 200, 4, 2, 3],
        ["b", np.inf, np.inf, 1, 3],
    ]


def test_a_missing_column_is_named():
    with pytest.raises(ValueError, match='Did you mean "score"'):
        summarize(trial("a", 0, [1]), "lr", "scor")


@pytest.mark.parametrize("column", ["env", "config/env.id", "config/logs"])
def test_envs_are_never_pooled_and_each_is_compared_at_its_own_steps(column):
    curves = {("near", "a"): [0, 1], ("near", "b"): [2, 2], ("far", "a"): [500], ("far", "b"): [400]}
    frame = pd.concat(trial(setting, 0, curve, **{column: env}) for (env, setting), curve in curves.items())
    assert summarize(frame, "lr", "score")[["env", "lr", "iqm", "env_steps"]].to_numpy().tolist() == [
        ["near", "b", 2, 200],
        ["near", "a", 1, 200],
        ["far", "a", 500, 100],
        ["far", "b", 400, 100],
    ]
    chances = probability_of_improvement(frame, "lr", "score")
    assert chances[chances["first"] == "a"][["env", "probability"]].to_numpy().tolist() == [["near", 0], ["far", 1]]
    times = time_to_threshold(frame, "lr", "score", 1).set_index(["env", "lr"])
    assert times.env_steps.to_dict() == {("near", "a"): 200, ("near", "b"): 100, ("far", "a"): 100, ("far", "b"): 100}
    assert summarize(frame, column, "score").iqm.tolist() == [1.5, 450]
    with pytest.raises(ValueError, match="different envs"):
        probability_of_improvement(frame, column, "score")


def test_a_killed_trial_counts_only_where_it_pulls_no_other_back():
    whole = trial("a", 0, [1, 2], status="finished")
    early = trial("a", 1, [7], status="killed")
    late = trial("a", 2, [1, 4, 9], status="killed")
    [row] = summarize(pd.concat([whole, early, late]), "lr", "score").itertuples()
    assert (row.iqm, row.seeds, row.env_steps) == (3, 2, 200)
    assert "1 left out" in row.note
    assert summarize(early, "lr", "score").iqm.tolist() == [7]
