"""How long a large GGUF vocabulary takes, from opening the file to the ids of a prompt. See docs/performance.md.

python -m benchmarks.vocabulary LLAMA_CPP_FOLDER

The vocabularies are those in llama.cpp's source. It has none of Gemma 3, so one of that kind is made of Gemma 4's
pieces: scores in place of merges, and 6,400 added tokens. Every run is a new process, and nothing is kept on disk.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import gguf

from treadle.checkpoint.gguf.header import read_header

_PROMPT = "Explain in a few sentences why the sky is blue. 天気"
# Prints the seconds until a prompt has its ids, and until all else that a first chat needs of the vocabulary is there.
_PROGRAM = """
import sys, time
from pathlib import Path
from treadle.checkpoint.gguf.generation import eos_ids
from treadle.checkpoint.gguf.header import read_header
from treadle.text.detokenizer import Vocabulary
from treadle.text.gguf_tokenizer import tokenizer_from_gguf

start = time.perf_counter()
metadata = read_header(Path(sys.argv[1])).metadata
tokenizer = tokenizer_from_gguf(metadata)
token_ids = tokenizer.encode(sys.argv[2])
encoded = time.perf_counter()
eos_ids(metadata), len(tokenizer), tokenizer.control_tokens, Vocabulary(tokenizer).text_of(token_ids[-1])
print(encoded - start, time.perf_counter() - start)
"""


def write_gemma3_kind(gemma4: Path, path: Path) -> None:
    metadata = read_header(gemma4).metadata
    tokens, kinds = list(metadata["tokenizer.ggml.tokens"]), metadata["tokenizer.ggml.token_type"].tolist()
    writer = gguf.GGUFWriter(path, "gemma3")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([-float(index) for index in range(len(tokens))])
    writer.add_token_types(
        [
            gguf.TokenType.CONTROL if token.startswith("<unused") else kind
            for token, kind in zip(tokens, kinds, strict=True)
        ]
    )
    writer.add_bos_token_id(metadata["tokenizer.ggml.bos_token_id"])
    writer.add_add_space_prefix(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def measure(path: Path, repeat: int) -> dict[str, float]:
    command = [sys.executable, "-c", _PROGRAM, str(path), _PROMPT]
    runs = [[float(each) for each in subprocess.check_output(command).split()] for _ in range(repeat)]
    encoded, ready = zip(*runs, strict=True)
    seconds = {"encoded_s": median(encoded), "encoded_s_most": max(encoded), "ready_for_chat_s": median(ready)}
    return {name: round(value, 3) for name, value in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source")
    parser.add_argument("--repeat", type=int, default=5)
    options = parser.parse_args()
    paths = {name: options.llama_cpp / f"models/ggml-vocab-{name}.gguf" for name in ("gemma-4", "qwen2", "llama-bpe")}
    with tempfile.TemporaryDirectory() as folder:
        paths["gemma-3"] = Path(folder, "gemma-3.gguf")
        write_gemma3_kind(paths["gemma-4"], paths["gemma-3"])
        for name, path in paths.items():
            print(json.dumps({"vocabulary": name} | measure(path, options.repeat)), flush=True)


if __name__ == "__main__":
    main()
