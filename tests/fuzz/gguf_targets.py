"""GGUF files: the header alone, the vocabulary, a whole model until it has answered, and a model's mmproj file."""

import contextlib

import numpy as np
from PIL import Image

from tests.fuzz import tiny_ggufs
from tests.fuzz.gguf_headers import Entry, Header, change_key, change_tensor, decode, typed, whole_file
from tests.fuzz.target import SMALL, Target
from tests.support import generate_one, greedy, ids_prompt
from treadle import LLM
from treadle.checkpoint.gguf.header import read_header
from treadle.text.detokenizer import Vocabulary
from treadle.text.gguf_tokenizer import tokenizer_from_gguf


class GgufTarget(Target):
    # The share of changes that are to keys. The others are to tensors.
    share_of_keys = 0.6

    def prefixes(self, header):
        """Of the keys that are to be changed."""
        return ("",)

    def fit(self, header):
        """Makes the tensors agree with the keys."""

    def mutate(self, data, random):
        header = decode(data)
        if header is None:
            return None
        for _ in range(random.choice((1, 1, 1, 2, 3))):
            if random.random() > self.share_of_keys:
                change_tensor(random, self.words, header)
                continue
            change_key(random, self.words, header, self.prefixes(header))
            if random.random() < 0.3:
                # Whatever goes wrong here does so again when the input is run, and is judged there.
                with contextlib.suppress(Exception):
                    self.fit(header)
        return (
            header.encode() if all(max(each.shape, default=0) < 1 << 64 for each in header.tensors.values()) else None
        )

    def write_header(self, header, name="fitted.gguf"):
        return self.write(name, whole_file(header.encode()))


class GgufHeader(GgufTarget):
    """Here an input is a whole file, so that it can end anywhere."""

    sources = ("checkpoint/gguf/header.py", "checkpoint/gguf/strings.py")
    max_bytes = 2048

    def seeds(self):
        values = {f"a.{code}": np.dtype(code).type(1) for code in "BbHhIif?Qqd"} | {"general.alignment": typed(8)}
        tensors = {"a": Entry((2, 3), offset=0), "b": Entry((1, 32), 8, offset=32), "c": Entry((32,), 4, offset=72)}
        headers = [Header(values, tensors), *(Header(values) for _, values in tiny_ggufs.VOCABULARIES[:3])]
        return [header.encode() + bytes(128) for header in headers]

    def mutate(self, data, random):
        changed = super().mutate(data, random) if random.random() < 0.3 else None
        return changed and changed + bytes(128)

    def run(self, data):
        header, expected = read_header(self.write("any.gguf", data)), decode(data)
        values = {_replaced(key): value for key, value in expected.values.items()}
        assert header.metadata.keys() == values.keys()
        for key, value in values.items():
            found = header.metadata[key]
            if isinstance(value, str):
                assert found == _replaced(value)
            elif isinstance(value, list):
                assert list(found) == found[:] == list(map(_replaced, value))
            else:
                assert repr(np.array(found, value.dtype).tolist()) == repr(value.tolist())
        shapes = {_replaced(name): entry.shape for name, entry in expected.tensors.items()}
        assert {name: tensor.shape for name, tensor in header.tensors.items()} == shapes
        for tensor in header.tensors.values():
            assert tensor.map().tobytes() in data


def _replaced(text):
    return text.encode(errors="surrogateescape").decode(errors="replace")


class GgufVocabulary(GgufTarget):
    sources = ("text/gguf_*.py", "text/bpe.py", "text/pipelines.py", "text/rerank_template.py")
    guides = ("checkpoint/gguf/strings.py",)
    share_of_keys = 1
    max_bytes = 4096

    def seeds(self):
        return [Header({"general.architecture": name} | values).encode() for name, values in tiny_ggufs.VOCABULARIES]

    def prefixes(self, header):
        return ("tokenizer.ggml.", "tokenizer.ggml.", "tokenizer.", "general.")

    def run(self, data):
        tokenizer = tokenizer_from_gguf(read_header(self.write("words.gguf", data)).metadata)
        vocabulary = Vocabulary(tokenizer)
        for _ in range(2):
            token_ids = tokenizer.encode("ab ab\n<s> é天 <b>A[MASK]")
            assert all(0 <= each < len(tokenizer) for each in token_ids)
            tokenizer.decode(token_ids)
            for token_id in range(len(tokenizer)):
                vocabulary.bytes_of(token_id)
            # Grammars need this, and from then on the library does the work.
            assert tokenizer.backend_tokenizer


class GgufModel(GgufTarget):
    sources = ("checkpoint/gguf/*.py",)
    guides = ("models/*.py", "checkpoint/unread.py", "checkpoint/classifiers.py", "quant/*.py", "values.py")

    def seeds(self):
        return [tiny_ggufs.model_header(name, self.write_header).encode() for name in tiny_ggufs.MODEL_NAMES]

    def prefixes(self, header):
        return (f"{header.values.get('general.architecture')!s:.20}.",) * 8 + ("general.", "tokenizer.ggml.")

    def fit(self, header):
        tiny_ggufs.fit_tensors(header, self.write_header(header))

    def run(self, data):
        drafting = {"method": "mtp", "num_speculative_tokens": 1} if b"nextn.eh_proj" in data else None
        with LLM(self.write("model.gguf", whole_file(data)), speculative_config=drafting, **SMALL) as llm:
            if recipe := llm.llm_engine._model.pooling:
                llm.encode("ab ab", pooling_task=recipe.task, use_tqdm=False)
            else:
                generate_one(llm, ids_prompt([1, 3, 4, 5, 6, 7]), greedy(2, logprobs=1, ignore_eos=True))


class Mmproj(GgufTarget):
    sources = ("checkpoint/gguf/mmproj/*.py",)
    guides = ("models/vision/*.py", "images/*.py", "checkpoint/gguf/keys.py", "checkpoint/gguf/finder.py")

    def __init__(self, folder):
        super().__init__(folder)
        self._models = {}
        for projector, (name, *_) in tiny_ggufs.PROJECTORS.items():
            (folder / projector).mkdir()
            header = tiny_ggufs.model_header(name, self.write_header, takes_images=True)
            self._models[projector] = self.write_header(header, f"{projector}/model.gguf")

    def seeds(self):
        return [tiny_ggufs.mmproj_header(name, self.write_header).encode() for name in tiny_ggufs.PROJECTORS]

    def prefixes(self, header):
        return ("clip.vision.",) * 4 + ("clip.", "general.")

    def fit(self, header):
        architecture, *_ = tiny_ggufs.PROJECTORS[header.values["clip.projector_type"]]
        tiny_ggufs.fit_tower_tensors(header, self.write_header(header), architecture)

    def run(self, data):
        projector = next((name for name in self._models if name.encode() in data), "idefics3")
        path = self.write(f"{projector}/mmproj.gguf", whole_file(data))
        text = tiny_ggufs.PROJECTORS[projector][1] + "ab"
        # Unless it is named, the file is found beside the model.
        with LLM(self._models[projector], mmproj=path if len(data) % 2 else None, **SMALL) as llm:
            generate_one(llm, {"prompt": text, "multi_modal_data": {"image": Image.new("RGB", (9, 7), 99)}}, greedy(1))
