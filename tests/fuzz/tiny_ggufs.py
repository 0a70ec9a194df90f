"""The headers of tiny GGUF files: one for each architecture, each kind of vocabulary and each projector.

Only the keys are written out here. Treadle says which tensors follow from them, so a changed key can keep them in step.
"""

from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.fuzz.gguf_headers import MINUS_ONES, ONES, USUAL, Entry, Header, typed
from treadle.checkpoint.gguf import config, pooling
from treadle.checkpoint.gguf.finder import Finder
from treadle.checkpoint.gguf.header import read_header
from treadle.checkpoint.gguf.mmproj import Mmproj
from treadle.executor.parameters import tower_parameters
from treadle.images.families import VISION_FAMILIES
from treadle.models import build_model
from treadle.models.model import Stage

WIDTH = 32
_MARKERS = ["<unk>", "<s>", "</s>"]
_IMAGE_MARKERS = ["<image>", "<start_of_image>", "<image_soft_token>", "<|image|>", "<|image_pad|>"]


def vocabulary(model, words, markers=_MARKERS, **keys):
    kinds = [3] * len(markers) + [1] * len(words)
    keys = {"model": model, "tokens": markers + words, "token_type": kinds, "bos_token_id": 1, "eos_token_id": 2} | keys
    return {f"tokenizer.ggml.{key}": typed(value) for key, value in keys.items()}


_BYTE_LEVEL = vocabulary("gpt2", ["a", "b", "Ġ", "ab", "Ġab"], pre="gpt-2", merges=["a b", "Ġ ab"], add_bos_token=True)
_PIECES = ["a", "b", "▁", "ab", "▁ab", "<0x0A>", "<0xC3>", "<b>", "[PAD0]"]
_SCORES = [0.0, 0.0, 0.0, -5.0, -4.0, -3.0, -1.0, -2.0, 0.0, 0.0, 0.0, 0.0]
_WORD_PIECE = vocabulary("bert", ["▁a", "b", "▁ab", "[x]"], ["[UNK]", "[CLS]", "[SEP]", "[MASK]"])
# A trie of 256 units that matches nothing, and one replacement.
_CHARSMAP = np.frombuffer((1024).to_bytes(4, "little") + bytes(1024) + b"a\0", np.uint8)
_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
VOCABULARIES = [
    ("llama", _BYTE_LEVEL | {"tokenizer.chat_template": _TEMPLATE, "tokenizer.chat_template.rerank": "{query}"}),
    ("qwen2", _BYTE_LEVEL | {"tokenizer.ggml.pre": "default", "tokenizer.ggml.add_eos_token": typed(True)}),
    ("phi3", vocabulary("llama", _PIECES, scores=_SCORES, add_space_prefix=True, unknown_token_id=0)),
    ("gemma3", vocabulary("llama", _PIECES, scores=_SCORES)),
    ("gemma4", vocabulary("gemma4", _PIECES, merges=["a b", "▁ ab"])),
    ("gemma3", vocabulary("gpt2", _PIECES, merges=["a b"], scores=list(map(float, range(len(_SCORES)))))),
    ("bert", _WORD_PIECE),
    ("bert", vocabulary("t5", _PIECES, scores=_SCORES, precompiled_charsmap=_CHARSMAP, add_space_prefix=True)),
    ("bert", _BYTE_LEVEL),
    ("modern-bert", _BYTE_LEVEL | {"tokenizer.ggml.pre": "modern-bert"}),
]

_SIZES = {"context_length": 128, "embedding_length": WIDTH, "feed_forward_length": 32, "attention.head_count": 2}
_DECODER = _SIZES | {"block_count": 1, "attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-6}
_DECODER |= {"rope.freq_base": 1e4, "attention.key_length": 16}
_ENCODER = _SIZES | {"block_count": 1, "attention.layer_norm_epsilon": 1e-6, "attention.causal": False}
_EXPERTS = {"expert_count": 3, "expert_used_count": 2, "expert_feed_forward_length": 32}
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 32}
_WINDOWS = {"block_count": 2, "attention.sliding_window": 4, "attention.sliding_window_pattern": [True, False]}
_GEMMA4 = _WINDOWS | {"attention.key_length_swa": 8, "rope.freq_base_swa": 100.0, "final_logit_softcapping": 5.0}
_SHARING = {"block_count": 4, "attention.sliding_window_pattern": [True, False] * 2, "attention.shared_kv_layers": 2}
_QWEN35 = {"block_count": 2, "rope.dimension_count": 8, "rope.dimension_sections": [2, 1, 1], "ssm.conv_kernel": 4}
_QWEN35 |= {"ssm.state_size": 32, "ssm.group_count": 1, "ssm.time_step_rank": 2, "ssm.inner_size": 64}
_MATRIX, _FACTORS = Entry((WIDTH, WIDTH)), Entry((8,), offset=ONES)
# By a name for each: its architecture, its keys, and the tensors that do not follow from those.
_MODELS = {
    "llama": ("llama", {"rope.dimension_count": 16}, {"rope_freqs.weight": _FACTORS, "output.weight": _MATRIX}),
    "qwen2": ("qwen2", _YARN, {}),
    "qwen3": ("qwen3", {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}, {}),
    "qwen3moe": ("qwen3moe", _EXPERTS | {"norm_top_k_prob": True}, {}),
    "smollm3": ("smollm3", {"attention.rope_pattern": [1]}, {}),
    "mistral3": ("mistral3", _YARN | {"rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.1}, {}),
    "phi3": (
        "phi3",
        {"rope.dimension_count": 16, "rope.scaling.original_context_length": 64, "attention.sliding_window": 8},
        {"rope_factors_long.weight": _FACTORS, "rope_factors_short.weight": _FACTORS},
    ),
    "gemma3": ("gemma3", _WINDOWS | {"rope.local.freq_base": 100.0}, {}),
    "gemma4": ("gemma4", _GEMMA4 | _EXPERTS, {"rope_freqs.weight": _FACTORS}),
    "gemma4 that shares": (
        "gemma4",
        _GEMMA4 | _SHARING | {"embedding_length_per_layer_input": 8, "feed_forward_length": [32, 32, 64, 64]},
        {"blk.1.attn_v.weight": _MATRIX},
    ),
    "gpt-oss": ("gpt-oss", _EXPERTS | _YARN | {"attention.sliding_window": 4}, {"blk.0.attn_output.bias": _MATRIX}),
    "gpt-oss of Ollama": (
        "gptoss",
        _EXPERTS | {"attention.sliding_window": 4, "rope.scaling.factor": 4.0},
        {
            "blk.0.attn_qkv.weight": Entry((64, WIDTH), Type.BF16),
            "blk.0.attn_qkv.bias": Entry((64,)),
            "blk.0.attn_out.bias": Entry((WIDTH,)),
            "blk.0.ffn_gate_up_exps.weight": Entry((3, 64, WIDTH), 4, offset=ONES),
            "blk.0.ffn_gate_up_exps.bias": Entry((3, 64)),
        },
    ),
    "lfm2": ("lfm2", {"block_count": 2, "attention.head_count_kv": [0, 1], "shortconv.l_cache": 3}, {}),
    "lfm2 of Ollama": ("lfm2", {"shortconv.l_cache": 3}, {"output_norm.weight": Entry((WIDTH,))}),
    "qwen35": ("qwen35", _QWEN35 | {"full_attention_interval": 2, "block_count": 3, "nextn_predict_layers": 1}, {}),
    "qwen35moe of Ollama": (
        "qwen35moe",
        _QWEN35 | _EXPERTS | {"attention.head_count_kv": [0, 1], "expert_shared_feed_forward_length": 32},
        {"blk.0.ssm_dt": Entry((2,)), "blk.0.ssm_beta_alpha.weight": Entry((4, WIDTH))},
    ),
    "gemma-embedding": ("gemma3", _WINDOWS, {"dense.0.weight": _MATRIX, "dense.1.weight": _MATRIX}),
    "qwen3 that ranks": (
        "qwen3",
        {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]},
        {"cls.output.weight": Entry((2, WIDTH))},
    ),
    "bert": ("bert", {"pooling_type": 1}, {"token_types.weight": Entry((2, WIDTH))}),
    "distilbert": ("bert", {}, {"cls.weight": _MATRIX, "cls.output.weight": Entry((2, WIDTH))}),
    "modern-bert": (
        "modern-bert",
        _WINDOWS | {"rope.freq_base": 1e4, "attention.sliding_window_pattern": 2, "classifier.pooling_type": 1},
        {"cls.weight": _MATRIX, "cls.output.weight": Entry((1, WIDTH))},
    ),
}
MODEL_NAMES = list(_MODELS)


def model_header(name, write, takes_images=False):
    """`write` takes a header, and returns the path of a file with it."""
    architecture, keys, tensors = _MODELS[name]
    is_encoder = architecture.endswith("bert")
    words = (
        vocabulary("llama", _PIECES, _MARKERS + _IMAGE_MARKERS, scores=[0.0] * 5 + _SCORES) if takes_images else None
    )
    values = {"general.architecture": architecture, "general.sampling.temp": typed(0.5)}
    values |= {f"{architecture}.{key}": typed(each) for key, each in ((_DECODER, _ENCODER)[is_encoder] | keys).items()}
    values |= words or (_WORD_PIECE if is_encoder else _BYTE_LEVEL)
    header = Header(values, {"token_embd.weight": Entry((24, WIDTH), Type.Q8_0)} | tensors)
    fit_tensors(header, write(header))
    return header


class Needed(NamedTuple):
    """A tensor that a model needs."""

    name: str
    gguf_name: str
    shape: tuple
    is_there: bool


def needed_tensors(path):
    stored = read_header(path)
    contents = config.contents_of(stored.metadata, stored.tensors)
    hf_config = config.model_config(contents)
    has_predictor = bool(hf_config.get("mtp_num_hidden_layers"))
    model = build_model(hf_config, None, has_predictor, pooling.read_recipe(contents, hf_config))
    finder = Finder(contents.tensors, contents.architecture, hf_config)
    for weight in Stage(model, range(len(model.layers))).weights:
        for source in weight.sources:
            if source.expert:
                # The first stands for the stack.
                continue
            names = finder.gguf_names(source.name)
            for name, rows in zip(names, source.sections if names[1:] else [sum(source.sections)], strict=True):
                shape = tuple(filter(None, (weight.num_experts, rows, weight.inputs)))
                is_there = finder._holder(name) != name or getattr(contents.tensors.get(name), "shape", 0) == shape
                yield Needed(source.name, name, shape, is_there)


def fit_tensors(header, path):
    """Gives the header, which the file has, the tensors that its keys call for."""
    for _, name, shape, is_there in list(needed_tensors(path)):
        if not is_there:
            new = Entry(shape, offset=MINUS_ONES if name.endswith("ssm_a") else USUAL)
            header.tensors[name] = header.tensors.get(name, new)._replace(shape=shape)


_TOWER = {"embedding_length": WIDTH, "patch_size": 2, "attention.layer_norm_epsilon": 1e-6, "projection_dim": WIDTH}
_TOWER |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_LAYERS = {"block_count": 1, "attention.head_count": 2, "feed_forward_length": 48}
_UP = {"v.blk.0.ffn_up.weight": Entry((48, WIDTH))}
# By llama.cpp's name for each: the text model, what stands for an image in its prompts, the keys and some tensors.
PROJECTORS = {
    "idefics3": (
        "llama",
        "<image>",
        _LAYERS | {"image_size": 8, "projector.scale_factor": 2, "preproc_image_size": 8},
        _UP,
    ),
    "gemma3": ("gemma3", "<start_of_image>", _LAYERS | {"image_size": 8, "projector.scale_factor": 2}, _UP),
    "gemma4v": (
        "gemma4",
        "<|image|>",
        _LAYERS | {"projector.scale_factor": 2},
        _UP
        | {"v.blk.0.attn_q_norm.weight": Entry((16,)), "v.blk.0.attn_k.weight": _MATRIX}
        | {"v.position_embd.weight": Entry((2, 4, WIDTH)), "v.std_scale": _MATRIX, "v.blk.0.attn_q.input_max": _MATRIX},
    ),
    "gemma4uv": (
        "gemma4",
        "<|image|>",
        {},
        {"v.patch_embd.weight": Entry((WIDTH, 48)), "v.position_embd.weight": Entry((2, 2, WIDTH))},
    ),
    "qwen3vl_merger": (
        "qwen35",
        "<|image_pad|>",
        _LAYERS | {"spatial_merge_size": 2, "image_min_pixels": 16, "image_max_pixels": 64},
        _UP | {"v.position_embd.weight": Entry((9, WIDTH))},
    ),
}


def mmproj_header(projector, write):
    text_model, _, keys, tensors = PROJECTORS[projector]
    values = {"general.architecture": "clip", "clip.projector_type": projector}
    values |= {"clip.has_vision_encoder": typed(True), "clip.use_gelu": typed(True)}
    values |= {f"clip.vision.{key}": typed(value) for key, value in (_TOWER | keys).items()}
    header = Header(values, dict(tensors))
    fit_tower_tensors(header, write(header), text_model)
    return header


def fit_tower_tensors(header, path, architecture):
    mmproj = Mmproj(path, architecture, {"hidden_size": WIDTH})
    model_type = mmproj.config["model_type"]
    tower = VISION_FAMILIES[model_type].build_tower(mmproj.config, WIDTH)
    for parameter in set(tower_parameters(tower).values()):
        names = mmproj._tensors._gguf_names(parameter.source.name)
        shape = parameter.weight.shape_of(parameter.source) or (1,)
        if names[1:]:
            # One for each frame.
            shape = shape[:2] + shape[3:]
        elif model_type == "gemma4_unified" and len(shape) == 3:
            shape = (shape[1], shape[0], shape[2])
        for name in names:
            header.tensors[name] = header.tensors.get(name, Entry(shape))._replace(shape=shape)
    header.tensors = dict(sorted(header.tensors.items()))
