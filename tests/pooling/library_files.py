"""Tiny models that sentence-transformers itself puts together and saves."""

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import LayerNorm, Pooling

from tests.pooling.tiny_families import frame_texts, save_tiny
from tests.support import edit_json

WIDTH = 72
_MAX_LENGTH = 60


def save_base(folder, model_type="bert", auto_class="AutoModel", **overrides):
    """A checkpoint of transformers', whose tokenizer frames texts as BERT's does."""
    save_tiny(folder, model_type, auto_class, **overrides)
    frame_texts(folder, "<|begin|> $A <|end|>", "<|begin|> $A <|end|> $B:1 <|end|>:1")
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if model_type == "bert" else [])]
    edit_json(folder / "tokenizer_config.json", pad_token="<|pad|>", chat_template=None, model_input_names=inputs)
    return folder


def save_modules(folder, base, modules, kind=SentenceTransformer, transformer=None, **options):
    """Returns the model as the library loads it from those files."""
    torch.manual_seed(0)
    for weight in (weight for module in modules for weight in module.parameters()):
        weight.data.normal_(0, 0.3)
    first = Transformer(str(base), **{"max_seq_length": _MAX_LENGTH, **(transformer or {})})
    kind(modules=[first, *modules], device="cpu", **options).save(str(folder), create_model_card=False)
    return kind(str(folder), device="cpu")


def save_cross_encoder(folder, base, modules, task, **options):
    return save_modules(folder, base, modules, CrossEncoder, {"transformer_task": task}, **options)


def save_projecting_embedder(folder, base):
    """It has a file of every kind."""
    modules = [Pooling(WIDTH, "mean"), Dense(WIDTH, 40), Dense(40, 40, bias=False), LayerNorm(40), Normalize()]
    return save_modules(folder, base, modules, prompts={"query": "Q: "}, default_prompt_name="query")
