"""Checks the learning rate and its schedule, and whether training has gone on for too long."""

import math

from runsleuth.debugger.diagnose.checks.check import STEADY_TASKS, Check, Sign, Strength
from runsleuth.debugger.diagnose.checks.run import SOME_GAIN, WatchedRun, too_few_steps
from runsleuth.debugger.diagnose.checks.source_search import line_anywhere
from runsleuth.debugger.evidence.scales import finite

SETS_THE_RATE = r"\[.lr.\]\s*[*/]?=[^=]"
FIT_THE_PLATEAU = (
    'Step it once an epoch, with mode="min" for a loss or mode="max" for a score. If it is so already, give it more '
    "patience."
)
DEAD_RATE = 0.03  # of the highest rate
DEAD_SHARE = 0.6  # of the run
NEARLY_PERFECT = 0.9  # a gain after which no rate can have done much harm
# These are distances that the median layer has travelled, over its first norm.
STILL = 0.01
SLOW = 0.1
FAR = 1.0
FLUNG = 4.0
# These are rates of optimizers that set the length of each step themselves, as Adam does.
HIGH_ADAPTIVE_RATE = 0.03
LOW_ADAPTIVE_RATE = 2e-5
# These are shares of the baseline's loss.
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
        message = f"the run ended in its warm-up, at a rate of about {rates[-1]:.2g}{goal}"
        has_overshot = run.fall < -SOME_GAIN and (run.travel or 0) > FAR  # Even the warm-up's rate was too high.
        if not run.finished or has_overshot:
            return None
        return (Strength.CERTAIN if rates[-1] < base / 2 and not run.has_learned else Strength.LIKELY), message
    if schedule["name"] and peak <= DEAD_RATE * base and schedule["taken_steps"] == 0 and run.finished:
        return Strength.CERTAIN, f"{schedule['name']} never steps, so the rate stays at {peak:.2g} and not {base:.2g}"
    if rates[-1] > 10 * max(base, rates[0]) and not run.fits_well:
        return Strength.LIKELY, f"the rate grows from {base:.2g} to about {rates[-1]:.2g}"

    highest = max(peak, base) if rates == sorted(rates, reverse=True) and schedule["name"] else peak
    dead = sum(rate < DEAD_RATE * highest for rate in rates) / len(rates)
    follows_the_loss = schedule["name"] == "ReduceLROnPlateau" and run.fits_well
    if dead >= DEAD_SHARE and rates[-1] < rates[0] and run.gain < NEARLY_PERFECT and not follows_the_loss:
        message = f"the rate is below {DEAD_RATE:.0%} of its {highest:.2g} for {dead:.0%} of the {steps:,} steps"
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
        return Sign(strength, message, line_anywhere(r"ReduceLROnPlateau\(", run) or made_at, FIT_THE_PLATEAU)
    return Sign(strength, message, made_at if is_only_too_long else stepped_at or made_at)


def _describe_steps(run: WatchedRun) -> str:
    optimizer = run.evidence["optimizer"]
    rate = f"{optimizer['name']} at a rate of {max(optimizer['lr']):.2g}" if optimizer["lr"] else "training"
    if run.observed["nonfinite"]:
        return f"{rate} moved a typical layer by {run.first_update:.2g} of its norm in its first step"
    return f"{rate} moved a typical layer by {run.travel:.2g} of its norm in {run.observed['steps']:,} steps"


def _adaptive_rate(run: WatchedRun) -> float | None:
    optimizer = run.evidence["optimizer"]
    sets_its_own_rate = optimizer["name"] in ("Adadelta", "Adafactor", "Adagrad")
    return max(optimizer["lr"]) if optimizer["adaptive"] and optimizer["lr"] and not sets_its_own_rate else None


def _lr_too_high(run: WatchedRun) -> Sign | None:
    nonfinite = run.observed["nonfinite"]
    if run.travel is None or run.observed["nonfinite_batches"] or (nonfinite and nonfinite["step"] == 1):
        return None
    adaptive_rate = _adaptive_rate(run)
    is_high = adaptive_rate is not None and adaptive_rate >= HIGH_ADAPTIVE_RATE
    if run.observed["task"] not in STEADY_TASKS:  # the loss says nothing, so only the steps themselves can
        is_decisive = is_high and run.travel > 2 * FAR
        return Sign(Strength.LIKELY, _describe_steps(run), run.line("optimizer")) if is_decisive else None

    loss_before = nonfinite["loss_before"] if nonfinite else None
    rose_first = loss_before is not None and abs(loss_before) > 3 * abs(run.first_loss)
    diverged = (rose_first or 0.3 < run.first_update < 1e9) if nonfinite else run.has_blown_up
    was_flung = not nonfinite and run.travel > (FAR if is_high else FLUNG)
    was_flung &= is_high or not run.falls_steadily
    if run.gain > NEARLY_PERFECT or not (diverged or run.travel > FAR or run.fall < -SOME_GAIN):
        return None
    has_forgotten = not run.is_from_scratch and run.fall < SOME_GAIN and run.travel > SLOW
    is_decisive = ((diverged or was_flung) and not run.fits_well) or (diverged and is_high) or has_forgotten
    return Sign(Strength.LIKELY if is_decisive else Strength.POSSIBLE, _describe_steps(run), run.line("optimizer"))


def _lr_too_low(run: WatchedRun) -> Sign | None:
    if run.travel is None or run.is_warming_up or run.observed["nonfinite"] or run.has_blown_up:
        return None
    adaptive_rate = _adaptive_rate(run)
    is_low = adaptive_rate is not None and adaptive_rate <= LOW_ADAPTIVE_RATE
    if run.observed["task"] not in STEADY_TASKS:
        is_decisive = is_low and run.travel < STILL and run.is_from_scratch and run.finished
        return Sign(Strength.LIKELY, _describe_steps(run), run.line("optimizer")) if is_decisive else None

    if not run.is_from_scratch:  # fine-tuning moves weights little, and its loss may have little room to fall
        is_decisive = run.travel < STILL / 100 and run.fall < SOME_GAIN
        is_possible = run.travel < STILL and not run.has_learned
    else:
        is_decisive = (run.travel < STILL or (is_low and run.travel < SLOW)) and not run.fits_well
        is_decisive |= run.travel < SLOW / 2 and not run.has_learned
        is_possible = run.travel < 3 * SLOW and run.gain < 0.7
    if not (is_decisive or is_possible):
        return None
    return Sign(Strength.LIKELY if is_decisive else Strength.POSSIBLE, _describe_steps(run), run.line("optimizer"))


def _overfitting(run: WatchedRun) -> Sign | None:
    losses = finite(run.curves["val_loss"]).tolist()
    best = min(losses)
    scale = abs(run.baseline)
    gap = (losses[-1] - run.eighths[-1]) / scale
    has_fallen = best < 0.97 * (run.baseline if run.is_from_scratch else max(run.first_loss, losses[0]))
    if not has_fallen or gap < WIDE_GAP or not run.has_learned or not math.isfinite(gap):
        return None
    message = (
        f"the validation loss fell to {best:.3g} and ends at {losses[-1]:.3g}, while the training loss ends at "
        f"{run.eighths[-1]:.3g}"
    )
    data = run.evidence["data"]
    if data:
        message += (
            f". Each of {data['distinct_rows']:,} rows was seen {data['rows_seen'] / data['distinct_rows']:.1f} times"
        )
    has_rebounded = (losses[-1] - best) / scale > CLEAR_REBOUND
    is_decisive = (has_rebounded and gap > 1.5 * WIDE_GAP) or (gap > 2.5 * WIDE_GAP and run.gain > NEARLY_PERFECT)
    return Sign(Strength.LIKELY if is_decisive else Strength.POSSIBLE, message, run.line("validation"))


SCHEDULER_MISCONFIGURED = Check(
    name="scheduler_misconfigured",
    subject="the schedule",
    look=_scheduler_misconfigured,
    obstacle=too_few_steps,
    summary="The learning rate's schedule does not fit the run",
    change="Check whether the scheduler's numbers count epochs or batches, and step it as often as they assume.",
    fixes=("modify_config:remove_scheduler",),
)
LR_TOO_HIGH = Check(
    name="lr_too_high",
    basis="inferred",
    subject="the steps' sizes",
    look=_lr_too_high,
    obstacle=lambda run: None if run.observed["nonfinite"] else too_few_steps(run),
    summary="The learning rate is too high",
    change="Divide the learning rate by 10 to 100.",
    fixes=("modify_config:lr_div_100", "modify_config:lr_div_10"),
)
LR_TOO_LOW = Check(
    name="lr_too_low",
    basis="inferred",
    subject="the steps' sizes",
    look=_lr_too_low,
    obstacle=too_few_steps,
    summary="The learning rate is too low",
    change="Multiply the learning rate by 10 to 100.",
    fixes=("modify_config:lr_times_100", "modify_config:lr_times_10"),
)
OVERFITTING = Check(
    name="overfitting",
    basis="inferred",
    tasks=STEADY_TASKS,
    subject="the validation loss",
    look=_overfitting,
    obstacle=lambda run: too_few_steps(run) if run.curves["val_loss"] else "no validation loss was seen",
    summary="The model is memorising its training rows",
    change="Add data or augmentation, add dropout or weight decay, or stop at the best validation loss.",
)
