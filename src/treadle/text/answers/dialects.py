"""Chooses how an answer is read: by the markers in the model's chat template, or by vLLM's names for its parsers."""

from dataclasses import replace

from treadle.errors import ConfigError
from treadle.text.answers import calls
from treadle.text.answers.harmony import HarmonyTurn
from treadle.text.answers.tools import ToolUse
from treadle.text.answers.turn import Tags, Turn

_THINK = Tags("<think>", "</think>")
_REASONING = {
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
    "mistral": Tags("[THINK]", "[/THINK]"),
    "gemma4": Tags("<|channel>thought", "<channel|>"),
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
# The first that a template holds decides.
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
    """Its `calls` is None if the format of calls is unknown and none is forced."""
    name = tool_call_parser or next((name for sign, name in _SIGNS_OF_CALLS.items() if sign in template), None)
    if name == "openai" or reasoning_parser == "openai_gptoss":
        # A message that is being continued has its header already.
        kind = Turn if "<|message|>" in prompt.rpartition("<|start|>")[2] else HarmonyTurn
        return kind(calls=calls.HERMES, tools=tools)
    call_format = _CALLS[name] if name else calls.HERMES if tools.choice == "required" else None
    if call_format is calls.MISTRAL and "[ARGS]" in template:
        call_format = calls.MISTRAL_ARGS
    if call_format and call_format.is_single:
        tools = replace(tools, parallel=False)
    written = (tags for tags in _REASONING.values() if tags and (tags.opening in template or tags.closing in template))
    tags = _REASONING[reasoning_parser] if reasoning_parser else next(written, None)
    # A template turns reasoning off by closing it in the prompt.
    if not tags or prompt.rstrip().endswith(tags.closing):
        return Turn(calls=call_format, tools=tools)
    return Turn(tags, prompt.rstrip().endswith(tags.opening), call_format, tools)
