"""Tiny checkpoints of pooling models, made and saved by transformers."""

import copy

import tokenizers

from tests.support import TINY_BOS, TINY_CONFIGS, TINY_EOS, TINY_VOCAB, save_tiny_tokenizer

TINY_PAD = 2
_BERT = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 400,
    "layer_norm_eps": 1e-3,
}
ENCODER_CONFIGS = {
    "bert": _BERT,
    "camembert": _BERT | {"hidden_act": "gelu_new"},
    "distilbert": {"dim": 72, "hidden_dim": 100, "n_layers": 2, "n_heads": 6, "max_position_embeddings": 400},
    "modernbert": _BERT | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 22},
    "mpnet": _BERT | {"pad_token_id": 1},
    "roberta": _BERT | {"type_vocab_size": 1},
    "xlm-roberta": _BERT | {"hidden_act": "relu"},
}


def tiny_config(model_type, **overrides):
    import transformers

    ids = {"vocab_size": TINY_VOCAB, "bos_token_id": TINY_BOS, "eos_token_id": TINY_EOS, "pad_token_id": TINY_PAD}
    if model_type == "modernbert":
        ids |= {"cls_token_id": TINY_BOS, "sep_token_id": TINY_EOS}
    settings = ids | (ENCODER_CONFIGS | TINY_CONFIGS)[model_type] | overrides
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def save_tiny(folder, model_type, auto_class="AutoModel", **overrides):
    """Every weight is large enough to matter. Returns the model."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, auto_class).from_config(tiny_config(model_type, **overrides)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_norm_weight = weight.ndim == 1 and name.endswith("weight")
            weight.normal_(float(is_norm_weight), 1 if "relative_attention_bias" in name else 0.15)
    model.save_pretrained(folder)
    save_tiny_tokenizer(folder)
    return model


def frame_texts(folder, single, pair=None):
    """Gives the folder's tokenizer these templates, in the notation of the tokenizers library. Returns it."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    specials = [("<|begin|>", TINY_BOS), ("<|end|>", TINY_EOS), ("<|pad|>", TINY_PAD)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(single, pair, specials)
    backend.save(str(folder / "tokenizer.json"))
    return backend
