"""A chat template, with what was found out about it: it takes any conversation, and keeps its text plain."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from treadle.errors import InvalidRequestError
from treadle.frontend.conversation.fit import Fit, RunTemplate
from treadle.frontend.conversation.messages import ROLES, Message, read_messages
from treadle.frontend.conversation.needs import Need
from treadle.frontend.conversation.placeholders import Placeholders
from treadle.frontend.conversation.plain_text import NO_MARKERS, PlainText, markers_of, turn_markers_of
from treadle.frontend.conversation.probe import ANY_TEXT, TOOL, TOOL_NAME, Prober, history
from treadle.frontend.conversation.tools import Tool, hidden_names, read_tools, repair_tool, with_names_marked
from treadle.text.answers.calls import HERMES, CallFormat
from treadle.text.answers.dialects import turn_after
from treadle.text.answers.tools import ToolUse
from treadle.text.chat_template import Parts
from treadle.text.control_tokens import MARK
from treadle.text.processor import Processor

if TYPE_CHECKING:
    from treadle.images.processor import ImageProcessor

# For a history that a template refuses for a reason that no probe has met: only users and answers, in turn.
_LAST_RESORT = (
    Need.CALLS_AS_TEXT
    | Need.RESULTS_AS_USER
    | Need.JOINED_SYSTEMS
    | Need.NOTES_AS_USER
    | Need.JOINED_USERS
    | Need.JOINED_ANSWERS
    | Need.USER_FIRST
    | Need.NO_EMPTY_TURNS
)


class ProbedTemplate:
    """A template as it behaves either with tools or without. It never changes, so any thread may use it."""

    def __init__(
        self, processor: Processor, source: str, chat_template: str | None, has_tools: bool, trusts_tokens: bool
    ) -> None:
        """`chat_template` is what the caller gave, if anything, and `source` is the template that it stands for."""
        self._processor = processor
        self._chat_template = chat_template
        tokenizer = processor.get_tokenizer()
        # Some templates of models that see, such as SmolVLM2's, pass over a text that is not in a part.
        self._needs_parts = False
        if not self._shows_a_question():
            self._needs_parts = True
            self._needs_parts = self._shows_a_question()
        # Some templates that are meant for tools fail on None.
        self._no_tools: list[Tool] | None = None if self._prompt_with_tools(None) is not None else []
        tools = [TOOL] if has_tools else self._no_tools
        turn = turn_after("", source, None, None, ToolUse())

        run_probe = partial(self._run_probe, tools=tools)
        self._prober = Prober(run_probe, turn.calls or HERMES)
        self._fit = self._prober.find_fit()
        self._placeholders_for = cache(partial(Placeholders, fit=self._fit, run_probe=run_probe))
        self._shows_tools = has_tools and TOOL_NAME in (self._prompt_with(TOOL) or "")
        self._hidden_names = hidden_names(self._prompt_with) if self._shows_tools else set()

        self._plain_text = PlainText(NO_MARKERS, NO_MARKERS)
        if not trusts_tokens:
            markers = markers_of(source, tokenizer.control_tokens)
            self._plain_text = PlainText(markers, turn_markers_of(markers, tokenizer, turn, self._prompt_for))

    def render(
        self,
        conversation: Any,
        tools: Any,
        variables: Mapping[str, Any],
        call_format: CallFormat,
        must_show_tools: bool,
        sees_with: "ImageProcessor | None" = None,
    ) -> str | None:
        """The prompt, with `MARK` in each marker that is only text. None if it does not show tools that it must.

        `sees_with` is for a conversation with the tags of images. The prompt has those tags too.
        """
        messages = self._with_known_roles([self._plain_text.message(each) for each in read_messages(conversation)])
        given_tools = self._no_tools if tools is None else self._read_tools(tools)
        variables = self._plain_text.variables(variables)
        placeholders = self._placeholders_for(type(sees_with)) if sees_with else None
        if placeholders:
            messages = list(map(placeholders.message, messages))
            given_tools, variables = placeholders.data(given_tools), placeholders.variables(variables)

        def render_with(fit: Fit, tools: Any) -> str:
            run_template: RunTemplate = partial(self._run, tools=tools, variables=variables)
            if placeholders:
                run_template = partial(placeholders.run, run_template)
            return fit.render(messages, run_template, bool(variables["continue_final_message"]))

        refusals = []
        for fit, tools in self._attempts(replace(self._fit, call_format=call_format), given_tools):
            try:
                prompt = render_with(fit, tools)
                break
            except InvalidRequestError as refusal:
                refusals.append(refusal)
        else:
            raise InvalidRequestError(str(refusals[0]).replace(MARK, ""), refusals[0].parameter)

        # The request's variables may make a template show tools that the probe did not see.
        if tools and must_show_tools and not self._shows_tools and prompt == render_with(fit, self._no_tools):
            return None
        return prompt

    def _shows_a_question(self) -> bool:
        return bool(ANY_TEXT.search(self._prompt_with_tools(None) or self._prompt_with_tools([]) or ""))

    def _read_tools(self, tools: Any) -> Any:
        tools = self._plain_text.data(read_tools(tools))
        if self._hidden_names and isinstance(tools, list):
            return [with_names_marked(tool, self._hidden_names) for tool in tools]
        return tools

    def _attempts(self, fit: Fit, tools: Any) -> Iterator[tuple[Fit, Any]]:
        """Each changes more than the one before, and is made only if the template has refused that."""
        yield fit, tools
        if tools and isinstance(tools, list):
            tools = [repair_tool(tool, lambda each: self._prompt_with(each) is not None) for tool in tools]
            yield fit, tools
        yield fit.with_need(_LAST_RESORT), tools

    def _with_known_roles(self, messages: list[Message]) -> list[Message]:
        """A message in a role that the template would drop or refuse becomes the user's, under the role's name."""
        examples = {message["role"]: message for message in messages if message["role"] not in ROLES}
        unknown = {role for role, message in examples.items() if not self._prober.shows(message)}
        return [
            {"role": "user", "content": f"{each['role']}: {each['content']}"} if each["role"] in unknown else each
            for each in messages
        ]

    def _run(self, messages: list[Message], tools: Any, variables: Mapping[str, Any]) -> str:
        if self._needs_parts:
            messages = [each | {"content": _in_parts(each["content"])} for each in messages]
        options = {"tools": tools, "chat_template": self._chat_template, **variables}
        return str(self._processor.apply_chat_template(messages, tokenize=False, **options))

    def _run_probe(self, messages: list[Message], tools: Any) -> str:
        try:
            return self._run(messages, tools, {"add_generation_prompt": True})
        # A registered processor may refuse a history with any exception.
        except Exception as error:
            raise InvalidRequestError(str(error), "messages") from error

    def _prompt_with(self, tool: Tool) -> str | None:
        return self._prompt_with_tools([tool])

    def _prompt_with_tools(self, tools: list[Tool] | None) -> str | None:
        try:
            return self._run_probe(history("user"), tools)
        except InvalidRequestError:
            return None

    def _prompt_for(self, outline: str) -> str:
        return self._prober.render(self._fit, history(outline)) or ""


def _in_parts(content: str | Parts) -> Parts:
    return Parts([{"type": "text", "text": content}]) if isinstance(content, str) else content
