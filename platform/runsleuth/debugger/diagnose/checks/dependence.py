"""Checks what each output is allowed to see, and what a model of tokens is taught to predict."""

from runsleuth.debugger.diagnose.checks.check import ANY_TASK, Check, Sign, Strength
from runsleuth.debugger.diagnose.checks.run import WatchedRun
from runsleuth.debugger.evidence.facts import Dependence, Line

MIN_PADDING_SHARE = 0.25
NO_EXPERIMENT = "no experiment suits this model's inputs and state"


def _crossing(dependence: Dependence, run: WatchedRun) -> tuple[str, Line | None]:
    """Return the words that name the operation through which a change spread, and its line."""
    operation = dependence["operation"]
    if operation is None:
        return "", run.line("forward")
    return f", first in {operation['name'].strip('_')}", operation["line"]


def _rows_mixed(run: WatchedRun) -> Sign | None:
    softmax = run.observed["loss"]["batch_softmax"]
    if softmax:
        message = f"this {softmax['name']} runs over the rows of the batch"
        return Sign(Strength.CERTAIN, message, softmax["line"] or run.line("forward"), "Take it over the classes.")
    mixing = run.observed["row_mixing"]
    if mixing is None or not mixing["found"]:
        return None
    where, line = _crossing(mixing, run)
    message = f"changing half of the rows moved the others' outputs {mixing['effect']:.0%} as far as their own{where}"
    return Sign(Strength.CERTAIN, message, line)


def _rows_untested(run: WatchedRun) -> str | None:
    is_tested = run.observed["row_mixing"] or run.observed["loss"]["batch_softmax"]
    return None if is_tested else NO_EXPERIMENT


def _missing_causal_mask(run: WatchedRun) -> Sign | None:
    lookahead = run.observed["sequences"]["lookahead"]
    if lookahead is None or not lookahead["found"]:
        return None
    mixing = run.observed["row_mixing"]
    mixes_rows_too = mixing is not None and mixing["found"] and mixing["operation"] == lookahead["operation"]
    if run.observed["loss"]["batch_softmax"] or mixes_rows_too:  # No mask would mend that.
        return None
    where, line = _crossing(lookahead, run)
    message = f"changing later tokens moved the earlier outputs {lookahead['effect']:.0%} as far as their own{where}"
    return Sign(Strength.CERTAIN, message, line)


def _wrong_label_shift(run: WatchedRun) -> Sign | None:
    shift = run.observed["sequences"]["shift"]
    line = run.line("loss")
    if shift == 0:
        change = "Shift the targets by one, so that each position is scored on the token after it."
        return Sign(Strength.CERTAIN, "each position's target is its own input token", line, change)
    if shift == -1:
        change = "Swap the slices: the inputs leave out the last token, and the targets the first."
        return Sign(Strength.CERTAIN, "each position's target is the token before it", line, change)
    if shift == 2:
        return Sign(Strength.CERTAIN, "each position's target is the token two places on", line)
    return None


def _padding_in_loss(run: WatchedRun) -> Sign | None:
    padding = run.observed["sequences"]["padding"]
    if padding is None or padding["share"] < MIN_PADDING_SHARE:
        return None
    message = f"{padding['share']:.0%} of the scored targets are the padding {padding['token']} at a row's end"
    return Sign(Strength.CERTAIN, message, run.line("loss"))


ROWS_MIXED = Check(
    name="rows_mixed",
    is_code_bug=True,
    tasks=ANY_TASK - {"contrastive", "graph", "adversarial"},
    subject="that rows are independent",
    look=_rows_mixed,
    obstacle=_rows_untested,
    summary="A sample's output depends on the other samples of its batch",
    change="Check which axis holds the batch here: set batch_first or dim, or use permute in place of view.",
)
MISSING_CAUSAL_MASK = Check(
    name="missing_causal_mask",
    is_code_bug=True,
    tasks=frozenset({"next_token"}),
    subject="that no position sees a later token",
    look=_missing_causal_mask,
    obstacle=lambda run: None if run.observed["sequences"]["lookahead"] else NO_EXPERIMENT,
    summary="The model can see the token that it predicts",
    change=(
        "Give the attention a causal mask, and let no layer read the sequence backwards. A float mask is added to the "
        "scores, so it needs -inf and not 1 at the later positions."
    ),
)
WRONG_LABEL_SHIFT = Check(
    name="wrong_label_shift",
    is_code_bug=True,
    tasks=frozenset({"next_token"}),
    subject="the targets' shift",
    look=_wrong_label_shift,
    summary="The targets are not the next tokens",
    change="Shift the targets once. A Hugging Face model shifts `labels` itself, so give it the input ids unshifted.",
)
PADDING_IN_LOSS = Check(
    name="padding_in_loss",
    is_code_bug=True,
    tasks=frozenset({"next_token", "masked_token", "classification"}),
    subject="the loss's inputs",
    look=_padding_in_loss,
    summary="The model is trained to predict padding",
    change="Set the padded targets to -100, or give the loss the padding's id as ignore_index.",
)
