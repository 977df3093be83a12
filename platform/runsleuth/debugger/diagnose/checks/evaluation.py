"""Checks how a script measures its model: the mode that it runs in, and the figures that it prints."""

from runsleuth.debugger.diagnose.checks.check import STEADY_TASKS, Check, Sign, Strength
from runsleuth.debugger.diagnose.checks.run import WatchedRun
from runsleuth.debugger.diagnose.checks.source_search import SETS_EVAL_MODE, line_anywhere, line_near

BALANCED = 0.7  # With a commoner class, the accuracy may be a mean over the classes, and far from the rows' share.


def _strength(run: WatchedRun) -> Strength:
    """These faults do not keep a model from learning, so a run that does not learn has another one too."""
    return Strength.CERTAIN if run.has_learned else Strength.LIKELY


def _wrong_mode(run: WatchedRun) -> Sign | None:
    held_out = run.observed["held_out"]
    random_layer = held_out["in_training_mode"] if held_out else None
    if held_out and random_layer:
        message = f"{random_layer['name']} is in training mode during validation"
        switch = line_near(r"\.train\(\)", [held_out["line"]], before=2, after=0)
        return Sign(_strength(run), message, random_layer["line"] or switch or held_out["line"])
    modes = run.evidence["modes"]
    share = modes["dropout_eval_in_training"] or 0
    is_left_so = run.observed["trains_in_eval_mode"] and not run.observed["takes_turns"]
    if is_left_so and 0 < share < 1 and not modes["batchnorm_eval_in_training"]:
        message = f"the model stays in eval mode after validation, so dropout is off in {share:.0%} of the training"
        line = line_anywhere(SETS_EVAL_MODE, run) or run.line("forward")
        return Sign(_strength(run), message, line, "Call model.train() after each validation.")
    return None


def _wrong_metric(run: WatchedRun) -> Sign | None:
    classes = run.observed["classes"]
    kinds = {"formula"}
    if classes and classes["commonest_label"] < BALANCED:
        kinds.add("far")
    if not run.observed["nonfinite"] and run.has_learned:
        kinds.add("nan")
    for report in run.observed["misreports"]:
        if report["kind"] in kinds:
            is_exact = report["kind"] == "formula"
            divides = is_exact and "divides" in report["message"] and "reset" not in report["message"]
            line = line_near("/", [report["line"]], before=4, after=0) if divides else None
            return Sign(_strength(run) if is_exact else Strength.LIKELY, report["message"], line or report["line"])
    return None


WRONG_MODE = Check(
    name="wrong_mode",
    is_code_bug=True,
    is_minor=True,
    tasks=STEADY_TASKS,
    subject="the layers' modes",
    detect=_wrong_mode,
    summary="Dropout or batch norm runs in the wrong mode",
    change="Call model.eval() before validating, and give functional dropout training=self.training.",
)
WRONG_METRIC = Check(
    name="wrong_metric",
    is_code_bug=True,
    is_minor=True,
    tasks=STEADY_TASKS,
    subject="the printed losses and accuracies",
    detect=_wrong_metric,
    summary="A figure that the script reports is computed wrongly",
    change=(
        "Give predictions and labels one shape. Start each split's totals at zero in each epoch, add every batch, and "
        "divide by what was counted."
    ),
)
