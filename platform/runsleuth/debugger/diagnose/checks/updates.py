"""Checks that each update reaches the weights, and that each load of weights replaces them."""

from collections.abc import Iterator
from statistics import median

from runsleuth.debugger.diagnose.checks.check import Check, Sign, Strength
from runsleuth.debugger.diagnose.checks.run import WatchedRun, look_untrained, too_few_steps
from runsleuth.debugger.diagnose.checks.source_search import line_anywhere, setting_line
from runsleuth.debugger.evidence.facts import Line, Updates

MIN_SCALE = 16  # of GradScaler, for a gradient's size to show whether it was scaled
MIN_SKIPPED = 32  # GradScaler rightly skips up to 16 steps while it finds its scale
CLEARED_SHARE = 0.4
SHRUNK = 0.05  # of the gradient's norm
STALLED_PACE = 0.01
MIN_RATE = 1e-6  # a smaller step is rounded away even in float32, and then the rate is to blame
STUCK_SHARE = 0.6
NEARLY_ALL = 0.9
SLOW = 0.1  # a threshold on `WatchedRun.weight_change`
DECAYED = 0.3  # of the initial norm
CASTS_WEIGHTS = r"^(?!.*autocast).*(\.(half|bfloat16)\(\)|torch\.(b?float16|half)\b|[\"'](b?float16|(bf)?16-true))"
COMPUTES_IN_HALF = r"autocast\(|\.half\(\)|torch\.(float16|half)\b"


def _lost(stage: str, reason: str, line: Line | None, change: str, strength: Strength = Strength.CERTAIN) -> Sign:
    return Sign(strength, f"updates are lost {stage}, since {reason}", line, change)


def _cleared(run: WatchedRun, updates: Updates) -> Iterator[Sign]:
    share = 1.0 if updates["kept"] == 0 and updates["after_clip"] in (None, 0) else updates["cleared"]
    if share >= CLEARED_SHARE:
        reason = f"{share:.0%} of the gradients are cleared before any step has used them"
        change = "Call zero_grad() once for each step(), after it, and step() after the last backward() of its batch."
        yield _lost("to clearing", reason, updates["cleared_at"] or run.line("zero_grad"), change)


def _scaled(run: WatchedRun, updates: Updates) -> Iterator[Sign]:
    scale, kept, after_clip = updates["loss_scale"], updates["kept"], updates["after_clip"]
    if updates["skipped"] >= max(MIN_SKIPPED, run.observed["steps"]) and not run.observed["nonfinite"]:
        reason = f"GradScaler skipped {updates['skipped']:,} steps whose gradients were not finite"
        change = "Keep one GradScaler for the whole run, so that its scale can fall, or compute in bfloat16."
        yield _lost("to scaling", reason, line_anywhere(r"GradScaler\(", run) or run.line("backward"), change)
    if scale < MIN_SCALE:
        return
    if after_clip is not None and 0 < after_clip < 2 / scale and kept < SHRUNK:
        reason = f"the gradient is clipped while it is scaled by {scale:,.0f}, so the optimizer gets {kept:.2g} of it"
        yield _lost("to clipping", reason, run.line("clip"), "Call scaler.unscale_(optimizer) before clipping.")
    if kept > scale / 2 and not run.fits_well:
        reason = f"the optimizer steps on a gradient that is still scaled by {scale:,.0f}"
        yield _lost("to scaling", reason, run.line("step"), "Step with scaler.step(optimizer) and scaler.update().")


def _rounded(run: WatchedRun, updates: Updates) -> Iterator[Sign]:
    half_type, stuck = updates["half_type"], updates["stuck"]
    is_judged = not (too_few_steps(run) or run.is_warming_up or run.improvement > NEARLY_ALL)
    reason = None
    if updates["overflowed"] and half_type == "float16":
        reason = "the first step on float16 weights made NaN or infinity from a finite gradient"
    elif stuck >= STUCK_SHARE and is_judged:
        reason = (
            f"the weights are stored in {half_type}, and {stuck:.0%} of those that get a gradient have never changed"
        )
    if reason:
        change = "Keep the trained weights in float32, and leave 16-bit arithmetic to autocast."
        yield _lost("to rounding", reason, line_anywhere(CASTS_WEIGHTS, run) or run.line("optimizer"), change)
    is_unscaled = run.observed["computes_in_float16"] and updates["loss_scale"] == 1
    if is_unscaled and updates["zero"] > NEARLY_ALL and is_judged and not run.fits_well:
        reason = f"in float16 with no loss scaling, {updates['zero']:.0%} of the gradient's entries are 0"
        line = line_anywhere(COMPUTES_IN_HALF, run) or run.line("backward")
        change = "Scale the loss with a GradScaler, or compute in bfloat16."
        yield _lost("to rounding", reason, line, change, Strength.LIKELY)


def _starved(run: WatchedRun, updates: Updates) -> Iterator[Sign]:
    """Yield the losses that count only in a run that does poorly, since sound runs also clip hard and decay."""
    if too_few_steps(run) or (run.fits_well and run.has_learned) or run.observed["nonfinite"]:
        return
    optimizer = run.evidence["optimizer"]
    kept, pace, decay = updates["kept"], updates["pace"], optimizer["weight_decay"]
    is_stalled = pace is not None and pace < STALLED_PACE and max(optimizer["lr"], default=0) >= MIN_RATE
    if kept < SHRUNK and (is_stalled or not optimizer["adaptive"]) and (run.weight_change or 0) < SLOW:
        if updates["after_clip"] is None:
            reason = f"only {kept:.2g} of the gradient is left when the optimizer steps"
            change = "Leave the gradients as backward() made them."
            yield _lost("to scaling", reason, run.line("step"), change, Strength.LIKELY)
        else:
            reason = f"the clip leaves {kept:.2g} of the gradient, and the weights hardly move"
            line = setting_line("clip|max_(grad_)?norm", "clip", run)
            yield _lost("to clipping", reason, line, "Raise the clip's limit.")
    if is_stalled and run.improvement < NEARLY_ALL:
        reason = f"{optimizer['name']} moves a weight by at most {pace:.2g} of its learning rate"
        change = "The gradients are far below its eps. Lower eps, or scale the loss up."
        yield _lost("in the optimizer", reason, setting_line("eps", "optimizer", run), change, Strength.LIKELY)
    if updates["undone"] > NEARLY_ALL:
        reason = f"{min(updates['undone'], 1):.0%} of each update is taken back before the next one"
        line = line_anywhere(r"load_state_dict\(|\.data\s*=|\.(copy|lerp)_\(", run) or run.line("step")
        yield _lost("to overwriting", reason, line, "Do not overwrite the weights that the optimizer trains.")
    layers = [layer for layer in run.evidence["weights"]["layers"] if layer["trainable"] and layer["first_norm"]]
    left = median(layer["last_norm"] / layer["first_norm"] for layer in layers) if layers else 1
    if decay and left < DECAYED:
        reason = (
            f"a weight decay of {decay:.2g} outweighs the gradient, and has shrunk a typical layer to {left:.0%} of "
            "its norm"
        )
        line = setting_line("decay|wd", "optimizer", run, decay)
        yield _lost("in the optimizer", reason, line, "Divide the weight decay by 100 or more.", Strength.LIKELY)


def _update_lost(run: WatchedRun) -> Sign | None:
    stages = (_scaled, _cleared, _rounded, _starved)
    return next((sign for updates in run.observed["updates"] for stage in stages for sign in stage(run, updates)), None)


def _weights_not_loaded(run: WatchedRun) -> Sign | None:
    for load in run.observed["loads"]:
        if load["is_own_state"]:
            message = "this state shares its memory with the model, so training changed it, and its load does nothing"
            return Sign(Strength.CERTAIN, message, load["line"], "Keep copy.deepcopy(model.state_dict()).")
        # Loading only an adapter or a backbone is fine. The fault is that the file's weights found no place.
        if len(load["unexpected"]) > load["loaded"] or not load["loaded"]:
            message = f"this load replaced {load['share']:.0%} of the weights"
            if load["unexpected"] and load["missing"]:
                message += f'. It has names such as "{load["unexpected"][0]}", and the model "{load["missing"][0]}"'
            return Sign(Strength.CERTAIN, message, load["line"])
    held_out = run.observed["held_out"]
    classes = held_out["classes"] if held_out and held_out["is_other_model"] else None
    if held_out and classes and run.has_learned and classes["accuracy"] < classes["commonest_label"] + 0.1:
        message = f"this model has unrelated weights in place of the trained ones, and scores {classes['accuracy']:.0%}"
        return Sign(
            Strength.CERTAIN, message, held_out["line"], "Evaluate the trained model, or load its weights first."
        )
    earlier = run.earlier
    is_resumed = earlier is not None and earlier.has_learned and "resume" in run.observed["lines"]
    if earlier and is_resumed and not run.continues and look_untrained(run.matrix_layers):
        message = (
            f"the optimizer's state is restored, but the weights look untrained: the loss starts again at "
            f"{run.first_loss:.3g}, where the phase before ended at {earlier.final_loss:.3g}"
        )
        return Sign(Strength.CERTAIN, message, run.line("resume"), "Load the model's weights too, into this model.")
    return None


UPDATE_LOST = Check(
    name="update_lost",
    is_code_bug=True,
    subject="that updates reach the weights",
    detect=_update_lost,
    summary="The gradients are sound, but much of their update does not reach the weights",
    change="Let each step use the gradient that backward() made.",
    fixes=("fix_code:update_lost",),
)
WEIGHTS_NOT_LOADED = Check(
    name="weights_not_loaded",
    is_code_bug=True,
    subject="any load of weights",
    detect=_weights_not_loaded,
    summary="A load left the weights, or most of them, as they were",
    change="Pass the dict that holds the weights, under the model's own names. Check the missing_keys that it returns.",
)
