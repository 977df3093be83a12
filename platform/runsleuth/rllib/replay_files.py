"""Keeps a replay buffer in a folder: its rows in pieces of safetensors, and a JSON file that lists the pieces.

A save writes only the pieces that have changed, and each under a new name. The list is replaced after them, so a
writer that is killed leaves the earlier buffer whole. One piece at a time is in memory, and nothing is pickled.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from runsleuth.errors import InputError
from runsleuth.files import NewerFormatError, read_json, sync_folder, write_whole
from runsleuth.rllib.replay_buffer import ReplayBuffer
from runsleuth.runs.checkpoint import pack_tensors, unpack_tensors
from runsleuth.runs.folder import REPLAY_FILE

FORMAT_VERSION = 1
PIECE_BYTES = 4 * 2**20
DIGEST_LETTERS = 12  # in a piece's file name


class _Piece(BaseModel):
    """The rows from serial number `first` up to `end`."""

    first: int
    end: int
    sha256: str = Field(pattern="^[0-9a-f]{64}$")

    @property
    def file_name(self) -> str:
        return f"{self.first:012d}-{self.sha256[:DIGEST_LETTERS]}.safetensors"


class _Listing(BaseModel):
    format_version: int = FORMAT_VERSION
    pieces: list[_Piece]


class ReplayFiles:
    """Saves one buffer to one folder, and loads it from there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pieces: list[_Piece] = []  # those on disk that are known to be this buffer's, oldest first

    def save(self, buffer: ReplayBuffer) -> None:
        """Make the folder hold the buffer's present rows."""
        self._folder.mkdir(exist_ok=True)
        piece_rows = max(PIECE_BYTES // max(buffer.row_bytes, 1), 1)
        unchanged_before = buffer.changed_from - buffer.changed_from % piece_rows
        pieces = [piece for piece in self._pieces if buffer.oldest < piece.end <= unchanged_before]
        first = pieces[-1].end if pieces else buffer.oldest
        while first < buffer.end:
            end = min(first - first % piece_rows + piece_rows, buffer.end)
            content, digest = pack_tensors(buffer.rows(first, end))
            pieces.append(_Piece(first=first, end=end, sha256=digest))
            write_whole(self._folder / pieces[-1].file_name, content)
            first = end
        write_whole(self._folder / REPLAY_FILE, json.dumps(_Listing(pieces=pieces).model_dump()).encode())
        sync_folder(self._folder)
        self._pieces = pieces
        buffer.changed_from = buffer.end

        listed = {REPLAY_FILE, *(piece.file_name for piece in pieces)}
        for pattern in ("*.safetensors", ".*.partial"):
            for path in self._folder.glob(pattern):
                if path.name not in listed:
                    path.unlink()

    def remove(self) -> None:
        """Delete whatever was saved."""
        if self._folder.exists():
            shutil.rmtree(self._folder)

    def _listed_pieces(self) -> list[_Piece]:
        path = self._folder / REPLAY_FILE
        if not path.exists():
            raise InputError("no replay buffer is stored")
        try:
            return _Listing.model_validate(read_json(path, FORMAT_VERSION)).pieces
        except ValidationError as error:
            raise InputError(f"{path} is damaged: it does not list the buffer's pieces") from error

    def load(self, capacity: int, warn: Callable[[str], None]) -> ReplayBuffer:
        """Return a buffer with the newest stored rows that fit, less those of any piece that is damaged."""
        buffer = ReplayBuffer(capacity)
        try:
            listed = self._listed_pieces()
        except NewerFormatError:
            raise
        except InputError as error:
            warn(f"The run goes on with an empty replay buffer, since {error}.")
            return buffer

        problems = []
        for piece in listed:
            try:
                buffer.append(piece.first, unpack_tensors(self._folder / piece.file_name, piece.sha256))
            except InputError as error:
                problems.append(str(error))
                buffer.skip(piece.end - piece.first)
        if problems:  # The next save then writes every piece afresh.
            whole = f"{len(listed) - len(problems)} of its {len(listed)} pieces"
            warn(f"{problems[0]}. The replay buffer goes on with {whole}, which hold {buffer.steps:,} steps.")
        else:
            self._pieces = listed
            buffer.changed_from = buffer.end
        return buffer
