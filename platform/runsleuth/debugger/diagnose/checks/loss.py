"""Checks the inputs of the loss function, and the operations that produce them."""

from runsleuth.debugger.diagnose.checks.check import ANY_TASK, Check, Sign, Strength
from runsleuth.debugger.diagnose.checks.run import BLOWN_UP_MULTIPLE, WatchedRun

HUGE_UPDATE = 0.3  # a step that moves the median layer by this share of its norm can overflow any operation
GOOD_FIT = 0.85
NEEDS_LOG_PROBABILITIES = "Apply log_softmax over the classes, or use a loss that takes logits, such as cross_entropy."


def _softmax_before_cross_entropy(run: WatchedRun) -> Sign | None:
    operation = run.observed["loss"]["squashed"]
    if operation is None:
        return None
    loss = run.evidence["code"]["loss"] or "a loss"
    message = f"this {operation['name']} feeds {loss}, which expects raw logits"
    return Sign(Strength.CERTAIN, message, operation["line"] or run.line("loss"))


def _wrong_loss_input(run: WatchedRun) -> Sign | None:
    facts = run.observed["loss"]
    wrong = facts["wrong_input"]
    if wrong:
        given = f"{wrong['loss']} is given {wrong['given']} from {wrong['lowest']:.3g} to {wrong['highest']:.3g}"
        if wrong["given"] == "targets":
            change = "Scale or recode the targets so that they lie between 0 and 1."
            return Sign(Strength.CERTAIN, f"{given}, but it expects them between 0 and 1", wrong["line"], change)
        message = f"{given}, but it expects log-probabilities, which are never above 0"
        return Sign(Strength.CERTAIN, message, wrong["line"])
    rectified = facts["rectified"]
    if rectified:
        message = "the logits pass through a relu, so negative logits get no gradient"
        change = "Remove the relu after the last layer."
        strength = Strength.LIKELY if run.fits_well else Strength.CERTAIN
        return Sign(strength, message, rectified["line"] or run.line("loss"), change)
    return None


def _loss_broadcasting(run: WatchedRun) -> Sign | None:
    broadcast = run.observed["loss"]["broadcast"]
    if broadcast is None:
        return None
    return Sign(Strength.CERTAIN, broadcast["shapes"], broadcast["line"] or run.line("loss"))


def _unreachable_targets(run: WatchedRun) -> Sign | None:
    bounded = run.observed["loss"]["bounded"]
    if bounded is None or run.improvement > GOOD_FIT:
        return None
    message = f"the output passes through this {bounded['name']}, and many targets lie outside its range"
    return Sign(Strength.CERTAIN, message, bounded["line"] or run.line("loss"))


def _unstable_operation(run: WatchedRun) -> Sign | None:
    nonfinite = run.observed["nonfinite"]
    if nonfinite is None or nonfinite["operation"] is None:
        return None
    operation = nonfinite["operation"]
    loss_before = nonfinite["loss_before"]
    had_diverged = loss_before is not None and abs(loss_before) > BLOWN_UP_MULTIPLE * max(abs(run.first_loss), 1)
    took_huge_steps = nonfinite["step"] > 1 and HUGE_UPDATE < run.first_update < 1e9  # more is caused by the NaN itself
    has_recovered = not nonfinite["weights_spoiled"] and run.has_learned and not run.observed["prints_nan"]
    if had_diverged or took_huge_steps or has_recovered:
        return None
    part = f"the derivative of {operation['name']}" if nonfinite["in_backward"] else operation["name"]
    message = f"at step {nonfinite['step']:,}, {part} made NaN or infinity from finite weights and inputs"
    return Sign(Strength.CERTAIN, message, operation["line"] or run.line("loss"))


SOFTMAX_BEFORE_CROSS_ENTROPY = Check(
    name="softmax_before_cross_entropy",
    is_code_bug=True,
    subject="the loss's inputs",
    detect=_softmax_before_cross_entropy,
    summary="The loss is given probabilities where it expects logits",
    change="Remove the final softmax or sigmoid. The loss applies its own.",
    fixes=("fix_code:softmax_before_cross_entropy",),
)
WRONG_LOSS_INPUT = Check(
    name="wrong_loss_input",
    is_code_bug=True,
    subject="the loss's inputs",
    detect=_wrong_loss_input,
    summary="The loss is given the wrong kind of number",
    change=NEEDS_LOG_PROBABILITIES,
    fixes=("fix_code:wrong_loss_input",),
)
LOSS_BROADCASTING = Check(
    name="loss_broadcasting",
    is_code_bug=True,
    tasks=ANY_TASK - {"contrastive"},
    subject="the loss's inputs",
    detect=_loss_broadcasting,
    summary="The loss compares every prediction with every target",
    change="Give predictions and targets the same shape, as with prediction.squeeze(-1).",
    fixes=("fix_code:loss_broadcasting",),
)
UNREACHABLE_TARGETS = Check(
    name="unreachable_targets",
    is_code_bug=True,
    tasks=frozenset({"regression", "reconstruction"}),
    subject="the loss's inputs",
    detect=_unreachable_targets,
    summary="The last activation cannot produce the targets",
    change="Remove the activation after the last layer, or scale the targets into its range.",
)
UNSTABLE_OPERATION = Check(
    name="unstable_operation",
    is_code_bug=True,
    subject="NaN and infinity",
    detect=_unstable_operation,
    summary="An operation is numerically unstable",
    change=(
        "Clamp its input to where it and its derivative are finite, even in a branch that torch.where drops. "
        "For log or exp, prefer a fused form such as log_softmax."
    ),
)
