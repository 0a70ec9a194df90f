"""The shape of one answer: perhaps reasoning between tags, then content and tool calls.

A turn both reads such a text and writes the grammar for it, so the two cannot disagree.
"""

from dataclasses import dataclass
from typing import NamedTuple

from treadle.text.answers.calls import CallFormat
from treadle.text.answers.scanner import Piece, Reading, Scanner
from treadle.text.answers.tools import ToolUse
from treadle.text.grammar import ANY_TEXT, Grammar


class Tags(NamedTuple):
    opening: str
    closing: str


@dataclass(frozen=True)
class Turn:
    """With no fields given, it is plain text."""

    reasoning: Tags | None = None
    # Whether the prompt has opened the reasoning already.
    is_open: bool = False
    calls: CallFormat | None = None
    tools: ToolUse = ToolUse()

    @property
    def markers(self) -> list[str]:
        """They have to reach `read`, even if they are special tokens."""
        calls = self._expected_calls
        return [*(self.reasoning or ()), *((calls.opening, calls.closing or "", *calls.inner_markers) if calls else ())]

    @property
    def reasoning_end(self) -> str:
        return self.reasoning.closing if self.reasoning else ""

    @property
    def constrains(self) -> bool:
        """Whether the tools alone call for a grammar."""
        return bool(self.calls and self.tools.schemas and (self.tools.strict or self.tools.choice == "none"))

    def is_reasoning_after(self, text: str) -> bool:
        if not self.reasoning:
            return False
        return (self.is_open or text.lstrip().startswith(self.reasoning.opening)) and self.reasoning.closing not in text

    def read(self, scanner: Scanner) -> Reading[None]:
        if self.reasoning and ((yield from scanner.takes(self.reasoning.opening)) or self.is_open):
            yield from scanner.skip_newlines()
            yield from scanner.give_until("reasoning", self.reasoning.closing)
            yield from scanner.skip_newlines()
        if not (calls := self._expected_calls):
            yield from scanner.give_until("content")
            return
        is_in_call = calls.opening_is_optional and (yield from scanner.sees("{"))
        while is_in_call or (yield from scanner.give_until("content", calls.opening)):
            is_in_call = (yield from self._read_calls(scanner, calls)) == calls.opening
            yield from scanner.skip_newlines()

    def grammar(self, grammar: Grammar, content: str | None) -> str:
        """`content` is what the content has to match, if anything."""
        answers = [] if content is None or self.tools.choice == "required" else [content]
        if (calls := self.calls) and self.tools.schemas:
            is_free = content is None and self.tools.choice != "required"
            if is_free:
                answers.append(grammar.anything_but(calls.opening, r"\s*[^\s{]" if calls.opening_is_optional else ""))
            if self.tools.choice != "none":
                opening = grammar.anything_through(calls.opening) if is_free else grammar.text(calls.opening)
                answers.append(("" if calls.opening_is_optional else opening) + self._calls_grammar(grammar, calls))
        answer = f"({' | '.join(answers) or ANY_TEXT})"
        if not self.reasoning:
            return answer
        rest = grammar.anything_through(self.reasoning.closing) + r" /\n{1,2}/?"
        return f"{rest} {answer}" if self.is_open else f"({grammar.text(self.reasoning.opening)} {rest})? {answer}"

    @property
    def _expected_calls(self) -> CallFormat | None:
        return None if self.tools.choice == "none" else self.calls

    def _read_calls(self, scanner: Scanner, calls: CallFormat) -> Reading[str | None]:
        """What cannot be read as calls is content. Returns the marker that ended it."""
        body, marker = yield from scanner.collect_until(calls.closing or calls.opening)
        while not (pieces := calls.read(body, self.tools.schemas)) and marker:
            more, next_marker = yield from scanner.collect_until(marker)
            between, opening, last = more.rpartition(calls.opening)
            if (opening or not calls.closing) and calls.read(last, self.tools.schemas):
                # A broken call does not take the next one with it.
                scanner.give(Piece("content", body + between.rstrip("\n")))
                body = last
            elif more or next_marker:
                # The marker may have stood within an argument.
                body += marker + more
            marker = next_marker
        for piece in pieces or [Piece("content", body)]:
            scanner.give(piece)
        return marker

    def _calls_grammar(self, grammar: Grammar, calls: CallFormat) -> str:
        before, after = calls.call.split("ARGUMENTS")
        options = [
            f"{grammar.text(before.replace('NAME', name))} {grammar.json(schema)} {grammar.text(after)}"
            for name, schema in self.tools.enforced_schemas().items()
        ]
        call = grammar.rule(" | ".join(options))
        more = f"({grammar.text(calls.separator)} {call})*" if self.tools.parallel else ""
        return f" {grammar.text(calls.head)} {call} {more} {grammar.text(calls.tail + (calls.closing or ''))}"
