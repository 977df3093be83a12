"""The process in which a tracker's library runs. It answers each line of JSON with one, and ends at its first error."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from runsleuth.errors import one_line
from runsleuth.launch.trackers.client import Client, TrackedRun

REQUEST_SECONDS = 120  # after which the process ends itself, even if the run's own process is gone


def _opened(tracker: str, run: TrackedRun) -> Client:
    if tracker == "wandb":
        from runsleuth.launch.trackers.wandb_client import WandbClient

        return WandbClient(run)
    from runsleuth.launch.trackers.mlflow_client import MlflowClient

    return MlflowClient(run)


def _requests(lines: TextIO) -> Iterator[dict[str, Any]]:
    """Yield each request, with an alarm set while it is served. Input that stops short means that the run is dead."""
    while True:
        line = lines.readline()
        signal.alarm(REQUEST_SECONDS)
        yield json.loads(line) if line.endswith("\n") else {"status": "killed"}
        signal.alarm(0)


def _answers(tracker: str, lines: TextIO) -> Iterator[dict[str, Any]]:
    requests = _requests(lines)
    try:
        client = _opened(tracker, TrackedRun(**next(requests)))
        yield {"has_rows": client.has_rows}
        for request in requests:
            if "status" in request:
                client.end(request["status"])
                yield {}
                return
            client.log(request["points"])
            yield {}
    except Exception as error:
        yield {"error": one_line(error)}


def main(tracker: str) -> None:
    """Serve one tracked run. The library gets no input to prompt on, and what it prints goes nowhere."""
    lines = os.fdopen(os.dup(0))
    answers = os.dup(1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    for answer in _answers(tracker, lines):
        try:
            os.write(answers, json.dumps(answer).encode() + b"\n")
        except BrokenPipeError:
            continue  # The run is dead, which the next request will say.


if __name__ == "__main__":
    main(sys.argv[1])
