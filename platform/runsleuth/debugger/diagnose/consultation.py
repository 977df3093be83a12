"""This module lets an agent debug a user's run. The agent sees what it would in the env, but no bank is opened."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from runsleuth.debugger.catalog import CAUSES, FIXES, Names
from runsleuth.debugger.env.settings import Settings
from runsleuth.debugger.env.views import AgentViews
from runsleuth.debugger.evidence.curve_features import restart_features
from runsleuth.debugger.evidence.features import features
from runsleuth.debugger.evidence.records import Curves, Evidence
from runsleuth.environments.offer import Agent
from runsleuth.environments.spaces import MASK
from runsleuth.errors import WorkError


def consult(
    agent: Agent,
    evidence: Evidence,
    restarts: int = 0,
    fixes: Collection[str] = (),
    rerun: Callable[[str], Curves] | None = None,
) -> str | None:
    """Play one episode on a run's evidence, and return the cause that the agent names, or None if it names none.

    Args:
        agent: an agent for `TrainingDebugger-v0`.
        evidence: what the probe measured of the run.
        restarts: how many restarts the agent may make.
        fixes: the only fixes that it may choose.
        rerun: trains the run again with a fix, and returns the curves. Each restart calls it.
    """
    settings = Settings(restarts=restarts)
    views = _start_session(evidence, settings)
    action_names = views.layout.action_names
    offered = np.array([name in fixes or name not in FIXES for name in action_names])

    for _ in range(settings.max_steps):
        observation = {key: rows[0] for key, rows in views.observe().items()}
        observation[MASK] = observation[MASK] & offered
        action = agent.act(observation)
        if action not in range(len(action_names)):
            raise WorkError(f"the agent chose {action!r}, which is not one of the {len(action_names)} actions")

        effects = views.step(np.array([action]), playing=offered[[action]])  # a fix that is not offered is ignored
        if effects.diagnosed[0]:
            return CAUSES[int(effects.argument[0])]
        if rerun and effects.restarting_slots.size:
            curves = rerun(FIXES[int(effects.restarted_fixes[0])])
            views.show_restart(effects.restarting_slots, _as_row(restart_features(curves, evidence["curves"])))
    return None


def _start_session(evidence: Evidence, settings: Settings) -> AgentViews:
    """Return the view of a single new session on this evidence."""
    run_features = features(evidence)
    curves = evidence["curves"]
    names = Names(
        causes=CAUSES,
        fixes=FIXES,
        feature_names=tuple(run_features),
        restart_feature_names=tuple(restart_features(curves, curves)),
    )
    views = AgentViews(names, count=1)
    views.reset(slots=np.arange(1), evidence=_as_row(run_features), settings=settings)
    return views


def _as_row(named_values: Mapping[str, float]) -> NDArray[np.float32]:
    return np.array([list(named_values.values())], np.float32)
