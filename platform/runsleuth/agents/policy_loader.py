"""Opens an exported policy of either kind."""

import os
from typing import Any

from runsleuth.agents.exported import read_policy
from runsleuth.agents.policy import Policy
from runsleuth.environments.offer import Agent
from runsleuth.errors import InputError, one_line
from runsleuth.runs.storage import Location, mirrored


def ranks_slates(description: dict[str, Any]) -> bool:
    """Say whether a stored policy orders candidates, and does not play an env."""
    return description.get("kind") == "slates"


def load_policy(path: str | os.PathLike[str]) -> Agent:
    """Open what `runsleuth export` wrote. Its `act(observation)` needs no Ray, and torch only if it ranks slates."""
    with mirrored(Location.of(path)) as mirror:
        header, weights = read_policy(mirror.path)
        try:
            if not ranks_slates(header["policy"]):
                return Policy(header["policy"], weights)
            from runsleuth.slates.policy import SlatePolicy

            return SlatePolicy.from_weights(header["policy"], weights)
        except (KeyError, RuntimeError, ValueError) as error:
            raise InputError(f"the policy {mirror.path} is damaged: {one_line(error)}") from error
