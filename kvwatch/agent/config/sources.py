"""Reads settings from YAML and the environment, and remembers where each one was written.

Every value stays text until its setting converts it. YAML's own guesses would turn the deployment
`1.10` into 1.1, `no` into false and the interval `010` into 8.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from kvwatch import text_files
from kvwatch.core.folder import read_bounded
from kvwatch.core.messages import InputError, printable

MAX_FILE_BYTES = 1 << 20
PREFIX = "KVWATCH__"
# An alias counts each time that it is used.
_MAX_VALUES = 20_000
_MAX_DEPTH = 10
_STANDARD = "tag:yaml.org,2002:"
_KNOWN_TAGS = {"str", "int", "float", "bool", "null", "timestamp", "value", "merge", "seq", "map"}
Place = tuple[str, ...]


class _TooLargeError(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """Stops at the limits while it reads: composing all of a long list takes many seconds."""

    _count = _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        self._count += not is_key
        self._depth += 1
        if self._count > _MAX_VALUES or self._depth > _MAX_DEPTH + 1:
            raise _TooLargeError
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class RawSettings:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._sources: dict[Place, str] = {}
        self._count = self._chars = 0

    def source_of(self, place: Place) -> str:
        """The line or variable that set this, or the nearest section around it."""
        around = (place[:length] for length in range(len(place), 0, -1))
        return next((self._sources[part] for part in around if part in self._sources), "")

    def read_file(self, path: Path) -> None:
        try:
            content = read_bounded(path, MAX_FILE_BYTES)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of 1 MiB")
        text = text_files.decode(content, str(path))
        if not text.strip():
            # As a failed copy leaves it. The defaults would mean no fleet and no pages.
            raise InputError(f"{path} is empty; for the defaults, leave a comment in it")
        values = self._parse(text, (), str(path), lines=True)
        if values is not None and not isinstance(values, dict):
            raise InputError(f"{path} must hold settings such as `mode: observe`")
        self.values = values or {}

    def read_environment(
        self, variables: Mapping[str, str], may_be_blank: Callable[[Place], bool]
    ) -> None:
        """`KVWATCH__FLEET__USER` sets `fleet.user`. Lists and secrets are written as in YAML."""
        for name, text in sorted(variables.items()):
            place = tuple(printable(name).removeprefix(PREFIX).lower().split("__"))
            if name.startswith(PREFIX) and (text.strip() or not may_be_blank(place)):
                nested = text.lstrip().startswith(("[", "{"))
                is_ipv6 = place == ("listen",)
                value = self._parse(text, place, name) if nested and not is_ipv6 else text.strip()
                self.set(place, value, name)

    def set(self, place: Place, value: Any, source: str) -> None:
        section = self.values
        for name in place[:-1]:
            if section.get(name) in (None, ""):
                section[name] = {}
                self._sources.setdefault(place[: place.index(name) + 1], source)
            section = section[name]
            if not isinstance(section, dict):
                raise InputError(f"{source}: {name} is not a section")
        section[place[-1]] = value
        self._sources = {p: s for p, s in self._sources.items() if p[: len(place)] != place}
        self._sources[place] = source

    def _parse(self, content: str, place: Place, name: str, *, lines: bool = False) -> Any:
        def where(mark: Any) -> str:
            return f"{name}, line {mark.line + 1}" if lines and mark else name

        def convert(node: yaml.Node, place: Place) -> Any:
            self._count += 1
            self._chars += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            if self._count > _MAX_VALUES or len(place) > _MAX_DEPTH or self._chars > MAX_FILE_BYTES:
                raise _TooLargeError
            tag = node.tag.removeprefix(_STANDARD)
            if tag not in _KNOWN_TAGS:
                raise InputError(f"{where(node.start_mark)}: the tag {tag} is not valid YAML here")
            if isinstance(node, yaml.MappingNode):
                return mapping(node, place)
            if isinstance(node, yaml.SequenceNode):
                for number, item in enumerate(node.value):
                    self._sources[(*place, str(number))] = where(item.start_mark)
                return [convert(item, (*place, str(n))) for n, item in enumerate(node.value)]
            return None if tag == "null" else node.value

        def mapping(node: yaml.MappingNode, place: Place) -> dict[str, Any]:
            merged: dict[str, Any] = {}
            own: dict[str, Any] = {}
            for key, value in node.value:
                if key.tag == f"{_STANDARD}merge":
                    given = convert(value, (*place, "<<"))
                    for section in given if isinstance(given, list) else [given]:
                        if not isinstance(section, dict):
                            raise InputError(f"{where(key.start_mark)}: << needs a section")
                        merged |= {k: v for k, v in section.items() if k not in merged}
                    continue
                if not isinstance(key, yaml.ScalarNode):
                    raise InputError(f"{where(key.start_mark)}: a setting's name must be text")
                _refuse_no_break_space(key.value, where(key.start_mark))
                key.value = printable(key.value)  # pydantic cannot name a lone surrogate
                inner = (*place, key.value)
                if key.value in own:
                    raise InputError(f"{where(key.start_mark)}: {'.'.join(inner)} is set twice")
                self._sources[inner] = where(key.start_mark)
                # Unlike a written `null`, a blank may be a template's missing variable.
                given = convert(value, inner)
                own[key.value] = "" if given is None and not value.value else given
            return merged | own

        # The parser's own message quotes the line, which may hold a secret.
        try:
            documents = [convert(n, place) for n in yaml.compose_all(content, _Loader)]
        except yaml.MarkedYAMLError as error:
            _refuse_no_break_space(content, name, lines=lines)
            is_tab = "'\\t'" in str(error.problem)
            cause = "use spaces in place of tabs" if is_tab else error.problem
            raise InputError(f"{where(error.problem_mark)}: not valid YAML: {cause}") from None
        except yaml.YAMLError:
            raise InputError(f"{name} is not valid YAML: it has control characters") from None
        except (ValueError, OverflowError):
            raise InputError(
                f"{name} is not valid YAML: an escape or number is too large"
            ) from None
        except _TooLargeError:
            limits = "20,000 values, 10 levels or 1 MiB with its aliases written out"
            raise InputError(f"{name} exceeds the limit of {limits}") from None
        filled = [document for document in documents if document is not None]
        if len(filled) > 1:
            raise InputError(f"{name} holds several YAML documents; remove the `---` between them")
        return filled[0] if filled else None


def _refuse_no_break_space(text: str, source: str, *, lines: bool = False) -> None:
    """Text that was copied from a web page has them, and they look like spaces."""
    before, found, _ = text.partition("\N{NO-BREAK SPACE}")
    if found:
        line = f", line {len(f'{before}.'.splitlines())}" if lines else ""
        raise InputError(f"{source}{line}: replace the no-break space with an ordinary one")
