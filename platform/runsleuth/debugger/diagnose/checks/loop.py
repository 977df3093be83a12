"""Checks the training loop: each trainable layer must get a fresh gradient, and an optimizer step that uses it."""

from itertools import takewhile

from runsleuth.debugger.diagnose.checks.check import STEADY_TASKS, Check, Sign, Strength
from runsleuth.debugger.diagnose.checks.run import MIN_STEPS, WatchedRun, look_untrained
from runsleuth.debugger.diagnose.checks.source_search import SETS_EVAL_MODE, line_anywhere, line_near
from runsleuth.debugger.diagnose.sandbox.isolation import name_some
from runsleuth.debugger.evidence.facts import LayerFacts

MAX_LAYERS_NAMED = 4
MIN_PASSES = 8  # with fewer backward passes, a script that accumulates gradients may not have stepped yet
MAX_ACCUMULATED = 128  # the most backward passes that a correct script is assumed to make for one step
STALE_SHARE = 0.4  # under half, since only one of two optimizers may be at fault
NEARLY_ALL = 0.9
FEW_USED = 0.2  # of the training batches' losses
LARGE_BRANCH = 0.3  # a branch with this share of the weights is too large to be unused on purpose
CUTS_THE_GRAPH = r"\.detach\(|\.data\b|no_grad|inference_mode|\.numpy\(|\.item\(|torch\.tensor\(|Variable\("
# Reentrant checkpointing gives a block no gradient unless one of its inputs takes one.
CHECKPOINTS = r"use_reentrant\W+True|\bcheckpoint(_sequential)?\(|gradient_checkpointing"
FREEZES = r"requires_grad\s*=\s*False|requires_grad_\(False|inference_mode\s*=\s*True|\.freeze\("


def _names(layers: list[LayerFacts]) -> str:
    return name_some([layer["name"] for layer in layers], MAX_LAYERS_NAMED)


def _size(layers: list[LayerFacts]) -> int:
    return sum(layer["size"] for layer in layers)


def _share_of_weights(layers: list[LayerFacts], run: WatchedRun) -> str:
    return f"{_size(layers):,} of {_size(run.layers):,} weights"


def _learning_layers(run: WatchedRun) -> list[LayerFacts]:
    """Return the trainable layers that a gradient reaches."""
    return [layer for layer in run.layers if layer["trainable_size"] and layer["reached"]]


def _missing_backward(run: WatchedRun) -> Sign | None:
    use = run.observed["loss_use"]
    if use is None or use["made"] < MIN_STEPS or run.observed["task"] not in STEADY_TASKS:
        return None
    if not (run.never_differentiates or 0 < use["used"] <= FEW_USED * use["made"]):
        return None
    message = (
        f"the loss of {use['made']:,} training batches was computed, and backward() reached {use['used']:,} of them"
    )
    change = "Call loss.backward() and optimizer.step() for every batch, inside the loop over the batches."
    return Sign(Strength.CERTAIN, message, run.line("backward") if use["used"] else use["line"], change)


def _missing_step(run: WatchedRun) -> Sign | None:
    passes = run.evidence["code"]["counts"]["backward"]
    if passes < (MIN_PASSES if run.finished else min(MAX_ACCUMULATED, run.observed["steps"] + MIN_PASSES)):
        return None
    steps = run.observed["steps"]
    is_seldom = (
        0 < steps < MIN_STEPS and passes >= 2 * MIN_PASSES * steps and run.evidence["optimizer"]["name"] != "LBFGS"
    )
    if is_seldom and run.finished and run.is_from_scratch and not run.has_learned:
        message = f"the optimizer took only {steps} steps in {passes:,} backward passes"
        return Sign(Strength.LIKELY, message, run.line("step"), "Step inside the loop over the batches.")
    learning = _learning_layers(run)
    nothing_moved = bool(learning) and not any(layer["moved"] for layer in learning)
    idle = [layer for layer in learning if layer["optimized"] and not layer["stepped"] and not layer["moved"]]
    is_skipped = any(updates["skipped"] for updates in run.observed["updates"])  # by GradScaler, so it was asked for
    if is_skipped or not (idle or (nothing_moved and not run.observed["optimizers"])):
        return None
    message = f"{passes:,} backward passes reached {_names(idle or learning)}, and no optimizer step followed"
    return Sign(Strength.CERTAIN, message, run.line("backward"))


def _missing_zero_grad(run: WatchedRun) -> Sign | None:
    share = run.evidence["code"]["stale_share"]
    if share < STALE_SHARE / max(run.observed["optimizers"] - 1, 1) or run.never_differentiates:
        return None
    message = f"{share:.0%} of the checked steps still held the previous step's gradients"
    zero_grad_calls = run.evidence["code"]["counts"].get("zero_grad", 0)
    if zero_grad_calls and run.observed["optimizers"] == 1:
        times = "once" if zero_grad_calls == 1 else f"{zero_grad_calls:,} times"
        message += f". This zero_grad() ran {times} in {run.observed['steps']:,} steps"
        return Sign(Strength.CERTAIN, message, run.line("zero_grad"))
    return Sign(Strength.CERTAIN, message, run.line("backward"))


def _detached_encoder(run: WatchedRun) -> Sign | None:
    """Detect a VAE whose latent is detached. The KL term still gives its encoder a gradient, so it looks trained."""
    if run.observed["task"] != "reconstruction" or run.has_learned or run.curves["steps"] < MIN_PASSES:
        return None
    encoder = list(takewhile(lambda layer: layer["reached"] and not layer["makes_prediction"], run.matrix_layers))
    if not encoder or not any(layer["makes_prediction"] for layer in run.matrix_layers):
        return None
    line = line_near(CUTS_THE_GRAPH, run.matrix_layers[len(encoder)]["called_from"]) or run.line("forward")
    return Sign(Strength.LIKELY, f"the reconstruction loss sends no gradient to {_names(encoder)}", line)


def _detached_graph(run: WatchedRun) -> Sign | None:
    flat = run.observed["loss"]["flat"]
    if flat and run.observed["updates"] and all(updates["zero"] == 1 for updates in run.observed["updates"]):
        message = f"every gradient is exactly 0, since this {flat['name']} has no slope"
        change = "Give the loss the raw outputs: do not round them, and take no softmax over a single output."
        return Sign(Strength.CERTAIN, message, flat["line"] or run.line("loss"), change)
    # A layer that moves without a gradient is a copy, such as a moving average of another.
    waiting = [layer for layer in run.layers if layer["trainable_size"] and layer["optimized"] and layer["ran"]]
    unreached = [layer for layer in waiting if not layer["reached"] and not layer["moved"]]
    cut_off = [layer for layer in unreached if not layer["side_branch"]]
    strength = Strength.CERTAIN
    if not cut_off and _size(unreached) > LARGE_BRANCH * _size(waiting) and not run.fits_well:
        cut_off = unreached
        strength = Strength.LIKELY
    if not cut_off:
        return _detached_encoder(run)
    if run.curves["steps"] < MIN_PASSES:
        return None
    is_backbone = (
        not look_untrained(cut_off) and any(layer["matrix"] for layer in cut_off) and bool(_learning_layers(run))
    )
    if is_backbone and run.has_learned:  # a pretrained model that only supplies features
        return None
    places = cut_off[-1]["called_from"]
    message = f"no gradient reaches {_names(cut_off)} ({_share_of_weights(cut_off, run)})"
    if cut_off[-1]["checkpointed"]:
        change = "Checkpoint with use_reentrant=False, or make the block's input require a gradient."
        line = line_near(CHECKPOINTS, places) or line_anywhere(CHECKPOINTS, run) or run.line("forward")
        return Sign(strength, f"{message}, under reentrant checkpointing of an input that takes none", line, change)
    following = [layer["defined_at"] for layer in run.layers[run.layers.index(cut_off[-1]) + 1 :][:1]]
    line = line_near(CUTS_THE_GRAPH, [*following, *places]) or (places[0] if places else run.line("forward"))
    return Sign(strength, message, line)


def _is_copy_of_trained_model(layer: LayerFacts, trained: list[LayerFacts]) -> bool:
    """Return whether a layer belongs to a second model of the class that is trained, as a target network does."""
    twins = [other for other in trained if other["model_kind"] == layer["model_kind"]]
    is_container = layer["model_kind"] in ("Sequential", "NoneType", layer["kind"])
    return bool(twins) and not is_container and all(other["model"] != layer["model"] for other in twins)


def _wrong_optimizer_params(run: WatchedRun) -> Sign | None:
    if "optimizer" not in run.observed["lines"]:
        return None
    learning = _learning_layers(run)
    trained = [layer for layer in learning if layer["optimized"]]
    left_out = [layer for layer in learning if not layer["optimized"] and not layer["moved"]]
    unregistered = [layer for layer in left_out if not layer["registered"]]
    if unregistered and look_untrained(unregistered):
        message = (
            f"the forward pass uses {_names(unregistered)}, which model.parameters() leaves out and no optimizer "
            f"holds ({_share_of_weights(unregistered, run)})"
        )
        change = "Keep layers in an nn.ModuleList or nn.ModuleDict made in __init__, and not in a plain list or dict."
        return Sign(Strength.CERTAIN, message, unregistered[0]["made_at"] or run.line("optimizer"), change)
    if trained:
        # Pretrained weights are often left out on purpose, and so is a target network.
        fresh = [layer for layer in left_out if layer["matrix"] and layer["matrix"]["untrained"]]
        fresh = [layer for layer in fresh if not layer["makes_target"]]
        fresh = [layer for layer in fresh if not _is_copy_of_trained_model(layer, trained)]
        is_new_head = bool(fresh) and fresh[-1] is run.matrix_layers[-1]
        left_out = fresh if is_new_head or look_untrained(left_out) else []
    if not left_out:
        return None
    message = f"gradients reach {_names(left_out)}, which no optimizer holds ({_share_of_weights(left_out, run)})"
    return Sign(Strength.CERTAIN, message, run.line("repeated_optimizer", "optimizer"))


def _frozen_parameters(run: WatchedRun) -> Sign | None:
    frozen = [layer for layer in run.matrix_layers if not layer["trainable_size"] and not layer["moved"]]
    if not frozen:
        return None
    line = line_anywhere(FREEZES, run) or frozen[-1]["made_at"] or run.line("optimizer")
    learning = _learning_layers(run)
    if not learning:
        return Sign(Strength.CERTAIN, f"none of the {_size(run.layers):,} weights requires a gradient", line)

    def starts_at_zero(layer: LayerFacts) -> bool:
        return layer["matrix"] is not None and layer["matrix"]["gain"] == 0

    adapters = list(filter(starts_at_zero, frozen))
    if adapters and not any(map(starts_at_zero, learning)):
        message = f"the weights of {_names(adapters)} are frozen at zero, so they have no effect"
        return Sign(Strength.CERTAIN, message, line)
    if any(map(starts_at_zero, learning)):  # Adapters are being trained, so the rest is frozen on purpose.
        return None

    random = [layer for layer in frozen if layer["matrix"] and layer["matrix"]["untrained"]]
    random = [layer for layer in random if not _is_copy_of_trained_model(layer, learning)]
    head_is_frozen = (
        bool(random) and random[-1] is run.matrix_layers[-1] and run.observed["task"] != "reinforcement_learning"
    )
    most_is_frozen = look_untrained(frozen) and _size(random) > _size(learning)
    if run.observed["task"] in STEADY_TASKS:
        does_harm = not run.fits_well
    else:  # The loss cannot show the harm. But layers that an optimizer was given were meant to learn.
        does_harm = all(layer["optimized"] for layer in random)
    if (head_is_frozen and (run.improvement < NEARLY_ALL or most_is_frozen)) or (most_is_frozen and does_harm):
        message = (
            f"the weights of {_names(random)} are frozen at their random initial values "
            f"({_share_of_weights(random, run)})"
        )
        return Sign(Strength.LIKELY, message, line)
    return None


def _batchnorm_eval_mode(run: WatchedRun) -> Sign | None:
    share = run.evidence["modes"]["batchnorm_eval_in_training"]
    # Where two models alternate, as in a GAN, one may be in eval mode while the other trains.
    if not share or (run.observed["takes_turns"] and share < NEARLY_ALL):
        return None
    message = f"batch norm was in eval mode in {share:.0%} of the sampled training steps"
    line = line_anywhere(SETS_EVAL_MODE, run) or run.line("forward")
    return Sign(Strength.LIKELY if run.fits_well else Strength.CERTAIN, message, line)


MISSING_STEP = Check(
    name="missing_step",
    is_code_bug=True,
    subject="the loop's calls",
    detect=lambda run: _missing_backward(run) or _missing_step(run),
    summary="The optimizer never steps on the gradients",
    change="Call optimizer.step() after loss.backward().",
    fixes=("fix_code:missing_step",),
)
MISSING_ZERO_GRAD = Check(
    name="missing_zero_grad",
    is_code_bug=True,
    subject="the loop's calls",
    detect=_missing_zero_grad,
    summary="Gradients are not cleared between steps",
    change="Call optimizer.zero_grad() once for each optimizer.step().",
    fixes=("fix_code:missing_zero_grad",),
)
DETACHED_GRAPH = Check(
    name="detached_graph",
    is_code_bug=True,
    subject="that each layer learns",
    detect=_detached_graph,
    summary="Part of the model is cut off from the loss",
    change="Remove the detach(), .data, no_grad or conversion to numpy between those layers and the loss.",
)
WRONG_OPTIMIZER_PARAMS = Check(
    name="wrong_optimizer_params",
    is_code_bug=True,
    subject="that each layer learns",
    detect=_wrong_optimizer_params,
    summary="The optimizer does not hold the model's parameters",
    change="Make the optimizer from model.parameters(), after the last change to the model.",
    fixes=("fix_code:wrong_optimizer_params",),
)
FROZEN_PARAMETERS = Check(
    name="frozen_parameters",
    is_code_bug=True,
    subject="that each layer learns",
    detect=_frozen_parameters,
    summary="The weights that must learn are frozen",
    change="Leave requires_grad on for new layers and adapters. Freeze only pretrained layers.",
    fixes=("fix_code:frozen_parameters",),
)
BATCHNORM_EVAL_MODE = Check(
    name="batchnorm_eval_mode",
    subject="the layers' modes",
    detect=_batchnorm_eval_mode,
    summary="Batch norm is in eval mode during training",
    change="Call model.train() before each epoch's training. model.eval() stays in force until then.",
    fixes=("fix_model_mode",),
)
