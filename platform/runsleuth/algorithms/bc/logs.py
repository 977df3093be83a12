"""Reads logged steps from Parquet or from a Minari dataset, and holds some episodes out."""

import json
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from gymnasium.spaces import Box, Space

from runsleuth.algorithms.bc.columns import Columns, RowDecoder, as_lists, plain_name
from runsleuth.algorithms.bc.keys import MINARI_ID, CloningTraining
from runsleuth.cluster.shipped import path_on_node
from runsleuth.envs.parts import blaming
from runsleuth.envs.spaces import unmasked
from runsleuth.errors import InputError, WorkError, require_extra
from runsleuth.slates.parquet import (
    HELD_OUT,
    SPLIT,
    TRAIN,
    ParquetLogs,
    RowGroup,
    named_splits,
    naming_file_in_errors,
    numbered,
    versions_of,
)
from runsleuth.slates.rows import Array, Entries

EPISODE_NAMES = ("episode", "episode_id", "episode_index", "eps_id")
END_NAMES = ("done", "dones", "terminated", "terminations", "terminals", "truncated", "truncations", "timeouts")
END_FLAG = {"kind": "box", "shape": [], "dtype": "bool"}
BLOCK_ROWS = 200  # stand for an episode, in logs that mark none
FEWEST_EPISODES = 5  # of which the default share holds one out
MAX_NUMBERED = 10_000
GOLDEN_RATIO = (1 + 5**0.5) / 2
MINARI_METADATA = "metadata.json"
HELD_OUT_ROWS = 2048  # the most that are scored after each iteration
IN_MEMORY_BYTES = (
    2**25
)  # Records that fit in this are read once, since a system call for each takes as long as training.

Part = tuple[Array, Array]  # some records, and the split of each


class HeldOutEpisodes:
    """Numbers episodes as they first appear, and holds out an evenly spread `share` of the numbers."""

    def __init__(self, share: float) -> None:
        self.share = share
        self.numbers: dict[int, int] = {}  # by id. Later episodes go by their ids, so that this stays small.

    def splits(self, ids: Array) -> Array:
        """Return each row's split, from its episode's id. Both are [rows]."""
        distinct, first_rows, places = np.unique(ids, return_index=True, return_inverse=True)
        for episode in distinct[first_rows.argsort()].tolist():
            if len(self.numbers) < MAX_NUMBERED:
                self.numbers.setdefault(episode, len(self.numbers))
        numbers = np.array([self.numbers.get(episode, episode % 2**32) for episode in distinct.tolist()])
        splits: Array = np.where((numbers + 1) * GOLDEN_RATIO % 1 < self.share, HELD_OUT, TRAIN)[places]
        return splits


class _ParquetSteps(ParquetLogs):
    def __init__(self, location: str, decoder: RowDecoder) -> None:
        super().__init__(location)
        self._decoder = decoder
        self._names: list[str] = []

    def columns_to_read(self, schema: pa.Schema) -> list[str]:
        self._names = schema.names
        beginnings = (*self._decoder.columns_read(), *EPISODE_NAMES, *END_NAMES, SPLIT)
        return [name for name in schema.names if plain_name(name).startswith(beginnings)] or schema.names

    def _batches(self) -> Iterator[tuple[RowGroup, Array, Array]]:
        """Yield the records of some rows, with each row's split if the logs give that, and else its episode's id."""
        ended = 0
        for row_group in self.row_groups():
            start = row_group.start
            ended += start == 0  # An episode ends with its file.
            with naming_file_in_errors(row_group.path):
                for batch in row_group.batches(self._decoder.rows_at_once):
                    columns = Columns(batch, start, self._names)
                    records = self._decoder.records(columns)
                    if row_group.has_split:
                        yield row_group, records, named_splits(batch, start)
                    elif named := columns.find(EPISODE_NAMES):
                        yield row_group, records, _episode_ids(named[0])
                    else:
                        flags = [columns.values([name], END_FLAG)[0] != 0 for name in END_NAMES if columns.find([name])]
                        ends = np.any(flags, axis=0) if flags else (start + np.arange(len(batch)) + 1) % BLOCK_ROWS == 0
                        yield row_group, records, ended + ends.cumsum() - ends
                        ended += int(ends.sum())
                    start += len(batch)

    def _has_few_ids(self) -> bool:
        """Say whether all the files together have too few ids, as when each counts its own episodes from 0."""
        ids: set[object] = set()
        for _, _, episodes in self._batches():
            ids.update(episodes.tolist())
            if len(ids) >= FEWEST_EPISODES:
                return False
        return True

    def parts(self, held_out: HeldOutEpisodes) -> Iterator[Part]:
        counts_by_file = len(self.files) > 1 and not any(group.has_split for group in self.row_groups())
        counts_by_file = counts_by_file and self._has_few_ids()
        for row_group, records, marks in self._batches():
            if not row_group.has_split:
                yield (
                    records,
                    held_out.splits(marks * len(self.files) + row_group.file_number if counts_by_file else marks),
                )
            elif held_out.share == CloningTraining().held_out:
                yield records, marks
            else:
                raise InputError(f'training.held_out does not apply, since {row_group.path} has a "{SPLIT}"')


def _episode_ids(column: Entries) -> Array:
    column.refuse(column.array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False), "the episode is missing")
    return numbered(column.array)


def _minari_folder(location: str) -> Path | None:
    """Return the folder of a Minari dataset's files, or None for other logs."""
    path = path_on_node(Path(location))
    for folder in (path / "data", path):
        if (folder / MINARI_METADATA).is_file() and b'"minari_version"' in (folder / MINARI_METADATA).read_bytes():
            return folder
    return None


def _as_columns(name: str, values: Any, steps: int) -> dict[str, pa.Array]:
    """Return an episode's arrays, in any dicts and tuples, as columns. The last observation has no action."""
    if not isinstance(values, dict | tuple):
        return {name: as_lists(np.asarray(values)[:steps])}
    parts = values.items() if isinstance(values, dict) else enumerate(values)
    return {key: column for part in parts for key, column in _as_columns(f"{name}.{part[0]}", part[1], steps).items()}


def _minari_parts(folder: Path, decoder: RowDecoder, held_out: HeldOutEpisodes) -> Iterator[Part]:
    require_extra("minari", "a Minari dataset", "minari")
    from minari import MinariDataset  # type: ignore[import-untyped]

    with blaming(str(folder)):
        if not {"observation_space", "action_space"} <= json.loads((folder / MINARI_METADATA).read_bytes()).keys():
            raise InputError("it does not state its spaces, so Minari would run the code that it names to find them")
        for episode in filter(len, MinariDataset(folder).iterate_episodes()):
            arrays = {"observation": episode.observations, "action": episode.actions}
            if "action_mask" in (episode.infos or {}):
                arrays["action_mask"] = episode.infos["action_mask"]
            named = (_as_columns(name, values, len(episode)).items() for name, values in arrays.items())
            batch = pa.record_batch(dict(column for columns in named for column in columns))
            for start in range(0, len(batch), decoder.rows_at_once):
                with blaming(f"episode {episode.id}"):
                    columns = Columns(batch.slice(start, decoder.rows_at_once), start, batch.schema.names)
                    records = decoder.records(columns)
                yield records, held_out.splits(np.full(len(records), episode.id))


def read_steps(location: str, decoder: RowDecoder, held_out: HeldOutEpisodes) -> Iterator[Part]:
    """Yield all the logged steps, a few at a time. Raise `InputError`, with the row, for one that does not fit."""
    if folder := _minari_folder(location):
        return _minari_parts(folder, decoder, held_out)
    if MINARI_ID.search(location) and not path_on_node(Path(location)).exists():
        raise InputError(
            f'there is no Minari dataset at {location}. None is downloaded, so run "minari download" first.'
        )
    if location.endswith((".hdf5", ".h5")):
        raise InputError(f"{location} is not Parquet. If it belongs to a Minari dataset, name that dataset's folder.")
    return _ParquetSteps(location, decoder).parts(held_out)


class RecordFile:
    """Keeps records in a temporary file that has no name, from which any can be drawn at the same cost."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.count = 0

    def append(self, records: Array) -> None:
        """Add records, [rows]."""
        try:
            self._file.write(records.tobytes())
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise WorkError(f"cannot unpack the logs into {folder}: {error.strerror}. TMPDIR moves them.") from error
        self.count += len(records)

    def _bytes(self, first: int, count: int) -> bytes:
        return os.pread(self._file.fileno(), count * self._dtype.itemsize, first * self._dtype.itemsize)

    @cached_property
    def _all(self) -> Array:
        return np.frombuffer(self._bytes(0, self.count), self._dtype)

    def read(self, rows: Array) -> dict[str, Array]:
        """Return these rows as columns, once all are added. A memory map would count the whole file as memory."""
        if self.count * self._dtype.itemsize <= IN_MEMORY_BYTES:
            records = self._all.take(rows)
        else:
            records = np.frombuffer(b"".join([self._bytes(row, 1) for row in rows.tolist()]), self._dtype)
        return {name: records[name].copy() for name in self._dtype.names or ()}


class UnpackedLogs(NamedTuple):
    """The rows to train on, some held-out ones as columns, and a line on what was read."""

    rows: RecordFile
    held_out: dict[str, Array] | None
    note: str


def unpack_logs(location: str, interface: Mapping[str, Any], space: Space[Any] | None, held_out: float) -> UnpackedLogs:
    """Read and check every row, unless this process has just done so. `space` is the env's observation space.

    So a run trains on what the check before its launch has read. `forget_logs` lets the rows go.
    """
    path = path_on_node(Path(location))
    files = filter(Path.is_file, (path, *sorted(path.rglob("*"))))
    box = None if space is None else unmasked(space)
    bounds = [box.low.ravel().tolist(), box.high.ravel().tolist()] if isinstance(box, Box) else None
    return _unpack(location, json.dumps([interface, bounds], sort_keys=True), held_out, versions_of(files))


@lru_cache(maxsize=1)
def _unpack(location: str, env: str, share: float, _versions: object) -> UnpackedLogs:
    interface, bounds = json.loads(env)
    decoder, episodes = RowDecoder(interface), HeldOutEpisodes(share)
    train, held_out = RecordFile(decoder.dtype), RecordFile(decoder.dtype)
    bounds = np.array(bounds) if bounds else None
    rows, outside = 0, None
    for records, splits in read_steps(location, decoder, episodes):
        if outside is None and bounds is not None:
            seen = records["obs"].reshape(len(records), -1)
            is_outside = (seen != seen.clip(*bounds).astype(seen.dtype)).any(axis=1)
            outside = rows + is_outside.argmax() if is_outside.any() else None
        rows += len(records)
        train.append(records.compress(splits == TRAIN))
        held_out.append(records.compress(splits == HELD_OUT))
    if not train.count:
        remedy = ". All its episodes are held out, so lower training.held_out" if 0 < held_out.count == rows else ""
        raise InputError(f"{location} has no rows to train on{remedy}")

    used = ", ".join(f'"{name}"' for name in decoder.columns_used)
    note = f"The logs have {rows:,} rows of {used:.200}: {train.count:,} train, and {held_out.count:,} are held out."
    if share and not held_out.count:
        cause = f"only {len(episodes.numbers)} episodes" if episodes.numbers else f'no "{HELD_OUT}" in their split'
        note += f" They have {cause}, so the results have no held_out_loss."
    if outside is not None:
        note += f" Row {outside} is the first outside the env's observation space. Are the logs in its units?"
    evenly = np.linspace(0, held_out.count - 1, min(held_out.count, HELD_OUT_ROWS)).astype(int)
    return UnpackedLogs(train, held_out.read(evenly) if held_out.count else None, note)


forget_logs = _unpack.cache_clear
