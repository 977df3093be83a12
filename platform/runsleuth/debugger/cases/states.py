"""This module measures one workload of a format 2 bank: three faults, and the eight states that their subsets make.

Each state is a case that an episode can start from. Repairing one of its faults leads to another of the states.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations

import numpy as np
from numpy.random import Generator

from runsleuth.debugger.bank.case import Outcome, State
from runsleuth.debugger.cases.datasets import DATASETS
from runsleuth.debugger.cases.faults import FAULTS, V1_FAULTS, Fault
from runsleuth.debugger.cases.fixes import FIXES, V1_FIXES
from runsleuth.debugger.cases.models import ARCHITECTURES
from runsleuth.debugger.cases.recipe import Recipe, pick
from runsleuth.debugger.cases.run_cache import RunCache
from runsleuth.debugger.cases.twins import (
    ODDITY_KINDS,
    Twin,
    can_inject,
    changed_fields,
    draw_twin,
    harmful_severity,
    overwrites_oddity,
)
from runsleuth.debugger.cases.verdict import has_recovered, is_broken, is_near_its_best
from runsleuth.debugger.cases.workloads import SPLIT_CYCLE, draw_v1_setting, draw_v1_workload, missing_evidence
from runsleuth.debugger.catalog import CAUSES, MAX_FAULTS, V1_CAUSES
from runsleuth.errors import WorkError

STATES = 2**MAX_FAULTS  # of one workload
PAIR = 2  # the states of a workload with one fault
FIRST_PAIR = 1_000_000  # Such workloads are numbered from here, so that they can join a bank of the others.
MAX_ATTEMPTS = 400
ATTEMPTS_PER_SETTING = 5
# These faults harm few workloads, so each is drawn this many times as often as another.
DRAW_WEIGHTS = {"data_leakage": 3, "overfitting": 3, "vanishing_gradients": 2, "batchnorm_eval_mode": 2}
# These pairs of faults occur together only in the `unseen` split.
UNSEEN_PAIRS = {
    frozenset(pair)
    for pair in (
        ("lr_too_high", "label_mismatch"),
        ("lr_too_high", "wrong_label_shift"),
        ("lr_too_low", "unnormalized_inputs"),
        ("lr_too_low", "data_leakage"),
        ("scheduler_misconfigured", "class_imbalance"),
        ("scheduler_misconfigured", "missing_step"),
        ("bad_initialization", "preprocessing_mismatch"),
        ("bad_initialization", "rows_mixed"),
        ("overfitting", "missing_zero_grad"),
        ("vanishing_gradients", "detached_graph"),
        ("batchnorm_eval_mode", "label_mismatch"),
        ("unnormalized_inputs", "unstable_operation"),
    )
}


@dataclass(frozen=True)
class Injection:
    """This is a fault, at a severity that was measured to break the twin."""

    fault: Fault
    severity: float


@dataclass(frozen=True)
class WorkloadPlan:
    """This holds the choices that follow from a workload's number.

    The split must not be put in a local variable: the probe searches its callers' locals for strings such as "train",
    and would take it for the split that the training script is evaluating.
    """

    split: str
    first_fault: Fault  # Workloads cycle through the faults for this, so that each is in the bank often enough.
    fault_count: int = MAX_FAULTS


def known_faults() -> list[Fault]:
    """Return the faults of a format 2 bank."""
    return [*FAULTS, *V1_FAULTS]


def causes() -> list[str]:
    """Return the catalog's causes, followed by any new ones that the faults have."""
    return list(dict.fromkeys([*CAUSES, *V1_CAUSES, *(fault.cause for fault in known_faults())]))


def fix_names() -> list[str]:
    """Return the fixes of a format 2 bank."""
    return [*FIXES, *V1_FIXES]


def measure_workload(index: int, seed: int) -> list[State]:
    """Measure the states of workload number `index` of the bank with this seed. It depends on no other workload."""
    faults = known_faults()
    plan = WorkloadPlan(SPLIT_CYCLE[index % len(SPLIT_CYCLE)], first_fault=faults[index % len(faults)])
    return _measure(np.random.default_rng([seed, index, STATES]), plan, index)


def measure_pair(index: int, seed: int) -> list[State]:
    """Measure a training workload with only one fault, which gives two states in about a third of the time.

    Agents mostly fail at telling a last fault from a healthy run, which is what these two states show.
    Code bugs are the easiest to tell, and come half as often as other faults.
    """
    faults = [*known_faults(), *(fault for fault in known_faults() if not fault.bug)]
    plan = WorkloadPlan("train", first_fault=faults[index % len(faults)], fault_count=1)
    return _measure(np.random.default_rng([seed, index, PAIR]), plan, FIRST_PAIR + index)


def _measure(rng: Generator, plan: WorkloadPlan, index: int) -> list[State]:
    faults = known_faults()
    oddity_kind = pick(rng, ODDITY_KINDS)
    for attempt in range(MAX_ATTEMPTS):
        if attempt % ATTEMPTS_PER_SETTING == 0:
            setting = _draw_suitable_setting(rng, plan)
        run_cache = RunCache()
        plain = draw_v1_workload(rng, setting)
        candidates = _draw_candidates(rng, plain, plan)
        twin = draw_twin(rng, plain, _first_compatible(candidates, plan), oddity_kind, faults, run_cache.skill)
        if twin is None:
            continue
        workload = _Workload(twin, plan, run_cache)
        if workload.inject(rng, candidates):
            return workload.states(index)
    raise WorkError(
        f'fault "{plan.first_fault.name}" made no {plan.split} case in {MAX_ATTEMPTS} attempts: '
        "it does no harm, or no fix cures it"
    )


def _draw_suitable_setting(rng: Generator, plan: WorkloadPlan) -> Recipe:
    while True:
        recipe = draw_v1_setting(rng, plan.split)
        if can_inject(recipe, plan.first_fault):
            return recipe


def _draw_candidates(rng: Generator, recipe: Recipe, plan: WorkloadPlan) -> list[Fault]:
    """Return the faults that can be injected into a workload, in the order to try them, the plan's first."""
    first_fault = plan.first_fault
    others = [fault for fault in known_faults() if fault.cause != first_fault.cause and can_inject(recipe, fault)]
    chances = np.array([DRAW_WEIGHTS.get(fault.name, 1) for fault in others])
    order = rng.choice(len(others), size=len(others), replace=False, p=chances / chances.sum())
    others = [others[position] for position in order]
    if plan.split == "unseen":
        others.sort(key=lambda fault: {first_fault.name, fault.name} not in UNSEEN_PAIRS)
    return [first_fault, *others]


def _is_compatible(fault: Fault, chosen: Sequence[Fault], plan: WorkloadPlan) -> bool:
    """Say whether a fault may be combined with those chosen. Faults are diagnosed by cause, so causes must differ."""
    if any(fault.cause == other.cause for other in chosen):
        return False
    is_reserved = any({fault.name, other.name} in UNSEEN_PAIRS for other in chosen)
    return plan.split == "unseen" or not is_reserved


def _first_compatible(candidates: Sequence[Fault], plan: WorkloadPlan) -> list[Fault]:
    """Return the first `MAX_FAULTS` candidates that can be combined. The workload is prepared for these."""
    chosen: list[Fault] = []
    for fault in candidates:
        if len(chosen) < MAX_FAULTS and _is_compatible(fault, chosen, plan):
            chosen.append(fault)
    return chosen


def _subsets(injections: Sequence[Injection]) -> Iterator[tuple[Injection, ...]]:
    """Yield each subset, the smallest first."""
    for size in range(len(injections) + 1):
        yield from combinations(injections, size)


class _Workload:
    """This is a twin, with the faults that have been found to break it."""

    def __init__(self, twin: Twin, plan: WorkloadPlan, run_cache: RunCache) -> None:
        self._twin = twin
        self._plan = plan
        self._run_cache = run_cache
        self._injections: list[Injection] = []

    def inject(self, rng: Generator, candidates: Sequence[Fault]) -> bool:
        """Take the first candidate and any others that the plan needs. Return whether the workload is usable."""
        first_fault, *others = candidates
        if not self._try_fault(rng, first_fault):
            return False
        best_skill = max(outcome["skill"] for outcome in self._outcomes(()).values())
        if not is_near_its_best(self._twin.skill, best_skill):
            return False
        for fault in others:
            if len(self._injections) < self._plan.fault_count:
                self._try_fault(rng, fault)
        return len(self._injections) == self._plan.fault_count

    def states(self, index: int) -> list[State]:
        """Measure the evidence and every fix in each state. `index` is the workload's number."""
        in_order = sorted(self._injections, key=lambda injection: injection.fault.name)
        subsets = list(_subsets(in_order))
        ids = {subset: STATES * index + position for position, subset in enumerate(subsets)}
        states: list[State] = []
        for subset in subsets:
            recipe = self._recipe(subset)
            repairs = {one.fault.cause: ids[tuple(other for other in subset if other is not one)] for one in subset}
            states.append(
                {
                    "id": ids[subset],
                    "workload": index,
                    "split": self._plan.split,
                    "faults": [injection.fault.name for injection in subset],
                    "bug": next((injection.fault.bug for injection in subset if injection.fault.bug), None),
                    "repairs": repairs,
                    "oddity": self._twin.oddity,
                    "task": _task(recipe),
                    "adapted": bool(recipe.adapter_rank),
                    "dataset": recipe.dataset,
                    "architecture": recipe.architecture,
                    "family": ARCHITECTURES[recipe.architecture].family,
                    "steps": recipe.steps,
                    "missing": missing_evidence(recipe),
                    "skill": self._run_cache.skill(recipe).clean,
                    "twin_skill": self._twin.skill.clean,
                    "recipe": asdict(recipe),
                    "evidence": self._run_cache.evidence(recipe),
                    "outcomes": self._outcomes(subset),
                }
            )
        return states

    def _try_fault(self, rng: Generator, fault: Fault) -> bool:
        """Add a fault if it breaks the twin alone, a fix cures that, and it cancels none of the faults so far."""
        twin = self._twin
        if not fault.is_prepared(twin.recipe) or not self._is_independent(fault):
            return False
        severity = harmful_severity(rng, twin, fault, self._run_cache.skill)
        if severity is None:
            return False
        new = Injection(fault, severity)
        together = (self._recipe((*subset, new)) for subset in _subsets(self._injections))
        if not all(is_broken(self._run_cache.skill(recipe), twin.skill) for recipe in together):
            return False
        if not any(outcome["recovered"] for outcome in self._outcomes((new,)).values()):
            return False
        self._injections.append(new)
        return True

    def _is_independent(self, fault: Fault) -> bool:
        """Say whether a fault is compatible with those so far, and sets no recipe field that they or the oddity set."""
        twin = self._twin
        if not _is_compatible(fault, [injection.fault for injection in self._injections], self._plan):
            return False
        if overwrites_oddity(fault, twin.plain, twin.recipe) or (twin.injected and twin.injected.cause == fault.cause):
            return False
        taken = changed_fields(twin.recipe, self._recipe(self._injections))
        return taken.isdisjoint(changed_fields(twin.recipe, fault.inject(twin.recipe, 1.0)))

    def _recipe(self, injections: Sequence[Injection]) -> Recipe:
        recipe = self._twin.recipe
        for injection in injections:
            recipe = injection.fault.inject(recipe, injection.severity)
        return recipe

    def _outcomes(self, injections: Sequence[Injection]) -> dict[str, Outcome]:
        """Return the outcome of every fix on the state with these faults."""
        twin = self._twin
        recipe = self._recipe(injections)
        outcomes: dict[str, Outcome] = {}
        for name, fix in (FIXES | V1_FIXES).items():
            fixed = fix(recipe)
            run = self._run_cache.run(fixed)
            outcomes[name] = {
                "curves": run.curves if fixed != recipe else None,
                "skill": run.skill.clean,
                "recovered": bool(injections) and has_recovered(fixed, run.skill, twin.recipe, twin.skill),
            }
        return outcomes


def _task(recipe: Recipe) -> str:
    dataset = DATASETS[recipe.dataset]
    if recipe.reconstructs:
        return "reconstruction"
    if dataset.language:
        return "next_token"
    return "regression" if dataset.regression else "classification"
