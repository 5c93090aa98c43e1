"""The objects of a request, and what becomes of the fields that they do not declare.

Clients add fields all the time, so an unknown one is ignored, and its name is logged once. Two
kinds are refused, because the reply would not be what the client asked for: a near miss of a known
field, and a field that changes the output on some other server.
"""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar

from attrs import frozen
from pydantic import BaseModel, ConfigDict, Field, model_validator

from xllm.console import log
from xllm.errors import RequestError
from xllm.server.errors import printable

MAX_UNKNOWN_FIELDS = 256
"""Different ones, in one request."""
MAX_LOGGED_FIELDS = 1024

_SIMILARITY = 0.85
_LOOKALIKES = {"context", "mode", "models", "outputs", "reasoning_format", "speed"}
"""Real fields of SDKs and gateways, which only resemble ours."""

_logged: set[str] = set()


@frozen
class Unsupported:
    """A field that would change the output, and that is not implemented here."""

    neutral: tuple[object, ...] = (False, "", [], {})
    """The values that ask for nothing. `False` is also 0."""
    instead: tuple[str, ...] = ()
    """Fields that do the same job. The first that the protocol has is suggested."""


class Fields(BaseModel):
    """An object in a request. A null is the same as no field."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    unsupported: ClassVar[Mapping[str, Unsupported]] = {}
    """Of these, those that the class declares are implemented after all."""
    nested: ClassVar[Mapping[str, Collection[str]]] = {}
    """The known keys of the plain objects in a body, by the name of the field that holds them."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}

    def check_fields(self) -> None:
        """Refuse or log the undeclared fields at every depth."""
        names: set[str] = set()
        for unknown in _unknown_fields(self, "", self.nested):
            unknown.check_supported()
            name = printable(re.sub(r"\[\d+]", "[]", unknown.path))
            if name in names:
                continue
            if len(names) == MAX_UNKNOWN_FIELDS:
                problem = f"is past the limit of {MAX_UNKNOWN_FIELDS} unknown fields"
                raise RequestError(unknown.path, problem)
            unknown.check_spelling()
            names.add(name)

        for name in sorted(names):
            log_ignored(name)


def at_most(length: int) -> Any:
    """The bounds of a list: pydantic stops at this length, and at the first bad item."""
    return Field(max_length=length, fail_fast=True)


def log_ignored(name: str) -> None:
    if name not in _logged and len(_logged) < MAX_LOGGED_FIELDS:
        _logged.add(name)
        log.info("ignoring a request field", field=name)


@frozen
class _Unknown:
    """A field that its object does not declare."""

    path: str
    name: str
    value: object
    known: Collection[str]
    unsupported: Mapping[str, Unsupported]

    def check_supported(self) -> None:
        rule = self.unsupported.get(self.name)
        if rule is None or self.value in rule.neutral:
            return
        others = [name for name in rule.instead if name in self.known]
        advice = f"; use {others[0]}" if others else ""
        raise RequestError(self.path, f"is not supported on this route{advice}")

    def check_spelling(self) -> None:
        if self.name in self.unsupported:
            return
        if meant := near_miss(self.name, self.known):
            raise RequestError(self.path, f"is not a known field; did you mean {meant}?")


def near_miss(name: str, known: Iterable[str]) -> str | None:
    """The known name that this one misspells, in its case, separators or a letter or two."""
    if name in _LOOKALIKES:
        return None
    by_letters = {_letters(each): each for each in known}
    letters = _letters(printable(name))
    close = difflib.get_close_matches(letters, by_letters, n=1, cutoff=_SIMILARITY)
    transposed = [each for each in by_letters if sorted(each) == sorted(letters)]
    return next((by_letters[each] for each in close + transposed), None)


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _unknown_fields(
    holder: Fields | dict[str, Any],
    prefix: str,
    nested: Mapping[str, Collection[str]],
    known: Collection[str] = (),
) -> Iterator[_Unknown]:
    """Those of an object and of the objects inside it. `known` has the keys of a plain one."""
    unsupported: Mapping[str, Unsupported] = {}
    if isinstance(holder, Fields):
        known = [field.alias or name for name, field in type(holder).model_fields.items()]
        unsupported = holder.unsupported
        declared = vars(holder)
        extra = holder.model_extra or {}
    else:
        declared = {name: value for name, value in holder.items() if name in known}
        extra = {name: value for name, value in holder.items() if name not in known}

    for name, value in extra.items():
        if value is not None:
            yield _Unknown(prefix + name, name, value, known, unsupported)

    for name, value in declared.items():
        if name in nested or isinstance(value, Fields):
            for path, inner in _objects(value, prefix + name):
                yield from _unknown_fields(inner, f"{path}.", nested, nested.get(name, ()))


def _objects(value: object, path: str) -> Iterator[tuple[str, Fields | dict[str, Any]]]:
    """The value if it is an object, or the objects in it if it is a list."""
    if isinstance(value, Fields | dict):
        yield path, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, Fields | dict):
                yield f"{path}[{index}]", item
