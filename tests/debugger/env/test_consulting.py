"""`consult` shows an agent a user's run exactly as the env would show a case, and needs no bank to do so."""

import json
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from commands import DEBUGGER
from runsleuth.debugger.catalog import FIXES, INSPECTIONS, V1_ENV_ID, V1_FIXES
from runsleuth.debugger.diagnose.consultation import V1Agent, consult

SCRIPT = [
    "restart_run",  # illegal, as no fix is pending
    "fix_code:missing_step",  # illegal, as the code has not been inspected
    *INSPECTIONS,
    "replace_optimizer",
    "restart_run",
    "modify_config:lr_div_10",
    "fix_code:missing_step",
    "restart_run",
    "add_callback",  # illegal, as both restarts are spent
    "mark_diagnosed:overfitting",
]

CONSULT_AND_LIST_BANKS = """
import json, sys

opened = []
sys.addaudithook(lambda event, details: opened.append(str(details[0])) if event == "open" else None)

from runsleuth.debugger.diagnose.consultation import consult

class CallsItHealthy:
    def act(self, observation):
        return len(observation["action_mask"]) - 1

def banks_opened():
    return sum(path.endswith(".parquet") for path in opened)

print(consult(CallsItHealthy(), json.load(sys.stdin)), banks_opened())

from runsleuth.debugger.bank.storage import load_bank

load_bank()
print(banks_opened())
"""


class ScriptedAgent:
    def __init__(self, action_names, script):
        self.actions = [action_names.index(name) for name in script]
        self.observations = []

    def act(self, observation):
        self.observations.append(observation)
        return self.actions[len(self.observations) - 1]


@pytest.mark.parametrize("position", range(11))
def test_the_agent_sees_what_the_env_would_show_it(position):
    env = gymnasium.make(DEBUGGER, restarts=2).unwrapped
    agent = ScriptedAgent(env.action_names, SCRIPT)
    expected = [env.reset(options={"case": position})[0]]
    expected += [env.step(action)[0] for action in agent.actions[:-1]]
    case = env.case()
    reruns = []

    def rerun(fix):
        reruns.append(fix)
        return case["outcomes"][fix]["curves"] or case["evidence"]["curves"]

    assert consult(agent, case["evidence"], restarts=2, fixes=FIXES, rerun=rerun) == "overfitting"
    assert reruns == ["replace_optimizer", "fix_code:missing_step"]
    for seen, shown in zip(agent.observations, expected, strict=True):
        assert env.observation_space.contains(seen)
        np.testing.assert_array_equal(seen["action_mask"], shown["action_mask"])
        np.testing.assert_allclose(seen["observations"], shown["observations"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("position", range(11))
def test_an_agent_for_v1_sees_what_v1_would_show_it(position):
    env = gymnasium.make(V1_ENV_ID, inspections=5, restarts=2).unwrapped
    script = [*SCRIPT[:-1], "mark_diagnosed:class_imbalance"]
    agent = ScriptedAgent(env.action_names, script)
    expected = [env.reset(options={"case": position})[0]]
    expected += [env.step(action)[0] for action in agent.actions[:-1]]
    case = env.case()

    def rerun(fix):
        return case["outcomes"][fix]["curves"] or case["evidence"]["curves"]

    answer = consult(V1Agent(agent), case["evidence"], restarts=2, fixes=FIXES + V1_FIXES, rerun=rerun)
    assert answer == "class_imbalance"
    for seen, shown in zip(agent.observations, expected, strict=True):
        np.testing.assert_array_equal(seen["action_mask"], shown["action_mask"])
        np.testing.assert_allclose(seen["observations"], shown["observations"], rtol=0, atol=1e-6)


def test_a_fix_that_is_not_offered_is_masked_and_never_rerun(bank):
    names = gymnasium.make(DEBUGGER).unwrapped.action_names
    agent = ScriptedAgent(names, ["replace_optimizer", "restart_run", "mark_diagnosed:healthy"])
    reruns = []
    consult(agent, bank.case(0)["evidence"], restarts=1, fixes=["add_callback"], rerun=reruns.append)
    legal = {name for name, allowed in zip(names, agent.observations[0]["action_mask"], strict=True) if allowed}
    assert legal & set(FIXES) == {"add_callback"}
    assert reruns == []


def test_no_bank_is_opened(bank):
    """A new process has no bank cached. It opens one afterwards, to show that this would have been seen."""
    evidence = json.dumps(bank.case(0)["evidence"])
    command = [sys.executable, "-c", CONSULT_AND_LIST_BANKS]
    done = subprocess.run(command, input=evidence, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["healthy 0", "1"], done.stderr
