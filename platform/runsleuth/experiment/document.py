"""Reads YAML as people write it into plain data, and remembers each key's line."""

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from runsleuth.errors import InputError

MAX_BYTES = 1_000_000  # of the file, and of what its aliases expand to
MAX_DEPTH = 40
Location = tuple[str | int, ...]

# YAML 1.1 reads 3e-4 as text, 010 as 8, 1:30 as 90 and 2024-01-01 as a date. Here numbers are as Python's.
INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null")),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **{word: float(word.replace(".", "")) for word in (".inf", "+.inf", "-.inf", ".nan")},
}
# Word processors and web pages put these in. They look like YAML's own punctuation, and would become text.
LOOKALIKES = {"\u00a0": " ", "\u202f": " ", "\u200b": "", "\ufeff": ""}
CURLY_QUOTES = "\u201c\u201d\u2018\u2019"
PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "map", "seq")}
UNTAGGED = "untagged"


class _Composer(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return UNTAGGED


def _is_name(location: Location) -> bool:
    """A name is text even when it is `no` or `007`."""
    return location == ("name",) or (len(location) == 4 and location[0] == "curriculum" and location[3] == "name")


def _scalar(text: str) -> Any:
    if INTEGER.fullmatch(text) and len(text) < 100:
        return int(text)
    return float(text) if FLOAT.fullmatch(text) else WORDS.get(text.lower(), text)


@dataclass
class Document:
    source: str  # how messages name it
    data: Any = None
    lines: dict[Location, int] = field(default_factory=dict)
    numbered: bool = True
    _size: int = 0

    def error(self, line: int | None, problem: str) -> InputError:
        return InputError(
            f"{self.source}, line {line}: {problem}" if line and self.numbered else f"{self.source}: {problem}"
        )

    def parse(self, text: str, root: Location = ()) -> None:
        try:
            node = yaml.compose(text.translate(str.maketrans(LOOKALIKES)), _Composer)
        except yaml.MarkedYAMLError as error:
            problem = " ".join(filter(None, (error.context, error.problem)))
            if "'\\t'" in problem:
                problem = "YAML does not allow a tab here. Use spaces."
            raise self.error(error.problem_mark.line + 1 if error.problem_mark else None, problem) from error
        except yaml.YAMLError as error:
            raise self.error(None, "it is not a text file: " + str(error).splitlines()[0]) from error
        except RecursionError as error:
            raise self.error(None, f"it is nested more than {MAX_DEPTH} deep") from error
        self.data = None if node is None else self._value(node, root, depth=0)

    def _value(self, node: yaml.Node, location: Location, depth: int) -> Any:
        line = node.start_mark.line + 1
        self._size += 2 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self._size > MAX_BYTES:
            raise self.error(None, "its aliases expand to more than 1 MB")
        if depth > MAX_DEPTH:
            raise self.error(line, f"it is nested more than {MAX_DEPTH} deep, or an alias contains itself")
        if node.tag != UNTAGGED and node.tag not in PLAIN_TAGS:
            raise self.error(line, f"the tag {node.tag} is not supported. Write the plain value.")
        self.lines.setdefault(location, line)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*location, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location, depth)
        if not getattr(node, "style", None) and node.value[:1] in tuple(CURLY_QUOTES):
            raise self.error(line, f"{node.value} has curly quotes. Use straight ones.")
        is_text = getattr(node, "style", None) or node.tag != UNTAGGED or (_is_name(location) and node.value)
        return node.value if is_text else _scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, location: Location, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, line = key_node.value, key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise self.error(line, "a key must be a word, not a list or a mapping")
            self._size += len(key)
            if node.flow_style and key[:1].isdigit() and value_node.value == "":
                raise self.error(line, f'the comma before "{key}" splits a number. Write 500000 or 0.5, with no comma.')
            if key in own:
                raise self.error(line, f'repeated key "{key}", first on line {self.lines[(*location, key)]}')
            if key != "<<":
                self.lines[(*location, key)] = line
                own[key] = self._value(value_node, (*location, key), depth + 1)
                continue
            for part in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                if not isinstance(part, yaml.MappingNode):
                    raise self.error(line, '"<<" merges only mappings')
                merged = self._value(part, (*location, key), depth + 1) | merged
        return merged | own


def _decode(content: bytes, document: Document) -> str:
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise document.error(line, "the text is not UTF-8. Save the file as UTF-8.") from error


def read_document(path: Path, source: str) -> Document:
    document = Document(source)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise document.error(None, "an experiment file may be at most 1 MB")
    document.parse(_decode(content, document))
    return document


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quote whatever the reader above would take for something other than text."""
        plain = isinstance(_scalar(data), str) and data[:1] not in CURLY_QUOTES and not set(data) & set(LOOKALIKES)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=110)
