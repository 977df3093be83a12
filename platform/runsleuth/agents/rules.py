"""The hand-written baseline. It sees only observations, and tests its suspicions with restarts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runsleuth.agents.spaces import MASK, OBSERVATIONS
from runsleuth.catalog import CODE_BUG, CODE_FIX_PREFIX, DIAGNOSIS_PREFIX, HEALTHY, INSPECTIONS, RESTART
from runsleuth.env.layout import BUDGET_UNITS

Features = Mapping[str, float]

# The most telling first, for when there are too few inspections for all.
INSPECTION_ORDER = (
    "inspect_data_batch",
    "inspect_code",
    "inspect_model_modes",
    "inspect_gradients",
    "inspect_model_weights",
)
SUSPECT, CERTAIN = 0.0, 1.0
CLEAR_GAIN = 0.35  # in a restart's change features: about a tenth of a constant guess's loss


@dataclass(frozen=True)
class Rule:
    cause: str
    fixes: tuple[str, ...]
    # Above SUSPECT its fixes are worth a restart. From CERTAIN up it is named even if they do not help.
    strength: Callable[[Features], float]


def _ramp(value: float, suspect: float, certain: float) -> float:
    return min((value - suspect) / (certain - suspect), 1.5)


def _poor_fit(seen: Features) -> float:
    """For signs that are often harmless: how badly the run learned."""
    return max(0.1, _ramp(max(seen["curves/loss_end"], seen["curves/val_end"] or -1), -0.2, 0.7))


def _code_bug(bug: str, sign: str) -> Rule:
    return Rule(
        CODE_BUG, (CODE_FIX_PREFIX + bug,), lambda seen: seen[f"code/{sign}"] if seen[f"code/{sign}"] > 1 else 0
    )


def _mismatch(seen: Features) -> float:
    signal = max(seen["data/train_signal_linear"], seen["data/train_signal_neighbours"])
    conflicts, gap = seen["data/label_conflicts"], seen["data/signal_gap"]
    return max(_ramp(signal, -0.1, -0.7), _ramp(conflicts, 0.3, 0.8), _ramp(gap, 0.6, 1.4))


# The thresholds were read off the train split, in the features' own units.
RULES = (
    _code_bug("missing_step", "never_steps"),
    _code_bug("detached_graph", "any_unreached"),
    _code_bug("wrong_optimizer_params", "any_unoptimized"),
    _code_bug("missing_zero_grad", "stale_gradients"),
    _code_bug("loss_broadcasting", "broadcast_loss"),
    Rule(
        CODE_BUG,
        (CODE_FIX_PREFIX + "softmax_before_cross_entropy",),
        lambda seen: min(_poor_fit(seen), 0.9) * bool(seen["code/squashed_twice"]),
    ),
    Rule("data_leakage", ("patch_data_loader:dedupe_split",), lambda seen: 2.0 * (seen["data/overlap"] > 0.62)),
    Rule("label_mismatch", ("patch_data_loader:realign_labels",), _mismatch),
    Rule(
        "unnormalized_inputs",
        ("patch_data_loader:normalize_inputs",),
        lambda seen: _ramp(seen["data/input_std"], 0.8, 1.25),
    ),
    Rule(
        "lr_too_high",
        ("modify_config:lr_div_100", "replace_optimizer", "modify_config:lr_div_10"),
        lambda seen: _ramp(seen["optimizer/lr_for_its_kind"], 0.8, 1.35),
    ),
    Rule(
        "scheduler_misconfigured",
        ("modify_config:remove_scheduler", "replace_optimizer"),
        lambda seen: max(
            _ramp(seen["optimizer/lr_mean_share"], -1.0, -1.6),
            # A warm-up that outlasts the run: the rate is still rising at its end, and low.
            min(
                _ramp(seen["optimizer/lr_second_quarter"], -0.1, -0.18),
                _ramp(seen["optimizer/lr_for_its_kind"], 0.1, -0.4),
            ),
        ),
    ),
    Rule(
        "lr_too_low",
        ("modify_config:lr_times_100", "replace_optimizer", "modify_config:lr_times_10"),
        lambda seen: min(_ramp(seen["optimizer/lr_for_its_kind"], -0.7, -1.15), 1.4),
    ),
    Rule(
        "batchnorm_eval_mode",
        ("fix_model_mode",),
        lambda seen: min(_poor_fit(seen), 1.1) * bool(seen["modes/batchnorm_eval_in_training"]),
    ),
    Rule(
        "vanishing_gradients",
        ("modify_config:swap_activation",),
        lambda seen: (
            min(_poor_fit(seen), 1.05)
            * (seen["code/sigmoid_share"] > 1 or seen["gradients/input_over_output_at_start"] < -1)
            * (not seen["modes/has_batchnorm"])
        ),
    ),
    Rule(
        "overfitting",
        ("patch_data_loader:add_data",),
        lambda seen: min(_ramp(seen["curves/val_gap"], 0.3, 1.3), 1.0),
    ),
)


def _restart_helped(seen: Features, rule: Rule) -> bool:
    if rule.cause == "data_leakage":
        return True  # an honest split makes the curves look worse
    if seen["curves/has_validation"]:
        return seen["restart/skill_change"] > CLEAR_GAIN
    return seen["restart/loss_change"] < -CLEAR_GAIN


class RulesAgent:
    """Inspects all it may, tries the fixes of the likeliest causes in turn, and names the one whose fix helped."""

    def __init__(self, feature_names: Sequence[str], action_names: Sequence[str]) -> None:
        self._feature_names, self._action_names = feature_names, list(action_names)

    def act(self, observation: Any) -> int:
        seen = dict(zip(self._feature_names, observation[OBSERVATIONS].tolist(), strict=True))
        legal = {name for name, allowed in zip(self._action_names, observation[MASK], strict=True) if allowed}
        return self._action_names.index(self._choose(seen, legal))

    def _choose(self, seen: Features, legal: set[str]) -> str:
        steps_left = round(seen["left/steps"] * BUDGET_UNITS["steps"])
        looks = [look for look in INSPECTION_ORDER if look in legal and not seen[f"inspected/{INSPECTIONS[look]}"]]
        if RESTART in legal:
            return RESTART
        if looks and steps_left > 1:
            return looks[0]

        suspects = sorted(
            (rule for rule in RULES if rule.strength(seen) > SUSPECT), key=lambda rule: -rule.strength(seen)
        )
        for rule in suspects:
            if any(seen[f"last_restart/{fix}"] for fix in rule.fixes) and _restart_helped(seen, rule):
                return DIAGNOSIS_PREFIX + rule.cause
        untried = [
            fix
            for rule in suspects
            for fix in (rule.fixes if rule.strength(seen) >= CERTAIN else rule.fixes[:1])
            if fix in legal and not seen[f"tried/{fix}"]
        ]
        if untried and steps_left > 2:
            return untried[0]
        certain = [rule.cause for rule in suspects if rule.strength(seen) >= CERTAIN]
        return DIAGNOSIS_PREFIX + (certain[0] if certain else HEALTHY)
