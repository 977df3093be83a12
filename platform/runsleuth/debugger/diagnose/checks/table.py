"""Lists every check, and makes those that apply to a run."""

from dataclasses import dataclass

from runsleuth.debugger.diagnose.checks import data, dependence, loop, loss, rates, weights
from runsleuth.debugger.diagnose.checks.check import Check, Sign
from runsleuth.debugger.diagnose.checks.run import WatchedRun

# A fault comes before those whose signs it can produce. A stalled loop also leaves its weights where they began.
CHECKS = (
    loop.FROZEN_PARAMETERS,
    loop.MISSING_STEP,
    loop.WRONG_OPTIMIZER_PARAMS,
    loop.DETACHED_GRAPH,
    loop.MISSING_ZERO_GRAD,
    loss.WRONG_LOSS_INPUT,
    loss.SOFTMAX_BEFORE_CROSS_ENTROPY,
    loss.LOSS_BROADCASTING,
    dependence.ROWS_MIXED,
    dependence.WRONG_LABEL_SHIFT,
    dependence.MISSING_CAUSAL_MASK,
    weights.BAD_INITIALIZATION,
    loss.UNSTABLE_OPERATION,
    loop.BATCHNORM_EVAL_MODE,
    rates.SCHEDULER_MISCONFIGURED,
    data.DATA_LEAKAGE,
    data.PREPROCESSING_MISMATCH,
    dependence.PADDING_IN_LOSS,
    data.CLASS_IMBALANCE,
    data.UNNORMALIZED_INPUTS,
    weights.VANISHING_GRADIENTS,
    rates.LR_TOO_HIGH,
    rates.LR_TOO_LOW,
    data.LABEL_MISMATCH,
    rates.OVERFITTING,
)


@dataclass(frozen=True)
class Examination:
    """This holds the results of the checks that apply to a run."""

    signs: dict[Check, Sign]  # in the order of `CHECKS`
    checked: list[str]  # their subjects
    obstacles: dict[str, str]  # why a subject could not be checked


def examine(run: WatchedRun) -> Examination:
    """Make each check that means something for this kind of run."""
    signs = {}
    checked = {}
    obstacles = {}
    for check in CHECKS:
        if run.observed["task"] not in check.tasks:
            continue
        obstacle = check.obstacle(run)
        if obstacle:
            obstacles[check.subject] = obstacle
            continue
        checked[check.subject] = True
        sign = check.look(run)
        if sign:
            signs[check] = sign
    return Examination(signs, checked=list(checked), obstacles=obstacles)
