"""Reads the options in a YAML file.

The file is parsed into nodes and never constructed. So no tag can run code, the other parts of a
larger config may use tags of their own, every option keeps its line, and values arrive as typed:
YAML 1.1 would turn ``off`` into false, ``010`` into 8 and a folder ``2025-01-31`` into a date.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from memguard.config.values import suggestion
from memguard.errors import ConfigError
from memguard.records.redaction import HIDDEN, redact
from memguard.records.units import MIB

SECTION = "memguard"

_MAX_BYTES = MIB
_QUOTED_WORD = re.compile(r"'[!\w-]{2,}'")  # an alias or a tag, as PyYAML's errors quote them
_MAX_NODES = MIB  # more than a file of the largest size can hold without aliases
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _TAG + name for name in ["null", "bool", "int", "float", "str", "timestamp", "seq", "map"]
}
_UNDECODED = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Setting:
    name: str
    value: object  # None, text, or a list or dict of those
    line: int


class _Refusal(Exception):
    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(f"{_line(node)}: {reason}")


def read_entries(path: Path, options: Collection[str]) -> list[Setting]:
    """The entries at the top of the file, or under its ``memguard`` key if it has one."""
    text = _read_text(path)
    try:
        root = _parse(text)
        if root is None:
            return []
        _expanded_size(root, {})
        return [
            Setting(name, _plain(value, name), _line(key))
            for name, (key, value) in _section(root, options).items()
        ]
    except _Refusal as refusal:
        raise ConfigError(f"{path}:{refusal}") from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}:{_syntax_problem(error, text, options)}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path}: not a text file") from None
    except (ValueError, OverflowError) as error:  # how PyYAML fails on an escape beyond Unicode
        raise ConfigError(f"{path}: not valid YAML: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply, or an alias contains itself") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(f"{path}: no such settings file{_similar_file(path)}") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError(f"{path}: cannot read the settings file: {reason}") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path}: over 1 MiB, which is too large for a settings file")
    # JSON and YAML tell their encodings apart by the same rule. Bytes of a legacy encoding do no
    # harm in a comment, so they are refused only where they reach a value.
    text = data.decode(json.detect_encoding(data), errors="replace")
    # PyYAML rejects tabs even where YAML allows them.
    return text.expandtabs()


def _similar_file(path: Path) -> str:
    try:
        return suggestion(os.listdir(path.parent), path.name)
    except OSError:
        return ""


def _parse(text: str) -> Node | None:
    documents: list[Node] = [
        node for node in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(node)
    ]
    if len(documents) > 1:
        raise _Refusal(documents[1], "a second YAML document; keep the options in one")
    return documents[0] if documents else None


def _syntax_problem(error: yaml.MarkedYAMLError, text: str, options: Collection[str]) -> str:
    mark = error.problem_mark or error.context_mark
    number = mark.line if mark else 0
    source = "".join(text.splitlines()[number : number + 1]).strip()
    problem = ", ".join(part for part in (error.context, error.problem) if part)
    if not _is_ours(source, options):
        problem = _QUOTED_WORD.sub(HIDDEN, problem)
    hint = ". Quote a pattern that contains * or [" if "*" in source or "[" in source else ""
    return f"{number + 1}: not valid YAML at {_quoted(source, options)}: {problem}{hint}"


def _quoted(text: str, options: Collection[str]) -> str:
    """Other lines than memguard's own may hold the program's credentials."""
    key, colon, value = text[:1000].partition(":")
    hidden = redact(key) + colon + f" {HIDDEN}" * bool(value)
    return repr((text if _is_ours(text, options) else hidden)[:80])


def _is_ours(line: str, options: Collection[str]) -> bool:
    return re.split(r"[\s:=]", line, maxsplit=1)[0] in options


def _expanded_size(node: Node, sizes: dict[Node, int]) -> int:
    """Counts nodes as if every alias were written out, and refuses a bomb, in linear time."""
    if isinstance(node, ScalarNode):
        return 1
    if node not in sizes:
        is_mapping = isinstance(node, MappingNode)
        children = [part for pair in node.value for part in pair] if is_mapping else node.value
        sizes[node] = 1 + sum(_expanded_size(child, sizes) for child in children)
        if sizes[node] > _MAX_NODES:
            raise _Refusal(node, "aliases expand to over a million values")
    return sizes[node]


def _section(root: Node, options: Collection[str]) -> dict[str, tuple[Node, Node]]:
    top = _pairs(root, options)
    if SECTION not in top:
        for name, (key, value) in top.items():
            if isinstance(value, MappingNode) and (hint := suggestion([SECTION], name)):
                raise _Refusal(key, f"unknown key {name!r}{hint}")
        return top
    key, section = top.pop(SECTION)
    if not _is_null(section):
        return _pairs(section, options)
    if top and all(name in options for name in top):
        raise _Refusal(key, f"nothing is under {SECTION!r}; indent the options that follow it")
    return {}


def _pairs(node: Node, options: Collection[str] = ()) -> dict[str, tuple[Node, Node]]:
    """A mapping's key and value nodes by name, with ``<<`` merges applied."""
    _check_tag(node, "the options")
    if not isinstance(node, MappingNode):
        found = _quoted(node.value, options) if isinstance(node, ScalarNode) else "a list"
        raise _Refusal(node, f"expected lines such as 'fix: safe', found {found}")
    merged: dict[str, tuple[Node, Node]] = {}
    own: dict[str, tuple[Node, Node]] = {}
    for key, value in node.value:
        if not isinstance(key, ScalarNode):
            raise _Refusal(key, "expected the name of an option before ':'")
        if key.tag == _TAG + "merge":
            for base in value.value if isinstance(value, SequenceNode) else [value]:
                merged = _pairs(base) | merged
        elif key.value in own:
            first = _line(own[key.value][0])
            raise _Refusal(key, f"{key.value[:80]!r} is repeated; it is first set on line {first}")
        else:
            own[key.value] = key, value
    return merged | own


def _plain(node: Node, option: str) -> object:
    _check_tag(node, option)
    if isinstance(node, SequenceNode):
        return [_plain(item, option) for item in node.value]
    if isinstance(node, MappingNode):
        return {name: _plain(value, option) for name, (_, value) in _pairs(node).items()}
    if _UNDECODED in node.value:
        raise _Refusal(node, f"{option} is not valid UTF-8 or UTF-16; save the file as UTF-8")
    return None if _is_null(node) else node.value


def _check_tag(node: Node, subject: str) -> None:
    if node.tag not in _PLAIN_TAGS:
        tag = node.tag.replace(_TAG, "!!")
        raise _Refusal(node, f"{subject} cannot have the tag {tag!r}: only plain values are read")


def _is_null(node: Node) -> bool:
    return bool(node.tag == _TAG + "null")


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1
