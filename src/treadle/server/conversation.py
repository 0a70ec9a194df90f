"""The one path from messages and tools to a prompt, and to the shape of its answer."""

import json
from typing import Any

from treadle.errors import InvalidRequestError
from treadle.server.protocol import ChatOptions, Json, Message
from treadle.server.service import Service
from treadle.text.answers.calls import HERMES, CallFormat
from treadle.text.answers.dialects import turn_after
from treadle.text.answers.tools import ToolUse
from treadle.text.answers.turn import Turn
from treadle.text.chat_template import text_of


def render_chat(service: Service, messages: list[Message], options: ChatOptions) -> tuple[str, Turn]:
    engine, settings = service.engine, service.settings
    use = ToolUse.from_request(options.tools or [], options.tool_choice, options.parallel_tool_calls is not False)
    tools = [_with_defaults(tool) for tool in options.tools or ()] or None
    conversation, is_continued = list(map(_for_template, messages)), bool(options.continue_final_message)
    variables = settings.chat_template_kwargs | _effort_variables(options) | (options.chat_template_kwargs or {})

    def render(offered: list[Json] | None) -> str:
        return engine._requests.render(
            conversation,
            variables,
            tools=offered,
            chat_template=settings.chat_template,
            add_generation_prompt=not is_continued
            if options.add_generation_prompt is None
            else options.add_generation_prompt,
            continue_final_message=is_continued,
        )

    template = engine.get_tokenizer().get_chat_template(settings.chat_template, tools)
    parsers = engine.args.reasoning_parser, settings.tool_call_parser
    if "tool_calls" not in template:
        written = turn_after("", template, *parsers, use).calls or HERMES
        conversation = [_with_calls_as_content(message, written) for message in conversation]
    text = render(tools)
    turn = turn_after(text, template, *parsers, use)
    if use.choice == "auto" and ((is_ignored := text == (without := render(None))) or not turn.calls):
        if not settings.ignore_unsupported_tools:
            cause = (
                "the model's chat template ignores them. Start the server with a --chat-template that does not"
                if is_ignored
                else "the model's format of calls is not known. Start the server with a --tool-call-parser"
            )
            raise InvalidRequestError(f"tools cannot be used: {cause}, or with --ignore-unsupported-tools", "tools")
        text, turn = without, turn_after(without, template, *parsers, ToolUse())
    return text, turn


def _with_defaults(tool: Json) -> Json:
    """Some templates fail on a tool without these."""
    function = {name: value for name, value in tool["function"].items() if value is not None}
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {"type": "function", "function": function}


def _with_calls_as_content(message: Json, written: CallFormat) -> Json:
    """A template such as SmolLM3's offers tools, but expects an earlier call in the text of its turn."""
    if not isinstance(given := message.get("tool_calls"), list) or not given:
        return message
    calls = []
    for call in given:
        match call:
            case {"function": {"name": str(name), "arguments": arguments}}:
                calls.append((name, arguments or "{}" if isinstance(arguments, str) else json.dumps(arguments)))
            case _:
                raise InvalidRequestError("a tool call in messages needs a function's name and arguments", "messages")
    return message | {"content": "\n".join(filter(None, [text_of(message.get("content")), written.write(calls)]))}


def _effort_variables(options: ChatOptions) -> Json:
    effort = options.reasoning_effort
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def _for_template(message: Message) -> dict[str, Any]:
    given = message.model_dump(exclude_unset=True)
    fields = {name: value for name, value in given.items() if value is not None or name == "content"}
    # OpenAI's newer name, which templates do not know.
    if fields["role"] == "developer":
        fields["role"] = "system"
    if reasoning := fields.get("reasoning") or fields.get("reasoning_content"):
        fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
        # gpt-oss's name for it. Its template takes the content before a call for reasoning, and refuses to have both.
        if not (fields.get("content") and fields.get("tool_calls")):
            fields.setdefault("thinking", reasoning)
    return fields
