"""Builds a trained agent, and checks that stored weights still fit."""

from runsleuth.agents.stored_module import network_name, stored_module, weight_difference
from runsleuth.agents.trained import TrainedAgent
from runsleuth.algorithms.networks import new_module
from runsleuth.envs.adapter import describe_interface, first_difference
from runsleuth.envs.critic_only import CRITIC_ONLY, policy_interface
from runsleuth.envs.offer import Agent
from runsleuth.envs.resolver import Env
from runsleuth.errors import InputError
from runsleuth.models.architecture import has_user_network
from runsleuth.runs.checkpoint import Checkpoint
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import Experiment


def check_resumable(experiment: Experiment, facts: EnvFacts, checkpoint: Checkpoint) -> None:
    """Refuse to resume a run whose user-defined network no longer fits the checkpoint's weights."""
    model = experiment.model.model_dump()
    if not has_user_network(model):
        return
    difference = weight_difference(checkpoint.weights, new_module(experiment, facts, critic=False))
    if difference:
        raise InputError(f"cannot resume, since {network_name(model)} has changed: {difference}")


def check_same_interface(facts: EnvFacts, checkpoint: Checkpoint) -> None:
    """Refuse to resume on a changed env, or on changed logs, that the checkpoint's weights do not fit."""
    if "moments" in facts.interface:
        before, now = (
            {name: len(means) for name, (means, _) in side["moments"].items()}
            for side in (checkpoint.policy, facts.interface)
        )
        difference = None if before == now else f"the numbers of features were {before} in training and are {now} here"
    else:
        whole: dict[str, list[str]] = {CRITIC_ONLY: []}  # The critic's keys must fit as well.
        difference = first_difference(checkpoint.policy | whole, facts.interface | whole)
    if difference:
        raise InputError(f"cannot resume, since the stored weights no longer fit {facts.subject}: {difference}")


class AgentBuilder:
    """Builds the agent of a run or an export.

    Create it before the env: a user's network needs an env of its own for a moment, and some envs cannot be open twice.
    """

    def __init__(self, trained: TrainedAgent) -> None:
        self._trained = trained
        self._module = stored_module(trained) if trained.needs_users_code else None

    def agent(self, env: Env) -> Agent:
        """Return the agent, once it is known to fit the env."""
        if self._module is None:
            return self._trained.agent(env)
        from runsleuth.agents.live import ModuleAgent

        difference = first_difference(self._trained.description, describe_interface(env))
        if difference:
            raise InputError(f"the agent does not fit this env: {difference}")
        return ModuleAgent(self._module, policy_interface(self._trained.description))
