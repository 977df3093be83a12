"""Opens an exported policy of any kind."""

import os

from runsleuth.agents.exported import ranks_slates, read_graph, read_policy
from runsleuth.agents.onnx.policy import GraphPolicy
from runsleuth.agents.policy import Policy
from runsleuth.agents.trained import exports_inside
from runsleuth.envs.offer import Agent
from runsleuth.errors import InputError, one_line
from runsleuth.runs.storage import Location, mirrored


def load_policy(path: str | os.PathLike[str]) -> Agent:
    """Open the folder that `runsleuth export` wrote, and run no code from it.

    Its `act(observation)` needs no Ray, torch only if it ranks slates, and onnxruntime only for a user's own network.
    """
    with mirrored(Location.of(path)) as mirror:
        if names := [inside.name for inside in exports_inside(mirror.path)]:
            raise InputError(f"{mirror.location} holds several policies. Open each one's folder: {', '.join(names)}.")
        header, weights = read_policy(mirror.path)
        graph = read_graph(mirror.path, header)
        description = header["policy"]
        try:
            if graph is not None:
                return GraphPolicy(description, graph)
            if not ranks_slates(description):
                return Policy(description, weights)
            from runsleuth.slates.policy import SlatePolicy

            return SlatePolicy.from_weights(description, weights)
        except InputError:
            raise
        except (KeyError, RuntimeError, ValueError) as error:
            raise InputError(f"the policy {mirror.path} is damaged: {one_line(error)}") from error
