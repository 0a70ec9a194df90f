"""Gives a request's conversation to the chat renderer, under the server's settings."""

from treadle.errors import InvalidRequestError
from treadle.frontend.chat import RenderedChat, TemplateIgnoresToolsError
from treadle.frontend.conversation.pictures import KnownPictures, has_images
from treadle.server.fields import Json
from treadle.server.protocol import ChatOptions, Message
from treadle.server.report import Report
from treadle.server.service import Service
from treadle.server.tools import OfferedTools
from treadle.text.answers.tools import ToolUse


def carries_images(messages: list[Message]) -> bool:
    """Rendering them may then wait for a fetch, or for the encoder to load."""
    return has_images([{"role": each.role, "content": each.content, **(each.model_extra or {})} for each in messages])


class ChatInput:
    """A request's tools and options, with which messages are rendered."""

    def __init__(self, service: Service, options: ChatOptions, report: Report) -> None:
        self._service = service
        self._options = options
        self._report = report
        self._known_pictures: KnownPictures = {}
        self.tools = OfferedTools(options.functions if options.uses_functions else options.tools, report)
        choice = options.function_call if options.uses_functions else options.tool_choice
        is_parallel = options.parallel_tool_calls is not False and not options.uses_functions
        self._tool_use = ToolUse.from_request(
            self.tools.functions, self.tools.choice(choice), is_parallel, may_relax=not report.is_strict
        )

    def render(self, messages: list[Message]) -> RenderedChat:
        conversation = [message.model_dump(exclude_unset=True) for message in messages]
        try:
            chat = self._render(conversation, self.tools.functions or None, self._tool_use)
        except TemplateIgnoresToolsError:
            obstacle = "the model's chat template ignores them. Start the server with a --chat-template that does not"
        else:
            if self._tool_use.choice != "auto" or chat.turn.calls:
                return chat
            obstacle = "the model's format of calls is not known. Start the server with a --tool-call-parser"
        if not self._service.settings.ignore_unsupported_tools:
            raise InvalidRequestError(f"tools cannot be used: {obstacle}, or with --ignore-unsupported-tools", "tools")
        self._report.note("tools")
        return self._render(conversation, None, ToolUse())

    def _render(self, conversation: list[Json], tools: list[Json] | None, tool_use: ToolUse) -> RenderedChat:
        settings = self._service.settings
        options = self._options
        variables = settings.chat_template_kwargs | _effort_variables(options) | (options.chat_template_kwargs or {})
        is_continued = bool(options.continue_final_message)
        opens_a_turn = not is_continued if options.add_generation_prompt is None else options.add_generation_prompt
        chat = self._service.engine.front_end.chat.render(
            conversation,
            tools=tools,
            tool_use=tool_use,
            tool_call_parser=settings.tool_call_parser,
            chat_template=settings.chat_template,
            chat_template_kwargs=variables,
            add_generation_prompt=opens_a_turn,
            continue_final_message=is_continued,
            mm_processor_kwargs=options.mm_processor_kwargs,
            known_pictures=self._known_pictures,
        )
        if chat.omissions:
            self._report.note("tool_result.image")
        return chat


def _effort_variables(options: ChatOptions) -> Json:
    effort = options.reasoning_effort
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
