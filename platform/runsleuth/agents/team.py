"""Acts for all the agents of a PettingZoo env, each by its own policy."""

from collections.abc import Mapping

from runsleuth.envs.offer import Agent, reset_agent
from runsleuth.envs.parallel_view import ByAgent


class Team:
    """Asks each agent's member for its action. A member's memory begins when its agent joins, as in training."""

    takes_action_mask = False  # Each agent's observation has its own.

    def __init__(self, members: Mapping[object, Agent]) -> None:
        self._members = members
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far."""
        self._present: set[object] = set()

    def act(self, observation: ByAgent) -> ByAgent:
        """Return an action for each agent that has an observation."""
        for agent in observation.keys() - self._present:
            reset_agent(self._members[agent])
        self._present = set(observation)
        return {agent: self._members[agent].act(own) for agent, own in observation.items()}
