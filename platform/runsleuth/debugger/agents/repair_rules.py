"""This is the rule-based baseline for `TrainingDebugger-v1`. It has the rules of v0, and one for each further fault.

It judges by its notes, so it seldom makes an inspection twice. Its thresholds were read off the train split.
"""

from runsleuth.debugger.agents.rules import (
    CERTAIN,
    RULES,
    SUSPECT,
    Features,
    Rule,
    RulesAgent,
    code_bug_rule,
    last_restart_confirms,
    poor_fit,
    ramp,
)
from runsleuth.debugger.catalog import (
    BUDGET_UNITS,
    CODE_BUG,
    CODE_FIX_PREFIX,
    DIAGNOSIS_PREFIX,
    HEALTHY,
    INSPECTIONS,
    NOTES_PREFIX,
    RESTART,
)

INSPECTION_ORDER = (
    "inspect_data_batch",
    "inspect_code",
    "inspect_model_weights",
    "inspect_model_modes",
    "inspect_gradients",
)
FITTED = -0.1  # Hardly any sound run ends with a `loss_end_log` above this.
OUTRIGHT = 1.2  # A sign that is stronger than this stands even if its fix did not help.


def _frozen_parameters(seen: Features) -> float:
    if seen["weights/frozen_at_zero"] or seen["weights/frozen_head"]:
        return 2.0
    is_most = seen["weights/frozen_layers_share"] > 1 and not seen["weights/learning_from_zero"]
    return min(poor_fit(seen), 1.1) if is_most else 0.0


def _padding_in_loss(seen: Features) -> float:
    return ramp(seen["data/padding_share"], suspect=0.5, certain=0.9)


def _bad_initialization(seen: Features) -> float:
    if seen["weights/identical_share"] > 1.5:
        return 1.5
    if seen["weights/learning_from_zero"]:  # Half of the adapters start at zero on purpose.
        return ramp(abs(seen["weights/first_gain_largest"]), suspect=0.7, certain=1.1)
    return ramp(abs(seen["weights/first_gain"]), suspect=0.8, certain=1.2)


def _class_imbalance(seen: Features) -> float:
    return 0.0 if seen["curves/task_next_token"] else ramp(seen["data/commonest_label"], suspect=1.4, certain=1.7)


def _preprocessing_mismatch(seen: Features) -> float:
    return max(
        ramp(seen["data/validation_scale_gap"], suspect=0.5, certain=1.0),
        ramp(seen["data/validation_shift"], suspect=0.8, certain=1.2),
    )


def _overfitting(seen: Features) -> float:
    """Many sound runs of this bank have a wide gap too, but few of them see each row so often."""
    return min(
        ramp(seen["curves/val_gap"], suspect=0.3, certain=1.0),
        ramp(seen["data/epochs"], suspect=1.0, certain=1.4),
        1.0,
    )


def _with_labels_only(rule: Rule) -> Rule:
    """Texts repeat by chance, and their tokens follow each other loosely, so these signs mean nothing there."""

    def strength(seen: Features) -> float:
        return 0.0 if seen["curves/task_next_token"] else rule.strength(seen)

    return Rule(rule.cause, rule.fixes, strength)


def _adapted(rule: Rule) -> Rule:
    """Return one of v0's rules as it holds for this bank."""
    if rule.cause == "overfitting":
        return Rule(rule.cause, rule.fixes, _overfitting)
    return _with_labels_only(rule) if rule.cause in ("data_leakage", "label_mismatch") else rule


REPAIR_RULES = (
    code_bug_rule("wrong_loss_input", "code/wrong_loss_input"),
    code_bug_rule("wrong_loss_input", "code/rectified_logits"),
    code_bug_rule("wrong_loss_input", "curves/loss_negative"),
    code_bug_rule("rows_mixed", "modes/rows_mix"),
    code_bug_rule("missing_causal_mask", "modes/looks_ahead"),
    code_bug_rule("wrong_label_shift", "data/targets_not_next"),
    code_bug_rule("unstable_operation", "gradients/nonfinite_from_operation"),
    Rule(CODE_BUG, (CODE_FIX_PREFIX + "padding_in_loss",), _padding_in_loss),
    Rule(CODE_BUG, (CODE_FIX_PREFIX + "frozen_parameters",), _frozen_parameters),
    Rule("bad_initialization", ("reinitialize_weights",), _bad_initialization),
    Rule("class_imbalance", ("balance_classes",), _class_imbalance),
    Rule("preprocessing_mismatch", ("patch_data_loader:match_preprocessing",), _preprocessing_mismatch),
    *map(_adapted, RULES),
)


class RepairRulesAgent(RulesAgent):
    """This agent inspects each kind of evidence once, names what is certain, and tests its doubts with restarts."""

    def choose(self, seen: Features, legal: set[str]) -> str:
        """Return the name of the next action."""
        if RESTART in legal:  # a fix is pending
            return RESTART
        known = {name: seen.get(NOTES_PREFIX + name, value) for name, value in seen.items()}
        suspects = [rule for rule in REPAIR_RULES if rule.strength(known) > SUSPECT]
        suspects = [rule for rule in suspects if not seen[f"repaired/{rule.cause}"]]
        suspects.sort(key=lambda rule: rule.strength(known), reverse=True)
        for rule in suspects:
            if last_restart_confirms(known, rule):
                return DIAGNOSIS_PREFIX + rule.cause

        has_time = round(seen["left/steps"] * BUDGET_UNITS["steps"]) > 5  # to try a fix, and still name all the faults
        for inspection in INSPECTION_ORDER:
            if has_time and inspection in legal and not seen[f"noted/{INSPECTIONS[inspection]}"]:
                return inspection

        if _has_fitted(known):  # Such a run has few faults left, so the right fix would have shown.
            refuted = [rule for rule in suspects if seen[f"tried/{rule.fixes[0]}"] and rule.strength(known) <= OUTRIGHT]
            suspects = [rule for rule in suspects if rule not in refuted]
        certain = [rule for rule in suspects if rule.strength(known) >= CERTAIN]
        if len(certain) > 1:  # No single fix would cure the run.
            return DIAGNOSIS_PREFIX + certain[0].cause
        for rule in certain or suspects:
            if has_time and rule.fixes[0] in legal and not seen[f"tried/{rule.fixes[0]}"]:
                return rule.fixes[0]
        return DIAGNOSIS_PREFIX + (certain[0].cause if certain else _guess(known, suspects))


def _has_fitted(seen: Features) -> bool:
    return seen["curves/loss_end_log"] < FITTED


def _guess(known: Features, suspects: list[Rule]) -> str:
    """Name the likeliest cause of a run that has no certain one."""
    if _has_fitted(known):
        return HEALTHY
    if suspects:
        return suspects[0].cause
    return HEALTHY if known[f"repaired/{CODE_BUG}"] else CODE_BUG
