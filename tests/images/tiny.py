"""Tiny random checkpoints of the families that see, and what transformers makes of them."""

import copy
import json
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import tokenizers
from PIL import Image

from tests.support import TINY_BOS, TINY_CONFIGS, TINY_EOS, TINY_VOCAB, edit_json, save_tiny_tokenizer
from treadle.images.picture import Picture, Size
from treadle.images.spans import tiles_of

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VOCAB_SIZE = 320
_PAD = 2


@dataclass(frozen=True)
class Family:
    text_type: str
    # What the chat template writes for an image, and so what a plain prompt needs for each.
    image_text: str
    # By the names that transformers' processors know them by.
    tokens: dict
    outer: dict
    text: dict
    vision: dict
    # preprocessor_config.json.
    settings: dict
    more_tokens: tuple = ()


_SIGLIP = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
_NORMALISED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
_GEMMA4 = {
    "image_text": "<|image|>",
    "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    "more_tokens": ("<|video|>",),
    "settings": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 30}
    | {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "patch_size": 4, "pooling_kernel_size": 3},
}
_QWEN35 = {
    "image_text": "<|vision_start|><|image_pad|><|vision_end|>",
    "tokens": {"image_token": "<|image_pad|>"},
    "more_tokens": ("<|vision_start|>", "<|vision_end|>", "<|video_pad|>"),
    "outer": {},
    # The sections differ, and end before the frequencies do.
    "text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "partial_rotary_factor": 0.5}
        | {"mrope_section": [5, 2, 1], "mrope_interleaved": True}
    },
    "vision": {"hidden_size": 64, "intermediate_size": 96, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
    | {"patch_size": 8, "num_position_embeddings": 49, "deepstack_visual_indexes": []},
    "settings": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 8, **_NORMALISED}
    | {"size": {"shortest_edge": 9 * 16**2, "longest_edge": 40 * 16**2}},
}
# A tile has 9 tokens in SmolVLM, where an image has up to five tiles; 25 in Gemma 3; up to 30 in Gemma 4; and 9 to 40
# in Qwen3.5. Gemma's windows are of 20.
FAMILIES = {
    "idefics3": Family(
        text_type="llama",
        image_text="<image>",
        tokens={"image_token": "<image>"},
        more_tokens=(
            *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
            *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
        ),
        outer={"scale_factor": 2},
        text={"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4},
        vision=_SIGLIP | {"image_size": 48, "patch_size": 8},
        settings={"image_processor_type": "Idefics3ImageProcessor", **_NORMALISED}
        | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}},
    ),
    "gemma3": Family(
        text_type="gemma3_text",
        image_text="<start_of_image>",
        tokens={"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        outer={"mm_tokens_per_image": 25},
        text={},
        vision=_SIGLIP | {"image_size": 70, "patch_size": 7, "vision_use_head": False},
        settings={"image_processor_type": "Gemma3ImageProcessor", **_NORMALISED}
        | {"size": {"height": 70, "width": 70}, "image_seq_length": 25},
    ),
    "gemma4": Family(
        text_type="gemma4_text",
        outer={},
        text={"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": VOCAB_SIZE},
        vision=_SIGLIP
        | {"num_key_value_heads": 2, "head_dim": 32, "patch_size": 4, "position_embedding_size": 128}
        | {"use_clipped_linears": True, "standardize": True},
        **_GEMMA4,
    ),
    "gemma4_unified": Family(
        text_type="gemma4_unified_text",
        # llama.cpp's converter expects it to hear.
        outer={"audio_config": {"audio_embed_dim": 32}},
        text={},
        vision={"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 40},
        **_GEMMA4,
    ),
    "qwen3_5": Family(text_type="qwen3_5_text", **_QWEN35),
    "qwen3_5_moe": Family(text_type="qwen3_5_moe_text", **_QWEN35),
}


def picture(width=80, height=60, seed=0):
    """Patches of colour under a little noise, so that it differs from place to place at any scale."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 200, (7, 9, 3), np.uint8)).resize((width, height), Image.NEAREST)
    return Image.fromarray(np.asarray(coarse) + random.integers(0, 56, (height, width, 3), np.uint8))


@dataclass
class Reference:
    """transformers' model and processor."""

    model: Any
    processor: Any
    image_text: str

    def inputs(self, text, images, **mm_processor_kwargs):
        # Gemma 4's processors take only the five budgets of the real models.
        with mock.patch("transformers.models.gemma4.image_processing_pil_gemma4._SUPPORTED_SOFT_TOKENS", range(9999)):
            return self.processor(text=[text], images=[list(images)], return_tensors="pt", **mm_processor_kwargs)

    def logprobs(self, inputs, generated=()):
        """At each position of the prompt, and of the tokens that follow it."""
        import torch

        inputs = {name: each for name, each in inputs.items() if name != "attention_mask"}
        added = torch.tensor([list(generated)], dtype=torch.long)
        for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], added * (name == "input_ids")], 1)
        if self.model.config.model_type == "gemma4_unified":
            # The masks that it generates with. Its forward's own let the global layers see whole images too, which
            # Gemma 4's do not, here or in vLLM or llama.cpp.
            types = inputs["mm_token_type_ids"]
            inputs["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config, torch.zeros(*types.shape, 1), None, None, None, types
            )
        with torch.no_grad():
            return self.model(**inputs).logits[0].log_softmax(-1).numpy()


def save_tiny_vlm(folder, model_type="idefics3", text=None, vision=None, settings=None, **save_options):
    """Saves a whole checkpoint, with changes to its text_config, its vision_config and its preprocessor_config.json."""
    import torch
    import transformers

    family = FAMILIES[model_type]
    folder.mkdir(parents=True, exist_ok=True)
    ids = _save_tokenizer(folder, family)
    text_ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": TINY_BOS, "eos_token_id": TINY_EOS, "pad_token_id": _PAD}
    text_config = TINY_CONFIGS[family.text_type] | {"model_type": family.text_type} | text_ids | family.text
    outer = family.outer | {f"{name}_id": ids[token] for name, token in family.tokens.items()}
    config = transformers.AutoConfig.for_model(
        model_type,
        **copy.deepcopy({"text_config": text_config | (text or {}), "vision_config": family.vision | (vision or {})}),
        **copy.deepcopy(outer | ({"pad_token_id": _PAD} if model_type == "idefics3" else {})),
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            _randomise(name, weight)
    model.save_pretrained(folder, **save_options)
    settings = family.settings | (settings or {})
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return Reference(model, _processor(folder, config, settings), family.image_text)


def _randomise(name, weight):
    """Every weight is large enough to matter, and every bound cuts some values off."""
    if name.endswith(("put_min", "put_max")):
        weight.uniform_(1.0, 2.0).mul_(-1 if name.endswith("min") else 1)
    elif name.endswith("std_bias"):
        weight.normal_(0, 4)
    else:
        is_norm_weight = weight.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
        mean = -3.0 if name.endswith("A_log") else float(is_norm_weight)
        # Scores that are not scaled would otherwise give all attention to one patch.
        if "vision_tower" in name and name.endswith(("q_norm.weight", "k_norm.weight")):
            mean = 0.5
        weight.normal_(mean, 0.2 if weight.ndim < 2 else min(0.2, 1.2 * weight[0].numel() ** -0.5))
        if "pos" in name and weight.ndim > 1:
            weight.normal_(0, 0.5)


def _save_tokenizer(folder, family):
    """The tiny tokenizer, with one token for two line breaks, as real ones have. Returns the ids by token."""
    save_tiny_tokenizer(folder)
    path = folder / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    edit_json(path, model=model | {"vocab": model["vocab"] | {"ĊĊ": TINY_VOCAB}, "merges": [["Ċ", "Ċ"]]})
    backend = tokenizers.Tokenizer.from_file(str(path))
    backend.add_special_tokens([*family.tokens.values(), *family.more_tokens])
    backend.add_tokens([f"<unused{index}>" for index in range(backend.get_vocab_size(), VOCAB_SIZE)])
    backend.save(str(path))
    template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + family.image_text + "{% else %}{{ part.text }}"
        "{% endif %}{% endfor %}{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    special = {"pad_token": "<|pad|>", "extra_special_tokens": family.tokens}
    edit_json(folder / "tokenizer_config.json", chat_template=template, **special)
    return backend.get_vocab()


def _processor(folder, config, settings):
    """Put together by hand, since the parts for videos need torchvision."""
    import transformers

    model_type = config.model_type
    settings = dict(settings)
    image_type = getattr(transformers, settings.pop("image_processor_type") + "Pil")
    if model_type == "gemma4_unified":
        # Its own class needs torchvision too. That joins each square of patches into one, which comes to this.
        settings |= {"patch_size": config.vision_config.model_patch_size, "pooling_kernel_size": 1}
    budget = settings.pop("max_soft_tokens", None)
    images = image_type(**settings)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        if model_type == "idefics3":
            side = settings["max_image_size"]["longest_edge"] // config.vision_config.patch_size // config.scale_factor
            return transformers.Idefics3Processor(images, tokenizer, image_seq_len=side**2)
        if model_type == "gemma3":
            return transformers.Gemma3Processor(images, tokenizer, image_seq_length=config.mm_tokens_per_image)
        if model_type.startswith("gemma4"):
            images.max_soft_tokens = budget
            return transformers.Gemma4Processor(None, images, tokenizer, None)
        return transformers.Qwen3VLProcessor(images, tokenizer, None)


def image_vectors(llm, image, **mm_processor_kwargs):
    """What Treadle's encoder makes of all of an image's tiles."""
    sight = llm.llm_engine._model.sight
    tiles = tiles_of(Picture(b"", Size(*image.size), lambda: image), sight.processor(mm_processor_kwargs))
    return np.concatenate([sight._load().encode(sight.pixels_of(tile), lambda: None) for tile in tiles])


def cosines(first, second):
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
