"""Reads runs into one tidy frame."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json

from runsleuth.analysis.trials import Trial, opened

TRIAL_COLUMNS = {"trial": "string", "setting": "string", "status": "string", "cloned_from": "string", "seed": "int64"}
ROW_COLUMNS = {
    "iteration": pa.int64(),
    "env_steps": pa.int64(),
    "seconds": pa.float64(),
    "episodes": pa.int64(),
    "episode_return": pa.float64(),
    "phase": pa.string(),
}
NO_ITERATION = b'{"iteration": 0, "env_steps": 0, "seconds": 0, "episodes": 0}\n'
TRIALS_AT_ONCE = 200


def _parsed(content: bytes) -> pa.Table:
    options = pyarrow.json.ParseOptions(explicit_schema=pa.schema(ROW_COLUMNS))
    return (
        pyarrow.json.read_json(pa.BufferReader(content), parse_options=options)
        if content
        else pa.schema(ROW_COLUMNS).empty_table()
    )


def _rows(trials: Sequence[Trial]) -> tuple[pa.Table, list[int]]:
    """Their results in one table, and how many rows are each one's."""

    def visible(trial: Trial, content: bytes) -> bytes:
        return content or (NO_ITERATION if trial.record.get("status") in ("failed", "stopped") else b"")

    contents = [visible(trial, trial.folder.whole_lines()) for trial in trials]
    try:
        table = _parsed(b"".join(contents))
        if len(table) == sum(content.count(b"\n") for content in contents) and not table["iteration"].null_count:
            return table, [content.count(b"\n") for content in contents]
    except pa.ArrowInvalid:
        pass  # Arrow cannot say which file and line is at fault. The slow reader below does.
    results = [trial.folder.results() for trial in trials]
    contents = [
        visible(trial, "".join(json.dumps(row) + "\n" for row in rows).encode())
        for trial, rows in zip(trials, results, strict=True)
    ]
    return _parsed(b"".join(contents)), [content.count(b"\n") for content in contents]


def _constants(trial: Trial, config: dict[str, Any]) -> dict[str, Any]:
    own = {"trial": trial.name, "setting": trial.setting, "status": trial.record.get("status")}
    own |= {"cloned_from": trial.cloned_from, "seed": config.get("seed", 0)}
    # Lists become JSON text, so that every config column can be grouped by.
    return own | {
        f"config/{key}": json.dumps(value) if isinstance(value, list) else value for key, value in config.items()
    }


def frame_of(trials: Sequence[Trial]) -> pd.DataFrame:
    parts = [_rows(trials[start : start + TRIALS_AT_ONCE]) for start in range(0, len(trials), TRIALS_AT_ONCE)]
    table = pa.concat_tables([table for table, _ in parts], promote_options="permissive")
    counts = [count for _, own in parts for count in own]
    rows = table.to_pandas()
    rows = rows.astype({name: "float64" for name in rows if name not in ROW_COLUMNS} | {"phase": "string"})
    rows["episodes"] = rows["episodes"].fillna(0).astype("int64")

    constants, owners = [_constants(trial, trial.config) for trial in trials], np.repeat(np.arange(len(trials)), counts)
    iterations, ends = rows["iteration"].to_numpy(), np.cumsum(counts)
    for trial, count, end in zip(trials, counts, ends, strict=True):
        config, span = trial.config, slice(end - count, end)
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

    A trial that failed before its first iteration has one row, at iteration 0.
    """
    with opened([path, *more]) as trials:
        return frame_of(trials)
