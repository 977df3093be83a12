"""This module makes one case. It finds a run that a fault really breaks, and then trains it again with every fix.

The twin is the same run without the fault. An oddity is something that looks wrong and was measured to be harmless:
an unusual habit, or a mild injection of another fault. Skill is 0 for chance and 1 for a perfect model.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import PurePath

import numpy as np
from numpy.random import Generator

from runsleuth.debugger.bank.case import Case, Outcome
from runsleuth.debugger.cases.faults import FAULTS, Fault
from runsleuth.debugger.cases.fixes import FIXES
from runsleuth.debugger.cases.models import ARCHITECTURES
from runsleuth.debugger.cases.recipe import Recipe, pick
from runsleuth.debugger.cases.training import Skill, train
from runsleuth.debugger.cases.verdict import MIN_TWIN_SKILL, is_broken, is_sound
from runsleuth.debugger.cases.workloads import HABITS, draw_setting, draw_workload, missing_evidence
from runsleuth.debugger.catalog import CAUSES, HEALTHY
from runsleuth.debugger.evidence.records import Evidence
from runsleuth.debugger.probe import CurveProbe, Probe
from runsleuth.errors import WorkError

# Cases take their splits from this cycle in turn. Its length is a prime, so every cause meets every position, and
# a bank of any size is balanced.
SPLIT_LETTERS = {"t": "train", "v": "validation", "T": "test", "u": "unseen"}
SPLIT_CYCLE = [SPLIT_LETTERS[letter] for letter in "tvTutttTttvtTttuttvtTtt"]
ODDITY_KINDS = {"none": 0.3, "habit": 0.2, "injection": 0.5}  # the share of cases with each
HARMLESS_SEVERITY = 0.2  # the most that an oddity gets
HARMFUL_SEVERITY = 0.3  # the least that a fault gets, so a harmless leak is always a small one
ATTEMPTS_PER_SETTING = 8
MAX_ATTEMPTS = 400


@dataclass(frozen=True)
class Twin:
    """A twin is a run that learns well, with its oddity if it has one, before the fault is injected."""

    recipe: Recipe
    skill: Skill
    oddity: str | None
    without_injection: Recipe | None  # is set when the oddity is a harmless injection


@dataclass(frozen=True)
class ProbedRun:
    """This is a run that was trained under the probe."""

    recipe: Recipe
    evidence: Evidence
    skill: Skill


def causes() -> list[str]:
    """Return the catalog's causes, followed by any new ones that `FAULTS` has."""
    return list(dict.fromkeys([*CAUSES, *(fault.cause for fault in FAULTS)]))


def measure_case(index: int, seed: int) -> Case:
    """Make case number `index` of the bank with this seed. It depends on no other case."""
    rng = np.random.default_rng([seed, index])
    split = SPLIT_CYCLE[index % len(SPLIT_CYCLE)]
    fault = _fault_of_case(index)
    cause = fault.cause if fault else HEALTHY
    oddity_kind = pick(rng, ODDITY_KINDS)

    for attempt in range(MAX_ATTEMPTS):
        if attempt % ATTEMPTS_PER_SETTING == 0:
            setting = _draw_usable_setting(rng, split, fault)
        twin = _draw_twin(rng, setting, fault, oddity_kind)
        if twin is None:
            continue
        run = _break(rng, twin, fault) if fault else _train_with_probe(twin.recipe)
        if run is None:
            continue
        outcomes = _try_fixes(run, twin, broken=fault is not None)
        if not _outcomes_confirm_label(run, outcomes, broken=fault is not None):
            continue
        return {
            "id": index,
            "split": split,
            "cause": cause,
            "bug": fault.bug if fault else None,
            "oddity": twin.oddity,
            "difficulty": _difficulty(run, twin, broken=fault is not None),
            "dataset": run.recipe.dataset,
            "architecture": run.recipe.architecture,
            "family": ARCHITECTURES[run.recipe.architecture].family,
            "steps": run.recipe.steps,
            "missing": missing_evidence(run.recipe),
            "skill": run.skill.clean,
            "twin_skill": twin.skill.clean,
            "recipe": asdict(run.recipe),
            "evidence": run.evidence,
            "outcomes": outcomes,
        }
    raise WorkError(
        f'fault "{cause}" made no {split} case in {MAX_ATTEMPTS} attempts: it does no harm, or no fix cures it'
    )


def _fault_of_case(index: int) -> Fault | None:
    """Return a case's fault, or None for a healthy case. Causes take turns, and so do the faults of one cause."""
    turn, position = divmod(index, len(causes()))
    cause = causes()[position]
    if cause == HEALTHY:
        return None
    variants = [fault for fault in FAULTS if fault.cause == cause]
    return variants[turn % len(variants)]


def _draw_usable_setting(rng: Generator, split: str, fault: Fault | None) -> Recipe:
    """Draw settings until one fits the fault, and hides none of the evidence that the fault needs."""
    while True:
        setting = draw_setting(rng, split)
        if fault is None:
            return setting
        if fault.fits(setting) and set(fault.needs).isdisjoint(missing_evidence(setting)):
            return setting


def _draw_twin(rng: Generator, setting: Recipe, fault: Fault | None, oddity_kind: str) -> Twin | None:
    """Draw a workload with an oddity of this kind. Return None unless it learns and the oddity does it no harm."""
    plain = draw_workload(rng, setting)
    harmless = None
    if oddity_kind == "injection":
        harmless = _pick_other_fault(rng, plain, fault)
        plain = harmless.prepare(plain, rng)
    if fault:
        plain = fault.prepare(plain, rng)

    odd = plain
    oddity = None
    if harmless:
        oddity = harmless.bug or harmless.cause
        odd = harmless.inject(plain, rng.uniform(0, HARMLESS_SEVERITY))
    elif oddity_kind == "habit":
        oddity = pick(rng, dict.fromkeys(HABITS, 1))
        odd = HABITS[oddity](plain, rng)

    if fault and _changed_fields(plain, odd) & _changed_fields(odd, fault.inject(odd, 1.0)):
        return None  # the fault would overwrite the oddity
    if oddity and odd == plain:
        return None  # the oddity changes nothing
    if odd.eval_mode != "never" and not odd.batchnorm:
        return None  # eval mode is no oddity without batch norm

    plain_skill = _train_for_skill(plain)
    if not _can_be_twin(plain_skill, plain_skill):
        return None
    odd_skill = _train_for_skill(odd) if oddity else plain_skill
    if not _can_be_twin(odd_skill, plain_skill):
        return None
    return Twin(recipe=odd, skill=odd_skill, oddity=oddity, without_injection=plain if harmless else None)


def _pick_other_fault(rng: Generator, recipe: Recipe, fault: Fault | None) -> Fault:
    """Pick a fault of another cause, which may be injected mildly as an oddity."""
    candidates = [other for other in FAULTS if other.can_be_harmless and other.fits(recipe)]
    if fault:
        candidates = [other for other in candidates if other.cause != fault.cause]
    return pick(rng, dict.fromkeys(candidates, 1))


def _changed_fields(before: Recipe, after: Recipe) -> set[str]:
    return {name for name, value in vars(after).items() if value != getattr(before, name)}


def _can_be_twin(skill: Skill, plain_skill: Skill) -> bool:
    return skill.clean >= MIN_TWIN_SKILL and is_sound(skill, plain_skill)


def _break(rng: Generator, twin: Twin, fault: Fault) -> ProbedRun | None:
    """Inject the fault at up to three rising severities, and return the first run that it breaks."""
    mildest = rng.uniform(HARMFUL_SEVERITY, 0.9)
    # Severities that give the same recipe are trained only once.
    severities = {fault.inject(twin.recipe, severity): severity for severity in np.linspace(mildest, 1, 3).tolist()}
    for recipe, severity in severities.items():
        run = _train_with_probe(recipe)
        if not is_broken(run.skill, twin.skill):
            continue
        if twin.without_injection:
            skill_with_fault_alone = _train_for_skill(fault.inject(twin.without_injection, severity))
            if is_sound(skill_with_fault_alone, twin.skill):
                continue  # it takes both injections to do harm, so neither is the cause
        return run
    return None


def _try_fixes(run: ProbedRun, twin: Twin, broken: bool) -> dict[str, Outcome]:
    """Train the run again with each fix that changes its recipe, and return the outcome of every fix."""
    outcomes: dict[str, Outcome] = {}
    for name, fix in FIXES.items():
        fixed = fix(run.recipe)
        curves = None
        skill = run.skill
        if fixed != run.recipe:
            with CurveProbe() as probe:
                judge = train(fixed)
            curves = probe.curves()
            skill = judge()
        # Without this condition, learning less would "cure" a leak by leaving less to overstate.
        leak_is_gone = fixed.leak <= twin.recipe.leak
        recovered = broken and is_sound(skill, twin.skill) and leak_is_gone
        outcomes[name] = {"curves": curves, "skill": skill.clean, "recovered": recovered}
    return outcomes


def _outcomes_confirm_label(run: ProbedRun, outcomes: dict[str, Outcome], broken: bool) -> bool:
    """Say whether some fix recovers a broken run, or no fix makes a healthy run look broken by comparison."""
    if broken:
        return any(outcome["recovered"] for outcome in outcomes.values())
    best_skill = max(outcome["skill"] for outcome in outcomes.values())
    return not is_broken(run.skill, replace(run.skill, clean=best_skill))


def _difficulty(run: ProbedRun, twin: Twin, broken: bool) -> int:
    """Return 1, plus 1 for each thing that makes the case harder to diagnose."""
    has_oddity = twin.oddity is not None
    oddity_is_injection = twin.without_injection is not None
    harm_is_subtle = broken and run.skill.clean > twin.skill.clean / 2
    lacks_evidence = bool(missing_evidence(run.recipe))
    return 1 + [has_oddity, oddity_is_injection, harm_is_subtle, lacks_evidence].count(True)


def _train_for_skill(recipe: Recipe) -> Skill:
    judge = train(recipe)
    return judge()


def _train_with_probe(recipe: Recipe) -> ProbedRun:
    with Probe() as probe:
        judge = train(recipe)
    evidence = probe.evidence()
    for call in evidence["code"]["calls"]:
        call["file"] = PurePath(call["file"]).name  # a bank must not record the builder's paths
    return ProbedRun(recipe, evidence, judge())
