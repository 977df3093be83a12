"""Checks the initial weights, missing activations and vanishing gradients."""

from statistics import median

from runsleuth.debugger.diagnose.checks.check import LABELLED_TASKS, STEADY_TASKS, Check, Sign, Strength
from runsleuth.debugger.diagnose.checks.run import WatchedRun, too_few_steps
from runsleuth.debugger.diagnose.checks.source_search import line_anywhere
from runsleuth.debugger.diagnose.sandbox.isolation import name_some
from runsleuth.debugger.evidence.facts import LayerFacts, Line, MatrixFacts

# Thresholds on `MatrixFacts.gain`, the factor by which a layer scales its input.
HUGE_GAIN = 4.0
TINY_GAIN = 0.01
# Thresholds on the ratio of the first layer's gradient norm to the last layer's.
FADING = 0.05
VANISHED = 2e-3
GOOD_FIT = 0.9
SATURATING = ("sigmoid", "tanh")
ZERO_WEIGHTS = r"weight.*(zeros_|constant_|fill_|zero_)\(|(zeros_|constant_)\((?!.*bias)"
EQUAL_WEIGHTS = r"weight.*(ones_|constant_|fill_)\(|(ones_|constant_)\((?!.*bias)"
RANDOM_WEIGHTS = r"(normal_|uniform_)\(|weight.*(\*=|mul_\(|randn)"


def _matrix(layer: LayerFacts) -> MatrixFacts:
    assert layer["matrix"]
    return layer["matrix"]


def _names(layers: list[LayerFacts]) -> str:
    return name_some([layer["name"] for layer in layers])


def _line(pattern: str, layers: list[LayerFacts], run: WatchedRun) -> Line | None:
    return line_anywhere(pattern, run) or layers[0]["made_at"] or run.line("forward")


def _identical_units(run: WatchedRun, trained: list[LayerFacts]) -> Sign | None:
    """Detect units with identical weights. One zero matrix is fine, as in LoRA: its units differ after one step."""
    identical = [layer for layer in trained if _matrix(layer)["identical_units"]]
    stuck = [layer for layer in identical if _matrix(layer)["still_identical"]]
    pattern = EQUAL_WEIGHTS if any(_matrix(layer)["gain"] for layer in identical) else ZERO_WEIGHTS
    stuck_size = sum(layer["size"] for layer in stuck)
    others_moved = any(layer["moved"] for layer in run.layers)
    is_lasting = len(identical) > 1 and (others_moved or len(identical) == len(trained))
    if is_lasting and stuck_size > 0.1 * sum(layer["size"] for layer in trained):
        message = f"in {_names(stuck)}, all units began with the same weights, and are still identical"
        return Sign(Strength.CERTAIN, message, _line(pattern, stuck, run))
    if len(identical) > 1 and 2 * len(identical) > len(trained) and run.improvement < 0.8:
        message = f"in {_names(identical)}, all units began with the same weights"
        return Sign(Strength.LIKELY, message, _line(pattern, identical, run))
    return None


def _wrong_scale(run: WatchedRun, trained: list[LayerFacts]) -> Sign | None:
    random = [layer for layer in trained if _matrix(layer)["untrained"] and _matrix(layer)["gain"]]
    dense = [layer for layer in random if "Embedding" not in layer["kind"]]
    huge = [layer for layer in random if _matrix(layer)["gain"] > HUGE_GAIN]
    tiny = [layer for layer in dense if _matrix(layer)["gain"] < TINY_GAIN]
    starts_far_off = run.curves["constant_loss"] is not None and run.first_loss > 3 * run.baseline
    is_most = 2 * len(huge) >= len(dense) and run.is_from_scratch  # Some adapters start large, and cancel out.
    if huge and ((is_most and run.improvement < 0.8) or (starts_far_off and not run.fits_well)):
        odd = huge
    elif len(tiny) > 1 and 2 * len(tiny) > len(dense) and not run.has_learned:
        odd = tiny
    else:
        return None
    gain = median(_matrix(layer)["gain"] for layer in odd)
    message = (
        f"the initial weights of {_names(odd)} scale a layer's input by about {gain:.2g}, where 1 is usual, "
        f"and the initial loss is {run.first_loss:.3g}"
    )
    return Sign(Strength.LIKELY, message, _line(RANDOM_WEIGHTS, odd, run))


def _bad_initialization(run: WatchedRun) -> Sign | None:
    trained = [layer for layer in run.matrix_layers if layer["reached"] and layer["stepped"]]
    return _identical_units(run, trained) or _wrong_scale(run, trained)


def _missing_activation(run: WatchedRun) -> Sign | None:
    is_all_trained = len(run.matrix_layers) > 1 and all(layer["reached"] for layer in run.matrix_layers)
    if not (run.observed["loss"]["is_affine"] and is_all_trained) or run.improvement > GOOD_FIT:
        return None
    data = run.evidence["data"]
    signal = data["train_signal"] if data else None
    if signal and signal["linear"] > signal["neighbours"] + 0.05:  # The labels look linear, so nothing is lost.
        return None
    message = f"no activation lies between {_names(run.matrix_layers)}, so together they are one linear map"
    last = run.matrix_layers[-1]
    line = last["made_at"] if last["model_kind"] == "Sequential" else next(iter(last["called_from"]), None)
    return Sign(Strength.LIKELY, message, line)


def _vanishing_gradients(run: WatchedRun) -> Sign | None:
    # A layer that feeds a zero-initialised one gets no gradient at first, so each layer's first nonzero norm is used.
    gradients = [layer for layer in run.evidence["gradients"] if any(layer["norms"])]
    if len(gradients) < 3 or run.improvement > 0.8:
        return None
    first, last = (next(filter(None, layer["norms"])) for layer in (gradients[0], gradients[-1]))
    activations = run.evidence["code"]["activations"]
    saturating = sum(activations.get(name, 0) for name in SATURATING)
    mostly_saturates = saturating > 1 and 2 * saturating > sum(activations.values())
    if not first < (FADING if not mostly_saturates else 10 * FADING) * last:
        return None
    listed = ", ".join(f"{count} {name}" for name, count in activations.items()) or "none"
    message = (
        f"the gradient's norm starts at {first:.2g} in the first layer ({gradients[0]['name']}), but at {last:.2g} in "
        f"the last ({gradients[-1]['name']}). The activations are: {listed}"
    )
    is_decisive = first < (VANISHED if not mostly_saturates else 10 * VANISHED) * last and run.improvement < 0.3
    line = line_anywhere("(?i)sigmoid|tanh", run) if mostly_saturates else None
    return Sign(Strength.LIKELY if is_decisive else Strength.POSSIBLE, message, line or run.line("forward"))


BAD_INITIALIZATION = Check(
    name="bad_initialization",
    subject="the initial weights",
    detect=_bad_initialization,
    skip_reason=too_few_steps,
    summary="The initial weights keep the model from learning",
    change="Keep torch's default initialisation, or scale random weights by the fan-in, as He initialisation does.",
    fixes=("reinitialize_weights",),
)
MISSING_ACTIVATION = Check(
    name="missing_activation",
    is_code_bug=True,
    is_minor=True,
    tasks=LABELLED_TASKS,
    subject="the activations",
    detect=_missing_activation,
    skip_reason=too_few_steps,
    summary="The network has no activation between its layers",
    change="Put a ReLU or another activation after each hidden layer, unless you mean the model to be linear.",
)
VANISHING_GRADIENTS = Check(
    name="vanishing_gradients",
    basis="inferred",
    tasks=STEADY_TASKS,
    subject="the gradients' sizes",
    detect=_vanishing_gradients,
    skip_reason=too_few_steps,
    summary="Gradients vanish on their way to the first layers",
    change="Replace saturating activations with ReLU or GELU, or add normalisation or skip connections.",
)
