"""Draws requests. Each has a prompt, and any schema, tool or image, that no earlier one had."""

from random import Random
from string import ascii_lowercase
from typing import Any, NamedTuple

from benchmarks.soak.images import data_url, image_file

Json = dict[str, Any]

COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"

_WORDS = ["the", "loom", "weaves", "a", "red", "thread", "under", "and", "over", "slowly", "天気", "warp"]
# Prompts that start alike share blocks.
_OPENINGS = ["", "Say it again and again. ", "The mill stands by the river, and its wheel turns. "]
_SAMPLING = [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 5, "repetition_penalty": 1.2}, {"min_p": 0.05}]
# Only OpenAI's two older routes take all of these.
_MORE_SAMPLING = [*_SAMPLING, {"n": 3}, {"num_beams": 2}, {"stop": ["e"]}, {"max_tokens": 0, "echo": True}]


class Case(NamedTuple):
    path: str
    body: Json

    def having(self, **fields: Any) -> "Case":
        return Case(self.path, self.body | fields)


class Cases:
    """Each public method but `name` is a kind of case, whose body lacks only its `model`."""

    def __init__(self, draw: Random, most_tokens: int = 8, image_host: str | None = None) -> None:
        self._draw = draw
        self._most_tokens = most_tokens
        self._image_host = image_host

    def name(self) -> str:
        return f"x{self._draw.getrandbits(32):08x}"

    def completion(self) -> Case:
        prompt = self._text() if self._draw.random() < 0.9 else [self._text(), self._text()]
        return Case(COMPLETIONS, {"prompt": prompt, "logprobs": 1, **self._sampling(_MORE_SAMPLING)})

    def chat(self) -> Case:
        return self._chat(self._text(), _MORE_SAMPLING)

    def response(self) -> Case:
        return self._response(self._text())

    def message(self) -> Case:
        return self._message(self._text())

    def schema(self) -> Case:
        schema = {"name": "a", "schema": self._schema()}
        formats = [
            {"response_format": {"type": "json_schema", "json_schema": schema}},
            {"structured_outputs": {"regex": f"[a-f]{{2}}{self.name()}"}},
            {"structured_outputs": {"choice": [self.name(), self.name()]}},
        ]
        return self._chat(self._text()).having(max_tokens=20, **self._draw.choice(formats))

    def hundred_forced_words(self) -> Case:
        words = ("".join(self._draw.choices(ascii_lowercase, k=5)) for _ in range(100))
        return self._chat(self._text()).having(structured_outputs={"choice": [" ".join(words)]})

    def tool_call(self) -> Case:
        text, schema, tool = self._text(), self._schema(), {"name": self.name()[:4], "description": self.name()}
        function = tool | {"parameters": schema}
        required = {"tool_choice": "required", "parallel_tool_calls": False}
        in_each_protocol = [
            self._chat(text).having(tools=[{"type": "function", "function": function}], logprobs=False, **required),
            self._response(text).having(tools=[{"type": "function", **function}], **required),
            self._message(text).having(tools=[tool | {"input_schema": schema}], tool_choice={"type": "any"}),
        ]
        case = self._draw.choice(in_each_protocol)
        return case.having(**{"max_output_tokens" if case.path == RESPONSES else "max_tokens": 72})

    def image(self) -> Case:
        number, text = self._draw.getrandbits(32), self.name()
        is_fetched = self._draw.random() < 0.1
        url = f"http://{self._image_host}/{number}" if is_fetched else data_url(image_file(number))
        in_each_protocol = [
            self._chat([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]),
            self._response([{"type": "input_image", "image_url": url}, {"type": "input_text", "text": text}]),
            self._message([{"type": "image", "source": {"type": "url", "url": url}}, {"type": "text", "text": text}]),
        ]
        return self._draw.choices(in_each_protocol, [4, 1, 1])[0]

    def embedding(self) -> Case:
        texts = [self._text() for _ in range(self._draw.randint(1, 3))]
        return Case(EMBEDDINGS, {"input": texts, "encoding_format": self._draw.choice(["float", "base64"])})

    def reranking(self) -> Case:
        return Case(RERANK, {"query": self.name(), "documents": [self._text() for _ in range(2)]})

    def _chat(self, content: Any, ways: list[Json] = _SAMPLING) -> Case:
        body = {"messages": [{"role": "user", "content": content}], "logprobs": True, **self._sampling(ways)}
        return Case(CHAT, body)

    def _response(self, content: Any) -> Case:
        body = {"input": [{"role": "user", "content": content}], **self._sampling(length_field="max_output_tokens")}
        return Case(RESPONSES, body)

    def _message(self, content: Any) -> Case:
        return Case(MESSAGES, {"messages": [{"role": "user", "content": content}], **self._sampling()})

    def _text(self) -> str:
        words = self._draw.choices(_WORDS, k=self._draw.randint(1, 6))
        return self._draw.choice(_OPENINGS) + " ".join([self.name(), *words])

    def _sampling(self, ways: list[Json] = _SAMPLING, length_field: str = "max_tokens") -> Json:
        draw = self._draw
        return {"seed": draw.getrandbits(31), length_field: draw.randint(1, self._most_tokens), **draw.choice(ways)}

    def _schema(self) -> Json:
        key = self.name()[:6]
        value = self._draw.choice([{"type": "boolean"}, {"enum": [1, 2, 3]}, {"type": "string", "maxLength": 2}])
        return {"type": "object", "properties": {key: value}, "required": [key], "additionalProperties": False}
