"""These records hold what the probe sees of a user's script beyond the env's evidence, as plain JSON values.

The checks of `diagnose` read them. An agent sees only what `details` takes from them, so they may change without a new
version of the env.
"""

from typing import Literal, TypedDict

from runsleuth.debugger.evidence.records import Evidence

Line = tuple[str, int]  # a file, and a line of it
Task = Literal[
    "classification",
    "regression",
    "next_token",
    "masked_token",
    "reconstruction",
    "contrastive",
    "graph",
    "adversarial",
    "reinforcement_learning",
    "unknown",
]


class MatrixFacts(TypedDict):
    """This describes a layer's weight matrix or kernel as it was before the first step."""

    gain: float  # its root mean square times sqrt(fan-in). Usual initialisations give 0.1 to 2
    identical_units: bool  # every row was the same, as when all are zero
    still_identical: bool
    untrained: bool  # it looked like a random matrix, and did not come from an earlier phase


class LayerFacts(TypedDict):
    """This says how a layer took part in the training."""

    name: str
    kind: str
    size: int  # its number of weights
    trainable_size: int
    model: int  # the number of the outermost module that it belongs to or ran in
    model_kind: str
    made_at: Line | None
    called_from: list[Line]  # the user's frames, innermost first. It is empty if the layer never ran
    defined_at: Line | None  # the start of its `forward`, if that is the user's
    ran: bool
    checkpointed: bool  # it ran inside reentrant activation checkpointing
    registered: bool  # False for a layer that its model's `parameters()` leaves out
    reached: bool  # by a gradient
    side_branch: bool  # its output is unused while its input reaches the loss, so the graph was not cut
    makes_target: bool  # only the loss's target depends on it
    makes_prediction: bool  # the main loss's prediction has a gradient for it
    optimized: bool  # an optimizer holds it
    stepped: bool  # and that optimizer has stepped
    moved: bool
    matrix: MatrixFacts | None


class Operation(TypedDict):
    """This is one operation of the script."""

    name: str
    line: Line | None


class WrongInput(TypedDict):
    """This describes values that a loss was given, and that are outside its valid range."""

    loss: str
    given: Literal["logits", "probabilities", "targets"]
    lowest: float
    highest: float
    line: Line | None


class Broadcast(TypedDict):
    """This is an operation of the loss that pairs each row with every other row."""

    shapes: str
    line: Line | None


class LossFacts(TypedDict):
    """This says what is wrong in the last operations before the backward pass."""

    squashed: Operation | None  # a softmax or sigmoid whose result goes through a second one
    rectified: Operation | None  # a ReLU whose result is taken for logits
    batch_softmax: Operation | None  # a softmax over the rows
    wrong_input: WrongInput | None
    broadcast: Broadcast | None
    flat: Operation | None  # an operation whose derivative is always zero
    bounded: Operation | None  # a regression's last activation, whose range many targets lie outside
    is_affine: bool  # the model has several dense layers, and no activation between any of them


class LossUse(TypedDict):
    """This counts the training batches whose loss one line computed, and those whose loss was differentiated."""

    line: Line
    made: int
    used: int


class Misreport(TypedDict):
    """This is a figure that the script computes wrongly."""

    message: str
    line: Line
    # A wrong formula gives it, or one that is wrong only by a constant factor. Or none does, and it is far off or NaN.
    kind: Literal["formula", "scale", "far", "nan"]


class Nonfinite(TypedDict):
    """This says where the run first met NaN or infinity."""

    step: int
    operation: Operation | None  # that made it from finite weights and inputs
    from_data: bool  # the weights were finite, and the batch's inputs or targets were not
    in_backward: bool  # the operation's result was finite, and its derivative was not
    loss_before: float | None  # the last finite loss
    weights_spoiled: bool  # a weight was non-finite at the end of the run


class Padding(TypedDict):
    """This is a token that fills the ends of the rows, and is scored by the loss."""

    token: int
    share: float  # of the scored targets


class Dependence(TypedDict):
    """This is the result of a test that perturbs one part of a batch, and watches the outputs of the rest."""

    found: bool
    effect: float  # how far the watched outputs moved, over how far the changed part's did
    operation: Operation | None  # the first whose result changed in the watched part


class Leak(TypedDict):
    """This is the result of swapping, between rows, the columns of an input that hold the target."""

    input: int  # its number among the model's tensor arguments
    column: int  # the first such column of the flattened input
    follows: float  # 1 if the predictions moved all the way to the swapped targets, and 0 if they stayed
    line: Line  # of the model's call
    variable: str | None  # that holds the input there


class SpanStart(TypedDict):
    """This describes the commonest token two places before the first target of a span, which follows a prompt."""

    token: int
    share: float  # of the spans
    commonest_first: float  # the share of the commonest token one place before, where a prompt's last token belongs
    ends_prompts: bool  # the script asks the trained model what follows this token


class SpanEnd(TypedDict):
    """This describes the commonest token just after the last target of a span."""

    token: int
    share: float  # of the spans that any token follows
    is_trained: bool  # it is a target somewhere else
    is_text: bool  # it is part of the row there, and not padding
    is_end_token: bool  # by the model's configuration
    commonest_last: float  # the share of the commonest last target. It is 1 if the spans end with their own token


class Supervision(TypedDict):
    """This says which tokens reach the loss. A span is a stretch of a row's tokens that are all targets."""

    empty_rows: float  # the share with no target
    untrained_tails: float  # the share of rows whose text goes on after their last target
    trained_share: float  # of the tokens up to each row's last target
    lengths: list[int]  # of the shortest and the longest span
    start: SpanStart | None
    end: SpanEnd | None
    generates: bool  # the trained model was run on tokens with no loss
    targets_are_first_input: bool  # and not a decoder's input
    example: str  # one row, with its spans in brackets


class SequenceFacts(TypedDict):
    """This says how a model of tokens is trained."""

    shift: int | None  # target t equals input t + shift
    padding: Padding | None
    lookahead: Dependence | None  # None if the test could not be run
    supervision: Supervision | None


class ClassScores(TypedDict):
    """These are the scores of a classifier on some rows."""

    accuracy: float
    commonest_prediction: float  # its share of the predictions
    commonest_label: float  # its share of the labels
    renamed_accuracy: float  # if each predicted class stood for its commonest label. 0 with too few rows
    absorbed: float | None  # the share of other classes' rows that are predicted as training's commonest class


class InputScale(TypedDict):
    """This is the mean and the standard deviation of some inputs."""

    mean: float
    std: float


class HeldOut(TypedDict):
    """This describes the rows on which the script validates its model."""

    line: Line | None
    rows: int
    overlap: float  # the share that are exact copies of training rows
    inherited: bool  # some of those were trained on only in the phase before, whose weights this one kept
    in_training_mode: Operation | None  # dropout or batch norm, with the line of a call that ignores the model's mode
    is_other_model: bool  # of the trained one's size, but with unrelated weights
    scored: bool  # a loss or a count of right answers was seen
    training_scale: InputScale | None  # these are None for tokens, and for too few rows
    scale: InputScale | None
    column_shift: float | None  # the mean distance between the two sets' column means, in deviations
    classes: ClassScores | None


class Schedule(TypedDict):
    """This describes the planned learning rate schedule."""

    name: str | None  # of the scheduler, or None if the script has none
    line: Line | None  # at which it was made
    base_rate: float  # the learning rate after any warm-up
    planned_steps: int | None
    taken_steps: int


class Updates(TypedDict):
    """This says what each stage did to an optimizer's updates, on the typical one of a few steps."""

    cleared: float  # the share of a step's backward passes whose gradients were cleared before the next pass
    cleared_at: Line | None
    skipped: int  # steps that GradScaler did not take
    loss_scale: float
    zero: float  # the least share of the gradient's entries that backward left at exactly 0
    kept: float  # the norm of the gradient that the optimizer got, over that of the true gradient
    after_clip: float | None  # the same norm, over the norm just after clipping. None if nothing clips
    pace: float | None  # Adam's largest mean step over its learning rate, normally 0.1 to 1. None for others
    half_type: str | None  # the type of any weights that are stored in 16 bits
    stuck: float  # the share of the weights with a gradient that are such weights, and have never changed
    overflowed: bool  # the first step made non-finite weights from a finite gradient
    undone: float  # the share of an update that was taken back before the next backward pass


class Load(TypedDict):
    """This describes a call of `load_state_dict` that replaced less than half of its module."""

    line: Line
    share: float  # of the weights, that it replaced
    loaded: int  # parameters
    missing: list[str]  # the first name that the state lacked, if any
    unexpected: list[str]  # the names that the module lacked
    is_own_state: bool  # the state was the module's own tensors, which training had changed since it was taken


class Observed(TypedDict):
    """This holds the evidence of one phase of a user's script, and what else the probe saw directly.

    A new phase begins when training goes on after a new optimizer or a load of weights.
    """

    earlier: "Observed | None"  # the phase before
    evidence: Evidence
    task: Task
    steps: int  # optimizer steps
    lines: dict[str, Line]  # where each kind of call was first made
    nonfinite_batches: int
    never_shuffled: bool
    one_class_batches: float  # the share that only continue the last one's class, or 0 if one class is very common
    trains_in_eval_mode: bool  # a whole model did, after a validation
    loss_use: LossUse | None
    optimizers: int  # that have stepped
    takes_turns: bool  # optimizers alternate, each after a backward pass of its own, as a GAN's do
    distinctive_rows: bool  # two different samples are unlikely to be equal
    layers: list[LayerFacts]  # in the order in which they ran
    first_layer_input: InputScale | None
    loss: LossFacts
    nonfinite: Nonfinite | None
    sequences: SequenceFacts
    row_mixing: Dependence | None  # None if the test could not be run
    classes: ClassScores | None  # on the latest training batches
    held_out: HeldOut | None
    schedule: Schedule | None
    updates: list[Updates]  # of each optimizer
    computes_in_float16: bool
    has_several_inputs: bool
    leak: Leak | None
    loads: list[Load]  # of all phases so far, and only in the latest
    prints_nan: bool  # as a loss or another metric
    misreports: list[Misreport]  # only in the latest phase
