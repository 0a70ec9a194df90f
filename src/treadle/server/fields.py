"""The rule for a request's fields: one that we do not know is ignored, unless it plainly asks for another answer."""

import difflib
import itertools
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictInt, model_validator

from treadle.errors import InvalidRequestError
from treadle.server.foreign_fields import WRAPPERS, Synonym
from treadle.server.report import MAX_NAME_LENGTH, Report

Json = dict[str, Any]
# Stops at the first wrong entry, so that refusing a long list is quick.
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
Objects = Annotated[list[Json], Field(fail_fast=True)]

# How alike two names are, by difflib's measure, when one is a misspelling of the other.
_MISSPELLING_LIKENESS = 0.85
# It must also be no more than two letters away, or `reasoning_format` would pass for `reasoning_effort`.
_MAX_WRONG_LETTERS = 2
_LONG_NAME = 6
# Comparing spellings is slow, so only this many unknown fields of an object are compared.
_MAX_COMPARED = 256
# A name close to one of these is more likely another server's field than a mistake, and cannot change the answer.
_NEVER_MISSPELT = frozenset({"include", "metadata", "model", "priority", "stream_options"})


def only(*harmless: Any) -> Any:
    """For a field whose other values would change the answer in a way that is not supported."""

    def check(value: Any) -> Any:
        if value not in harmless:
            raise ValueError("is not supported")
        return value

    return AfterValidator(check)


class Body(BaseModel):
    """A JSON object in a request. Null counts as absent, and `settle` deals with the fields that are not declared."""

    # The docstring under a field is its description in /docs.
    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)
    # The protocol has them, and they cannot change the answer. Nothing is said of them.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # Declared fields that have no effect, each with the values at which it asks for none. Others are reported.
    without_effect: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # These two are for names that are not declared. See `foreign_fields`.
    synonyms: ClassVar[Mapping[str, Synonym]] = {}
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if value is not None and name not in cls.ignored}

    def given(self) -> Json:
        """The declared fields that the request has."""
        return {name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set}


AnyBody = TypeVar("AnyBody", bound=Body)


def settle(body: AnyBody, report: Report, path: str = "") -> AnyBody:
    """The body with each unknown field put under our name for it, refused, or reported as ignored."""
    kind = type(body)
    fields = body.given()
    for name, value in fields.items():
        if name in kind.without_effect and value not in kind.without_effect[name]:
            report.ignore(path + name)
        elif isinstance(value, Body):
            fields[name] = settle(value, report, f"{path}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], Body):
            fields[name] = [settle(each, report, f"{path}{name}.") for each in value]

    for number, (full_name, name, value) in enumerate(_unknown_fields(body, report, path)):
        ours = None if report.is_strict else _our_fields(kind, full_name, name, value)
        if ours is None:
            if number < _MAX_COMPARED and not report.is_strict:
                _refuse_misspelling(kind, full_name, name)
            report.ignore(full_name)
            continue
        # What the request says under our own name stands.
        if any(fields.get(key, new) != new for key, new in ours.items()):
            report.ignore(full_name)
        fields = ours | fields
    return body if fields == body.given() else kind.model_validate(fields)


def _unknown_fields(body: Body, report: Report, path: str) -> Iterator[tuple[str, str, Any]]:
    """The path, the name and the value of each. Those in a wrapper count as the body's own."""
    for name, value in (body.model_extra or {}).items():
        is_wrapper = name in WRAPPERS and isinstance(value, dict) and bool(body.synonyms)
        if is_wrapper and not report.is_strict:
            yield from ((f"{path}{name}.{key}", key, each) for key, each in value.items() if each is not None)
        else:
            yield path + name, name, value


def _our_fields(kind: type[Body], full_name: str, name: str, value: Any) -> Json | None:
    """What an unknown field asks for in our words, or None if it is not known to ask for anything."""
    known = _known_names(kind).get(_squashed(name))
    if known is None:
        return None
    if known in kind.model_fields:
        return {known: value}
    ours = kind.synonyms[known](value) if known in kind.synonyms else None
    if ours is None and value not in kind.unsupported.get(known, ()):
        raise InvalidRequestError(f"{full_name[:MAX_NAME_LENGTH]} is not supported", full_name.partition(".")[0])
    # A synonym may stand for a field that this route lacks.
    return ours if ours is None or ours.keys() <= kind.model_fields.keys() else None


def _refuse_misspelling(kind: type[Body], full_name: str, name: str) -> None:
    given = _squashed(name)
    if len(given) > MAX_NAME_LENGTH or given in _known_names(kind):
        return
    names = _misspellable_names(kind)
    long_names = [each for each in names if len(each) >= _LONG_NAME]
    alike = difflib.get_close_matches(given, long_names, cutoff=_MISSPELLING_LIKENESS)
    close = [each for each in alike if _num_wrong_letters(given, each) <= _MAX_WRONG_LETTERS]
    # One letter more turns a short name into another word, as seed into speed. So it must have the same letters.
    close += [each for each in names if each[0] == given[:1] and set(each) == set(given)]
    if close:
        raise InvalidRequestError(
            f"{full_name} is not supported; did you mean {names[close[0]]}?", full_name.partition(".")[0]
        )


def _num_wrong_letters(given: str, meant: str) -> int:
    edits = difflib.SequenceMatcher(a=given, b=meant).get_opcodes()
    return sum(max(end - start, stop - begin) for tag, start, end, begin, stop in edits if tag != "equal")


def _squashed(name: str) -> str:
    """The same for `top_p`, `topP` and `top-p`."""
    return name.replace("_", "").replace("-", "").lower()


@cache
def _known_names(kind: type[Body]) -> dict[str, str]:
    return {_squashed(name): name for name in itertools.chain(kind.unsupported, kind.synonyms, kind.model_fields)}


@cache
def _misspellable_names(kind: type[Body]) -> dict[str, str]:
    """A required field is not among them: had it been misspelt, it would have been missed."""
    optional = {name for name, field in kind.model_fields.items() if not field.is_required()}
    return {_squashed(name): name for name in sorted(optional - _NEVER_MISSPELT - kind.without_effect.keys())}
