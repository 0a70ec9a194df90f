"""Writes small GGUF files with the gguf library."""

import json

import gguf
import numpy as np

from tests.support import TINY_BOS, TINY_EOS, TINY_TEMPLATE
from treadle.checkpoint.gguf.header import read_header
from treadle.checkpoint.gguf.strings import Strings

# Where a block has its f16 scales, and a size for them that gives weights of about 0.1.
_SCALES = {
    "Q8_0": ([0], 1e-3),
    "Q4_0": ([0], 2e-2),
    "Q5_0": ([0], 1e-2),
    "Q4_1": ([0, 2], 1e-2),
    "Q4_K": ([0, 2], 3e-4),
    "Q5_K": ([0, 2], 2e-4),
    "Q6_K": ([208], 7e-5),
    "Q3_K": ([108], 2e-3),
    "Q2_K": ([80, 82], 7e-3),
    "Q5_1": ([0, 2], 5e-3),
    "IQ2_XS": ([0], 2e-3),
    "IQ3_S": ([0], 7e-4),
    "IQ4_NL": ([0], 1.5e-3),
    "IQ4_XS": ([0], 8e-5),
}


def random_blocks(type_name, rows, columns, seed=0):
    """The library cannot quantise to the K types, but any bytes are valid codes."""
    generator = np.random.default_rng([seed, rows, columns])
    size, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    blocks = generator.integers(256, size=(rows, columns // size, num_bytes), dtype=np.uint8)
    if type_name == "MXFP4":
        blocks[..., 0] = 120 + blocks[..., 0] % 5
    offsets, scale = _SCALES.get(type_name, ([], 0))
    for offset in offsets:
        blocks[..., offset : offset + 2] = np.float16(generator.normal(0, scale, (*blocks.shape[:2], 1))).view(np.uint8)
    return blocks.reshape(rows, -1)


def write_llama(path, tokenizer_folder, types, metadata=None, **writer_options):
    """A random Llama of one layer. `types` gives matrices their types, by GGUF name. Returns the tensors as floats."""
    writer = gguf.GGUFWriter(path, "llama", **writer_options)
    vocabulary = json.loads((tokenizer_folder / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    values = {
        "llama.context_length": 512,
        "llama.embedding_length": 256,
        "llama.feed_forward_length": 512,
        "llama.block_count": 1,
        "llama.attention.head_count": 8,
        "llama.attention.head_count_kv": 4,
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*tokens, "ab"],
        "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(tokens) - 2),
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": TINY_BOS,
        "tokenizer.ggml.eos_token_id": TINY_EOS,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": TINY_TEMPLATE,
    }
    for key, value in (values | (metadata or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    shapes = {"token_embd": (260, 256), "output": (260, 256), "blk.0.ffn_down": (256, 512)}
    shapes |= {
        f"blk.0.attn_{name}": (rows, 256) for name, rows in (("q", 256), ("k", 128), ("v", 128), ("output", 256))
    }
    shapes |= {f"blk.0.ffn_{name}": (512, 256) for name in ("gate", "up")}
    floats = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        type_name = types.get(name.removeprefix("blk.0."), "Q8_0")
        kind, data = gguf.GGMLQuantizationType[type_name], random_blocks(type_name, *shape, seed)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
        floats[name] = gguf.dequantize(data, kind) if type_name in (*_SCALES, "MXFP4") else None
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        floats[name] = np.float32(np.random.default_rng(len(name)).normal(1, 0.1, 256))
        writer.add_tensor(f"{name}.weight", floats[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return floats


def rewritten(path, keys, tensors=None, names=None):
    """A copy of a file of F32 with other keys, further tensors and other names for tensors. None removes a key."""
    header = read_header(path)
    before = header.metadata["general.architecture"]
    values = header.metadata | keys
    copy = path.with_name("rewritten.gguf")
    # An engine may still have the previous copy mapped.
    copy.unlink(missing_ok=True)
    writer = gguf.GGUFWriter(copy, architecture := values.pop("general.architecture"))
    for key, value in values.items():
        key = architecture + key.removeprefix(before) if key.startswith(f"{before}.") else key
        value = (
            value.tolist() if isinstance(value, np.ndarray) else list(value) if isinstance(value, Strings) else value
        )
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {(names or {}).get(name, name): each.map().view(np.float32) for name, each in header.tensors.items()}
    for name, values in (stored | (tensors or {})).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return copy
