"""Builds the leaderboard of a sweep, or of any runs."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from runsleuth.analysis.comparisons import UNCOUNTED, summarize
from runsleuth.analysis.trials import Trial

EVALUATION_RETURN = "eval/episode_return"
TRAINING_RETURN = "episode_return"


def metric_of(trials: Sequence[Trial], frame: pd.DataFrame) -> str:
    """Return the metric to rank by: the sweep's or else the evaluation's, if measured, and failing that training's."""
    asked = [trial.config["sweep.metric"] for trial in trials if trial.config.get("sweep.metric")]
    for name in (*asked, EVALUATION_RETURN):
        if name in frame and frame[name].notna().any():
            return str(name)
    return TRAINING_RETURN


def standing_name(trial: Trial) -> str:
    """Return the name of the trial's row on the leaderboard. Seeds share a row, and a PBT clone has its own."""
    return f"{trial.setting} ({trial.name}, a clone)" if trial.cloned_from else trial.setting


def with_clones_apart(trials: Sequence[Trial], frame: pd.DataFrame) -> pd.DataFrame:
    """Return the frame with each PBT clone as a setting of its own, where comparisons would leave it out."""
    names = {trial.name: standing_name(trial) for trial in trials}
    return frame.assign(setting=frame["trial"].map(names)).drop(columns="cloned_from")


def leaderboard(trials: Sequence[Trial], frame: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Rank one env's settings, best first.

    Beside the columns of `summarize`, a row has the counts of its trials that `stopped` and `failed`, and the name of
    one trial as an `example`. A clone stands alone, with its score and no seeds.

    The seeds that survive a scheduler are a setting's luckiest, so a setting that lost more of them ranks lower.
    """
    board = summarize(with_clones_apart(trials, frame), "setting", metric).drop(columns="note")
    first_trials = {standing_name(trial): trial for trial in reversed(trials)}
    examples = [first_trials[setting] for setting in board["setting"]]
    board["example"] = [trial.name for trial in examples]
    status_counts = Counter((standing_name(trial), trial.status) for trial in trials)
    for status in UNCOUNTED:
        board[status] = [status_counts[setting, status] for setting in board["setting"]]

    # The board is in order of score, and a stable sort keeps that order among settings that lost the same share.
    lost = board[list(UNCOUNTED)].sum(axis=1)
    sort_keys = pd.DataFrame({"unscored": board["iqm"].isna(), "share_lost": lost / (lost + board["seeds"])})
    order = sort_keys.sort_values(["unscored", "share_lost"], kind="stable").index

    is_clone = [bool(trial.cloned_from) for trial in examples]
    board.loc[is_clone, "seeds"] = 0
    return board.loc[order].reset_index(drop=True)
