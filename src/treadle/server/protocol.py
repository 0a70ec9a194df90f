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
    """If true, a last chunk has the counts of tokens for the whole request."""
    continuous_usage_stats: bool | None = None
    """If true, every chunk has the counts of tokens so far."""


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
    """This names one of `/v1/models`. Without it, the request goes to the first model that can serve it."""
    stream: bool | None = None
    """If true, the answer comes in pieces as it is written, as server-sent events."""
    cache_salt: str | None = None
    """The request shares cached prefixes, and text to draft from, only with requests of the same salt."""
    priority: int | None = None
    """A request with a lower number is served sooner, under `--scheduling-policy priority`."""
    response_format: Json | None = None
    """This holds the answer to a form. Its `type` is `text`, `json_object` or `json_schema`.
    A schema goes in `{"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}`.
    """
    structured_outputs: Json | None = None
    """This holds the answer to exactly one of `json` (a schema), `json_object`, `regex`, `choice` and `grammar`."""
    max_completion_tokens: int | None = None
    """This is OpenAI's newer name for `max_tokens`, and wins if both are given."""

    max_tokens: int | None = None
    """The answer ends after this many tokens. -1 lets it fill the context, and 0 only scores the prompt.
    By default a completion gets 16 tokens, and a chat the rest of the context.
    """
    min_tokens: int | None = None
    """The tokens that would end the answer are banned until it has this many."""
    thinking_token_budget: int | None = None
    """The model's reasoning is closed after this many tokens."""
    temperature: float | None = None
    """Higher values make the answer more random, and 0 always takes the likeliest token.
    The default is the model's own, or else 1.
    """
    top_p: float | None = None
    """Only the likeliest tokens whose probabilities add up to this share are drawn from. 1 keeps all."""
    top_k: int | None = None
    """Only this many of the likeliest tokens are drawn from. 0 or -1 keeps all."""
    min_p: float | None = None
    """A token is left out if its probability is below this share of the likeliest token's."""
    seed: int | None = None
    """The same seed gives the same answer to the same request, whatever else the server is doing."""
    presence_penalty: float | None = None
    """This is taken from the logit of each token that the answer already has. It lies between -2 and 2."""
    frequency_penalty: float | None = None
    """This is taken from a token's logit for each time that the answer has it. It lies between -2 and 2."""
    repetition_penalty: float | None = None
    """A value above 1 makes the tokens of the prompt, and of the answer so far, less likely."""
    no_repeat_ngram_size: int | None = None
    """No run of this many tokens may occur twice. 0 allows any."""
    logit_bias: dict[str, float] | None = None
    """This maps token ids to numbers that are added to their logits. Each is clamped to ±100."""
    allowed_token_ids: TokenIds | None = None
    """The answer may have only the tokens with these ids."""
    bad_words: Strings | None = None
    """The model may not write these words."""
    stop: str | Strings | None = None
    """The answer ends before this string, or before the first of these strings that it writes."""
    stop_token_ids: TokenIds | None = None
    """The answer ends at any of these tokens, which is left out of its text."""
    ignore_eos: bool | None = None
    """If true, the model's own end tokens do not end the answer."""
    include_stop_str_in_output: bool | None = None
    """If true, the stop string that ended the answer stays in its text."""
    skip_special_tokens: bool | None = None
    """If false, special tokens are kept in the answer's text."""
    truncate_prompt_tokens: int | None = None
    """Only this many of the prompt's last tokens are kept. -1 keeps as many as leave room for the answer."""


class GenerationRequest(SamplingRequest):
    """The fields that chats and completions have in common."""

    stream_options: StreamOptions | None = None
    """This chooses what a stream says about the number of tokens used."""
    return_token_ids: bool | None = None
    """If true, the reply also has the token ids of the prompt and of each answer."""
    n: int | None = None
    """This many answers are returned for each prompt. The default is 1."""
    detokenize: bool | None = None
    """If false, the answer's tokens are not turned into text. Use it with `return_token_ids`."""
    echo: bool | None = None
    """If true, the prompt and its log-probabilities are put before the answer."""
    prompt_logprobs: int | None = None
    """This asks for the log-probability of each token of the prompt, and of so many of the likeliest in its place."""
    num_beams: int | None = None
    """A value above 1 searches with this many beams instead of sampling, and returns the best `n`."""
    num_beam_groups: int | None = None
    """The beams are split into this many groups, which `diversity_penalty` keeps apart. It must divide `num_beams`."""
    diversity_penalty: float | None = None
    """A token loses this much for each beam of an earlier group that chose it in the same step."""
    length_penalty: float | None = None
    """A beam's score is its log-probability divided by its length to this power. The default is 1."""
    stop_criteria: Literal["early", "heuristic", "never"] | None = None
    """This says when a beam search ends, once enough beams have finished. `early` ends it at once.
    `heuristic`, the default, waits until no beam can win at its present length, and `never` at any length.
    """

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
    """This is the text to continue, or its token ids, or a list of either."""
    logprobs: int | None = None
    """This asks for the log-probability of each chosen token, and of so many of the likeliest. -1 lists all."""
    add_special_tokens: bool | None = None
    """If false, a text prompt does not get the tokenizer's special tokens, such as the one that begins a text."""
    best_of: Any = None
    """This many answers are drawn, and the `n` with the best mean log-probability are returned. It cannot stream."""
    suffix: Any = None
    """This is the text after a gap, for a model that can fill in the middle. The prompt is the text before it."""


class Message(BaseModel):
    """One message. Its other fields, such as `tool_calls` and `tool_call_id`, go to the chat template."""

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    role: str
    """This says who speaks: usually `system`, `developer`, `user`, `assistant` or `tool`."""
    content: str | Objects | None = None
    """This is a text, or a list of parts such as `{"type": "text", "text": ...}`.
    An image is the part `{"type": "image_url", "image_url": {"url": ...}}`.
    """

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

    add_generation_prompt: bool | None = None
    """If true, the prompt ends by opening the assistant's turn. That is the default, unless a message is continued."""
    continue_final_message: bool | None = None
    """If true, the model goes on with the last message instead of answering it."""
    chat_template_kwargs: dict[str, Any] | None = None
    """These variables are given to the chat template, such as `enable_thinking`."""
    mm_processor_kwargs: Json | None = None
    """For images, these values replace those of the model's `preprocessor_config.json`."""
    tools: Objects | None = None
    """These are the tools that the model may call.
    Each is like `{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}`.
    """
    tool_choice: str | Json | None = None
    """With `auto` the model decides whether to call a tool. `none` forbids a call, and `required` enforces one.
    To enforce a call of one tool, give `{"type": "function", "function": {"name": ...}}`.
    """
    parallel_tool_calls: bool | None = None
    """If false, an answer has at most one tool call."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    """This tells the chat template how hard the model should reason. `none` turns reasoning off."""
    functions: Objects | None = None
    """This is the older form of `tools`: a list of functions, each with a `name` and `parameters`."""
    function_call: str | Json | None = None
    """This is the older form of `tool_choice`, which goes with `functions`."""

    @property
    def uses_functions(self) -> bool:
        return bool(self.functions) and not self.tools


class ChatRequest(GenerationRequest, ChatOptions):
    """A conversation to answer."""

    messages: Messages
    """This is the conversation so far, with the oldest message first."""
    logprobs: bool | None = None
    """If true, the reply has the log-probability of each token of the answer."""
    top_logprobs: int | None = None
    """This many of the likeliest tokens are listed beside each chosen one; -1 lists all. It needs `logprobs`."""
    modalities: Annotated[Any, only(["text"])] = None
    """These are the kinds of output that are wanted. Only `["text"]` is supported."""


class TokenizeRequest(ChatOptions):
    """A text or a conversation to turn into ids."""

    unsupported: ClassVar = TEMPLATES

    model: str | None = None
    """This names one of `/v1/models`. Without it, the request goes where a completion would."""
    prompt: str | None = Field(default=None, max_length=MAX_TOKENIZE_CHARACTERS)
    """This is the text to turn into ids. Give either this or `messages`."""
    messages: Messages | None = None
    """This conversation is rendered with the chat template, and then turned into ids."""
    add_special_tokens: bool | None = None
    """If false, `prompt` does not get the tokenizer's special tokens."""
    return_token_strs: bool | None = None
    """If true, the reply also has each token as the vocabulary spells it."""


class DetokenizeRequest(Body):
    """Ids to turn into text."""

    model: str | None = None
    """This names one of `/v1/models`. Without it, the request goes where a completion would."""
    tokens: TokenIds
    """These are the token ids to turn into text."""
