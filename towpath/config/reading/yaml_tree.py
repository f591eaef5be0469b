"""YAML as a tree of mappings, lists and text, built from the parser's events.

No scalar is converted here, so `no`, `010` and `1.10` stay as they were typed. Limits are checked
event by event, so a document that exceeds one is refused without being read to its end.
"""

from typing import Any, NamedTuple

from pydantic import BaseModel
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from towpath.config.errors import ConfigError, Location
from towpath.config.reading.limits import MAX_BYTES, check_depth, check_entries, check_values
from towpath.config.reading.scalars import Folded, Unquoted
from towpath.config.reading.shapes import kinds_at

_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")}
_MAX_CHARACTERS = 4 * MAX_BYTES


class _Anchor(NamedTuple):
    value: object
    values: int
    characters: int


class YamlReader:
    """Reads one document. `model` says where a bare `null` is text, as it is in `env`."""

    def __init__(self, text: str, model: type[BaseModel]) -> None:
        self._text = text
        self._model = model
        self._events = YAML(typ="safe", pure=True).parse(text)
        self._anchors: dict[str, _Anchor] = {}
        self._lines: dict[Location, int] = {}
        self._values = self._characters = 0
        self.line = 1
        """How far it has read: the line of an error that `read` raises."""

    def read(self) -> object:
        try:
            return self._only_document()
        except MarkedYAMLError as error:
            raise ConfigError(self._syntax_problem(error)) from None
        except ReaderError as error:
            self.line = self._text.count("\n", 0, error.position) + 1
            raise ConfigError(
                f"has the control character {chr(error.character)!r}; remove it"
            ) from None
        except (AssertionError, OverflowError, ValueError):
            # The parser raises these for `%YAML 1.3` and for an escape beyond Unicode.
            raise ConfigError("is not valid YAML; check its %YAML line and \\U escapes") from None

    def line_of(self, location: Location) -> int:
        """The line of a place, or of its nearest ancestor that is written out."""
        while location and location not in self._lines:
            location = location[:-1]
        return self._lines.get(location, 1)

    def _syntax_problem(self, error: MarkedYAMLError) -> str:
        context = error.context or ""
        unfinished = "quoted scalar" in context or "simple key" in context
        mark = (error.context_mark if unfinished else error.problem_mark) or error.context_mark
        self.line = mark.line + 1
        culprit = self._text[mark.index : mark.index + 1]
        line_end = mark.index + len(self._text[mark.index :].partition("\n")[0])
        if culprit == "\t":
            remedy = "replace the tab with spaces"
        elif culprit == "`":
            remedy = "remove any ``` lines, and quote a value that starts with `"
        elif (pasted := self._text.rfind("\xa0", max(0, mark.index - 200), line_end)) >= 0:
            line = self._text.count("\n", 0, pasted) + 1
            remedy = f"replace the no-break space on line {line} with an ordinary one"
        elif "flow" in context:
            remedy = "close each [ and {, and quote values that contain , [ ] { or }"
        elif "double-quoted" in context:
            remedy = "use single quotes around backslashes"
        else:
            remedy = "check the indentation and quotes, and quote a value that contains ': '"
        return f"is not valid YAML at column {mark.column + 1} ({error.problem}); {remedy}"

    def _next(self) -> Any:
        event = next(self._events)
        self.line = event.start_mark.line + 1
        return event

    def _only_document(self) -> object:
        tree = None
        while not isinstance(event := self._next(), events.StreamEndEvent):
            if isinstance(event, events.ScalarEvent) and not event.value:
                continue
            if isinstance(event, events.NodeEvent):
                if tree is not None:
                    raise ConfigError("a second document follows ---; join the two into one")
                tree = self._node(event, ())
        return tree

    def _count(self, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        check_values(self._values)
        if self._characters > _MAX_CHARACTERS:
            raise ConfigError(
                f"aliases make the text longer than {_MAX_CHARACTERS // 2**20} MiB; use fewer"
            )

    def _node(self, event: Any, location: Location) -> object:
        if isinstance(event, events.AliasEvent):
            return self._alias(event.anchor, location)
        if event.tag is not None and event.tag not in _TAGS:
            raise ConfigError("starts with !, which YAML takes for a tag; quote it", location)
        values, characters = self._values, self._characters
        value: object
        if isinstance(event, events.ScalarEvent):
            self._count(1, len(event.value))
            value = None if self._is_null(event, location) else self._scalar(event)
        else:
            self._count(1, 0)
            check_depth(location)
            is_mapping = isinstance(event, events.MappingStartEvent)
            value = self._mapping(location) if is_mapping else self._list(location)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(
                value, self._values - values, self._characters - characters
            )
        return value

    def _scalar(self, event: Any) -> str:
        start, end = event.start_mark, event.end_mark
        if start.line < end.line and event.style != "|":
            folded = Folded(event.value)
            folded.typed_lines = self._text[start.index : end.index].splitlines()
            return folded
        return str(event.value) if event.style or event.tag else Unquoted(event.value)

    def _is_null(self, event: Any, location: Location) -> bool:
        if event.style or event.tag or event.value not in _NULLS:
            return False
        # `null` stays text where the model expects text, and where the model has no field at all,
        # as in an `x-` block whose anchors may be used for `env`.
        return bool(kinds_at(self._model, location) - {str})

    def _alias(self, name: str, location: Location) -> object:
        if name not in self._anchors:
            raise ConfigError(
                "starts with *, but no such &anchor ends before it; define one, or quote the value",
                location,
            )
        anchor = self._anchors[name]
        self._count(anchor.values, anchor.characters)
        return anchor.value

    def _list(self, location: Location) -> list[object]:
        items: list[object] = []
        while not isinstance(event := self._next(), events.SequenceEndEvent):
            self._lines[*location, len(items)] = self.line
            items.append(self._node(event, (*location, len(items))))
            check_entries(len(items), location)
        return items

    def _mapping(self, location: Location) -> dict[str, object]:
        members: dict[str, object] = {}
        merged: dict[str, object] = {}
        while not isinstance(key := self._next(), events.MappingEndEvent):
            if not isinstance(key, events.ScalarEvent):
                raise ConfigError("has a key that is not text; quote values with {{", location)
            place = (*location, key.value)
            if key.value in members:
                raise ConfigError(
                    f"is given twice, first on line {self._lines[place]}; remove one of them", place
                )
            if key.value == "<<" and not key.style:
                merged = self._merged(location) | merged
                continue
            self._lines[place] = self.line
            self._count(0, len(key.value))
            members[key.value] = self._node(self._next(), place)
            check_entries(len(members), location)
        return merged | members

    def _merged(self, location: Location) -> dict[str, object]:
        value = self._node(self._next(), (*location, "<<"))
        merged: dict[str, object] = {}
        for source in reversed(value) if isinstance(value, list) else [value]:
            if not isinstance(source, dict):
                raise ConfigError("<< can only merge mappings; write <<: *anchor", location)
            merged |= source
        return merged
