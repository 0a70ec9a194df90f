"""The schemas of whole replies. The routes write their JSON by hand, so a test checks real replies against these."""

from treadle.server.fields import Json
from treadle.server.openapi.shapes import a_field, a_list, an_object, one_of, or_null


def _count(description: str) -> Json:
    return a_field("integer", description)


def _text(description: str) -> Json:
    return a_field("string", description)


def _kind(name: str) -> Json:
    return one_of([name], "This says what kind of object it is.")


_ID = {"id": _text("This is unique to the reply.")}
_MODEL = {"model": _text("This names the model or the adapter that answered.")}
_CREATED = _count("This is when the request arrived, in seconds since 1970.")
_ENVELOPE = _ID | _MODEL | {"created": _CREATED}
_PROMPT_TOKENS = _count("The prompts had this many tokens.")
_GENERATED_TOKENS = _count("The model wrote this many tokens.")
_CACHED_TOKENS = _count("This many of the prompts' tokens came from the prefix cache.")
_TOTAL_TOKENS = _count("This is the sum of the tokens that were read and written.")
_COUNTS = {"prompt_tokens": _PROMPT_TOKENS, "completion_tokens": _GENERATED_TOKENS, "total_tokens": _TOTAL_TOKENS}
_USAGE = "This counts the request's tokens."


def _choices(kind: str, description: str, own_fields: Json) -> Json:
    """A chat's reply and a completion's differ only in what a choice holds."""
    choice = an_object(
        "This is one answer.",
        {
            "index": _count("Choices are numbered from 0, with those of one prompt together."),
            **own_fields,
            "finish_reason": one_of(["stop", "length", "tool_calls", "function_call"], "This says why it ended."),
            "stop_reason": a_field(["string", "integer", "null"], "This is the stop string or token, if one ended it."),
            "logprobs": a_field(["object", "null"], "These are in OpenAI's form, if `logprobs` asked for them."),
        },
        {
            "token_ids": a_list("These are the answer's ids, under `return_token_ids`.", "integer"),
            "prompt_token_ids": a_list("These are the prompt's ids, under `return_token_ids`.", "integer"),
            "prompt_logprobs": a_field("array", "These are in vLLM's form, if `prompt_logprobs` asked for them."),
        },
    )
    details = an_object("This says more about the prompts.", {"cached_tokens": _CACHED_TOKENS})
    fingerprint = "This identifies the weights and settings that decide an answer. It is null until they are hashed."
    return an_object(
        description,
        {
            **_ENVELOPE,
            "object": _kind(kind),
            "choices": a_list("There are `n` answers for each prompt.", choice),
            "usage": an_object(_USAGE, _COUNTS | {"prompt_tokens_details": details}),
            "system_fingerprint": or_null(_text(fingerprint)),
        },
    )


_CHAT_MESSAGE = an_object(
    "This is what the model wrote.",
    {
        "role": one_of(["assistant"], "This says who speaks."),
        "content": or_null(_text("This is the answer, without its reasoning and its tool calls.")),
        "reasoning": or_null(_text("This is what the model thought before it answered.")),
    },
    {
        "tool_calls": a_list("Each has an `id`, and a `function` with its `name` and `arguments` as JSON.", "object"),
        "function_call": a_field("object", "This takes the place of `tool_calls` if the request had `functions`."),
    },
)

_OUTPUT_ITEM = an_object(
    "This is a message, a run of reasoning or a tool call.",
    {
        "id": _text("A later request can refer to the item by this."),
        "type": one_of(["message", "reasoning", "function_call", "custom_tool_call"], "This says what it is."),
        "status": one_of(["completed", "incomplete"], "An item is incomplete if it was cut off."),
    },
    {
        "role": one_of(["assistant"], "This says who speaks, in a message."),
        "content": a_list("A message or reasoning has one part here, with its `text`.", "object"),
        "summary": a_list("This is empty, since reasoning comes whole.", "object"),
        "call_id": _text("The output of a call refers to it by this."),
        "name": _text("This names the tool that is called."),
        "namespace": _text("This is the tool's namespace, if it has one."),
        "arguments": _text("These are a function's arguments, as JSON."),
        "input": _text("This is the text for a custom tool."),
    },
)
_REPEATED_FIELDS = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"),
    *("temperature", "text", "tool_choice", "tools", "top_p", "truncation"),
)
_RESPONSE = an_object(
    "An answer in the form of OpenAI's Responses API.",
    {
        "id": _text("Give this as `previous_response_id` to go on with the conversation."),
        **_MODEL,
        "object": _kind("response"),
        "created_at": _CREATED,
        "status": one_of(["completed", "incomplete"], "A response is incomplete if it was cut off."),
        "output": a_list("This is what the model wrote, in order.", _OUTPUT_ITEM),
        "incomplete_details": a_field(["object", "null"], "This has the `reason` if the response is incomplete."),
        "error": a_field("null", "Only the last event of a stream that has failed has an error here."),
        "usage": an_object(
            _USAGE,
            {
                "input_tokens": _PROMPT_TOKENS,
                "input_tokens_details": a_field("object", "Its `cached_tokens` came from the prefix cache."),
                "output_tokens": _GENERATED_TOKENS,
                "output_tokens_details": a_field("object", "Its `reasoning_tokens` were spent on reasoning."),
                "total_tokens": _TOTAL_TOKENS,
            },
        ),
        **{name: {"description": "This repeats the request's field."} for name in _REPEATED_FIELDS},
    },
)

_BLOCK = an_object(
    "This is a text, a run of reasoning or a tool call.",
    {"type": one_of(["text", "thinking", "tool_use"], "This says what it is.")},
    {
        "text": _text("This is the text of the answer."),
        "thinking": _text("This is what the model thought."),
        "signature": _text("This is empty, since reasoning is not signed."),
        "id": _text("The result of a call refers to it by this."),
        "name": _text("This names the tool that is called."),
        "input": a_field("object", "These are the call's arguments."),
    },
)
_STOP_REASONS: list[str | None] = [
    "end_turn",
    "stop_sequence",
    "tool_use",
    "max_tokens",
    "model_context_window_exceeded",
]
_MESSAGE = an_object(
    "An answer in the form of Anthropic's Messages API.",
    {
        **_ID,
        **_MODEL,
        "type": _kind("message"),
        "role": one_of(["assistant"], "This says who speaks."),
        "content": a_list("This is what the model wrote, in order.", _BLOCK),
        "stop_reason": one_of(_STOP_REASONS, "This says why the answer ended."),
        "stop_sequence": or_null(_text("This is the stop sequence, if one ended the answer.")),
        "usage": an_object(
            _USAGE,
            {
                "input_tokens": _count("This many of the prompt's tokens were not in the prefix cache."),
                "cache_read_input_tokens": _CACHED_TOKENS,
                "cache_creation_input_tokens": _count("This is always 0."),
                "output_tokens": _GENERATED_TOKENS,
            },
        ),
    },
)


def _results(description: str, name: str, own_fields: Json, optional: Json | None = None, **others: Json) -> Json:
    """The reply of a pooling route, which lists its results under `name`."""
    common = {
        "index": _count("This is the place of the text or the document in the request, from 0."),
        "truncated": a_field("boolean", "If true, the model read only the start of it, or of its query."),
    }
    result = an_object("This is the result for one text or document.", common | own_fields, optional)
    fields = {"object": _kind("list"), name: a_list("These are the results.", result)}
    return an_object(description, _ENVELOPE | fields | {"usage": an_object(_USAGE, _COUNTS)} | others)


_SCORE = a_field("number", "The better the document suits the query, the higher this is.")
_MODEL_CARD = an_object(
    "This describes a model or an adapter.",
    {
        "id": _text("Requests give this name as their `model`."),
        "object": _kind("model"),
        "created": _count("This is when the server started, in seconds since 1970."),
        "owned_by": _text("This is always `treadle`."),
        "root": _text("This says where its files are, unless the server has renamed the model."),
        "parent": or_null(_text("This names an adapter's base model.")),
        "max_model_len": or_null(_count("A prompt and its answer may have this many tokens together.")),
        "routes": a_list("It can serve these routes.", "string"),
        "input_modalities": a_list("These are `text` and, for a model that can see, `image`.", "string"),
        "status": one_of(["loaded", "unloaded", "failed"], "A request for a model that is unloaded loads it."),
    },
)

REPLY_SCHEMAS = {
    "ChatReply": _choices("chat.completion", "The answers to a conversation.", {"message": _CHAT_MESSAGE}),
    "CompletionReply": _choices(
        "text_completion", "The continuations of the prompts.", {"text": _text("This is what the model wrote.")}
    ),
    "ResponsesReply": _RESPONSE,
    "DeletionReply": an_object(
        "A response has been deleted.",
        {
            "id": _text("This was the response's id."),
            "object": _kind("response"),
            "deleted": a_field("boolean", "This is always true."),
        },
    ),
    "MessagesReply": _MESSAGE,
    "TokenCountReply": an_object("The size of a prompt.", {"input_tokens": _count("The prompt has this many tokens.")}),
    "EmbeddingReply": _results(
        "A vector for each text, in the order given.",
        "data",
        {
            "object": _kind("embedding"),
            "embedding": a_field(["array", "string"], "This is a list of numbers, or float32 bytes in base64."),
        },
    ),
    "RerankReply": _results(
        "The documents, with the best first.",
        "results",
        {"relevance_score": _SCORE},
        {"document": a_field("object", "This has the document's `text`, unless `return_documents` is false.")},
        meta=a_field("object", "This repeats the count of tokens, in Cohere's form."),
    ),
    "ScoreReply": _results(
        "A score for each document, in the order given.", "data", {"object": _kind("score"), "score": _SCORE}
    ),
    "ClassifyReply": _results(
        "A label for each text, in the order given.",
        "data",
        {
            "label": _text("This is the likeliest label."),
            "probs": a_list("These are the probabilities of all the labels, in the model's order.", "number"),
            "num_classes": _count("The model has this many labels."),
        },
    ),
    "ModelsReply": an_object(
        "All that this server offers.",
        {"object": _kind("list"), "data": a_list("There is an entry for each name.", _MODEL_CARD)},
    ),
    "ModelReply": _MODEL_CARD,
    "TokenizeReply": an_object(
        "The ids of a text or a conversation.",
        {
            "tokens": a_list("These are the ids.", "integer"),
            "count": _count("There are this many ids."),
            "max_model_len": _count("The model's context holds this many tokens."),
            "token_strs": or_null(a_list("These are the tokens as spelt, under `return_token_strs`.", "string")),
        },
    ),
    "DetokenizeReply": an_object("The text of some ids.", {"prompt": _text("This is the text.")}),
    "TokenizerReply": an_object(
        "The tokenizer's settings. Each special token, such as `eos_token`, has a field too.",
        {
            "chat_template": or_null(_text("This is the Jinja template that renders a conversation.")),
            "model_max_length": _count("The model's context holds this many tokens."),
        },
    )
    | {"additionalProperties": True},
    "HealthReply": an_object("The server is well.", {"status": one_of(["ok"], "It can take requests.")}),
}
