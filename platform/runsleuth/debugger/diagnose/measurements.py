"""Formats the measurements that every diagnosis shows, and the list of what was and was not checked."""

from collections.abc import Iterator, Sequence

from runsleuth.debugger.diagnose.checks.run import WatchedRun
from runsleuth.debugger.diagnose.checks.table import CheckResults
from runsleuth.debugger.evidence.facts import ClassScores, LayerFacts, Task

TASK_WORDS: dict[Task, str] = {
    "classification": "classification",
    "regression": "regression",
    "next_token": "next-token prediction",
    "masked_token": "masked-token prediction",
    "reconstruction": "reconstruction or denoising",
    "contrastive": "contrastive training",
    "graph": "a graph network",
    "adversarial": "adversarial training",
    "reinforcement_learning": "reinforcement learning",
    "unknown": "training of an unknown kind",
}


def measurements(run: WatchedRun) -> Iterator[str]:
    """Yield a line for each measurement that was made."""
    observed = run.observed
    for number, phase in enumerate(run.phases[:-1], start=1):
        yield f"phase {number}: {_describe_phase(phase)}"
    if run.earlier:
        yield f"the figures below are those of phase {len(run.phases)}, which follows a new optimizer or a load"
    layers = _without_idle_copies(run.layers)
    trainable = sum(layer["trainable_size"] for layer in layers)
    total = sum(layer["size"] for layer in layers)
    yield f"{TASK_WORDS[observed['task']]}, with {trainable:,} trainable weights of {total:,}"

    optimizer = run.evidence["optimizer"]
    counts = run.evidence["code"]["counts"]
    steps = f"{counts.get('step', 0):,} steps in {counts['backward']:,} backward passes"
    if run.never_differentiates:
        steps = "no backward pass"
    if observed["optimizers"] > 1 and optimizer["lr"]:
        last = f"The newest is {optimizer['name']}, whose learning rate ends at {optimizer['lr'][-1]:.2g}"
        yield f"{observed['optimizers']} optimizers took {steps}. {last}"
        if not observed["takes_turns"] and counts["backward"] > observed["steps"]:
            yield "If they trained different models one after another, these measurements mix those models"
    elif optimizer["lr"]:
        yield f"{optimizer['name']}, learning rate {_describe_rates(optimizer['lr'])}, {steps}"
    else:
        yield steps

    held_out = observed["held_out"]
    if observed["classes"] and observed["task"] != "adversarial":
        yield f"training accuracy {_describe_classes(observed['classes'])}"
    if held_out and held_out["classes"]:
        yield f"validation accuracy {_describe_classes(held_out['classes'])}"
    supervision = observed["sequences"]["supervision"]
    if supervision and supervision["example"] and observed["task"] == "next_token":
        yield f"one row, with its trained tokens [marked]: {supervision['example']}"
    if observed["nonfinite"]:
        yield f"the first NaN or infinity came at step {observed['nonfinite']['step']:,}"


def coverage(results: CheckResults) -> Iterator[str]:
    """Yield the lines that say what was checked, and what could not be."""
    yield f"checked: {', '.join(results.checked)}"
    subjects_by_reason: dict[str, list[str]] = {}
    for subject, reason in results.skipped.items():
        subjects_by_reason.setdefault(reason, []).append(subject)
    for reason, subjects in subjects_by_reason.items():
        yield f"not checked, since {reason}: {', '.join(subjects)}"


def _without_idle_copies(layers: Sequence[LayerFacts]) -> list[LayerFacts]:
    """Leave out each layer that takes no part in training and is just like one that does, as a moving average's is."""
    used = [layer for layer in layers if layer["ran"] or layer["reached"] or layer["optimized"]]
    kinds = {(layer["kind"], layer["size"]) for layer in used}
    return used + [layer for layer in layers if (layer["kind"], layer["size"]) not in kinds]


def _describe_phase(run: WatchedRun) -> str:
    held_out = run.observed["held_out"]
    text = f"{run.observed['steps']:,} steps, training loss {run.first_loss:.3g} to {run.final_loss:.3g}"
    return (
        f"{text}, validation accuracy {held_out['classes']['accuracy']:.1%}"
        if held_out and held_out["classes"]
        else text
    )


def _describe_rates(rates: list[float]) -> str:
    varies = min(rates) < 0.99 * max(rates)
    return f"about {rates[0]:.2g} early on and {rates[-1]:.2g} at the end" if varies else f"{rates[0]:.3g}"


def _describe_classes(scores: ClassScores) -> str:
    return (
        f"{scores['accuracy']:.1%}. The commonest prediction has {scores['commonest_prediction']:.0%} of the rows, "
        f"and the commonest label {scores['commonest_label']:.0%}"
    )
