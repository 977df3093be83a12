"""The leaderboard of a sweep, or of any runs."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from runsleuth.analysis.comparing import UNCOUNTED, summarize
from runsleuth.analysis.trials import Trial

DEFAULT_METRICS = ("eval/episode_return", "eval/snips", "episode_return")


def metric_of(trials: Sequence[Trial], frame: pd.DataFrame) -> str:
    """The sweep's own, or the first of the usual ones that has been measured."""
    asked = [trial.config["sweep.metric"] for trial in trials if trial.config.get("sweep.metric")]
    return next(
        (name for name in (*asked, *DEFAULT_METRICS) if name in frame and frame[name].notna().any()), "episode_return"
    )


def standing_name(trial: Trial) -> str:
    return f"{trial.setting} ({trial.name}, a clone)" if trial.cloned_from else trial.setting


def leaderboard(trials: Sequence[Trial], frame: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Rank one env's settings, best first, with the counts of trials `stopped` and `failed`, and one as `example`.

    The seeds that survive a scheduler are a setting's luckiest, so a setting that lost more of them ranks lower.
    A clone stands alone, with its score and no seeds.
    """
    labels = {trial.name: standing_name(trial) for trial in trials}
    apart = frame.assign(setting=frame["trial"].map(labels)).drop(columns="cloned_from")
    board = summarize(apart, "setting", metric).drop(columns="note")
    examples = {standing_name(trial): trial for trial in reversed(trials)}
    fates = Counter((standing_name(trial), trial.status) for trial in trials)
    board["example"] = [examples[setting].name for setting in board["setting"]]
    for status in UNCOUNTED:
        board[status] = [fates[setting, status] for setting in board["setting"]]
    lost = board[list(UNCOUNTED)].sum(axis=1)
    order = board.assign(unscored=board["iqm"].isna(), lost=lost / (lost + board["seeds"]))
    board.loc[[bool(examples[setting].cloned_from) for setting in board["setting"]], "seeds"] = 0
    return board.loc[order.sort_values(["unscored", "lost"], kind="stable").index].reset_index(drop=True)
