"""The reasoning and the tool calls in an answer, in every format."""

import itertools
import json
import re

from tests.fuzz.odd_values import change_json, json_object
from tests.fuzz.target import Target
from tests.text.test_answers import ARGUMENTS, CASES, TOOLS, USE, pieces_of
from tests.text.test_real_calls import GROUPS
from treadle.text.answers import dialects
from treadle.text.answers.harmony import HarmonyTurn
from treadle.text.answers.literals import MAX_DEPTH
from treadle.text.answers.tools import ToolUse

_USES = (USE, ToolUse.from_request(TOOLS, "required", parallel=True), ToolUse.from_request(TOOLS, "none", True))
_TURNS = list(
    {
        repr(turn): turn
        for tools in _USES
        for calls in dialects._CALLS
        for reasoning in ("qwen3", "mistral", "gemma4", "none")
        for prompt, template in (("", ""), ("<think>", "[ARGS]"), ("<channel|>", ""))
        for turn in [dialects.turn_after(prompt, template, reasoning, calls, tools)]
    }.values()
)
_TEXTS = [text for cases in CASES.values() for text, _ in cases]
_TEXTS += [text for group in GROUPS for _, text, _ in group.values() if len(text) < 400]


class Answers(Target):
    """An input has a byte that chooses the format, one that says where the answer is cut, and then the answer."""

    sources = ("text/answers/*.py",)
    max_bytes = 512

    def seeds(self):
        return [bytes([_TURNS.index(turn), 3]) + text.encode(errors="replace") for turn, text in _known_answers()]

    def mutate(self, data, random):
        if len(data) < 2:
            return None
        text, choice = data[2:], random.random()
        if choice < 0.1:
            return bytes([random.randrange(len(_TURNS)), random.randrange(256)]) + text
        if arguments := json_object(text):
            change_json(random, self.words, arguments)
            return data[:2] + json.dumps(arguments, ensure_ascii=choice < 0.5).encode(errors="replace")
        other = random.choice(_TEXTS)
        start = random.randrange(len(other) + 1)
        scraps = (
            *_TURNS[data[0] % len(_TURNS)].markers,
            random.choice(self.words),
            other[start : start + 30],
            "天",
            "",
        )
        # Whole markers and words come and go.
        parts = re.split(rb"(<\|?[\w/=]+\|?>|\[/?[A-Z_]+\]|\W)", text)
        index = random.randrange(len(parts) + 1)
        parts[index : index + random.choice((0, 0, 2, 4))] = [random.choice(scraps).encode(errors="replace")]
        return data[:2] + b"".join(parts)

    def run(self, data):
        choice, step, *_ = data + b"\0\0"
        turn, text = _TURNS[choice % len(_TURNS)], data[2:].decode(errors="replace")
        pieces = pieces_of(turn, text)
        assert pieces_of(turn, text, range(0, len(text), step % 8 + 1)) == pieces, "a stream reads otherwise"
        _check_calls(pieces)
        (_check_messages if isinstance(turn, HarmonyTurn) else _check_prose)(turn, text, pieces)
        _check_arguments_come_back(turn, text)


def _known_answers():
    for (calls, reasoning), cases in CASES.items():
        turn = dialects.turn_after("", "", reasoning, calls, USE)
        yield from ((turn, text) for text in [ARGUMENTS, *(text for text, _ in cases)])
    for group in GROUPS:
        yield from ((turn, text) for turn, text, _ in group.values() if turn in _TURNS and len(text) < 400)


def _parsed(text):
    """None unless it is a JSON object that any client can read."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _check_calls(pieces):
    kinds = " ".join(piece.kind for piece in pieces) + " "
    assert re.fullmatch(r"(reasoning |content |call arguments call_(end|broken) )* ?", kinds), "pieces are out of order"
    for piece, following in itertools.pairwise(pieces):
        if piece.kind == "arguments":
            assert (_parsed(piece.text) is not None) == (following.kind == "call_end"), "only whole calls may parse"


def _prose_of(pieces):
    return "".join(piece.text for piece in pieces if piece.kind in ("reasoning", "content"))


def _is_within(part, whole):
    """Whether leaving out characters of the whole can give the part."""
    rest = iter(whole)
    return all(character in rest for character in part)


def _check_prose(turn, text, pieces):
    """Nothing is made up, and nothing is lost but white space, the tags of reasoning, and what belongs to calls."""
    prose, kinds = _prose_of(pieces), [piece.kind for piece in pieces]
    # Each apart, since newlines that the content holds back may follow an aside that came after them.
    for kind in ("reasoning", "content"):
        assert _is_within("".join(each.text for each in pieces if each.kind == kind), text), "text was made up"
    owed = text
    if "call" in kinds:
        calls = turn.calls
        openings = [*calls.openings, *"{" * calls.opening_is_optional]
        owed = re.split("|".join(map(re.escape, openings)), text)[0]
        # What follows the last closing is prose again, unless a broken call has taken it.
        _, has_closing, rest = text.rpartition(calls.closing or "\0\0")
        if calls.closing and has_closing and "call_broken" not in kinds and not re.search(r"[<{\"'#]", rest):
            owed += f" {rest}"
    tags = sorted({*(turn.reasoning or ()), *(turn.asides or ()), *turn.strays}, key=len, reverse=True)
    assert _is_within(re.sub("|".join([*map(re.escape, tags), r"\s"]), "", owed), prose), "text was lost"


def _check_messages(turn, text, pieces):
    """The same for Harmony, whose headers are dropped whatever they hold."""
    prose = _prose_of(pieces)
    assert _is_within(prose, text), "text was made up"
    if not any(piece.kind == "call" for piece in pieces):
        bodies = re.findall(r"<\|message\|>(.*?)(?=<\||\Z)", text, re.DOTALL) if "<|" in text else [text]
        assert _is_within(re.sub(r"\s", "", "".join(bodies)), prose), "text was lost"


def _check_arguments_come_back(turn, text):
    """If the input is a JSON object, it is also tried as the arguments of a call."""
    arguments, calls = _parsed(text), turn.expected_calls
    if arguments is None or not calls or turn.is_open or text.count("[") + text.count("{") > MAX_DEPTH:
        return
    header = "<|channel|>commentary to=functions.weave<|message|>"
    answer = header + text if isinstance(turn, HarmonyTurn) else calls.write([("weave", text)])
    _, written, ending = pieces_of(turn, answer)
    assert (_parsed(written.text), ending.kind) == (arguments, "call_end"), "the arguments were changed"
