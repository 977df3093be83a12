"""How `TrainingDebugger-v1` is evaluated: its held-out split, cases, scores, baselines and replays."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

from runsleuth.debugger.agents.oracle import repair_plan
from runsleuth.debugger.agents.repair_rules import RepairRulesAgent
from runsleuth.debugger.catalog import DIAGNOSIS_PREFIX, HEALTHY, MAX_FAULTS
from runsleuth.debugger.env.log import Entry, replay_of
from runsleuth.debugger.env.repair_sessions import RepairSessions
from runsleuth.debugger.env.tutor import Tutor
from runsleuth.envs.offer import EvaluationOffer

HELD_OUT = {"split": "validation", "min_faults": 0, "max_faults": MAX_FAULTS, "evidence_noise": 0}
REPLAYS_OF_A_KIND = 3  # for each number of faults, this many solved and this many unsolved episodes are kept


class _V1Env(Protocol):
    """The parts of the single env that its evaluation reads."""

    sessions: RepairSessions
    log: list[Entry]
    first_budgets: dict[str, int]
    action_names: list[str]
    feature_names: list[str]


class _Oracle:
    def __init__(self, env: _V1Env) -> None:
        self._env = env

    def act(self, observation: object) -> int:
        env = self._env
        plan = repair_plan(env.sessions.bank, int(env.sessions.first_case[0]), env.first_budgets)
        return env.action_names.index(plan[len(env.log)])


class _EpisodeScorer:
    """Scores the episode that has just ended from its log, independently of the reward."""

    def __init__(self, env: _V1Env) -> None:
        self._env = env
        self._bank = env.sessions.bank
        self._replays: Counter[tuple[int, bool]] = Counter()

    @property
    def _first_case(self) -> int:
        return int(self._env.sessions.first_case[0])

    @property
    def _faults(self) -> int:
        return int(self._bank.fault_count[self._first_case])

    def _named(self) -> list[str]:
        actions = [entry.action for entry in self._env.log]
        return [action.removeprefix(DIAGNOSIS_PREFIX) for action in actions if action.startswith(DIAGNOSIS_PREFIX)]

    def _repairs(self) -> int:
        return sum(entry.repaired_case is not None for entry in self._env.log)

    def solved(self) -> bool:
        """Say whether the agent repaired every fault, and then called the run healthy."""
        return self._repairs() == self._faults and self._named()[-1:] == [HEALTHY]

    def share_repaired(self) -> float | None:
        """Return the share of the faults that were named. A healthy run has none."""
        return self._repairs() / self._faults if self._faults else None

    def recovered(self) -> bool | None:
        """Say whether a restart recovered the run. A healthy run has nothing to recover from."""
        restarts = [(entry.case, entry.restarted_with) for entry in self._env.log if entry.restarted_with]
        cures = [self._bank.recovered[case, self._bank.fixes.index(fix)] for case, fix in restarts]
        return any(cures) if self._faults else None

    def facts(self) -> dict[str, Any]:
        case = self._bank.case(self._first_case)
        return {
            "case": case["id"],
            "workload": case["workload"],
            "faults": self._faults,
            "fault_names": ", ".join(case["faults"]) or HEALTHY,
            "named": ", ".join(self._named()),
            "solved": self.solved(),
            "inspections": self._env.first_budgets["inspections"],
            "restarts": self._env.first_budgets["restarts"],
        }

    def replay(self, rewards: Sequence[float]) -> dict[str, Any] | None:
        """Return the episode's replay, if it is one of the first of its kind."""
        kind = (self._faults, self.solved())
        self._replays[kind] += 1
        # A wrapper that repeats actions takes several of the env's steps for each reward.
        if len(rewards) != len(self._env.log) or self._replays[kind] > REPLAYS_OF_A_KIND:
            return None
        return replay_of(self._bank, self._first_case, self._env.log, rewards)


def repair_offer(env: _V1Env) -> EvaluationOffer:
    """Return an evaluation on every case that the settings allow, with the cases grouped by workload."""
    scorer = _EpisodeScorer(env)
    pool = env.sessions.pool
    return EvaluationOffer(
        held_out=HELD_OUT,
        cases=[{"case": position} for position in range(len(pool))],
        groups=env.sessions.bank.workload[pool].tolist(),
        scores={"solved": scorer.solved, "repaired": scorer.share_repaired, "recovery_rate": scorer.recovered},
        baselines={
            "rules": RepairRulesAgent(env.feature_names, env.action_names),
            "tutor": Tutor(env.sessions),
            "oracle": _Oracle(env),
        },
        facts=scorer.facts,
        replay=scorer.replay,
    )
