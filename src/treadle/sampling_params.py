"""How one request is sampled and when it stops."""

import copy
import enum
import json
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Literal, NamedTuple, NoReturn, Self

from treadle.errors import InvalidRequestError

MAX_SAMPLES = 1024
MAX_BEAMS = 256
MAX_STOP_STRINGS = 256
MAX_BAD_WORDS = 4096
MAX_STRING_LENGTH = 1024
_MAX_INT = 2**31 - 1
# As in OpenAI's API, a greater bias is clamped to this.
_MAX_BIAS = 100.0
_MAX_ID_DIGITS = 11


class _Range(NamedTuple):
    """What a numeric field may hold. Both ends are included."""

    kind: type
    least: float
    greatest: float


_RANGES = {
    "n": _Range(int, 1, MAX_SAMPLES),
    "temperature": _Range(float, 0, 1e6),
    "top_p": _Range(float, 0, 1),
    "top_k": _Range(int, -1, _MAX_INT),
    "min_p": _Range(float, 0, 1),
    "seed": _Range(int, -(2**63), 2**64 - 1),
    "presence_penalty": _Range(float, -2, 2),
    "frequency_penalty": _Range(float, -2, 2),
    "repetition_penalty": _Range(float, 1e-6, 1e6),
    "max_tokens": _Range(int, 0, _MAX_INT),
    "min_tokens": _Range(int, 0, _MAX_INT),
    "logprobs": _Range(int, -1, _MAX_INT),
    "prompt_logprobs": _Range(int, -1, _MAX_INT),
    "thinking_token_budget": _Range(int, 0, _MAX_INT),
    "no_repeat_ngram_size": _Range(int, 0, 1024),
    "num_beams": _Range(int, 1, MAX_BEAMS),
    "num_beam_groups": _Range(int, 1, MAX_BEAMS),
    "diversity_penalty": _Range(float, 0, 1e6),
    "length_penalty": _Range(float, -20, 20),
    "truncate_prompt_tokens": _Range(int, -1, _MAX_INT),
}
# Fields of vLLM that are not supported. Each is accepted, and ignored, at the value with which it has no effect.
_NEUTRAL = {"best_of": 1, "spaces_between_special_tokens": True}
_FLAGS = ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "detokenize", "echo")


class RequestOutputKind(enum.Enum):
    """What a request's outputs hold: all of it so far, only what is new, or all of it once, at the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


def _refuse(name: str, problem: str) -> NoReturn:
    raise InvalidRequestError(f"{name} {problem}", name)


def _number(name: str, value: Any, kind: type, least: float, greatest: float) -> Any:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= greatest or (kind is int and value % 1):
        noun = "an integer" if kind is int else "a number"
        _refuse(name, f"must be {noun} from {least} to {greatest}, not {reprlib.repr(value)}")
    return kind(value)


def _strings(name: str, value: Any, limit: int) -> list[str]:
    if value is None:
        return []
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(string, str) and string for string in strings):
        _refuse(name, "must be a list of strings, none of them empty")
    if len(strings) > limit or any(len(string) > MAX_STRING_LENGTH for string in strings):
        _refuse(name, f"takes at most {limit} strings of at most {MAX_STRING_LENGTH} characters")
    return list(strings)


def _token_ids(name: str, value: Any) -> list[int]:
    if not isinstance(value, Iterable) or isinstance(value, str | Mapping):
        _refuse(name, "must be a list of token ids")
    token_ids = list(value)
    # A list may have millions of entries, and plain integers need no look at each.
    if set(map(type, token_ids)) == {int} and min(token_ids) >= 0 and max(token_ids) <= _MAX_INT:
        return token_ids
    return [_number(name, token_id, int, 0, _MAX_INT) for token_id in token_ids]


def _biases(value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        _refuse("logit_bias", "must map token ids to numbers")
    biases = [_number("logit_bias", bias, float, -1e300, 1e300) for bias in value.values()]
    token_ids = _token_ids("logit_bias", [_decimal_as_int(key) for key in value])
    return {token_id: max(-_MAX_BIAS, min(_MAX_BIAS, bias)) for token_id, bias in zip(token_ids, biases, strict=True)}


def _decimal_as_int(key: Any) -> Any:
    """JSON's keys are strings, also where they are token ids."""
    is_id = isinstance(key, str) and key.isdecimal() and len(key) <= _MAX_ID_DIGITS
    return int(key) if is_id else key


@dataclass(init=False)
class StructuredOutputsParams:
    """The form that an answer must have. Give exactly one of `json`, `json_object`, `regex`, `choice` and `grammar`."""

    json: str | Mapping[str, Any] | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    # Lark, or llama.cpp's GBNF.
    grammar: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def __init__(self, /, **values: Any) -> None:
        self._set_fields(values)

    def _set_fields(self, values: Mapping[str, Any]) -> None:
        # The other fields are strings.
        kinds = {"json": str | Mapping, "choice": list | tuple, "json_object": bool, "disable_any_whitespace": bool}
        given = {name: value for name, value in values.items() if value is not None and value is not False}
        known = {declared.name for declared in fields(StructuredOutputsParams)}
        for name, value in given.items():
            if name not in known or not isinstance(value, kinds.get(name, str)):
                _refuse("structured_outputs", f"does not support {name}={reprlib.repr(value)}")
            setattr(self, name, value)
        if len(given.keys() - {"disable_any_whitespace", "whitespace_pattern"}) != 1:
            _refuse("structured_outputs", "needs exactly one of json, json_object, regex, choice and grammar")
        if self.choice is not None and not (self.choice and all(isinstance(each, str) for each in self.choice)):
            _refuse("structured_outputs", "needs at least one string to choose from, and only strings")

    @property
    def schema(self) -> Mapping[str, Any]:
        schema = json.loads(self.json) if isinstance(self.json, str) else self.json
        return {"type": "object"} if self.json_object else {**schema}  # type: ignore[dict-item]


@dataclass(init=False)
class SamplingParams:
    """How one request is sampled and when it stops. See docs/sampling.md.

    It has vLLM's fields, and beyond them `echo`, `no_repeat_ngram_size` and those of beam search.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    skip_special_tokens: bool = True
    detokenize: bool = True
    structured_outputs: StructuredOutputsParams | dict[str, Any] | None = None
    thinking_token_budget: int | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    echo: bool = False
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    num_beam_groups: int = 1
    diversity_penalty: float = 0.0
    length_penalty: float = 1.0
    stop_criteria: Literal["early", "heuristic", "never"] = "heuristic"
    truncate_prompt_tokens: int | None = None

    def __init__(self, /, **values: Any) -> None:
        self._set_fields(values)
        self._check_fields()
        self._check_combinations()

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some fields changed."""
        return type(self)(**{**vars(self), **changes})

    def _set_fields(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            # None asks for the default, except that max_tokens=None lifts the limit.
            if value is None and name != "max_tokens":
                continue
            if name in _NEUTRAL and value == _NEUTRAL[name]:
                continue
            if name not in _FIELD_NAMES:
                _refuse(name, "is not a supported sampling parameter")
            setattr(self, name, value)

    def _check_fields(self) -> None:
        for name, value in list(vars(self).items()):
            if name in _RANGES and value is not None:
                setattr(self, name, _number(name, value, *_RANGES[name]))
            elif name in _FLAGS and value not in (True, False):
                _refuse(name, f"must be true or false, not {reprlib.repr(value)}")
        self.stop = _strings("stop", self.stop, MAX_STOP_STRINGS)
        self.bad_words = _strings("bad_words", self.bad_words, MAX_BAD_WORDS)
        self.stop_token_ids = [] if self.stop_token_ids is None else _token_ids("stop_token_ids", self.stop_token_ids)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                _refuse("allowed_token_ids", "must not be empty")
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if (wanted := self.structured_outputs) is not None:
            if not isinstance(wanted, StructuredOutputsParams | dict):
                _refuse("structured_outputs", "must be StructuredOutputsParams, or a dictionary of its fields")
            given = wanted if isinstance(wanted, dict) else vars(wanted)
            self.structured_outputs = StructuredOutputsParams(**given)
        if self.top_p == 0:
            _refuse("top_p", "must be above 0")
        if self.truncate_prompt_tokens == 0:
            _refuse("truncate_prompt_tokens", "must be above 0, or -1 for as many as fit")
        if not isinstance(self.output_kind, RequestOutputKind):
            _refuse("output_kind", "must be a RequestOutputKind")
        if self.stop_criteria not in ("early", "heuristic", "never"):
            _refuse("stop_criteria", "must be 'early', 'heuristic' or 'never'")

    def _check_combinations(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            _refuse("min_tokens", f"({self.min_tokens}) exceeds max_tokens ({self.max_tokens})")
        if self.max_tokens == 0 and max(self.n, self.num_beams) > 1:
            _refuse("max_tokens", "of 0 only scores the prompt, so n and num_beams must be 1")
        if self.stop and not self.detokenize:
            _refuse("stop", "strings need detokenize=True")
        if self.num_beams % self.num_beam_groups:
            _refuse("num_beam_groups", f"({self.num_beam_groups}) must divide num_beams ({self.num_beams})")
        if self.diversity_penalty and self.num_beam_groups == 1:
            _refuse("diversity_penalty", "needs num_beam_groups above 1")
        if self.num_beams == 1:
            return
        if self.n > self.num_beams:
            _refuse("n", f"({self.n}) exceeds num_beams ({self.num_beams})")
        sampling_fields = {
            "temperature": self.temperature not in (0, 1),
            "top_p": self.top_p < 1,
            "top_k": self.top_k > 0,
            "min_p": self.min_p > 0,
        }
        for name, is_set in sampling_fields.items():
            if is_set:
                _refuse(name, "cannot be used with beam search, which does not sample")


_FIELD_NAMES = frozenset(declared.name for declared in fields(SamplingParams))


@dataclass
class BeamSearchParams:
    """The arguments of `LLM.beam_search`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
