"""How each route is presented: its group, its title, its reply and its examples."""

from dataclasses import dataclass, field

from treadle.server.catalog.abilities import Ability
from treadle.server.fields import Json

_JSON = "application/json"


@dataclass(frozen=True)
class Operation:
    summary: str
    # What a 200 holds.
    reply: str
    # Its name in REPLY_SCHEMAS. None for a reply of plain text.
    schema: str | None = field(default=None, kw_only=True)
    # Bodies by their titles. Each gets the name of a model that can serve it, if `names_model`.
    examples: dict[str, Json] = field(default_factory=dict)
    ability: Ability | None = None
    needs_chat_template: bool = False
    names_model: bool = True
    media_types: tuple[str, ...] = (_JSON,)


@dataclass(frozen=True)
class Group:
    name: str
    description: str
    # By method and path.
    operations: dict[str, Operation]


_JSON_OR_EVENTS = (_JSON, "text/event-stream")
_QUESTION = "Name three fabrics."
_MESSAGES = [{"role": "user", "content": _QUESTION}]
_CHAT = {"messages": _MESSAGES, "max_tokens": 32}
_QUERY = "What is a loom?"
_DOCUMENTS = ["Paris is in France.", "A loom weaves cloth."]

_RERANK = Operation(
    "Rank documents",
    "`results` has an `index` and a `relevance_score` for each document, with the best first.",
    {"Two documents": {"query": _QUERY, "documents": _DOCUMENTS}},
    "score",
    schema="RerankReply",
)
_SCORE = Operation(
    "Score pairs of texts",
    "`data` has a `score` for each document, in the order given.",
    {"Two documents": {"queries": _QUERY, "documents": _DOCUMENTS}},
    "score",
    schema="ScoreReply",
)

_CHATS = {
    "POST /v1/chat/completions": Operation(
        "Answer a conversation",
        "Each of `choices` has a `message` and a `finish_reason`. In a stream, each has a `delta` instead.",
        {
            "A question": _CHAT,
            "A stream": _CHAT | {"max_tokens": 8, "stream": True},
            "One of a few answers": {
                "messages": [{"role": "user", "content": "Is silk a fabric?"}],
                "structured_outputs": {"choice": ["Yes", "No"]},
                "max_tokens": 8,
            },
        },
        "generate",
        needs_chat_template=True,
        media_types=_JSON_OR_EVENTS,
        schema="ChatReply",
    ),
    "POST /v1/completions": Operation(
        "Continue a text",
        "Each of `choices` has a `text` and a `finish_reason`. In a stream, each has the text that is new.",
        {
            "A text": {"prompt": "A loom is", "max_tokens": 16},
            "Scoring a text": {"prompt": "A loom weaves cloth.", "max_tokens": 0, "echo": True, "logprobs": 0},
        },
        "generate",
        media_types=_JSON_OR_EVENTS,
        schema="CompletionReply",
    ),
}
_RESPONSES = {
    "POST /v1/responses": Operation(
        "Create a response",
        "The response has an `id`, a `status`, and the items of its `output`. A stream tells them as events.",
        {"A question": {"input": _QUESTION, "max_output_tokens": 32}},
        "generate",
        needs_chat_template=True,
        media_types=_JSON_OR_EVENTS,
        schema="ResponsesReply",
    ),
    "GET /v1/responses/{response_id}": Operation(
        "Read a response",
        "This is the response as it was first returned.",
        {},
        "generate",
        needs_chat_template=True,
        schema="ResponsesReply",
    ),
    "DELETE /v1/responses/{response_id}": Operation(
        "Delete a response",
        "The reply has the `id`, and `deleted` is true.",
        {},
        "generate",
        needs_chat_template=True,
        schema="DeletionReply",
    ),
}
_ANTHROPIC = {
    "POST /v1/messages": Operation(
        "Create a message",
        "The message has the blocks of its `content`, and a `stop_reason`. A stream tells them as events.",
        {"A question": _CHAT},
        "generate",
        needs_chat_template=True,
        media_types=_JSON_OR_EVENTS,
        schema="MessagesReply",
    ),
    "POST /v1/messages/count_tokens": Operation(
        "Count a prompt's tokens",
        "`input_tokens` is the count.",
        {"A question": {"messages": _MESSAGES}},
        "generate",
        needs_chat_template=True,
        schema="TokenCountReply",
    ),
}
_POOLING = {
    "POST /v1/embeddings": Operation(
        "Embed texts",
        "`data` has an `embedding` for each text, in the order given.",
        {"A text": {"input": "A loom weaves cloth."}},
        "embed",
        schema="EmbeddingReply",
    ),
    **dict.fromkeys(("POST /v1/rerank", "POST /v2/rerank", "POST /rerank"), _RERANK),
    **dict.fromkeys(("POST /score", "POST /v1/score"), _SCORE),
    "POST /classify": Operation(
        "Classify texts",
        "`data` has a `label` and `probs` for each text, in the order given.",
        {"A text": {"input": "This cloth is lovely."}},
        "classify",
        schema="ClassifyReply",
    ),
}
_MODELS = {
    "GET /v1/models": Operation(
        "List the models", "`data` has an entry for each name of a model or an adapter.", schema="ModelsReply"
    ),
    "GET /v1/models/{name}": Operation(
        "Describe a model",
        "The entry has its `routes`, `max_model_len`, `input_modalities` and `status`.",
        schema="ModelReply",
    ),
    "POST /v1/load_lora_adapter": Operation(
        "Load an adapter",
        "A sentence says that the adapter was added.",
        {"Give a path of your own": {"lora_name": "my-adapter", "lora_path": "/path/to/adapter"}},
        names_model=False,
        media_types=("text/plain",),
    ),
    "POST /v1/unload_lora_adapter": Operation(
        "Unload an adapter",
        "A sentence says that the adapter was removed.",
        {"The adapter that was loaded above": {"lora_name": "my-adapter"}},
        names_model=False,
        media_types=("text/plain",),
    ),
}
_TOKENIZER = {
    "POST /tokenize": Operation(
        "Turn text into ids",
        "`tokens` has the ids, and `count` their number.",
        {"A text": {"prompt": "A loom is"}},
        schema="TokenizeReply",
    ),
    "POST /detokenize": Operation(
        "Turn ids into text", "`prompt` is the text.", {"Ids": {"tokens": [72, 105]}}, schema="DetokenizeReply"
    ),
    "GET /tokenizer_info": Operation(
        "Describe the tokenizer",
        "The reply has the special tokens, `chat_template` and `model_max_length`.",
        schema="TokenizerReply",
    ),
}
_MONITORING = {
    "GET /health": Operation("Check the server", "The server can take requests.", schema="HealthReply"),
    "GET /metrics": Operation("Read the metrics", "These are in Prometheus's format.", media_types=("text/plain",)),
}

# In the order in which they are shown.
GROUPS = [
    Group("Chat and completions", "These follow OpenAI's API, with more ways to sample.", _CHATS),
    Group("Responses", "These follow OpenAI's Responses API.", _RESPONSES),
    Group("Messages", "These follow Anthropic's Messages API.", _ANTHROPIC),
    Group("Embeddings and scores", "These embed, rank and classify texts.", _POOLING),
    Group("Models", "These say what this server can run.", _MODELS),
    Group("Tokenizer", "These use a model's tokenizer, as in vLLM.", _TOKENIZER),
    Group("Monitoring", "These say how the server is doing.", _MONITORING),
]
