"""Chooses how an answer is read: by the markers in the model's chat template, or by vLLM's names for its parsers."""

from dataclasses import replace

from treadle.errors import ConfigError
from treadle.text.answers import calls
from treadle.text.answers.harmony import HarmonyTurn
from treadle.text.answers.tools import ToolUse
from treadle.text.answers.turn import Tags, Turn

_THINK = Tags("<think>", "</think>")
_GEMMA_THOUGHT = Tags("<|channel>thought", "<channel|>")
_REASONING = {
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
    "mistral": Tags("[THINK]", "[/THINK]"),
    "gemma4": _GEMMA_THOUGHT,
    "openai_gptoss": None,
    "none": None,
}
_CALLS = {
    "hermes": calls.HERMES,
    "qwen3_coder": calls.QWEN_XML,
    "qwen3_xml": calls.QWEN_XML,
    "llama3_json": calls.LLAMA3,
    "mistral": calls.MISTRAL,
    "lfm2": calls.LFM2,
    "gemma4": calls.GEMMA4,
    "openai": None,
}
# Texts in a chat template that show its parser of calls. They are tried in this order.
_SIGNS_OF_CALLS = {
    "<|channel|>": "openai",
    "<|tool_call>": "gemma4",
    "<parameter=": "qwen3_xml",
    "<tool_call>": "hermes",
    "[TOOL_CALLS]": "mistral",
    "<|tool_call_start|>": "lfm2",
    "List of tools: ": "lfm2",
    "ipython": "llama3_json",
}


def check_parser_names(reasoning_parser: str | None = None, tool_call_parser: str | None = None) -> None:
    for flag, name, known in (
        ("reasoning_parser", reasoning_parser, _REASONING),
        ("tool_call_parser", tool_call_parser, _CALLS),
    ):
        if name is not None and name not in known:
            raise ConfigError(f"{flag}={name!r} is not supported; choose from {', '.join(known)}")


def turn_after(
    prompt: str, template: str, reasoning_parser: str | None, tool_call_parser: str | None, tools: ToolUse
) -> Turn:
    """The shape of the answer to this rendered prompt.

    Its `calls` is None if the model's format of calls is unknown, unless a call is required.
    """
    call_parser = tool_call_parser or _call_parser_of(template)
    if call_parser == "openai" or reasoning_parser == "openai_gptoss":
        _, _, last_message = prompt.rpartition("<|start|>")
        # A message that is being continued has its header already.
        kind = Turn if "<|message|>" in last_message else HarmonyTurn
        return kind(calls=calls.HERMES, tools=tools)
    call_format = _call_format(call_parser, template, tools)
    if call_format and call_format.is_single:
        tools = replace(tools, parallel=False)
    tags = _REASONING[reasoning_parser] if reasoning_parser else _reasoning_tags_of(template)
    turn = Turn(calls=call_format, tools=tools)
    if tags == _GEMMA_THOUGHT:
        # Gemma 4 also opens its channel after its content, and writes either marker alone.
        turn = replace(turn, asides=tags, strays=("<|channel>", "<channel|>"))
    prompt = prompt.rstrip()
    # A template turns reasoning off by closing it in the prompt.
    if not tags or prompt.endswith(tags.closing):
        return turn
    return replace(turn, reasoning=tags, is_open=prompt.endswith(tags.opening))


def marks_reasoning(template: str, reasoning_parser: str | None) -> bool:
    """Whether an answer may have reasoning, even if the template turns that off by default."""
    if reasoning_parser:
        return reasoning_parser != "none"
    return _call_parser_of(template) == "openai" or _reasoning_tags_of(template) is not None


def _call_parser_of(template: str) -> str | None:
    for sign, name in _SIGNS_OF_CALLS.items():
        if sign in template:
            return name
    return None


def _reasoning_tags_of(template: str) -> Tags | None:
    for tags in _REASONING.values():
        if tags and (tags.opening in template or tags.closing in template):
            return tags
    return None


def _call_format(call_parser: str | None, template: str, tools: ToolUse) -> calls.CallFormat | None:
    if call_parser is None:
        # A grammar can make any model write a required call, so any format will do.
        return calls.HERMES if tools.choice == "required" else None
    if call_parser == "mistral" and "[ARGS]" in template:
        return calls.MISTRAL_ARGS
    return _CALLS[call_parser]
