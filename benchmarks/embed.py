"""An embedder beside its peers, in turns on one machine. See docs/performance.md.

    python -m benchmarks.embed --text wiki.test.raw --peer-python PATH --onnx model.onnx model_quantized.onnx \\
        --llama-server PATH --gguf MODEL-Q8_0.gguf

The peers' Python needs onnxruntime, openvino and tokenizers. Each peer first finds the batch size that suits it.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx
import numpy as np

from benchmarks.servers import TREADLE, running
from treadle import LLM
from treadle.bench.embedding import MAX_TOKENS, embed_texts
from treadle.checkpoint.hub import Repository
from treadle.executor.machine import usable_cores

QUERY = "How does a loom make cloth from thread?"
NUM_QUERIES = 50
BATCH_SIZES = (1, 2, 4, 8, 32)
NUM_TRIAL_TEXTS = 64


class Run(NamedTuple):
    seconds: float
    vectors: np.ndarray


class Contender(NamedTuple):
    # It takes texts and a batch size.
    embed: Callable[[list[str], int], Run]
    # One that packs texts by itself has no batch size to choose.
    batch_sizes: tuple[int, ...] = (1,)


@contextlib.contextmanager
def in_process(model: str, **engine_args: object) -> Iterator[Contender]:
    with LLM(model, **engine_args) as llm:

        def embed(texts: list[str], batch_size: int) -> Run:
            start = time.perf_counter()
            results = llm.embed(texts, truncate_prompt_tokens=MAX_TOKENS, use_tqdm=False)
            return Run(time.perf_counter() - start, np.array([each.outputs.embedding for each in results]))

        yield Contender(embed)


@contextlib.contextmanager
def over_http(command: list[object], as_input: Callable[[str], object], **fields: object) -> Iterator[Contender]:
    with running(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server, httpx.Client() as client:

        def embed(texts: list[str], batch_size: int) -> Run:
            body = {"input": list(map(as_input, texts)), **fields}
            start = time.perf_counter()
            response = client.post(f"{server.url}/v1/embeddings", json=body, timeout=None).raise_for_status()
            seconds = time.perf_counter() - start
            return Run(seconds, np.array([each["embedding"] for each in response.json()["data"]]))

        yield Contender(embed)


@contextlib.contextmanager
def library(python: Path | str, name: str, path: Path | str, tokenizer_file: Path) -> Iterator[Contender]:
    script = Path(__file__).with_name("embed_peer.py")
    command = [python, script, name, path, tokenizer_file, str(MAX_TOKENS), str(usable_cores())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def embed(texts: list[str], batch_size: int) -> Run:
            print(json.dumps([texts, batch_size]), file=process.stdin, flush=True)
            seconds, vectors = json.loads(process.stdout.readline())
            return Run(seconds, np.array(vectors))

        yield Contender(embed, BATCH_SIZES)


def starters(
    options: argparse.Namespace, to_ids: Callable[[str], list[int]]
) -> dict[str, contextlib.AbstractContextManager[Contender]]:
    """Treadle at `q8` comes first, and the ratios are of its speed."""
    model = options.model
    tokenizer_file = Repository(model).tokenizer_folder() / "tokenizer.json"
    chosen = {
        "Treadle, q8": in_process(model, quantization="q8"),
        "Treadle, q8, over HTTP": over_http(
            [TREADLE, "serve", model, "-q", "q8"], str, truncate_prompt_tokens=MAX_TOKENS
        ),
        "Treadle, float32": in_process(model, dtype="float32"),
        "sentence-transformers": library(sys.executable, "sentence-transformers", model, tokenizer_file),
    }
    for path in options.onnx:
        for name in ("ONNX Runtime", "OpenVINO"):
            chosen[f"{name}, {path.name}"] = library(options.peer_python, name, path, tokenizer_file)
    for path in options.gguf:
        # It cuts no text, so it is given ids, and is spared the tokenising.
        command = [options.llama_server, "-m", path, "--embeddings", "-t", usable_cores(), *options.llama_flags.split()]
        chosen[f"llama.cpp, {path.name}"] = over_http(command, to_ids)
    return {label: starter for label, starter in chosen.items() if not any(each in label for each in options.skip)}


def best_batch_size(contender: Contender, texts: list[str]) -> int:
    contender.embed(texts[:8], contender.batch_sizes[-1])
    return min(contender.batch_sizes, key=lambda size: contender.embed(texts[:NUM_TRIAL_TEXTS], size).seconds)


def least_cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float(((first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)).min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--num-texts", type=int, help="fewer than the workload has")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--peer-python", type=Path)
    parser.add_argument("--onnx", type=Path, nargs="+", default=[])
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--llama-flags", default="-np 4 -c 2048 -b 512 -ub 512")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[])
    parser.add_argument("--skip", nargs="+", default=[], help="contenders whose names have these words")
    options = parser.parse_args()

    texts = embed_texts(options.text.read_text(encoding="utf-8"))[: options.num_texts]
    with LLM(options.model, dtype="float32") as reference:
        results = reference.embed(texts, truncate_prompt_tokens=MAX_TOKENS, use_tqdm=False)
        tokenizer = reference.get_tokenizer()
    exact = np.array([each.outputs.embedding for each in results])
    num_tokens = sum(len(each.prompt_token_ids) for each in results)

    def to_ids(text: str) -> list[int]:
        return tokenizer.encode(text, truncation=True, max_length=MAX_TOKENS)

    with contextlib.ExitStack() as stack:
        contenders = {label: stack.enter_context(each) for label, each in starters(options, to_ids).items()}
        sizes = {label: best_batch_size(contender, texts) for label, contender in contenders.items()}
        runs: dict[str, list[Run]] = {label: [] for label in contenders}
        query_seconds: dict[str, list[float]] = {label: [] for label in contenders}
        for _ in range(options.repeat):
            for label, contender in contenders.items():
                runs[label].append(contender.embed(texts, sizes[label]))
                query_seconds[label] += [contender.embed([QUERY], 1).seconds for _ in range(NUM_QUERIES)]

    print(f"{len(texts)} texts of {num_tokens:,} tokens, and a query of {len(to_ids(QUERY))}\n")
    print("| | Batch | Tokens a second | `q8` over it | Least cosine | Query, ms |\n|---|---|---|---|---|---|")
    ours = next(iter(runs.values()))
    for label, own in runs.items():
        ratios = [theirs.seconds / first.seconds for theirs, first in zip(own, ours, strict=True)]
        cells = [
            label,
            sizes[label] if len(contenders[label].batch_sizes) > 1 else "",
            f"{num_tokens / median(run.seconds for run in own):,.0f}",
            f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
            f"{least_cosine(own[0].vectors, exact):.5f}",
            f"{1000 * median(query_seconds[label]):.1f}",
        ]
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
