"""Reads runs into one tidy frame."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from runsleuth.analysis.results import ROW_COLUMNS, TRIAL_COLUMNS, parsed
from runsleuth.analysis.trials import Trial, opened

NO_ITERATION = b'{"iteration": 0, "env_steps": 0, "seconds": 0, "episodes": 0}\n'


def _visible_rows(trial: Trial) -> pa.Table:
    ended_early = trial.status in ("failed", "stopped", "killed")
    return parsed(NO_ITERATION) if ended_early and not len(trial.rows) else trial.rows


def _constants(trial: Trial, config: dict[str, Any]) -> dict[str, Any]:
    own: dict[str, Any] = {"trial": trial.name, "setting": trial.setting, "env": trial.env, "status": trial.status}
    own |= {"cloned_from": trial.cloned_from, "seed": trial.config.get("seed", 0)}
    # Lists become JSON text, so that every config column can be grouped by.
    return own | {
        f"config/{key}": json.dumps(value) if isinstance(value, list) else value for key, value in config.items()
    }


def frame_of(trials: Sequence[Trial]) -> pd.DataFrame:
    tables = [_visible_rows(trial) for trial in trials]
    counts = [len(table) for table in tables]
    table = pa.concat_tables(tables, promote_options="permissive")
    rows = table.to_pandas().astype({"phase": "string"})
    rows["episodes"] = rows["episodes"].fillna(0).astype("int64")

    constants = [_constants(trial, trial.config) for trial in trials]
    owners = np.repeat(np.arange(len(trials)), counts)
    iterations = rows["iteration"].to_numpy()
    for trial, count, end in zip(trials, counts, np.cumsum(counts), strict=True):
        config = trial.config
        span = slice(end - count, end)
        for earlier in reversed(trial.record.get("earlier", [])):  # before a resume or PBT changed a setting
            config = config | earlier["values"]
            owners[span][iterations[span] <= earlier["until"]] = len(constants)
            constants.append(_constants(trial, config))
    frame = pd.DataFrame(constants).astype(TRIAL_COLUMNS).take(owners).reset_index(drop=True).join(rows)
    leading = [*TRIAL_COLUMNS, *ROW_COLUMNS]
    rest = sorted(set(frame.columns) - set(leading), key=lambda name: (name.startswith("config/"), name))
    return frame[[*leading, *rest]]


def load(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> pd.DataFrame:
    """One row for each iteration of each run in or below the given folders or s3:// prefixes. A run may still be going.

    A trial that failed before its first iteration has one row, at iteration 0. A damaged run below a folder is left
    out, with a warning.
    """
    with opened([path, *more]) as trials:
        return frame_of(trials)
