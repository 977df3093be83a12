"""Reads YAML as people write it into plain data, and remembers each key's line.

ruamel.yaml decodes and parses the file as YAML 1.2. This module turns its tree of nodes into values, because ruamel's
own constructors keep no limit on aliases, and would read `2024-01-01` as a date and `name: 007` as 7.
"""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import Reader, ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner
from ruamel.yaml.tag import Tag

from runsleuth.errors import InputError

KeyPath = tuple[str | int, ...]  # the keys and list indices that lead to a value

MAX_BYTES = 1_000_000  # of the file, and of what its aliases expand to
MAX_DEPTH = 40
MAX_DIGITS = 100  # a longer whole number is read as a float

# Numbers are written as in Python, so 3e-4 and 1_000 are numbers, and 010 is ten. 1:30 and 0x10 stay text.
INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
WORDS: dict[str, bool | float | None] = {
    **dict.fromkeys(("", "~", "null"), None),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys((".inf", "+.inf"), math.inf),
    "-.inf": -math.inf,
    ".nan": math.nan,
}
# Word processors and web pages put these in. They look like spaces or like nothing, and would become part of the text.
LOOKALIKES = {"\u00a0": " ", "\u202f": " ", "\u200b": "", "\ufeff": ""}
CURLY_QUOTES = ("\u201c", "\u201d", "\u2018", "\u2019")
MERGE_KEY = "<<"
TEXT_TAG = "tag:yaml.org,2002:str"
NO_TAG = "untagged"
ALLOWED_TAGS = (NO_TAG, TEXT_TAG, "tag:yaml.org,2002:map", "tag:yaml.org,2002:seq")


class _NoTypeGuessing(VersionedResolver):
    """Marks a node that has no tag in the file, where ruamel would guess one."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Tag:
        return Tag(suffix=NO_TAG)


class _LenientReader(Reader):
    """Takes Unicode's line separators for line breaks, as YAML 1.1 does."""

    forward = Reader.forward_1_1


class _LenientScanner(Scanner):
    """Accepts the few spellings that YAML 1.1 allows and ruamel's YAML 1.2 does not, so that older files load."""

    def _give_back(self, token: Any, characters: int) -> None:
        """Take the last characters off a token, so that they are scanned again."""
        token.value = token.value[: len(token.value) - characters].rstrip()
        self.reader.pointer -= characters
        self.reader.index -= characters
        self.reader.column -= characters

    def scan_plain(self) -> Any:
        """Let the colon end the key in `{hidden:[64]}` and in `{seconds:, iterations: 1}`."""
        token = super().scan_plain()
        is_tight = token.end_mark.index == self.reader.index and self.reader.peek() in ",[]{}"
        if self.flow_level and is_tight and token.value.endswith(":"):
            self._give_back(token, characters=1)
        return token

    def scan_anchor(self, token_class: Any) -> Any:
        """End the name of an anchor or an alias at a colon, as in `*alias: 1`, or at a Unicode line separator."""
        token = super().scan_anchor(token_class)
        name, *_ = re.split("[:\u2028\u2029]", token.value)
        self._give_back(token, characters=len(token.value) - len(name))
        return token

    def scan_block_scalar_indentation(self) -> tuple[list[str], int, Any]:
        """Let a block of text begin with blank lines that hold stray spaces."""
        line_breaks = []
        indent = 0
        while self.reader.peek() in " \r\n\x85\u2028\u2029":
            if self.reader.peek() == " ":
                self.reader.forward()
                indent = max(indent, self.reader.column)
            else:
                line_breaks.append(self.scan_line_break())
        return line_breaks, indent, self.reader.get_mark()

    def check_value(self) -> bool:
        """Need no space after a colon inside brackets."""
        return bool(self.flow_level or super().check_value())

    def scan_yaml_directive_value(self, start_mark: Any) -> tuple[int, int]:
        """Read every `%YAML 1.x` alike. ruamel would fail an assertion at a minor version that it does not know."""
        major, _ = super().scan_yaml_directive_value(start_mark)
        self.yaml_version = (major, 2)
        return (major, 2)


def _compose(text: str) -> Node | None:
    """Parse YAML into its tree of nodes, in which an alias is the very node that it names."""
    loader = YAML(typ="safe", pure=True)
    loader.Resolver = _NoTypeGuessing
    loader.Reader = _LenientReader
    loader.Scanner = _LenientScanner
    loader.composer.warn_double_anchors = False  # YAML allows an anchor's name to be used again
    root: Node | None = loader.compose(text)
    return root


def _plain_value(text: str) -> str | float | None:
    """Return what a scalar without quotes stands for."""
    if INTEGER.fullmatch(text) and len(text) < MAX_DIGITS:
        return int(text)
    if FLOAT.fullmatch(text):
        return float(text)
    return WORDS.get(text.lower(), text)


def _is_name(location: KeyPath) -> bool:
    """Tell whether this is the name of the experiment or of a phase, which is text even when it is `no` or `007`."""
    match location:
        case ("name",) | ("curriculum", _, _, "name"):
            return True
        case _:
            return False


def _line_of(node: Node) -> int:
    return int(node.start_mark.line) + 1


@dataclass
class Document:
    """The data of one piece of YAML, with what is needed to say where in it a mistake lies."""

    source: str  # how messages name it
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    numbered: bool = True  # whether messages give a line. A `--set` has none.
    _expanded_size: int = 0

    def error(self, line: int | None, problem: str) -> InputError:
        """Return an error that names this document, and the line if there is one."""
        if line and self.numbered:
            return InputError(f"{self.source}, line {line}: {problem}")
        return InputError(f"{self.source}: {problem}")

    def parse(self, text: str, root: KeyPath = ()) -> None:
        """Fill `data` and `lines` from the text. `root` is where in an experiment the text belongs."""
        text = text.translate(str.maketrans(LOOKALIKES))
        try:
            node = _compose(text)
        except MarkedYAMLError as error:
            raise self._syntax_error(error, text) from error
        except ReaderError as error:
            raise _not_text(self, error) from error
        except RecursionError as error:
            raise self.error(None, f"it is nested more than {MAX_DEPTH} deep") from error
        self.data = None if node is None else self._value(node, root, depth=0)

    def _syntax_error(self, error: MarkedYAMLError, text: str) -> InputError:
        mark = error.problem_mark
        line = mark.line + 1 if mark else None
        if mark and text.startswith("\t", mark.index):
            return self.error(line, "YAML does not allow a tab here. Use spaces.")
        return self.error(line, " ".join(part for part in (error.context, error.problem) if part))

    def _value(self, node: Node, location: KeyPath, depth: int) -> Any:
        """Build a node's value. An alias is built afresh each time, so that `--set` changes only one place."""
        line = _line_of(node)
        self._expanded_size += 2  # for the punctuation around it
        if isinstance(node, ScalarNode):
            self._expanded_size += len(node.value)
        if self._expanded_size > MAX_BYTES:
            raise self.error(None, "its aliases expand to more than 1 MB")
        if depth > MAX_DEPTH:
            raise self.error(line, f"it is nested more than {MAX_DEPTH} deep, or an alias contains itself")
        if node.tag not in ALLOWED_TAGS:
            raise self.error(line, f"the tag {node.tag} is not supported. Write the plain value.")

        self.lines.setdefault(location, line)
        if isinstance(node, ScalarNode):
            return self._scalar(node, location)
        if isinstance(node, MappingNode):
            return self._mapping(node, location, depth)
        return [self._value(item, (*location, index), depth + 1) for index, item in enumerate(node.value)]

    def _scalar(self, node: ScalarNode, location: KeyPath) -> str | float | None:
        text: str = node.value
        if node.style:  # in quotes, or a block of text
            return text
        if text.startswith(CURLY_QUOTES):
            raise self.error(_line_of(node), f"{text} has curly quotes. Use straight ones.")
        if node.tag != NO_TAG or (text and _is_name(location)):
            return text
        return _plain_value(text)

    def _mapping(self, node: MappingNode, location: KeyPath, depth: int) -> dict[str, Any]:
        """Build a mapping, whose keys are always text. Written keys win over merged ones, and earlier merges win."""
        written: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line = _line_of(key_node)
            if not isinstance(key_node, ScalarNode):
                raise self.error(line, "a key must be a word, not a list or a mapping")
            key = key_node.value
            inner = (*location, key)
            self._expanded_size += len(key)
            if node.flow_style and key[:1].isdigit() and value_node.value == "":
                raise self.error(line, f'the comma before "{key}" splits a number. Write 500000 or 0.5, with no comma.')
            if key in written:
                raise self.error(line, f'repeated key "{key}", first on line {self.lines[inner]}')

            if key == MERGE_KEY:
                sources = value_node.value if isinstance(value_node, SequenceNode) else [value_node]
                for source in sources:
                    if not isinstance(source, MappingNode):
                        raise self.error(line, f'"{MERGE_KEY}" merges only mappings')
                    merged = self._value(source, inner, depth + 1) | merged
            else:
                self.lines[inner] = line
                written[key] = self._value(value_node, inner, depth + 1)
        return merged | written


def _not_text(document: Document, error: ReaderError) -> InputError:
    return document.error(None, f"it is not a text file: {str(error).splitlines()[0]}")


def read_document(path: Path, source: str) -> Document:
    """Read a YAML file in UTF-8 or UTF-16. `source` is how messages name it."""
    document = Document(source)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise document.error(None, "an experiment file may be at most 1 MB")
    try:
        text = Reader(content).prefix(len(content)).removesuffix("\0")  # The reader marks the end with a NUL.
    except ReaderError as error:
        if error.encoding == "unicode":  # It was decoded, and holds a control character.
            raise _not_text(document, error) from error
        line = content.count(b"\n", 0, error.position) + 1
        raise document.error(line, "the text is not UTF-8. Save the file as UTF-8.") from error
    document.parse(text)
    return document


class _Dumper(yaml.SafeDumper):
    """PyYAML's writer also quotes what YAML 1.1 would misread, so users can load our files with either library."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quote whatever `Document` would otherwise refuse, change, or take for something other than text."""
        needs_quotes = (
            not isinstance(_plain_value(data), str)
            or data.startswith(CURLY_QUOTES)
            or any(character in data for character in LOOKALIKES)
        )
        return self.represent_scalar(TEXT_TAG, data, style='"' if needs_quotes else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump(data: Any) -> str:
    """Return YAML that `Document` reads back as the same data."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=110)
