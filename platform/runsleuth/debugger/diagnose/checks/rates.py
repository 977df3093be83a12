"""Checks the learning rate, its schedule, and overfitting."""

import math

from runsleuth.debugger.diagnose.checks.check import STEADY_TASKS, Check, Sign, Strength
from runsleuth.debugger.diagnose.checks.run import SOME_IMPROVEMENT, WatchedRun, too_few_steps
from runsleuth.debugger.diagnose.checks.source_search import last_argument_line, line_anywhere, setting_line
from runsleuth.debugger.evidence.facts import Line
from runsleuth.debugger.evidence.scales import finite

SETS_THE_RATE = r"\[.lr.\]\s*[*/]?=[^=]"
PLATEAU_ADVICE = (
    'Step it once an epoch, with mode="min" for a loss or mode="max" for a score. If it is so already, give it more '
    "patience."
)
# A schedule has decayed too soon if the rate is below DEAD_RATE of its peak for DEAD_SHARE of the run.
DEAD_RATE = 0.03
DEAD_SHARE = 0.6
NEARLY_PERFECT = 0.9  # with this `WatchedRun.improvement`, the learning rate cannot have done much harm
# Thresholds on `WatchedRun.weight_change`.
STILL = 0.01
SLOW = 0.1
FAR = 1.0
VERY_FAR = 4.0
# Thresholds on the learning rate of an adaptive optimizer such as Adam, whose step size is about that rate.
HIGH_ADAPTIVE_RATE = 0.03
LOW_ADAPTIVE_RATE = 2e-5
# Thresholds on the validation loss's gap and rebound, as shares of the baseline loss.
WIDE_GAP = 0.2
CLEAR_REBOUND = 0.08


def _schedule_sign(run: WatchedRun) -> tuple[Strength, str] | None:
    schedule = run.observed["schedule"]
    rates = run.evidence["optimizer"]["lr"]
    if schedule is None or not rates:
        return None
    base = schedule["base_rate"]
    steps = run.observed["steps"]
    peak = max(rates)
    if run.is_warming_up:
        goal = f" on the way to {base:.2g}" if base > rates[-1] else ""
        message = f"the run ended during its warm-up, with a learning rate of about {rates[-1]:.2g}{goal}"
        # If even the warm-up's rate was too high, the schedule is not to blame.
        has_overshot = run.loss_drop < -SOME_IMPROVEMENT and (run.weight_change or 0) > FAR
        if not run.finished or has_overshot:
            return None
        return (Strength.CERTAIN if rates[-1] < base / 2 and not run.has_learned else Strength.LIKELY), message
    if schedule["name"] and peak <= DEAD_RATE * base and schedule["taken_steps"] == 0 and run.finished:
        message = f"{schedule['name']} never steps, so the learning rate stays at {peak:.2g} instead of {base:.2g}"
        return Strength.CERTAIN, message
    if peak < 1e-9 * base and run.finished:  # as after resuming at a schedule's end
        return Strength.CERTAIN, f"the learning rate is {peak:.2g} in all {steps:,} steps, instead of {base:.2g}"
    if rates[-1] > 10 * max(base, rates[0]) and not run.fits_well:
        return Strength.LIKELY, f"the learning rate grows from {base:.2g} to about {rates[-1]:.2g}"

    highest = max(peak, base) if rates == sorted(rates, reverse=True) and schedule["name"] else peak
    if run.continues:  # The end of a sound schedule may fill this phase.
        highest = max(peak, DEAD_RATE * highest)
    dead = sum(rate < DEAD_RATE * highest for rate in rates) / len(rates)
    follows_the_loss = schedule["name"] == "ReduceLROnPlateau" and run.fits_well
    if dead >= DEAD_SHARE and rates[-1] < rates[0] and run.improvement < NEARLY_PERFECT and not follows_the_loss:
        # The recorded rates are means over several steps, so a fast decay hides the rate that the user set.
        message = (
            f"the learning rate is set to {max(peak, base):.2g}, but is below {DEAD_RATE * highest:.2g} for "
            f"{dead:.0%} of the {steps:,} steps"
        )
        return (Strength.LIKELY if run.fits_well else Strength.CERTAIN), message

    planned = schedule["planned_steps"]
    taken = schedule["taken_steps"]
    if planned is None:
        return None
    counts_batches = 0.8 * steps <= planned <= 1.25 * steps
    if run.finished and 2 * taken <= planned and (counts_batches or (taken >= steps - 1 and not run.fits_well)):
        return Strength.LIKELY, f"{schedule['name']} is planned for {planned:,} steps, and took only {taken:,}"
    if taken > 4 * planned and not run.fits_well:
        return Strength.LIKELY, f"{schedule['name']} is planned for {planned:,} steps, and took {taken:,}"
    return None


def _scheduler_misconfigured(run: WatchedRun) -> Sign | None:
    found = _schedule_sign(run)
    schedule = run.observed["schedule"]
    if found is None or schedule is None:
        return None
    strength, message = found
    stepped_at = run.observed["lines"].get("scheduler_step")
    made_at = schedule["line"] or line_anywhere(SETS_THE_RATE, run) or run.line("optimizer")
    is_only_too_long = run.is_warming_up and 2 * schedule["taken_steps"] > run.observed["steps"]
    if schedule["name"] == "ReduceLROnPlateau":
        return Sign(strength, message, line_anywhere(r"ReduceLROnPlateau\(", run) or made_at, PLATEAU_ADVICE)
    # A warm-up schedule of Hugging Face's counts batches, so one that steps on each is right to.
    counts_batches = schedule["name"] == "LambdaLR" and schedule["planned_steps"] is not None
    has_wrong_length = is_only_too_long or (counts_batches and schedule["taken_steps"] >= run.observed["steps"] - 1)
    return Sign(strength, message, last_argument_line(made_at) if has_wrong_length else stepped_at or made_at)


def _describe_steps(run: WatchedRun) -> str:
    optimizer = run.evidence["optimizer"]
    rates = optimizer["lr"]
    subject = "training"
    if rates:
        bound = "up to " if min(rates) < 0.99 * max(rates) else ""
        subject = f"{optimizer['name']} with a learning rate of {bound}{max(rates):.2g}"
    if run.observed["nonfinite"]:
        return f"{subject} moved a typical layer by {run.first_update:.2g} times its norm in the first step"
    return (
        f"{subject} moved a typical layer by {run.weight_change:.2g} times its norm in {run.observed['steps']:,} steps"
    )


def _rate_line(run: WatchedRun) -> Line | None:
    schedule = run.observed["schedule"]
    return setting_line(r"(\b|_)lr|learning_rate", "optimizer", run, schedule["base_rate"] if schedule else None)


def _adaptive_rate(run: WatchedRun) -> float | None:
    optimizer = run.evidence["optimizer"]
    sets_its_own_rate = optimizer["name"] in ("Adadelta", "Adafactor", "Adagrad")
    return max(optimizer["lr"]) if optimizer["adaptive"] and optimizer["lr"] and not sets_its_own_rate else None


def _lr_too_high(run: WatchedRun) -> Sign | None:
    nonfinite = run.observed["nonfinite"]
    if run.weight_change is None or run.observed["nonfinite_batches"] or (nonfinite and nonfinite["step"] == 1):
        return None
    adaptive_rate = _adaptive_rate(run)
    is_high = adaptive_rate is not None and adaptive_rate >= HIGH_ADAPTIVE_RATE
    if run.observed["task"] not in STEADY_TASKS:  # The loss need not fall here, so only the step sizes count.
        is_decisive = is_high and run.weight_change > 2 * FAR
        return Sign(Strength.LIKELY, _describe_steps(run), _rate_line(run)) if is_decisive else None

    loss_before = nonfinite["loss_before"] if nonfinite else None
    rose_first = loss_before is not None and abs(loss_before) > 3 * abs(run.first_loss)
    diverged = (rose_first or 0.3 < run.first_update < 1e9) if nonfinite else run.has_blown_up
    moved_too_far = not nonfinite and run.weight_change > (FAR if is_high else VERY_FAR)
    moved_too_far &= is_high or not run.falls_steadily
    if run.improvement > NEARLY_PERFECT or not (
        diverged or run.weight_change > FAR or run.loss_drop < -SOME_IMPROVEMENT
    ):
        return None
    has_forgotten = not run.is_from_scratch and run.loss_drop < SOME_IMPROVEMENT and run.weight_change > SLOW
    is_decisive = ((diverged or moved_too_far) and not run.fits_well) or (diverged and is_high) or has_forgotten
    return Sign(Strength.LIKELY if is_decisive else Strength.POSSIBLE, _describe_steps(run), _rate_line(run))


def _lr_too_low(run: WatchedRun) -> Sign | None:
    if run.weight_change is None or run.is_warming_up or run.observed["nonfinite"] or run.has_blown_up:
        return None
    adaptive_rate = _adaptive_rate(run)
    is_low = adaptive_rate is not None and adaptive_rate <= LOW_ADAPTIVE_RATE
    if run.observed["task"] not in STEADY_TASKS:
        is_decisive = is_low and run.weight_change < STILL and run.is_from_scratch and run.finished
        return Sign(Strength.LIKELY, _describe_steps(run), _rate_line(run)) if is_decisive else None

    if not run.is_from_scratch:  # fine-tuning moves weights little, and its loss may have little room to fall
        is_decisive = run.weight_change < STILL / 100 and run.loss_drop < SOME_IMPROVEMENT
        is_possible = run.weight_change < STILL and not run.has_learned
    else:
        is_decisive = (run.weight_change < STILL or (is_low and run.weight_change < SLOW)) and not run.fits_well
        is_decisive |= run.weight_change < SLOW / 2 and not run.has_learned
        is_possible = run.weight_change < 3 * SLOW and run.improvement < 0.7
    if not (is_decisive or is_possible):
        return None
    return Sign(Strength.LIKELY if is_decisive else Strength.POSSIBLE, _describe_steps(run), _rate_line(run))


def _overfitting(run: WatchedRun) -> Sign | None:
    losses = finite(run.curves["val_loss"]).tolist()
    best = min(losses)
    scale = max(abs(run.baseline), 1e-12)
    gap = (losses[-1] - run.loss_by_eighth[-1]) / scale
    has_fallen = best < 0.97 * (run.baseline if run.is_from_scratch else max(run.first_loss, losses[0]))
    if not has_fallen or gap < WIDE_GAP or not run.has_learned or not math.isfinite(gap):
        return None
    message = (
        f"the validation loss fell to {best:.3g} and ends at {losses[-1]:.3g}, while the training loss ends at "
        f"{run.loss_by_eighth[-1]:.3g}"
    )
    data = run.evidence["data"]
    if data:
        message += (
            f". Each of {data['distinct_rows']:,} rows was seen {data['rows_seen'] / data['distinct_rows']:.1f} times"
        )
    has_rebounded = (losses[-1] - best) / scale > CLEAR_REBOUND
    is_decisive = (has_rebounded and gap > 1.5 * WIDE_GAP) or (
        gap > 2.5 * WIDE_GAP and run.improvement > NEARLY_PERFECT
    )
    return Sign(Strength.LIKELY if is_decisive else Strength.POSSIBLE, message, run.line("validation"))


SCHEDULER_MISCONFIGURED = Check(
    name="scheduler_misconfigured",
    subject="the schedule",
    detect=_scheduler_misconfigured,
    skip_reason=too_few_steps,
    summary="The learning rate schedule does not fit the run",
    change="Check whether the scheduler's numbers count epochs or batches, and step it as often as they assume.",
    fixes=("modify_config:remove_scheduler",),
)
LR_TOO_HIGH = Check(
    name="lr_too_high",
    basis="inferred",
    subject="the steps' sizes",
    detect=_lr_too_high,
    skip_reason=lambda run: None if run.observed["nonfinite"] else too_few_steps(run),
    summary="The learning rate is too high",
    change="Divide the learning rate by 10 to 100.",
    fixes=("modify_config:lr_div_100", "modify_config:lr_div_10"),
)
LR_TOO_LOW = Check(
    name="lr_too_low",
    basis="inferred",
    subject="the steps' sizes",
    detect=_lr_too_low,
    skip_reason=too_few_steps,
    summary="The learning rate is too low",
    change="Multiply the learning rate by 10 to 100.",
    fixes=("modify_config:lr_times_100", "modify_config:lr_times_10"),
)
OVERFITTING = Check(
    name="overfitting",
    basis="inferred",
    tasks=STEADY_TASKS,
    subject="overfitting",
    detect=_overfitting,
    skip_reason=lambda run: too_few_steps(run) if run.curves["val_loss"] else "no validation loss was seen",
    summary="The model is memorising its training rows",
    change="Add data or augmentation, add dropout or weight decay, or stop at the best validation loss.",
)
