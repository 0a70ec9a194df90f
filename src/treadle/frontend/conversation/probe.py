"""Finds what a template needs, by giving it small histories and looking for their texts in what it writes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.errors import InvalidRequestError
from treadle.frontend.conversation.fit import Fit, RunTemplate
from treadle.frontend.conversation.messages import REASONING_FIELDS, Message
from treadle.frontend.conversation.needs import Need
from treadle.text.answers.calls import CallFormat

TOOL_NAME = "probe_tool"
TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    },
}
# The texts that a prompt has to show. They are numbered in their order.
_TEXT = "TEXT{}X"
ANY_TEXT = re.compile(_TEXT.format(r"\d+"))


def history(outline: str, *, ids: str | None = "call0000{}", are_named: bool = True) -> list[Message]:
    """Messages with a text each, from words that say what they are. `ids` is the form of the calls' ids."""
    texts = map(_TEXT.format, range(100))
    call_numbers, result_numbers = iter(range(10)), iter(range(10))

    def call(arguments: Any = None) -> dict[str, Any]:
        function = {"name": TOOL_NAME, "arguments": arguments or {"key": next(texts)}}
        return ({"id": ids.format(next(call_numbers))} if ids else {}) | {"type": "function", "function": function}

    def answer(content: str, *calls: dict[str, Any]) -> Message:
        return {"role": "assistant", "content": content} | ({"tool_calls": list(calls)} if calls else {})

    def result() -> Message:
        message = {"role": "tool", "content": next(texts)}
        message |= {"tool_call_id": ids.format(next(result_numbers))} if ids else {}
        return message | ({"name": TOOL_NAME} if are_named else {})

    makers = {
        "system": lambda: {"role": "system", "content": next(texts)},
        "user": lambda: {"role": "user", "content": next(texts)},
        "empty_user": lambda: {"role": "user", "content": ""},
        "answer": lambda: answer(next(texts)),
        "empty_answer": lambda: answer(""),
        "call": lambda: answer("", call()),
        "two_calls": lambda: answer("", call(), call()),
        "flat_call": lambda: answer("", {"id": call({"key": ""}).get("id"), "name": TOOL_NAME}),
        "broken_call": lambda: answer("", call('{"key": "' + next(texts))),
        "list_call": lambda: answer("", call([next(texts)])),
        "content_and_call": lambda: answer(next(texts), call()),
        "reasoning_and_call": lambda: answer(next(texts), call()) | dict.fromkeys(REASONING_FIELDS, "Hm."),
        "result": result,
    }
    return [makers[word]() for word in outline.split()]


class _Trial(NamedTuple):
    """If one of the histories is refused or loses text, the first remedy that helps is taken, or else the last."""

    remedies: list[Need]
    histories: list[list[Message]]


def _trial(remedy: Need | list[Need], *outlines: str, **options: Any) -> _Trial:
    remedies = remedy if isinstance(remedy, list) else [remedy]
    return _Trial(remedies, [history(outline, **options) for outline in outlines])


def _trials() -> Iterator[_Trial]:
    """Each is run with the remedies that were taken before it, and asks about one thing more."""
    yield _trial(Need.JOINED_USERS, "user user", "user answer user user")
    yield _trial(Need.JOINED_ANSWERS, "user answer answer user")
    yield _trial(Need.NO_EMPTY_TURNS, "user empty_answer user", "empty_user answer user")
    yield _trial(Need.SYSTEM_AS_USER, "system user", "system user answer user")

    calls_as_text = Need.CALLS_AS_TEXT | Need.RESULTS_AS_USER
    remedies = [Need.TEXT_ARGUMENTS, Need.CALLS_AS_TEXT, Need.RESULTS_AS_USER, calls_as_text]
    yield _trial(remedies, "user call result", "user call result call result answer user")
    yield _trial(Need.SHORT_IDS, "user call result", ids="call_from_elsewhere_{}")
    yield _trial(Need.IDS, "user call result", ids=None)
    yield _trial(Need.NAMED_RESULTS, "user call result", are_named=False)
    yield _trial(Need.COMPLETE_CALLS, "user flat_call result")
    yield _trial(Need.OBJECT_ARGUMENTS, "user broken_call result", "user list_call result")
    yield _trial(Need.ANSWER_AFTER_RESULTS, "user call result user answer user")
    yield _trial(Need.NO_UNANSWERED_CALLS, "user call user", "user call answer user", "user call call")
    stray_results = "user result", "user answer result answer user", "user call result user result"
    yield _trial(Need.NO_STRAY_RESULTS, *stray_results)
    yield _trial(Need.NO_STRAY_RESULTS, "user result", ids=None, are_named=False)
    yield _trial(
        [Need.EARLIER_CONTENT_APART, Need.CONTENT_INSERTED, Need.CONTENT_APART, calls_as_text],
        "user content_and_call result",
        "user content_and_call result content_and_call result answer user",
        "user content_and_call result user",
    )
    yield _trial(Need.REASONING_IN_CONTENT, "user reasoning_and_call result")
    yield _trial(Need.SINGLE_CALLS, "user two_calls result result")

    yield _trial(Need.JOINED_SYSTEMS, "system system user")
    yield _trial([Need.SYSTEM_IN_LAST_USER, Need.SYSTEM_AS_USER], "system user answer", "system user call result")
    notes = "user system", "system user system answer user", "user answer system user", "user call result system"
    yield _trial(Need.NOTES_AS_USER, *notes)
    yield _trial(Need.USER_FIRST, "answer user", "system answer user", "call result user")
    yield _trial([Need.USER_FIRST, Need.NO_STRAY_RESULTS], "result user")
    yield _trial(Need.SOME_USER, "system", "answer")


class Prober:
    """Tries histories on one template."""

    def __init__(self, run_template: RunTemplate, call_format: CallFormat) -> None:
        self._run_template = run_template
        self._unadapted = Fit(call_format)

    def find_fit(self) -> Fit:
        fit = self._unadapted
        if not self._holds(fit, history("user answer user")):
            # This template is not for conversations, or picks from them on purpose. It still gets to see calls.
            prompt = self.render(fit, history("call"))
            drops_calls = prompt is not None and not ANY_TEXT.search(prompt)
            return fit.with_need(Need.CALLS_AS_TEXT) if drops_calls else fit

        fit = replace(fit, call_opening=self._call_opening())
        for remedies, histories in _trials():
            for candidate in [fit, *map(fit.with_need, remedies)]:
                if all(self._holds(candidate, messages) for messages in histories):
                    break
            fit = candidate
        return fit.with_need(self._needs_to_tell_results_apart(fit))

    def render(self, fit: Fit, messages: list[Message]) -> str | None:
        try:
            return fit.render(messages, self._run_template)
        except InvalidRequestError:
            return None

    def shows(self, message: Message) -> bool:
        """Whether the template writes the content of a message in a role of its own, such as Granite's documents."""
        probe = message | {"content": _TEXT.format(1)}
        prompts = (
            self.render(self._unadapted, each) for each in ([*history("user"), probe], [probe, *history("user")])
        )
        return any(probe["content"] in (prompt or "") for prompt in prompts)

    def _holds(self, fit: Fit, messages: list[Message]) -> bool:
        prompt = self.render(fit, messages)
        if prompt is None or (Need.CONTENT_INSERTED in fit.needs and not fit.call_opening):
            return False
        expected = sorted(set(ANY_TEXT.findall(str(messages))), key=lambda text: (len(text), text))
        shown = list(dict.fromkeys(ANY_TEXT.findall(prompt)))
        if messages[0]["role"] == "system" and expected[0] in shown:
            # It is the template's choice where the opening system text goes.
            shown.remove(expected.pop(0))
        return shown == expected

    def _call_opening(self) -> str:
        """Empty unless a turn with calls begins as one with text does."""
        with_answer = self.render(self._unadapted, history("user answer")) or ""
        with_call = self.render(self._unadapted, history("user call")) or ""
        before, has_answer, _ = with_answer.partition(_TEXT.format(1))
        opening, has_call, _ = with_call.removeprefix(before).partition(TOOL_NAME)
        return opening if has_answer and has_call and with_call.startswith(before) else ""

    def _needs_to_tell_results_apart(self, fit: Fit) -> Need:
        def render(first_id: str | None, second_id: str | None) -> str | None:
            question, turn, first, second = history("user two_calls result result", are_named=False)
            turn["tool_calls"][1]["function"]["name"] = "other_tool"
            if first_id is None:
                turn["tool_calls"] = [{"type": "function", "function": call["function"]} for call in turn["tool_calls"]]
            results = [first | {"tool_call_id": first_id}, second | {"tool_call_id": second_id}]
            return self.render(fit, [question, turn, *results])

        in_order = render("call00000", "call00001") or ""
        if in_order == render("call00001", "call00000"):
            return Need.ORDERED_RESULTS
        # A template that looks up each result's name by its id gives the wrong name where there are no ids.
        is_misnamed = in_order.count("other_tool") != (render(None, None) or "").count("other_tool")
        return Need.IDS if is_misnamed else Need.NOTHING
