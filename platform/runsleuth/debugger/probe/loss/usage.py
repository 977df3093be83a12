"""Counts the training batches whose loss is computed and never differentiated."""

from collections import defaultdict

from runsleuth.debugger.evidence.facts import Line, LossUse
from runsleuth.debugger.probe.loss.calls import LossCall
from runsleuth.debugger.probe.source.frames import calling_line

MAX_PASSES = 512


class LossUsage:
    """This keeps the numbers of the first forward passes, by the line that computed a loss of them."""

    def __init__(self) -> None:
        self._made: dict[Line, set[int]] = defaultdict(set)
        self._used: dict[Line, set[int]] = defaultdict(set)

    def add(self, call: LossCall, forward_pass: int) -> None:
        """Note a loss call, and have its node of the graph tell when a gradient passes it."""
        if forward_pass < MAX_PASSES and call.value.grad_fn:
            line = calling_line()
            self._made[line].add(forward_pass)
            used = self._used[line]
            call.value.grad_fn.register_prehook(lambda _: used.add(forward_pass))

    def facts(self) -> LossUse | None:
        """Describe the line whose losses were used most. The others may compute metrics."""
        line = max(list(self._made), key=lambda line: (len(self._used[line]), len(self._made[line])), default=None)
        return {"line": line, "made": len(self._made[line]), "used": len(self._used[line])} if line else None
