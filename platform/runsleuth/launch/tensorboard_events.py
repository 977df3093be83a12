"""Writes results as TensorBoard events. tensorboardX's own writer has a thread, which would hide a full disk."""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter


class EventFile:
    """One file of TensorBoard events. A run begins a new one each time that it starts or resumes."""

    def __init__(self, folder: Path, env_steps: int) -> None:
        """Begin a file for a run that has `env_steps` behind it.

        TensorBoard then drops whatever earlier files hold beyond that point, as a resumed run's results do.
        """
        folder.mkdir(exist_ok=True)
        self._records = RecordWriter(str(folder / f"events.out.tfevents.{time.time_ns()}"))
        self._write(file_version="brain.Event:2")
        self._write(step=env_steps + 1, session_log=SessionLog(status=SessionLog.START))

    def _write(self, **content: object) -> None:
        self._records.write(Event(wall_time=time.time(), **content).SerializeToString())
        self._records.flush()

    def add(self, row: Mapping[str, object]) -> None:
        """Write each number in a row of results as a scalar, at the row's env steps."""
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
        values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        self._write(step=row["env_steps"], summary=Summary(value=values))

    def close(self) -> None:
        """Close the file."""
        self._records.close()
