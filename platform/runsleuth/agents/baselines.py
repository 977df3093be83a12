"""The floor and the ceiling that a trained agent's score stands between, and the baselines by name."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from runsleuth.agents.envs import Env
from runsleuth.agents.evaluation import Agent
from runsleuth.agents.rules import RulesAgent
from runsleuth.agents.spaces import MASK, is_masked
from runsleuth.catalog import CLIP_FIX, CODE_FIX_PREFIX, DIAGNOSIS_PREFIX, INSPECTIONS, RESTART
from runsleuth.env.single import TrainingDebugger
from runsleuth.errors import InputError


class RandomAgent:
    """Picks evenly among the legal actions."""

    def __init__(self, env: Env, seed: int) -> None:
        self._masked = is_masked(env.observation_space)
        self._actions = copy.deepcopy(env.action_space)
        self._actions.seed(seed)

    def act(self, observation: Any) -> Any:
        return self._actions.sample((np.asarray(observation[MASK]) != 0).astype(np.int8) if self._masked else None)


class OracleAgent:
    """Reads the case's answers from the env, and earns the most that the default rewards allow."""

    def __init__(self, env: TrainingDebugger) -> None:
        self._env = env

    def act(self, observation: Any) -> int:
        return self._env.action_names.index(self._plan()[len(self._env.log)])

    def _plan(self) -> list[str]:
        case, settings = self._env.case(), self._env.sessions.settings
        looks = sorted(INSPECTIONS, key=lambda name: name != "inspect_code")[: settings.inspections]
        # Mending some other bug is fined, and so is clipping once the gradients were seen to be normal.
        own_fix = f"{CODE_FIX_PREFIX}{case['bug']}"
        cures = [fix for fix, outcome in case["outcomes"].items() if outcome["recovered"]]
        cures = [fix for fix in cures if looks or not fix.startswith(CODE_FIX_PREFIX)]
        cures.sort(key=lambda fix: fix.startswith(CODE_FIX_PREFIX) and fix != own_fix)
        needs_code = bool(cures) and cures[0].startswith(CODE_FIX_PREFIX)
        repair = [*looks[:needs_code], cures[0], RESTART] if cures and settings.restarts else []
        if len(repair) >= settings.max_steps:
            repair = []
        looks = [look for look in looks if look not in repair][: settings.max_steps - len(repair) - 1]
        plan = [*repair, *looks] if CLIP_FIX in repair else [*looks, *repair]
        return [*plan, DIAGNOSIS_PREFIX + case["cause"]]


DEBUGGER_BASELINES: dict[str, Callable[[TrainingDebugger], Agent]] = {
    "rules": lambda env: RulesAgent(env.feature_names, env.action_names),
    "oracle": OracleAgent,
}
BASELINES = ("random", *DEBUGGER_BASELINES)


def baselines_for(env: Env) -> tuple[str, ...]:
    return BASELINES if isinstance(env.unwrapped, TrainingDebugger) else ("random",)


def make_baseline(name: str, env: Env, seed: int = 0) -> Agent:
    if name == "random":
        return RandomAgent(env, seed)
    if not isinstance(env.unwrapped, TrainingDebugger):
        raise InputError(f'the baseline "{name}" plays only the debugger env')
    return DEBUGGER_BASELINES[name](env.unwrapped)
