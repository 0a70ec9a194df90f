"""The bodies that the routes accept. Ranges are left to SamplingParams, which the Python API shares."""

from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from treadle.errors import InvalidRequestError
from treadle.sampling_params import SamplingParams
from treadle.server.fields import Body, Json, Objects, Strings, TokenIds, only
from treadle.server.foreign_fields import SYNONYMS, TEMPLATES, UNSUPPORTED
from treadle.server.history import json_text
from treadle.server.settings import MAX_MESSAGES, MAX_TOKENIZE_CHARACTERS

# With these for max_tokens, clients of llama.cpp, Ollama and LM Studio ask for no limit.
_UNLIMITED = (-1, -2)
_ANY_JSON = {"json_object": True}


class StreamOptions(Body):
    """What a stream says about usage."""

    ignored = frozenset({"include_obfuscation"})

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = Field(default=None, description="Put the usage so far in every chunk.")


class SamplingRequest(Body):
    """The fields of every route that generates."""

    synonyms: ClassVar = SYNONYMS
    unsupported: ClassVar = UNSUPPORTED
    ignored = frozenset(
        {
            "cache_control",
            "metadata",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    )

    model: str | None = None
    stream: bool | None = None
    cache_salt: str | None = Field(
        default=None, description="Share cached prefixes, and text to draft from, only with requests of the same salt."
    )
    priority: int | None = Field(default=None, description="Lower is sooner, under --scheduling-policy priority.")
    response_format: Json | None = Field(default=None, description="Of the type text, json_object or json_schema.")
    structured_outputs: Json | None = Field(
        default=None, description="One of json, json_object, regex, choice and grammar."
    )
    max_completion_tokens: int | None = Field(default=None, description="Takes the place of max_tokens.")

    max_tokens: int | None = Field(default=None, description="0 scores the prompt only.")
    min_tokens: int | None = None
    thinking_token_budget: int | None = Field(default=None, description="Reasoning is closed after this many tokens.")
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Strings | None = None
    stop: str | Strings | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = Field(default=None, description="Keep only so many of the last tokens.")


class GenerationRequest(SamplingRequest):
    """The fields that chats and completions have in common."""

    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = Field(
        default=None, description="Add the prompt's and the answer's ids to each choice."
    )
    n: int | None = None
    detokenize: bool | None = None
    echo: bool | None = None
    prompt_logprobs: int | None = None
    num_beams: int | None = None
    num_beam_groups: int | None = None
    diversity_penalty: float | None = None
    length_penalty: float | None = None
    stop_criteria: Literal["early", "heuristic", "never"] | None = None

    def sampling_fields(self) -> dict[str, Any]:
        """Those that the request gives, with the values that only the protocols allow put in our terms."""
        given = {
            each.name: getattr(self, each.name) for each in fields(SamplingParams) if each.name in self.model_fields_set
        }
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        if given.get("max_tokens") in _UNLIMITED:
            given["max_tokens"] = None
        if given.get("top_p") == 0:
            given |= {"top_p": 1, "temperature": 0}
        if self.stop is not None:
            given["stop"] = [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]
        if wanted := self._shape():
            given["structured_outputs"] = wanted
        return given

    def own_names(self) -> dict[str, str]:
        """Of the sampling parameters that this request gives under another name."""
        others = {
            "max_tokens": "max_completion_tokens",
            "structured_outputs": "response_format",
            "logprobs": "top_logprobs",
        }
        return {name: own for name, own in others.items() if getattr(self, own, None) not in (None, {"type": "text"})}

    @property
    def has_strict_format(self) -> bool:
        """Whether the answer's schema has to be enforced whole."""
        return bool(self._format_definition().get("strict"))

    def _shape(self) -> Json | None:
        """Clients that serve several servers ask for it in both ways, or for any JSON beside a schema."""
        from_format = self._format_as_structured_outputs()
        if from_format is None or self.structured_outputs is None:
            return from_format or self.structured_outputs
        if self.structured_outputs in (from_format, _ANY_JSON):
            return from_format
        if from_format == _ANY_JSON and "json" in self.structured_outputs:
            return self.structured_outputs
        raise InvalidRequestError("response_format cannot go with structured_outputs", "response_format")

    def _format_definition(self) -> Json:
        """Chat completions nest the schema and its options, and other protocols have them beside the type."""
        given = self.response_format or {}
        nested = given.get("json_schema")
        return given | nested if isinstance(nested, dict) else given

    def _format_as_structured_outputs(self) -> Json | None:
        if not self.response_format:
            return None
        match self.response_format.get("type"), self._format_definition():
            case "text", _:
                return None
            case "json_schema", {"schema": dict(schema)}:
                return {"json": schema}
            case "json_object", {"schema": dict(schema)} if schema:
                return {"json": schema}
            # The protocol also lets a format have a name and no schema.
            case ("json_object", given) | ("json_schema", {"name": _} as given) if not given.get("schema"):
                return _ANY_JSON
        raise InvalidRequestError(
            "response_format must be of the type text, json_object, or json_schema with a schema", "response_format"
        )


class CompletionRequest(GenerationRequest):
    """Prompts to continue or to score."""

    prompt: str | TokenIds | Strings | Annotated[list[TokenIds], Field(fail_fast=True)]
    logprobs: int | None = Field(
        default=None, description="How many of the likeliest tokens to list beside the chosen one."
    )
    add_special_tokens: bool | None = Field(default=None, description="For text prompts; true by default.")
    best_of: Any = Field(default=None, description="Draw so many, and return the n that are likeliest for each token.")
    suffix: Any = Field(default=None, description="The text after the gap, for a model that fills in the middle.")


class Message(BaseModel):
    """Other fields go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: str | Objects | None = Field(default=None, description="A text, or parts such as text and image_url.")

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        """LangChain lets a part be a bare string, and some clients send a tool's result as an object."""
        if isinstance(content, dict):
            return [content] if "type" in content else json_text(content)
        if not isinstance(content, list):
            return content
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]


Messages = Annotated[list[Message], Field(fail_fast=True, max_length=MAX_MESSAGES)]


class ChatOptions(Body):
    """What decides how a conversation is rendered."""

    add_generation_prompt: bool | None = Field(
        default=None, description="True by default, unless a message is continued."
    )
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = Field(default=None, description="Variables for the chat template.")
    mm_processor_kwargs: Json | None = Field(
        default=None, description="For images: values that replace those of preprocessor_config.json."
    )
    tools: Objects | None = None
    tool_choice: str | Json | None = Field(
        default=None, description="required, or a named tool, is enforced by grammar."
    )
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    functions: Objects | None = Field(default=None, description="The older form of tools.")
    function_call: str | Json | None = Field(default=None, description="The older form of tool_choice.")

    @property
    def uses_functions(self) -> bool:
        return bool(self.functions) and not self.tools


class ChatRequest(GenerationRequest, ChatOptions):
    """A conversation to answer."""

    messages: Messages
    logprobs: bool | None = None
    top_logprobs: int | None = None
    modalities: Annotated[Any, only(["text"])] = Field(
        default=None, description="Of the answer. Only text is supported."
    )


class TokenizeRequest(ChatOptions):
    """A text or a conversation to turn into ids."""

    unsupported: ClassVar = TEMPLATES

    model: str | None = None
    prompt: str | None = Field(default=None, max_length=MAX_TOKENIZE_CHARACTERS)
    messages: Messages | None = None
    add_special_tokens: bool | None = Field(default=None, description="For `prompt`; true by default.")
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    """Ids to turn into text."""

    model: str | None = None
    tokens: TokenIds
