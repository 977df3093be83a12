"""Checks the inputs and labels that the model is trained and validated on."""

from runsleuth.debugger.diagnose.checks.check import LABELLED_TASKS, STEADY_TASKS, Check, Sign, Strength
from runsleuth.debugger.diagnose.checks.run import SOME_IMPROVEMENT, WatchedRun, too_few_steps
from runsleuth.debugger.evidence.records import LabelSignal

LARGE_OVERLAP = 0.25
CHANCE_CONFLICTS = 0.1  # if repeated rows change label this often, they are equal by chance or mislabelled
MANY_CONFLICTS = 0.3
# Splits that are preprocessed alike have standard deviations within SCALE_FACTOR of each other, and means within
# MEAN_SHIFT standard deviations.
SCALE_FACTOR = 1.7
MEAN_SHIFT = 0.7
MOST_BATCHES = 0.5
GOOD_ACCURACY = 0.9
COMMON_SHARE = 0.7  # of the training labels, in the majority class
ABSORBED_SHARE = 0.6  # of the other classes' rows, predicted as the majority class
# Thresholds on the root mean square of the first layer's input.
LARGE_INPUT = 5
HUGE_INPUT = 20
# Thresholds on the correlation between the labels and the predictions of a linear or nearest-neighbour model.
NO_SIGNAL = 0.12
WEAK_SIGNAL = 0.3
SIGNAL_GAP = 0.45
# With `WatchedRun.weight_change` in this range, the learning rate does not explain a failure to learn.
NORMAL_WEIGHT_CHANGE = (0.02, 3)
SIMPLE_MODELS = "linear and nearest-neighbour models"


def no_held_out_rows(run: WatchedRun) -> str | None:
    """Return the reason to skip a check of the validation rows, or None if the run has such rows."""
    return None if run.observed["held_out"] else "the trained model was not seen scoring held-out rows"


def _label_conflicts(run: WatchedRun) -> float:
    data = run.evidence["data"]
    return (data["label_conflicts"] if data else None) or 0.0


def _data_leakage(run: WatchedRun) -> Sign | None:
    held_out = run.observed["held_out"]
    if held_out is None or held_out["overlap"] < LARGE_OVERLAP or not run.observed["distinctive_rows"]:
        return None
    if run.observed["task"] in LABELLED_TASKS and _label_conflicts(run) > CHANCE_CONFLICTS:
        return None
    message = (
        f"{held_out['overlap']:.0%} of the {held_out['rows']:,} distinct validation rows are exact copies of "
        "training rows"
    )
    strength = Strength.CERTAIN if held_out["scored"] else Strength.LIKELY
    if held_out["inherited"] and not run.continues:  # That phase learned another task, as in pretraining.
        return None
    if held_out["inherited"]:
        change = "Make a new model for each fold, or load its initial weights, before making its optimizer."
        return Sign(strength, f"{message} of the phase before, whose weights were kept", run.line("optimizer"), change)
    advice = "Validate on rows that the model does not train on." if held_out["overlap"] == 1 else None
    return Sign(strength, message, held_out["line"], advice)


def _nonfinite_data(run: WatchedRun) -> Sign | None:
    nonfinite = run.observed["nonfinite"]
    if nonfinite is None or not nonfinite["from_data"] or (run.has_learned and not nonfinite["weights_spoiled"]):
        return None
    part, call = ("inputs", "forward") if run.observed["nonfinite_batches"] else ("targets", "loss")
    message = f"at step {nonfinite['step']:,}, the weights were finite and the batch's {part} held NaN or infinity"
    return Sign(Strength.CERTAIN, message, run.line(call))


def _constant_inputs(run: WatchedRun) -> Sign | None:
    data = run.evidence["data"]
    if data is None or data["distinct_rows"] > 1 or run.observed["has_several_inputs"]:
        return None
    is_batched = data["rows_seen"] >= 4 * run.curves["steps"]  # A model may be fitted to one sample on purpose.
    message = f"all {data['rows_seen']:,} rows that the model trained on are the same"
    return Sign(Strength.CERTAIN, message, run.line("dataset", "forward")) if is_batched else None


def _sorted_batches(run: WatchedRun) -> Sign | None:
    share = run.observed["one_class_batches"]
    held_out = run.observed["held_out"]
    classes = held_out["classes"] if held_out else None
    does_harm = classes["accuracy"] < GOOD_ACCURACY if classes else not run.fits_well
    if share < MOST_BATCHES or not does_harm:
        return None
    message = f"{share:.0%} of the training batches hold only the class that the one before ended with"
    return Sign(Strength.CERTAIN, message, run.line("loader", "forward"))


def _validation_is_worse(run: WatchedRun) -> bool | None:
    """Return whether the held-out rows score clearly worse than the training rows, or None if that is not known."""
    held_out = run.observed["held_out"]
    classes = run.observed["classes"]
    if held_out and held_out["classes"] and classes and classes["accuracy"] - held_out["classes"]["accuracy"] > 0.1:
        return True
    losses = run.curves["val_loss"]
    return not losses[-1] < run.final_loss + SOME_IMPROVEMENT * abs(run.baseline) if losses else None


def _holds_other_classes(run: WatchedRun) -> bool:
    """Return whether the majority class has a very different share of the training rows and of the held-out rows."""
    held_out = run.observed["held_out"]
    classes = run.observed["classes"]
    if not (held_out and held_out["classes"] and classes):
        return False
    return abs(classes["commonest_label"] - held_out["classes"]["commonest_label"]) > 0.3


def _preprocessing_mismatch(run: WatchedRun) -> Sign | None:
    held_out = run.observed["held_out"]
    if held_out is None or held_out["scale"] is None or held_out["training_scale"] is None:
        return None
    trained = held_out["training_scale"]
    validation = held_out["scale"]
    deviations = sorted([trained["std"], validation["std"]])
    factor = deviations[1] / max(deviations[0], 1e-12)
    shift = max(abs(validation["mean"] - trained["mean"]) / max(trained["std"], 1e-12), held_out["column_shift"] or 0)
    is_worse = _validation_is_worse(run)
    margin = 1 if is_worse else 2 if is_worse is None else 5
    if _holds_other_classes(run):  # Different classes have different inputs, whatever the preprocessing.
        margin = max(margin, 2)
    if not (factor > margin * SCALE_FACTOR or shift > margin * MEAN_SHIFT):
        return None
    message = (
        f"training inputs have mean {trained['mean']:.3g} and standard deviation {trained['std']:.3g}, but "
        f"validation inputs have mean {validation['mean']:.3g} and standard deviation {validation['std']:.3g}"
    )
    if factor < SCALE_FACTOR:
        message += f". A typical column's mean differs by {shift:.2g} standard deviations"
    is_beyond_drift = factor > SCALE_FACTOR and is_worse
    return Sign(Strength.CERTAIN if is_beyond_drift else Strength.LIKELY, message, held_out["line"])


def _has_normal_step_sizes(run: WatchedRun) -> bool:
    lowest, highest = NORMAL_WEIGHT_CHANGE
    if run.weight_change is None or run.has_blown_up:
        return False
    # A learning rate that is far too high kills the units, after which the loss stops falling.
    is_still_falling = run.final_loss < 0.95 * run.loss_by_eighth[3]
    return run.weight_change > lowest and (run.weight_change < highest or is_still_falling)


def _class_imbalance(run: WatchedRun) -> Sign | None:
    trained = run.observed["classes"]
    held_out = run.observed["held_out"]
    if trained is None or trained["commonest_label"] < COMMON_SHARE or not _has_normal_step_sizes(run):
        return None
    is_held_out = held_out is not None and held_out["classes"] is not None
    scores = held_out["classes"] if held_out and held_out["classes"] else trained
    absorbed = scores["absorbed"]
    if absorbed is None or absorbed < ABSORBED_SHARE:
        return None
    message = (
        f"{trained['commonest_label']:.0%} of the training labels are of one class, and {absorbed:.0%} of the "
        f"{'validation' if is_held_out else 'training'} rows of other classes are predicted as that class"
    )
    return Sign(Strength.LIKELY, message, run.line("loss"))


def _unnormalized_targets(run: WatchedRun) -> Sign | None:
    """Detect targets so large that the weights grow all through the run, and do not reach them."""
    data = run.evidence["data"]
    deviation = (data["label_std"] if data else None) or 0
    if deviation < HUGE_INPUT or run.has_learned or run.has_blown_up or (run.weight_change or 0) < 1:
        return None
    message = f"the targets have a standard deviation of {deviation:.3g}, where about 1 is usual"
    change = "Standardise the targets as well as the inputs, and undo that on the predictions."
    return Sign(Strength.LIKELY, message, run.line("loss"), change) if run.first_loss > 1.5 * run.baseline else None


def _unnormalized_inputs(run: WatchedRun) -> Sign | None:
    scale = run.observed["first_layer_input"]
    if scale is None or not run.layers or "Norm" in run.layers[0]["kind"]:
        return None
    size = (scale["mean"] ** 2 + scale["std"] ** 2) ** 0.5
    if not size > LARGE_INPUT:
        return None
    message = (
        f"the first layer's inputs have mean {scale['mean']:.3g} and standard deviation {scale['std']:.3g}, "
        "where about 0 and 1 are usual"
    )
    starts_far_off = run.curves["constant_loss"] is not None and run.first_loss > 3 * run.baseline
    starts_far_off &= run.observed["task"] != "regression"  # There, large targets also give a large first loss.
    does_harm = not run.fits_well or (starts_far_off and run.improvement < 0.9)
    strength = Strength.LIKELY if size > HUGE_INPUT and does_harm else Strength.POSSIBLE
    return Sign(strength, message, run.line("forward"))


def _best_correlation(signal: LabelSignal | None) -> float | None:
    return max(signal["linear"], signal["neighbours"]) if signal else None


def _label_mismatch(run: WatchedRun) -> Sign | None:
    data = run.evidence["data"]
    if data is None:
        return None
    line = run.line("loss")
    held_out = run.observed["held_out"]
    classes = held_out["classes"] if held_out else None
    usual = max(classes["accuracy"], classes["commonest_label"], 0.5) if classes and run.fits_well else 1
    if held_out and classes and classes["renamed_accuracy"] > usual + 0.2:
        message = (
            f"the validation accuracy is {classes['accuracy']:.0%}, and would be {classes['renamed_accuracy']:.0%} if "
            "the classes were numbered in another order"
        )
        return Sign(Strength.LIKELY, message, held_out["line"], "Number the classes once, for all splits.")
    trained = _best_correlation(data["train_signal"])
    validation = _best_correlation(data["val_signal"])
    losses = run.curves["val_loss"]
    generalises = min(losses) < (1 - SOME_IMPROVEMENT) * run.baseline if losses else None
    if (
        _label_conflicts(run) > MANY_CONFLICTS
        and run.observed["distinctive_rows"]
        and run.improvement < 2 * SOME_IMPROVEMENT
    ):
        message = f"{_label_conflicts(run):.0%} of the training rows that were seen again had a different label"
        return Sign(Strength.LIKELY, message, line)
    labels_each_pixel = len(run.evidence["code"]["target_shape"] or ()) > 2  # which simple models cannot predict
    is_beyond_them = labels_each_pixel or run.observed["has_several_inputs"]  # They see only the first input.
    if trained is None or is_beyond_them or (generalises and run.has_learned):
        return None
    if validation is not None and min(trained, validation) < min(WEAK_SIGNAL, max(trained, validation) - SIGNAL_GAP):
        message = (
            f"{SIMPLE_MODELS} reach a correlation of {trained:.2f} with the training labels, but {validation:.2f} with "
            "the validation labels"
        )
        return Sign(Strength.LIKELY, message, line if trained < validation else run.line("validation"))
    has_failed = generalises is False or not run.has_learned
    may_have_memorised = generalises is None and data["rows_seen"] > 3 * data["distinct_rows"]
    if not (has_failed or may_have_memorised):
        return None
    if not _has_normal_step_sizes(run) or trained > (WEAK_SIGNAL if has_failed else NO_SIGNAL):
        return None
    message = f"{SIMPLE_MODELS} reach a correlation of only {trained:.2f} with the training labels"
    is_decisive = trained < NO_SIGNAL and has_failed and not data["tokens"] and run.finished
    return Sign(Strength.LIKELY if is_decisive else Strength.POSSIBLE, message, line)


DATA_LEAKAGE = Check(
    name="data_leakage",
    tasks=STEADY_TASKS - {"graph"},  # the model sees all of a graph's nodes, even the held-out ones
    subject="the held-out rows",
    detect=_data_leakage,
    skip_reason=no_held_out_rows,
    summary="Validation rows are also trained on",
    change="Split first, and only then oversample, augment or duplicate. Remove duplicates across the split.",
)
NONFINITE_DATA = Check(
    name="nonfinite_data",
    is_code_bug=True,
    tasks=STEADY_TASKS,
    subject="NaN and infinity",
    detect=_nonfinite_data,
    summary="The data holds NaN or infinity",
    change="Drop or fill the missing values, and look for a division by a deviation of 0 in the preprocessing.",
)
CONSTANT_INPUTS = Check(
    name="constant_inputs",
    is_code_bug=True,
    tasks=LABELLED_TASKS,
    subject="the inputs' scale",
    detect=_constant_inputs,
    skip_reason=too_few_steps,
    summary="Every training row has the same input",
    change="Check that the data set uses its index, and that no cast or division turns the inputs to 0.",
)
SORTED_BATCHES = Check(
    name="sorted_batches",
    is_code_bug=True,
    tasks=frozenset({"classification"}),
    subject="the share of each class",
    detect=_sorted_batches,
    skip_reason=too_few_steps,
    summary="The training rows come sorted by class",
    change="Shuffle the training rows in each epoch, as shuffle=True does.",
)
PREPROCESSING_MISMATCH = Check(
    name="preprocessing_mismatch",
    tasks=LABELLED_TASKS | {"reconstruction"},
    subject="the held-out rows",
    detect=_preprocessing_mismatch,
    skip_reason=no_held_out_rows,
    summary="Validation inputs are prepared differently from training inputs",
    change="Apply the same scaling to every split, with the statistics of the training rows.",
    fixes=("patch_data_loader:match_preprocessing",),
)
CLASS_IMBALANCE = Check(
    name="class_imbalance",
    tasks=frozenset({"classification", "graph"}),
    subject="the share of each class",
    detect=_class_imbalance,
    skip_reason=too_few_steps,
    summary="The predictions have collapsed onto the majority class",
    change="Weight the classes in the loss, by `weight` or `pos_weight`, or sample them evenly.",
    fixes=("balance_classes",),
)
UNNORMALIZED_INPUTS = Check(
    name="unnormalized_inputs",
    basis="inferred",
    tasks=STEADY_TASKS,
    subject="the inputs' scale",
    detect=lambda run: _unnormalized_inputs(run) or _unnormalized_targets(run),
    skip_reason=too_few_steps,
    summary="The data is not normalised",
    change="Subtract the training inputs' mean and divide by their standard deviation, for every split.",
    fixes=("patch_data_loader:normalize_inputs",),
)
LABEL_MISMATCH = Check(
    name="label_mismatch",
    basis="inferred",
    tasks=LABELLED_TASKS,
    subject="that the labels fit their rows",
    detect=_label_mismatch,
    skip_reason=lambda run: too_few_steps(run) if run.evidence["code"]["loss"] else "the loss is hand-written",
    summary="The labels do not belong to their inputs",
    change="Shuffle, sort and split inputs and labels with one and the same index.",
)
