"""Makes one case: finds a run that its fault really breaks, then really tries every fix."""

from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import PurePath

import numpy as np
from numpy.random import Generator

from runsleuth.cases.faults import FAULTS, Fault
from runsleuth.cases.fixes import FIXES
from runsleuth.cases.models import ARCHITECTURES
from runsleuth.cases.recipe import Recipe, pick
from runsleuth.cases.training import Skill, train
from runsleuth.cases.verdict import MIN_TWIN_SKILL, is_broken, is_sound
from runsleuth.cases.workloads import HABITS, draw_setting, draw_workload, missing_evidence
from runsleuth.catalog import CAUSES, HEALTHY
from runsleuth.env.case import Case, Outcome
from runsleuth.errors import WorkError
from runsleuth.evidence.records import Evidence
from runsleuth.probe import CurveProbe, Probe

# Its length is a prime, so every cause meets every position, and a bank of any size is balanced.
SPLIT_CYCLE = [{"t": "train", "v": "validation", "T": "test", "u": "unseen"}[key] for key in "tvTutttTttvtTttuttvtTtt"]
ODDITY_KINDS = {"none": 0.3, "habit": 0.2, "injection": 0.5}
HARMLESS_SEVERITY = 0.2  # the most that an oddity gets
HARMFUL_SEVERITY = 0.3  # the least that a fault gets, so a harmless leak is always a small one
ATTEMPTS_PER_SETTING = 8
MAX_ATTEMPTS = 400


def causes() -> list[str]:
    """The catalog's causes, then any that a fault adds."""
    return list(dict.fromkeys([*CAUSES, *(fault.cause for fault in FAULTS)]))


@dataclass(frozen=True)
class Twin:
    recipe: Recipe
    skill: Skill
    oddity: str | None
    without_injection: Recipe | None  # set when the oddity is a harmless injection


def _probed(recipe: Recipe) -> tuple[Evidence, Skill]:
    with Probe() as probe:
        judge = train(recipe)
    evidence = probe.evidence()
    for call in evidence["code"]["calls"]:
        call["file"] = PurePath(call["file"]).name
    return evidence, judge()


def _usable(fault: Fault | None, recipe: Recipe) -> bool:
    return fault is None or (fault.fits(recipe) and not set(fault.needs) & set(missing_evidence(recipe)))


def _changes(before: Recipe, after: Recipe) -> set[str]:
    return {name for name, value in vars(after).items() if value != getattr(before, name)}


def _draw_twin(rng: Generator, setting: Recipe, fault: Fault | None, oddity_kind: str) -> Twin | None:
    """A workload that learns, with an oddity that was measured to do it no harm."""
    plain, harmless = draw_workload(rng, setting), None
    if oddity_kind == "injection":
        others = [other for other in FAULTS if other.can_be_harmless and other.fits(plain)]
        harmless = pick(rng, {other: 1 for other in others if fault is None or other.cause != fault.cause})
    prepared = harmless.prepare(plain, rng) if harmless else plain
    plain = fault.prepare(prepared, rng) if fault else prepared

    odd, oddity = plain, None
    if harmless:
        odd, oddity = harmless.inject(plain, rng.uniform(0, HARMLESS_SEVERITY)), harmless.bug or harmless.cause
    elif oddity_kind == "habit":
        oddity = pick(rng, dict.fromkeys(HABITS, 1))
        odd = HABITS[oddity](plain, rng)
    # An oddity must survive the fault, and be something: eval mode is nothing without batch norm.
    if fault and _changes(plain, odd) & _changes(odd, fault.inject(odd, 1.0)):
        return None
    if (oddity and odd == plain) or (odd.eval_mode != "never" and not odd.batchnorm):
        return None

    skill = train(plain)()
    if skill.clean < MIN_TWIN_SKILL or not is_sound(skill, skill):
        return None
    odd_skill = train(odd)() if oddity else skill
    if odd_skill.clean < MIN_TWIN_SKILL or not is_sound(odd_skill, skill):
        return None
    return Twin(odd, odd_skill, oddity, plain if harmless else None)


def _break(rng: Generator, twin: Twin, fault: Fault) -> tuple[Recipe, Evidence, Skill] | None:
    start = rng.uniform(HARMFUL_SEVERITY, 0.9)
    severities = {fault.inject(twin.recipe, severity): severity for severity in np.linspace(start, 1, 3).tolist()}
    for recipe, severity in severities.items():
        evidence, skill = _probed(recipe)
        if not is_broken(skill, twin.skill):
            continue
        # Where it takes both injections to do harm, neither is the cause.
        if twin.without_injection and is_sound(train(fault.inject(twin.without_injection, severity))(), twin.skill):
            continue
        return recipe, evidence, skill
    return None


def _try_fixes(recipe: Recipe, skill: Skill, twin: Twin, broken: bool) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = {}
    for name, fix in FIXES.items():
        fixed, curves, fixed_skill = fix(recipe), None, skill
        if fixed != recipe:
            with CurveProbe() as probe:
                judge = train(fixed)
            curves, fixed_skill = probe.curves(), judge()
        # Without the last clause, learning less would "cure" a leak by having less to overstate.
        recovered = broken and is_sound(fixed_skill, twin.skill) and fixed.leak <= twin.recipe.leak
        outcomes[name] = {"curves": curves, "skill": fixed_skill.clean, "recovered": recovered}
    return outcomes


def _holds_up(skill: Skill, outcomes: dict[str, Outcome], broken: bool) -> bool:
    """Some fix recovers a broken run, and none makes a healthy run look broken by comparison."""
    if broken:
        return any(outcome["recovered"] for outcome in outcomes.values())
    best = max(outcome["skill"] for outcome in outcomes.values())
    return not is_broken(skill, replace(skill, clean=best))


def measure_case(index: int, seed: int) -> Case:
    """Case number `index` of the bank with this seed. It depends on no other case."""
    rng = np.random.default_rng([seed, index])
    turn, position = divmod(index, len(causes()))
    cause, split = causes()[position], SPLIT_CYCLE[index % len(SPLIT_CYCLE)]
    variants = [fault for fault in FAULTS if fault.cause == cause]
    fault = None if cause == HEALTHY else variants[turn % len(variants)]
    oddity_kind = pick(rng, ODDITY_KINDS)

    for attempt in range(MAX_ATTEMPTS):
        if attempt % ATTEMPTS_PER_SETTING == 0:
            setting = next(s for s in (draw_setting(rng, split) for _ in count()) if _usable(fault, s))
        twin = _draw_twin(rng, setting, fault, oddity_kind)
        run = twin and (_break(rng, twin, fault) if fault else (twin.recipe, *_probed(twin.recipe)))
        if not twin or not run:
            continue
        recipe, evidence, skill = run
        outcomes = _try_fixes(recipe, skill, twin, broken=fault is not None)
        if not _holds_up(skill, outcomes, broken=fault is not None):
            continue
        subtle = fault is not None and skill.clean > twin.skill.clean / 2
        complications = [twin.oddity is not None, oddity_kind == "injection", subtle, bool(missing_evidence(recipe))]
        return {
            "id": index,
            "split": split,
            "cause": cause,
            "bug": fault.bug if fault else None,
            "oddity": twin.oddity,
            "difficulty": 1 + sum(complications),
            "dataset": recipe.dataset,
            "architecture": recipe.architecture,
            "family": ARCHITECTURES[recipe.architecture].family,
            "steps": recipe.steps,
            "missing": missing_evidence(recipe),
            "skill": skill.clean,
            "twin_skill": twin.skill.clean,
            "recipe": asdict(recipe),
            "evidence": evidence,
            "outcomes": outcomes,
        }
    raise WorkError(
        f'fault "{cause}" made no {split} case in {MAX_ATTEMPTS} attempts: it does no harm, or no fix cures it'
    )
