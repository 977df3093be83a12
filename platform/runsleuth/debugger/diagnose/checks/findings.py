"""Reports bad practices that the probe saw. They are not faults, and are listed whatever the diagnosis."""

import linecache
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from runsleuth.debugger.diagnose.checks.dependence import lacks_an_end
from runsleuth.debugger.diagnose.checks.run import WatchedRun
from runsleuth.debugger.diagnose.sandbox.isolation import name_some
from runsleuth.debugger.evidence.facts import LayerFacts, Line

MAX_LAYERS_NAMED = 4
MAX_SOURCE_WIDTH = 120


@dataclass(frozen=True)
class Finding:
    """A finding is a fact about a run, with the line of the script that it concerns if that is known."""

    message: str
    file: str | None
    line: int | None

    def location(self) -> str:
        """Return "file:line", with a relative path for a file under the current folder."""
        if not self.file:
            return ""
        relative = os.path.relpath(self.file)
        shown = self.file if relative.startswith("..") else relative
        return f"{shown}:{self.line}"

    def source(self) -> str:
        """Return the line's code, shortened and without control characters."""
        code = linecache.getline(self.file or "", self.line or 0).strip()
        return "".join(filter(str.isprintable, code))[:MAX_SOURCE_WIDTH]


def finding_at(line: Line | None, message: str) -> Finding:
    """Make a finding at a line, which may be unknown."""
    file, number = line or (None, None)
    return Finding(message, file or None, number or None)


def findings(run: WatchedRun, named: Collection[str]) -> list[Finding]:
    """List a run's findings, except those that repeat one of the `named` faults."""
    facts = [*contradictions(run, named), *_habits(run), *_layer_facts(run, named)]
    return list(dict.fromkeys(finding_at(line, message) for line, message in facts))


def contradictions(run: WatchedRun, named: Collection[str] = ()) -> Iterator[tuple[Line | None, str]]:
    """Yield a line and a message for each finding beside which no run is called healthy."""
    observed = run.observed
    data = run.evidence["data"]
    has_one_class = data is not None and data["classes"] == 1 and not run.curves["constant_loss"]
    if has_one_class and observed["task"] == "classification":
        yield run.line("loss"), "every training label is the same"
    if observed["nonfinite_batches"] and "nonfinite_data" not in named:
        yield run.line("forward"), f"{observed['nonfinite_batches']} batches had NaN or infinity in their inputs"
    if "wrong_mode" not in named and 0 < (run.evidence["modes"]["dropout_eval_in_training"] or 0) < 1:
        yield run.line("forward"), "dropout is in eval mode during training, after it began in training mode"
    if "wrong_metric" not in named and not (named and observed["nonfinite"]):
        yield from ((report["line"], report["message"]) for report in observed["misreports"])
    supervision = observed["sequences"]["supervision"]
    if observed["sequences"]["shift"] == 1 and supervision and lacks_an_end(supervision) and not named:
        yield run.line("loss"), "no trained token ends the rows, so if the model is to generate, it cannot stop"
    left_out = _left_out(run)
    if left_out and not any(layer["matrix"] for layer in left_out):  # A backbone may be left out on purpose.
        yield run.line("optimizer"), _describe_left_out(left_out)


def _left_out(run: WatchedRun) -> list[LayerFacts]:
    learning = [layer for layer in run.layers if layer["trainable_size"] and layer["reached"]]
    return [layer for layer in learning if not layer["optimized"] and not layer["moved"]]


def _describe_left_out(layers: list[LayerFacts]) -> str:
    return f"no optimizer holds {name_some([layer['name'] for layer in layers], MAX_LAYERS_NAMED)}"


def _habits(run: WatchedRun) -> Iterator[tuple[Line | None, str]]:
    """Yield the same for the findings that a sound script may have on purpose. So does `_layer_facts`."""
    if run.observed["never_shuffled"] and run.observed["task"] != "reinforcement_learning":
        yield run.line("forward"), "the data is never shuffled: each epoch has the same batches"
    if run.evidence["modes"]["dropout_eval_in_training"] == 1:
        yield run.line("forward"), "dropout is in eval mode during training, and does nothing"


def _layer_facts(run: WatchedRun, named: Collection[str]) -> Iterator[tuple[Line | None, str]]:
    still = [layer for layer in run.layers if layer["trainable_size"] and not layer["moved"]]
    unused = [layer["name"] for layer in still if layer["optimized"] and not layer["reached"]]
    if unused and "detached_graph" not in named and "wrong_optimizer_params" not in named:
        yield (
            run.line("forward"),
            f"no gradient reaches {name_some(unused, MAX_LAYERS_NAMED)}, which the loss does not use",
        )
    if _left_out(run) and "wrong_optimizer_params" not in named:
        yield run.line("optimizer"), _describe_left_out(_left_out(run))
