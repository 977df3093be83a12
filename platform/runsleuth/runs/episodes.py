"""The episodes that a finished run's agent and its baselines played on the evaluation env."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runsleuth.files import read_json, write_whole
from runsleuth.runs.folder import EPISODES_FILE, strict_json
from runsleuth.runs.shapes import EpisodesShape, check_shape

FORMAT_VERSION = 1
Played = dict[str, Any]  # `episode_return`; on the debugger env also `case`, `cause`, `difficulty` and `diagnosis`


def write_episodes(run: Path, played: Mapping[str, Sequence[Played]], replays: Sequence[Played]) -> None:
    """`played` is by agent. A replay is one of the trained agent's episodes, with its `opening` and its `steps`."""
    columns = {agent: {key: [one[key] for one in own] for key in own[0]} for agent, own in played.items()}
    content = {"format_version": FORMAT_VERSION, "played": columns, "replays": replays}
    write_whole(run / EPISODES_FILE, json.dumps(strict_json(content)).encode())


def read_episodes(run: Path) -> dict[str, Any] | None:
    path = run / EPISODES_FILE
    if not path.exists():
        return None
    content = read_json(path, FORMAT_VERSION)
    check_shape(path, content, EpisodesShape)
    return content
