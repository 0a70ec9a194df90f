"""The models of the soak, and the configurations of its two servers."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.images.tiny import save_tiny_vlm
from tests.lora.adapter_files import write_adapter
from tests.pooling.tiny_families import frame_texts, save_tiny
from tests.support import SMOL, edit_json, save_tiny_model
from treadle.api.survey import survey_engine
from treadle.config import EngineArgs
from treadle.executor.memory import PROCESS_BYTES

# Twice as many as there are slots for.
ADAPTERS = ("formal", "terse", "merry", "grim")
PREFIX_CACHE_BYTES = 4 << 20
_RUNTIME_LORA_BYTES = 8 << 20
# A few requests fill this cache, so they take blocks from each other.
_STARVED = {"max_model_len": 384, "num_kv_blocks": 40}
_FOR_ALL = {"quantization": "q8", "num_threads": 1, "image_cache_bytes": 1 << 20}
# A tiny model has a token for each byte, so a real template's words about tools would be most of the work.
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@dataclass(frozen=True)
class Model:
    name: str
    # The kinds of case that it gets, by their weights. See `cases.py`.
    kinds: dict[str, int]
    # Its weight among the models that take requests at one time.
    share: int
    engine_flags: dict[str, Any] = field(default_factory=dict)
    server_flags: dict[str, Any] = field(default_factory=dict)
    hub_name: str | None = None

    def source(self, folder: Path) -> str:
        return self.hub_name or str(folder / self.name)


_TEXT = {"completion": 4, "chat": 3, "response": 1, "message": 1}
VISION = Model("vision", {"image": 1}, share=10, engine_flags=_STARVED)
# These never leave memory, so whatever their engines leak adds up over the whole run.
PINNED = [
    Model(
        "chat",
        _TEXT | {"schema": 1, "tool_call": 1},
        share=55,
        engine_flags=_STARVED | {"max_loras": len(ADAPTERS) // 2},
        server_flags={"allow_runtime_lora_updating": True},
    ),
    VISION,
    Model("embedder", {"embedding": 3, "reranking": 1}, share=20),
]
_TINY_GUESTS = [
    Model("reranker", {"reranking": 1}, share=15),
    Model("windowed", _TEXT, share=15, engine_flags=_STARVED),
    Model("hybrid", _TEXT | {"image": 3, "schema": 1}, share=15, engine_flags=_STARVED | {"num_state_slots": 12}),
]
_REAL_GUESTS = [
    Model("minilm", {"embedding": 1}, share=2, hub_name="sentence-transformers/all-MiniLM-L6-v2"),
    Model("smollm", {"chat": 1}, share=1, engine_flags=_STARVED, hub_name=SMOL),
]
# These take turns within each round. The real ones come first, so that they have left by the time of the reading.
GUESTS = {"real": _REAL_GUESTS + _TINY_GUESTS, "tiny": _TINY_GUESTS, "none": []}


def save_models(folder: Path) -> None:
    save_tiny_model(folder / "chat", "qwen3", intermediate_size=128)
    edit_json(folder / "chat/tokenizer_config.json", chat_template=_TEMPLATE)
    for seed, name in enumerate(ADAPTERS):
        write_adapter(folder / name, folder / "chat", seed=seed)
    save_tiny_vlm(folder / "vision", "idefics3")
    save_tiny_vlm(folder / "hybrid", "qwen3_5")
    save_tiny_model(folder / "windowed", "gpt_oss")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    save_tiny(folder / "embedder", "bert", **sizes)
    save_tiny(folder / "reranker", "bert", "AutoModelForSequenceClassification", num_labels=1, **sizes)
    for name in ("embedder", "reranker"):
        frame_texts(folder / name, "<|begin|> $A <|end|>", "<|begin|> $A <|end|> $B:1 <|end|>:1")


def memory_budget(folder: Path, guests: list[Model]) -> int:
    """It holds the pinned models and the largest guest, and no other beside those."""

    def size_of(model: Model) -> int:
        found = survey_engine(EngineArgs(model.source(folder), **_FOR_ALL, **model.engine_flags))
        return found.bytes_without_cache + found.model.plan.cache_bytes

    model_bytes = sum(map(size_of, PINNED)) + max(map(size_of, guests), default=0)
    # The slack cannot hold another guest, since no engine is counted as less than 16 MiB.
    return PROCESS_BYTES + _RUNTIME_LORA_BYTES + model_bytes + (4 << 20)


def soaked_config(folder: Path, guests: list[Model], budget: int, image_host: str) -> Path:
    """Its bounds are small, so that whatever is bounded is full within the first tenth."""
    flags = {
        "memory_budget": budget,
        "runtime_lora_memory": _RUNTIME_LORA_BYTES,
        "prefix_cache_dir": str(folder / "prefixes"),
        "prefix_cache_bytes": PREFIX_CACHE_BYTES,
        "response_store_bytes": 1 << 20,
        "max_num_batched_tokens": 128,
    }
    return _write_config(folder / "soaked.yaml", guests, image_host, flags)


def reference_config(folder: Path, guests: list[Model], image_host: str) -> Path:
    flags = {"enable_prefix_caching": False, "weight_cache_bytes": 0, "speculative_config": {"method": "none"}}
    return _write_config(folder / "reference.yaml", guests, image_host, flags)


def _write_config(path: Path, guests: list[Model], image_host: str, flags: dict[str, Any]) -> Path:
    entries = [
        {"model": model.source(path.parent), "served_model_name": model.name, "pinned": model in PINNED}
        | model.engine_flags
        | model.server_flags
        for model in PINNED + guests
    ]
    entries[0]["lora_modules"] = [f"{name}={path.parent / name}" for name in ADAPTERS]
    # JSON is YAML too.
    path.write_text(json.dumps({**_FOR_ALL, **flags, "allowed_media_domains": [image_host], "models": entries}))
    return path
