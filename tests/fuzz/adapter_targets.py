"""LoRA adapters, as PEFT and llama.cpp write them, until a model has answered with them."""

import json
import math
import re

from tests.fuzz import tiny_ggufs
from tests.fuzz.gguf_headers import ANY_BITS, DATA, USUAL, Entry, Header, decode, typed, whole_file
from tests.fuzz.gguf_targets import GgufTarget
from tests.fuzz.odd_values import change_json, json_object, odd_name, odd_shape
from tests.fuzz.target import SMALL
from tests.support import generate_one, greedy, ids_prompt
from treadle import LLM
from treadle.lora.request import LoRARequest

_BASES = ("llama", "qwen3moe", "gpt-oss", "qwen35", "gemma4 that shares", "bert")
_RANK = 2
_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F64": 8, "I32": 4, "I64": 8, "U8": 1, "BOOL": 1, "F8_E4M3": 1}


class _Adapters(GgufTarget):
    """The first byte of an input chooses one of several models, which stay loaded."""

    guides = ("executor/adapter_matching/*.py", "executor/adapters.py", "checkpoint/gguf/finder.py")

    def __init__(self, folder):
        super().__init__(folder)
        self._models, self._matrices = [], []
        for name in _BASES:
            path = self.write_header(tiny_ggufs.model_header(name, self.write_header), f"{name}.gguf")
            needed = tiny_ggufs.needed_tensors(path)
            self._matrices.append([each for each in needed if each.shape[1:] and _is_adapted(each.gguf_name)])
            self._models.append(LLM(path, enable_lora=True, enable_prefix_caching=False, **SMALL))
        self._answers = {llm: _answer(llm) for llm in self._models}

    def try_adapter(self, choice, path):
        llm = self._models[sum(choice) % len(_BASES)]
        _answer(llm, LoRARequest("tried", 1, str(path), load_inplace=True))
        assert _answer(llm) == self._answers[llm], "the adapter has changed the model itself"

    def close(self):
        for llm in self._models:
            llm.close()


def _is_adapted(gguf_name):
    return re.fullmatch(
        r"(token_embd|blk\.0\.(attn_\w+|ffn_(up|down|gate)(_exps)?|ssm_(out|alpha)))\.weight", gguf_name
    )


def _answer(llm, adapter=None):
    prompt = ids_prompt([1, 3, 4])
    if llm.llm_engine._model.pooling:
        return llm.embed(prompt, lora_request=adapter, use_tqdm=False)[0].outputs.embedding
    if adapter is None:
        return generate_one(llm, prompt, greedy(1, logprobs=1)).outputs
    return llm.generate(prompt, greedy(1), lora_request=adapter, use_tqdm=False)[0].outputs


class GgufAdapter(_Adapters):
    sources = ("checkpoint/adapters/llama_cpp.py", "checkpoint/adapters/stored.py")
    share_of_keys = 0.25

    def seeds(self):
        values = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": typed(4.0)}
        for index, base in enumerate(_BASES):
            header = Header(values | {"general.architecture": base.split()[0], "general.base_model.0.name": base})
            for matrix in self._matrices[index]:
                *experts, rows, columns = matrix.shape
                halves = (*experts, _RANK, columns), (*experts, rows, _RANK)
                if matrix.gguf_name == "token_embd.weight":
                    halves = (rows, _RANK), (columns, _RANK)
                header.tensors |= {f"{matrix.gguf_name}.lora_{x}": Entry(y) for x, y in zip("ab", halves, strict=True)}
            yield bytes([index]) + header.encode()

    def prefixes(self, header):
        return ("adapter.", "general.")

    def mutate(self, data, random):
        if random.random() < 0.3:
            return _with_both_halves_renamed(data, random, self.words)
        changed = super().mutate(data[1:], random)
        return changed and data[:1] + changed

    def run(self, data):
        self.try_adapter(data[:1], self.write("adapter.gguf", whole_file(data[1:])))


def _with_both_halves_renamed(data, random, words):
    if not (header := decode(data[1:])) or not header.tensors:
        return None
    old = random.choice(list(header.tensors)).rpartition(".")[0]
    new = random.choice([odd_name(random, old, words), random.choice(words)])
    header.tensors = {name.replace(old, new, 1): entry for name, entry in header.tensors.items()}
    return data[:1] + header.encode()


class PeftAdapter(_Adapters):
    """After its first byte, an input has two lines: adapter_config.json, and the header of the safetensors file.

    Tensors without offsets are given the right ones, since the library would refuse nearly any others.
    """

    sources = (*(f"checkpoint/adapters/{name}.py" for name in ("peft*", "patterns", "stored")), _Adapters.guides[0])

    def seeds(self):
        config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 4, "peft_version": "0.19.1", "use_rslora": True}
        config |= {"target_modules": ["q_proj"], "alpha_pattern": {"q_proj": 3, ".*o_proj": 1}, "rank_pattern": {}}
        config |= {"layers_to_transform": [0]}
        for index, base in enumerate(_BASES):
            shapes = {}
            for matrix in self._matrices[index]:
                shapes |= _peft_shapes(matrix)
            if base == "llama":
                shapes["model.norm.weight"] = [tiny_ggufs.WIDTH]
            tensors = {f"base_model.model.{name}": {"dtype": "F32", "shape": shape} for name, shape in shapes.items()}
            yield _joined(bytes([index]), config | {"base_model_name_or_path": base}, tensors)

    def mutate(self, data, random):
        config, _, tensors = data[1:].partition(b"\n")
        config, tensors = json_object(config), json_object(tensors)
        if config is None or not tensors:
            return None
        name, choice = random.choice(list(tensors)), random.random()
        module = name.partition(".lora_")[0]
        if choice < 0.4:
            change_json(random, self.words, config)
        elif choice < 0.45:
            change_json(random, self.words, tensors)
        elif choice < 0.6:
            new = odd_name(random, module, self.words)
            tensors = {each.replace(module, new, 1): entry for each, entry in tensors.items()}
        elif choice < 0.7:
            tensors[odd_name(random, name, self.words)] = tensors.pop(name) if choice < 0.65 else tensors[name]
        elif choice < 0.75:
            tensors = {each: entry for each, entry in tensors.items() if not each.startswith(module)}
        elif _size_of(tensors[name]) is not None:
            changes = {"dtype": random.choice(list(_BYTES))}, {"shape": odd_shape(random, tensors[name]["shape"])}
            tensors[name] = tensors[name] | changes[choice > 0.82]
        return _joined(data[:1], config, tensors)

    def run(self, data):
        config, _, header = data[1:].partition(b"\n")
        self.write("adapter_config.json", config)
        self.try_adapter(data[:1], self.write("adapter_model.safetensors", _safetensors(header)))


def _peft_shapes(matrix):
    *experts, rows, columns = matrix.shape
    module = matrix.name.removesuffix(".weight")
    if matrix.gguf_name == "token_embd.weight":
        return {f"{module}.lora_embedding_A": [_RANK, rows], f"{module}.lora_embedding_B": [columns, _RANK]}
    rank = _RANK
    if module.endswith((".experts.gate_up_proj", ".experts.down_proj")):
        # A stack is one pair, under the name of its module.
        is_first = module.endswith("gate_up_proj")
        module = module.rpartition(".")[0] + ".base_layer" * is_first
        rank, rows = _RANK * experts[0], rows * (1 + is_first)
    return {f"{module}.lora_A.weight": [rank, columns], f"{module}.lora_B.weight": [rows, rank]}


def _joined(choice, config, tensors):
    return choice + f"{json.dumps(config)}\n{json.dumps(tensors)}".encode()


def _size_of(entry):
    match entry:
        case {"dtype": str(dtype), "shape": [*shape]} if dtype in _BYTES and all(type(each) is int for each in shape):
            return _BYTES[dtype] * math.prod(shape)
    return None


def _safetensors(header):
    tensors, values = json_object(header), b""
    for entry in (tensors or {}).values():
        if (size := _size_of(entry)) is not None and 0 <= size < len(DATA) - USUAL:
            entry.setdefault("data_offsets", [len(values), len(values) + size])
            start = ANY_BITS if entry["dtype"] == "BF16" and size % 3 == 0 else USUAL
            values += DATA[start : start + size]
    header = json.dumps(tensors).encode() if tensors else header
    return len(header).to_bytes(8, "little") + header + values
