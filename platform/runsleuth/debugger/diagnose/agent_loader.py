"""Loads the agent that `diagnose --agent` names."""

from runsleuth.agents.baselines import untrained_agent
from runsleuth.agents.exported import ranks_slates
from runsleuth.agents.trained import is_stored, open_trained
from runsleuth.debugger.agents.rules import RulesAgent
from runsleuth.debugger.catalog import BASELINE_NAMES, ENV_ID, LLM_PREFIX, V1_ENV_ID
from runsleuth.debugger.diagnose.consultation import V1Agent
from runsleuth.envs.offer import Agent
from runsleuth.envs.resolver import make_env
from runsleuth.errors import InputError
from runsleuth.launch.stored_module import AgentBuilder


def load_agent(name: str) -> Agent:
    """Return the agent with this name, or refuse one that cannot diagnose a user's script."""
    if name == "oracle":
        raise InputError("the oracle reads a bank case's known answer, and a script has none")
    if name.startswith(LLM_PREFIX):
        raise InputError("a language model can play the debugger env, and cannot be the agent of a diagnosis")
    env = make_env(ENV_ID, {})
    if name == "rules":  # The env's own baseline of that name would look at the env, and not at the script.
        return RulesAgent(env.get_wrapper_attr("feature_names"), env.get_wrapper_attr("action_names"))
    if name in BASELINE_NAMES or not is_stored(name):
        return untrained_agent(name, env)
    trained = open_trained(name)
    if ranks_slates(trained.description):
        raise InputError(f"{name} ranks slates, and cannot play the debugger env")
    if trained.source["experiment"]["env"]["id"].endswith(V1_ENV_ID.partition(":")[2]):
        return V1Agent(AgentBuilder(trained).agent(make_env(V1_ENV_ID, {})))
    return AgentBuilder(trained).agent(env)
