"""gpt-oss's answers: a run of messages, each with a header that names its channel and perhaps a tool."""

import re

from treadle.text.answers.calls import MISTRAL
from treadle.text.answers.scanner import Piece, Reading, Scanner
from treadle.text.answers.turn import Turn
from treadle.text.grammar import ANY_TEXT, Grammar

_NEXT_MESSAGE = "<|end|><|start|>assistant"
_FINAL = "<|channel|>final<|message|>"
_ENDS = "<|end|>", "<|call|>", "<|return|>"


class HarmonyTurn(Turn):
    @property
    def markers(self) -> list[str]:
        return ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", *_ENDS]

    @property
    def reasoning_end(self) -> str:
        return _NEXT_MESSAGE + (_FINAL if self.tools.choice == "none" else "<|channel|>")

    def is_reasoning_after(self, text: str) -> bool:
        return (
            text.rpartition("<|end|>")[2]
            .removeprefix("<|start|>assistant")
            .startswith("<|channel|>analysis<|message|>")
        )

    def read(self, scanner: Scanner) -> Reading[None]:
        while True:
            header, has_body = yield from scanner.collect_until("<|message|>")
            if not has_body:
                scanner.give(Piece("content", "" if "<|" in header else header))
                return
            if recipient := re.search(r"to=(?:functions\.)?([\w.:/-]+)", header):
                body, _ = yield from scanner.collect_until(*_ENDS)
                # That format is a name and its arguments, too.
                calls = MISTRAL.read(f"{recipient[1]}[ARGS]{body.strip() or '{}'}", {})
                scanner.give(calls[0] if calls and self.tools.choice != "none" else Piece("content", body))
            else:
                yield from scanner.give_until("reasoning" if "<|channel|>analysis" in header else "content", *_ENDS)

    def grammar(self, grammar: Grammar, content: str | None) -> str:
        answers = [] if self.tools.choice == "required" else [f"{grammar.text(_FINAL)} {content or ANY_TEXT}"]
        answers += [
            grammar.text(f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>")
            + " "
            + grammar.json(schema)
            for name, schema in self.tools.enforced_schemas().items()
            if self.tools.choice != "none"
        ]
        analysis = f"{grammar.text('<|channel|>analysis<|message|>')} {grammar.anything_through(_NEXT_MESSAGE)}"
        return f"({analysis})? ({' | '.join(answers)})"
