"""The baseline that reads a case's answers: the ceiling of what an agent can score."""

from runsleuth.debugger.bank.case import Case
from runsleuth.debugger.catalog import CLIP_FIX, CODE_FIX_PREFIX, DIAGNOSIS_PREFIX, INSPECTIONS, RESTART


def _best_cure(case: Case, may_read_code: bool) -> str | None:
    """Return a fix that recovers the run. Mending some other bug than the case's is fined, so that comes last."""
    cures = [fix for fix, outcome in case["outcomes"].items() if outcome["recovered"]]
    allowed = [fix for fix in cures if may_read_code or not fix.startswith(CODE_FIX_PREFIX)]
    right_code_fix = f"{CODE_FIX_PREFIX}{case['bug']}"
    return min(allowed, key=lambda fix: fix.startswith(CODE_FIX_PREFIX) and fix != right_code_fix, default=None)


def oracle_plan(case: Case, *, inspections: int, restarts: int, max_steps: int) -> list[str]:
    """Return the actions that earn the most under the default rewards, within the episode's budgets."""
    code_first = sorted(INSPECTIONS, key=lambda name: name != "inspect_code")
    looks = code_first[:inspections]
    cure = _best_cure(case, may_read_code=bool(looks))
    repair = []
    if cure and restarts:
        repair = ["inspect_code", cure, RESTART] if cure.startswith(CODE_FIX_PREFIX) else [cure, RESTART]
    if len(repair) >= max_steps:
        repair = []
    spare_steps = max_steps - len(repair) - 1
    looks = [name for name in looks if name not in repair][:spare_steps]
    # Clipping is fined once the gradients have been seen to be normal, so it goes before the inspections.
    plan = [*repair, *looks] if CLIP_FIX in repair else [*looks, *repair]
    return [*plan, DIAGNOSIS_PREFIX + case["cause"]]
