"""The rule-based baseline for `TrainingDebugger-v0`. It sees only observations, and tests guesses with restarts.

Each rule scores how strongly the features point to its cause. The thresholds were chosen on the train split, and are in
the scaled units of `evidence/features.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runsleuth.debugger.catalog import (
    BUDGET_UNITS,
    CODE_BUG,
    CODE_FIX_PREFIX,
    DIAGNOSIS_PREFIX,
    FEATURES,
    HEALTHY,
    INSPECTIONS,
    RESTART,
)
from runsleuth.envs.spaces import MASK, OBSERVATIONS

Features = Mapping[str, float]

# The most informative come first, in case the budget does not cover all.
INSPECTION_ORDER = (
    "inspect_data_batch",
    "inspect_code",
    "inspect_model_modes",
    "inspect_gradients",
    "inspect_model_weights",
)
SUSPECT = 0.0  # above this strength, a rule's first fix is worth a restart
CERTAIN = 1.0  # from this strength up, all its fixes are, and its cause is named even if none helps
CLEAR_GAIN = 0.35  # in a restart's change features, this is about a tenth of a constant guess's loss


@dataclass(frozen=True)
class Rule:
    """A rule says how strongly the features point to a cause, and which fixes to try for it."""

    cause: str
    fixes: tuple[str, ...]
    strength: Callable[[Features], float]


def ramp(value: float, *, suspect: float, certain: float) -> float:
    """Map a feature linearly onto a strength of at most 1.5, given the values at which it is suspect and certain."""
    return min((value - suspect) / (certain - suspect), 1.5)


def poor_fit(features: Features) -> float:
    """Return how badly the run learned. Rules use it as the strength of a sign that is often harmless."""
    validation_loss = features["curves/val_end"] or -1  # it reads zero if there was no validation
    worse_loss = max(features["curves/loss_end"], validation_loss)
    return max(0.1, ramp(worse_loss, suspect=-0.2, certain=0.7))


def code_bug_rule(bug: str, feature: str) -> Rule:
    """Make the rule for a code bug that one feature shows directly."""

    def strength(features: Features) -> float:
        return features[feature] if features[feature] > 1 else 0.0

    return Rule(CODE_BUG, (CODE_FIX_PREFIX + bug,), strength)


def _softmax_twice(features: Features) -> float:
    return min(poor_fit(features), 0.9) if features["code/squashed_twice"] else 0.0


def _data_leakage(features: Features) -> float:
    return 2.0 if features["data/overlap"] > 0.62 else 0.0


def _label_mismatch(features: Features) -> float:
    label_signal = max(features["data/train_signal_linear"], features["data/train_signal_neighbours"])
    return max(
        ramp(label_signal, suspect=-0.1, certain=-0.7),
        ramp(features["data/label_conflicts"], suspect=0.3, certain=0.8),
        ramp(features["data/signal_gap"], suspect=0.6, certain=1.4),
    )


def _unnormalized_inputs(features: Features) -> float:
    return ramp(features["data/input_std"], suspect=0.8, certain=1.25)


def _lr_too_high(features: Features) -> float:
    return ramp(features["optimizer/lr_for_its_kind"], suspect=0.8, certain=1.35)


def _bad_schedule(features: Features) -> float:
    decays_too_soon = ramp(features["optimizer/lr_mean_share"], suspect=-1.0, certain=-1.6)
    # A warm-up that outlasts the run has a rate that is still rising, and low at its peak.
    still_rising = ramp(features["optimizer/lr_second_quarter"], suspect=-0.1, certain=-0.18)
    low_peak = ramp(features["optimizer/lr_for_its_kind"], suspect=0.1, certain=-0.4)
    return max(decays_too_soon, min(still_rising, low_peak))


def _lr_too_low(features: Features) -> float:
    return min(ramp(features["optimizer/lr_for_its_kind"], suspect=-0.7, certain=-1.15), 1.4)


def _batchnorm_eval_mode(features: Features) -> float:
    return min(poor_fit(features), 1.1) if features["modes/batchnorm_eval_in_training"] else 0.0


def _vanishing_gradients(features: Features) -> float:
    mostly_sigmoids = features["code/sigmoid_share"] > 1
    fades_towards_input = features["gradients/input_over_output_at_start"] < -1
    if (mostly_sigmoids or fades_towards_input) and not features["modes/has_batchnorm"]:
        return min(poor_fit(features), 1.05)
    return 0.0


def _overfitting(features: Features) -> float:
    return min(ramp(features["curves/val_gap"], suspect=0.3, certain=1.3), 1.0)


# Of rules that are equally strong, the earlier one is tried first.
RULES = (
    code_bug_rule("missing_step", "code/never_steps"),
    code_bug_rule("detached_graph", "code/any_unreached"),
    code_bug_rule("wrong_optimizer_params", "code/any_unoptimized"),
    code_bug_rule("missing_zero_grad", "code/stale_gradients"),
    code_bug_rule("loss_broadcasting", "code/broadcast_loss"),
    Rule(CODE_BUG, (CODE_FIX_PREFIX + "softmax_before_cross_entropy",), _softmax_twice),
    Rule("data_leakage", ("patch_data_loader:dedupe_split",), _data_leakage),
    Rule("label_mismatch", ("patch_data_loader:realign_labels",), _label_mismatch),
    Rule("unnormalized_inputs", ("patch_data_loader:normalize_inputs",), _unnormalized_inputs),
    Rule("lr_too_high", ("modify_config:lr_div_100", "replace_optimizer", "modify_config:lr_div_10"), _lr_too_high),
    Rule("scheduler_misconfigured", ("modify_config:remove_scheduler", "replace_optimizer"), _bad_schedule),
    Rule("lr_too_low", ("modify_config:lr_times_100", "replace_optimizer", "modify_config:lr_times_10"), _lr_too_low),
    Rule("batchnorm_eval_mode", ("fix_model_mode",), _batchnorm_eval_mode),
    Rule("vanishing_gradients", ("modify_config:swap_activation",), _vanishing_gradients),
    Rule("overfitting", ("patch_data_loader:add_data",), _overfitting),
)


class RulesAgent:
    """Makes every inspection it can, tries the likeliest causes' fixes in turn, and names the one whose fix helped."""

    def __init__(self, feature_names: Sequence[str], action_names: Sequence[str]) -> None:
        self._feature_names = feature_names
        self._action_names = list(action_names)

    def act(self, observation: Mapping[str, Any]) -> int:
        """Return the index of the next action. The agent keeps no state, as the observation shows what it has done."""
        seen = observation[OBSERVATIONS]
        vector = seen[FEATURES] if isinstance(seen, Mapping) else seen
        features = dict(zip(self._feature_names, vector.tolist(), strict=True))
        legal = {name for name, allowed in zip(self._action_names, observation[MASK], strict=True) if allowed}
        return self._action_names.index(self.choose(features, legal))

    def choose(self, features: Features, legal: set[str]) -> str:
        """Return the name of the next action."""
        return _choose_action(features, legal)


def _choose_action(features: Features, legal: set[str]) -> str:
    if RESTART in legal:  # a fix is pending
        return RESTART

    steps_left = round(features["left/steps"] * BUDGET_UNITS["steps"])
    if steps_left > 1:  # the last step is kept for the diagnosis
        for inspection in INSPECTION_ORDER:
            if inspection in legal and not features[f"inspected/{INSPECTIONS[inspection]}"]:
                return inspection

    suspects = [rule for rule in RULES if rule.strength(features) > SUSPECT]
    suspects.sort(key=lambda rule: rule.strength(features), reverse=True)
    for rule in suspects:
        if last_restart_confirms(features, rule):
            return DIAGNOSIS_PREFIX + rule.cause

    if steps_left > 2:  # there is time for a fix, its restart and the diagnosis
        for rule in suspects:
            worth_trying = rule.fixes if rule.strength(features) >= CERTAIN else rule.fixes[:1]
            for fix in worth_trying:
                if fix in legal and not features[f"tried/{fix}"]:
                    return fix

    if suspects and suspects[0].strength(features) >= CERTAIN:
        return DIAGNOSIS_PREFIX + suspects[0].cause
    return DIAGNOSIS_PREFIX + HEALTHY


def last_restart_confirms(features: Features, rule: Rule) -> bool:
    """Say whether the last restart tried one of the rule's fixes, and the fix helped."""
    if not any(features[f"last_restart/{fix}"] for fix in rule.fixes):
        return False
    if rule.cause == "data_leakage":
        return True  # Removing a leak makes the curves look worse, so they cannot show that it helped.
    if features["curves/has_validation"]:
        return features["restart/skill_change"] > CLEAR_GAIN
    return features["restart/loss_change"] < -CLEAR_GAIN
