"""The probe and the diagnosis, for training that runs in this process."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from runsleuth.diagnose.consulting import consult
from runsleuth.diagnose.diagnosis import Diagnosis, conclude, default_agent
from runsleuth.errors import InputError, one_line
from runsleuth.probe.script import ScriptProbe


class Watch:
    def __init__(self, probe: ScriptProbe) -> None:
        self._probe = probe

    def diagnose(self) -> Diagnosis:
        """Of the training so far. It has `cause`, `detail`, `confidence` and `findings`, and prints as text."""
        if not self._probe.backward_passes:
            raise InputError("nothing has trained inside watch(): there was no backward pass")
        if self._probe.failure:
            message = "runsleuth's probe missed part of the run, so the diagnosis may be wrong"
            warnings.warn(f"{message}: {one_line(self._probe.failure)}", RuntimeWarning, stacklevel=2)
        observed = self._probe.observed()
        return conclude(observed, consult(default_agent(), observed["evidence"]))


@contextmanager
def watch() -> Iterator[Watch]:
    """Records whatever trains inside the block, and changes none of its numbers. Files are written as usual."""
    with ScriptProbe() as probe:
        yield Watch(probe)
