"""Lets an agent debug a user's run, as a case of the env whose answer nobody knows."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from runsleuth.agents.evaluation import Agent
from runsleuth.agents.spaces import MASK
from runsleuth.catalog import DIAGNOSIS_PREFIX, RESTART
from runsleuth.env.bank import load_bank
from runsleuth.env.sessions import Sessions
from runsleuth.env.settings import Settings
from runsleuth.errors import WorkError
from runsleuth.evidence.curve_features import restart_features
from runsleuth.evidence.features import features
from runsleuth.evidence.records import Curves, Evidence

SLOT = np.zeros(1, np.int64)


def consult(
    agent: Agent,
    evidence: Evidence,
    restarts: int = 0,
    fixes: Collection[str] = (),
    rerun: Callable[[str], Curves] | None = None,
) -> str | None:
    """The cause that the agent names, if it names one. Only `fixes` are legal, and a restart calls `rerun`."""
    bank = load_bank()
    seen = np.array([list(features(evidence).values())], np.float32)
    bank = replace(bank, features=seen, restart_features=np.zeros_like(bank.restart_features[:1]))
    sessions = Sessions(bank, Settings(restarts=restarts), count=1)
    sessions.reset(SLOT, cases=SLOT)
    names = sessions.layout.action_names
    offered = np.array([name in fixes or name not in bank.fixes for name in names])
    for _ in range(sessions.settings.max_steps):
        observation = {key: value[0] for key, value in sessions.observe().items()}
        action = agent.act(observation | {MASK: observation[MASK] * offered})
        if action not in range(len(names)):
            raise WorkError(f"the agent chose {action!r}, which is not one of the {len(names)} actions")
        if names[action].startswith(DIAGNOSIS_PREFIX):
            return str(names[action]).removeprefix(DIAGNOSIS_PREFIX)
        if rerun and names[action] == RESTART and observation[MASK][action]:
            curves = rerun(bank.fixes[fix := sessions.pending[0]])
            bank.restart_features[0, fix] = list(restart_features(curves, evidence["curves"]).values())
        sessions.step(np.array([action]), offered[[action]])
    return None
