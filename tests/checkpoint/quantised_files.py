"""Writes quantised checkpoints from ordinary ones.

compressed-tensors and FP8 go through their own libraries. Those of AWQ and GPTQ do not install beside our torch and
transformers, so their layouts are written here, and a test holds them to the bytes that the libraries gave.
"""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import edit_json

# What quantisers take by default: the layers' projections, but not the routers.
PROJECTIONS = r"(_proj|_proj_qkv|_proj_z|\.w[123]|\.c_fc|\.c_attn)\.weight$"


@dataclass(frozen=True)
class Writer:
    settings: dict
    # Takes [row, input]. Returns its tensors, by what follows the module's name, and the floats that they stand for.
    write: Callable


def activation_order(inputs, group_size, seed=0):
    return (torch.arange(inputs) // group_size)[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]


def round_to_nearest(weight, bits, groups, symmetric):
    """Returns the codes, the scales and zero points as [row, group], and the floats."""
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([each.amin(1) for each in members], 1).clamp(max=0)
    high = torch.stack([each.amax(1) for each in members], 1).clamp(min=1e-3)
    top = 2**bits - 1
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).half().float()
    zeros = torch.full_like(scales, (top + 1) / 2) if symmetric else (-low / scales).round().clamp(0, top)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes.long(), scales.half(), zeros.long(), (codes - zeros[:, groups]) * scales[:, groups]


def words(codes, bits, order=None):
    """Packs along the last axis. `order` says which of its codes each place of a word has."""
    per_word = 32 // bits
    runs = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % per_word)).unflatten(-1, (-1, per_word))
    return (runs[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1)


def awq_tensors(codes, scales, zeros):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, 4, order).int(), "qzeros": words(zeros.T, 4, order).int(), "scales": scales.T}


def gptq_tensors(codes, scales, zeros, groups, bits, checkpoint_format):
    ones = words(torch.ones(32 // bits, dtype=torch.long), bits) * (checkpoint_format == "gptq")
    return {
        "qweight": words(codes, bits).int().T,
        "qzeros": (words(zeros.T, bits) - ones).int(),
        "scales": scales.T,
        "g_idx": groups.int(),
    }


def awq(group_size=32):
    def write(weight):
        *parts, floats = round_to_nearest(weight, 4, torch.arange(weight.shape[1]) // group_size, symmetric=False)
        return awq_tensors(*parts), floats

    return Writer(transformers.AwqConfig(group_size=group_size).to_dict(), write)


def gptq(bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq", seed=0):
    def write(weight):
        inputs = weight.shape[1]
        size = inputs if group_size == -1 else group_size
        groups = activation_order(inputs, size, seed) if desc_act else torch.arange(inputs) // size
        *parts, floats = round_to_nearest(weight, bits, groups, sym)
        return gptq_tensors(*parts, groups, bits, checkpoint_format), floats

    options = {"group_size": group_size, "sym": sym, "desc_act": desc_act, "format": checkpoint_format}
    return Writer(transformers.GPTQConfig(bits, act_group_aware=False, **options).to_dict(), write)


def fp8(block=(32, 32), scale_fmt="float"):
    """By tensor if `block` is None, and by channel if it is "channel"."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    def config(shape):
        return transformers.FineGrainedFP8Config(weight_block_size=shape, scale_fmt=scale_fmt)

    def write(weight):
        shape = (1, weight.shape[-1]) if block == "channel" else block
        quantiser = SimpleNamespace(quantization_config=config(shape))
        codes, scales = Fp8Quantize(quantiser).convert({"matrix.weight": weight}).values()
        floats = Fp8Dequantize(quantiser)._dequantize_one(codes, scales, torch.float32)
        if block == "channel":
            return {"weight": codes, "weight_scale": scales}, floats
        return {"weight": codes, "weight_scale_inv": scales if block else scales.squeeze()}, floats

    return Writer({"quant_method": "fbgemm_fp8"} if block == "channel" else config(block).to_dict(), write)


def compressed(format_name="pack-quantized", actorder=False, scale_type=torch.bfloat16, **weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    compressor = BaseCompressor.get_value_from_registry(format_name)

    def write(weight):
        extra = {}
        if actorder:
            # The library no longer writes these, so it gets the columns in the order of their groups.
            extra["weight_g_idx"] = activation_order(weight.shape[1], weights["group_size"]).int()
            order = extra["weight_g_idx"].argsort()
            weight = weight[:, order]
        scales, zeros = observe(weight, scheme.weights)
        scales = scales.to(scale_type)
        tensors = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
        floats = compressor.decompress({**tensors, "weight_scale": scales.float()}, scheme)["weight"]
        if actorder:
            from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

            codes = unpack_from_int32(tensors["weight_packed"], weights["num_bits"], weight.shape)
            extra["weight_packed"] = pack_to_int32(codes[:, order.argsort()], weights["num_bits"])
            floats = floats[:, order.argsort()]
        return tensors | extra, floats

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format_name, ignore=["lm_head"])
    settings = config.model_dump(mode="json")
    settings["config_groups"]["group_0"]["weights"]["actorder"] = "group" if actorder else None
    return Writer(settings, write)


def observe(weight, args):
    """The scales and zero points that compressed-tensors gives to the least and the greatest of each block."""
    from compressed_tensors.quantization.utils import calculate_qparams

    rows, inputs = weight.shape
    spans = {"tensor": (rows, inputs), "channel": (1, inputs), "group": (1, args.group_size)}
    span = spans.get(args.strategy, args.block_structure)
    high, minus_low = (torch.max_pool2d(each[None], span, ceil_mode=True)[0] for each in (weight, -weight))
    scales, zeros = calculate_qparams(-minus_low, high, args)
    return (scales[0], zeros[0]) if args.strategy == "tensor" else (scales, zeros)


def quantise(source, folder, writer, exceptions=None, transposed=False):
    """Writes a copy of a checkpoint, and another with the floats that it stands for. Returns the two folders.

    `exceptions` maps patterns of tensors' names to other writers, or to None for floats.
    """
    rules = {**(exceptions or {}), PROJECTIONS: writer}
    tensors, floats = {}, load_file(source / "model.safetensors")
    for name, weight in floats.items():
        chosen = next((each for pattern, each in rules.items() if re.search(pattern, name)), None)
        if chosen is None:
            tensors[name] = weight
            continue
        written, values = chosen.write(weight.float().T if transposed else weight.float())
        floats[name] = (values.T if transposed else values).contiguous()
        for suffix, each in written.items():
            # A stack of experts has no "weight" in its name.
            own = name.removesuffix("weight") + suffix if name.endswith(".weight") else name + suffix[len("weight") :]
            tensors[own] = each.contiguous()
    folders = folder / "quantised", folder / "floats"
    for target, content in zip(folders, (tensors, floats), strict=True):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(content, target / "model.safetensors", {"format": "pt"})
    edit_json(folders[0] / "config.json", quantization_config=writer.settings)
    return folders


def shard_by_suffix(folder):
    """Parts the codes from their scales and zero points, as the end of a shard may."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"{name.rpartition('.')[2]}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: each for name, each in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
