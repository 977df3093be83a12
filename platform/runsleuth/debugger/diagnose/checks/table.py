"""Lists every check, and runs those that apply to a run."""

from dataclasses import dataclass, replace

from runsleuth.debugger.diagnose.checks import data, dependence, evaluation, loop, loss, rates, updates, weights
from runsleuth.debugger.diagnose.checks.check import Check, Sign, Strength
from runsleuth.debugger.diagnose.checks.run import WatchedRun

# A fault comes before the faults that it can mimic. For example, a missing step looks like too low a learning rate.
CHECKS = (
    updates.WEIGHTS_NOT_LOADED,
    loop.FROZEN_PARAMETERS,
    loop.MISSING_STEP,
    loop.WRONG_OPTIMIZER_PARAMS,
    loop.DETACHED_GRAPH,
    loop.MISSING_ZERO_GRAD,
    updates.UPDATE_LOST,
    loss.WRONG_LOSS_INPUT,
    loss.SOFTMAX_BEFORE_CROSS_ENTROPY,
    loss.LOSS_BROADCASTING,
    loss.UNREACHABLE_TARGETS,
    dependence.ROWS_MIXED,
    dependence.WRONG_LABEL_SHIFT,
    dependence.MISSING_CAUSAL_MASK,
    dependence.TARGET_IN_INPUTS,
    dependence.UNTRAINED_TARGETS,
    weights.BAD_INITIALIZATION,
    data.CONSTANT_INPUTS,
    data.NONFINITE_DATA,
    loss.UNSTABLE_OPERATION,
    loop.BATCHNORM_EVAL_MODE,
    rates.SCHEDULER_MISCONFIGURED,
    data.DATA_LEAKAGE,
    data.SORTED_BATCHES,
    data.PREPROCESSING_MISMATCH,
    dependence.PADDING_IN_LOSS,
    data.CLASS_IMBALANCE,
    weights.MISSING_ACTIVATION,
    evaluation.WRONG_MODE,
    evaluation.WRONG_METRIC,
    data.UNNORMALIZED_INPUTS,
    weights.VANISHING_GRADIENTS,
    rates.LR_TOO_HIGH,
    rates.LR_TOO_LOW,
    data.LABEL_MISMATCH,
    rates.OVERFITTING,
)


@dataclass(frozen=True)
class CheckResults:
    """The results of the checks that apply to a run."""

    signs: dict[Check, Sign]  # in the order of `CHECKS`
    checked: list[str]  # the subjects of the checks that ran
    skipped: dict[str, str]  # the subjects of the others, each with the reason


def examine(run: WatchedRun) -> CheckResults:
    """Check each phase of a run. A sign from an earlier phase counts if it is certain, or may explain a poor end."""
    results = _examine_phase(run)
    signs = dict(results.signs)
    least = Strength.CERTAIN if run.fits_well else Strength.LIKELY
    for number, phase in enumerate(run.phases[:-1], start=1):
        for check, sign in _examine_phase(phase).signs.items():
            if sign.strength >= least and (check not in signs or signs[check].strength < sign.strength):
                signs[check] = replace(sign, message=f"in phase {number}, {sign.message}")
    return replace(results, signs={check: signs[check] for check in CHECKS if check in signs})


def _examine_phase(run: WatchedRun) -> CheckResults:
    signs = {}
    checked = {}
    skipped = {}
    for check in CHECKS:
        if run.observed["task"] not in check.tasks:
            continue
        skip_reason = check.skip_reason(run)
        if skip_reason:
            skipped[check.subject] = skip_reason
            continue
        checked[check.subject] = True
        sign = check.detect(run)
        if sign:
            signs[check] = sign
    return CheckResults(signs, checked=list(checked), skipped=skipped)
