"""Requests that have to be refused. Those that can hold a name hold a new one each time."""

from random import Random

from benchmarks.soak.cases import CHAT, COMPLETIONS, EMBEDDINGS, LOAD_ADAPTER, MESSAGES, RERANK, RESPONSES, Json
from benchmarks.soak.images import data_url, image_file

_IMAGE = image_file(0)
_BODIES = [b"{", b"[]", b"\xff", b"[" * 5000, b"", b'{"messages": 1, "prompt": {}, "input": 2.5}']


def _asking(content: object, **fields: object) -> Json:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}


def _showing(url: str, model: str) -> Json:
    return _asking([{"type": "image_url", "image_url": {"url": url}}], model=model)


def malformed(draw: Random, name: str, image_host: str) -> tuple[str, Json | bytes]:
    """A path and a body. None of them causes a model to be loaded."""
    if draw.random() < 0.3:
        return draw.choice([COMPLETIONS, CHAT, RESPONSES, MESSAGES, EMBEDDINGS]), draw.choice(_BODIES)
    return draw.choice(
        [
            (f"/v1/{name}", {}),
            (COMPLETIONS, {"prompt": ""}),
            (COMPLETIONS, {"prompt": [-1]}),
            (COMPLETIONS, {"prompt": name, "n": 0}),
            (COMPLETIONS, {"prompt": name * 100}),
            (COMPLETIONS, {"prompt": name, "temprature": 1}),
            (COMPLETIONS, {"prompt": name, "model": name}),
            (COMPLETIONS, {"prompt": name, "model": "embedder"}),
            (CHAT, _asking(name, structured_outputs={"regex": f"({name}"})),
            (CHAT, _asking(name, structured_outputs={"json": {"$ref": f"#/$defs/{name}"}})),
            (CHAT, _asking(name, tool_choice={"type": "function", "function": {"name": name}})),
            (CHAT, _showing(data_url(name.encode()), "vision")),
            (CHAT, _showing(data_url(_IMAGE[:200]), "vision")),
            (CHAT, _showing(f"http://{image_host}/{name}", "vision")),
            (CHAT, _showing(data_url(_IMAGE), "chat")),
            (RESPONSES, {"input": name, "previous_response_id": name}),
            (MESSAGES, _asking(name, max_tokens=name)),
            (EMBEDDINGS, {"input": [name, [-1]], "model": "embedder"}),
            (RERANK, {"query": name, "model": "embedder"}),
            (LOAD_ADAPTER, {"lora_name": name, "lora_path": f"./{name}"}),
        ]
    )
