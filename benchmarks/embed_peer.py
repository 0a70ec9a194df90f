"""An embedding library as a peer. `embed` runs this in the peer's own environment, with a model that pools by the mean.

Each line of standard input has texts and a batch size. The answer has the seconds that they took, and their vectors.
"""

import json
import sys
import time
from collections.abc import Callable

import numpy as np

Embed = Callable[[list[str], int], np.ndarray]
Network = Callable[[dict[str, np.ndarray]], np.ndarray]


def onnx_runtime(path: str, num_threads: int) -> tuple[Network, list[str]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda inputs: session.run(None, inputs)[0], [each.name for each in session.get_inputs()]


def openvino(path: str, num_threads: int) -> tuple[Network, list[str]]:
    """It computes in bf16 if the CPU has that."""
    import openvino

    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": num_threads})
    return lambda inputs: model(inputs)[0], [each.any_name for each in model.inputs]


def in_sorted_batches(network: Network, input_names: list[str], tokenizer_file: str, max_length: int) -> Embed:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)
    pad_id = tokenizer.token_to_id("<pad>") or 0
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length)

    def embed(texts: list[str], batch_size: int) -> np.ndarray:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(row) for row in rows])
        means = []
        for first in range(0, len(rows), batch_size):
            batch = [rows[index] for index in order[first : first + batch_size]]
            mask = np.arange(len(batch[-1])) < np.array([len(row) for row in batch])[:, None]
            ids = np.full(mask.shape, pad_id, np.int64)
            ids[mask] = np.concatenate(batch)
            inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
            hidden = network({name: inputs[name] for name in input_names})
            means.append((mask[:, None].astype(np.float32) @ hidden)[:, 0] / mask.sum(1, keepdims=True))
        return np.concatenate(means)[np.argsort(order)]

    return embed


def sentence_transformers(model: str, max_length: int) -> Embed:
    from sentence_transformers import SentenceTransformer

    loaded = SentenceTransformer(model, device="cpu")
    loaded.max_seq_length = max_length
    return lambda texts, batch_size: loaded.encode(texts, batch_size=batch_size)


def main(library: str, path: str, tokenizer_file: str, max_length: str, num_threads: str) -> None:
    if library == "sentence-transformers":
        embed = sentence_transformers(path, int(max_length))
    else:
        load = onnx_runtime if library == "ONNX Runtime" else openvino
        embed = in_sorted_batches(*load(path, int(num_threads)), tokenizer_file, int(max_length))
    for line in sys.stdin:
        texts, batch_size = json.loads(line)
        start = time.perf_counter()
        vectors = embed(texts, batch_size)
        print(json.dumps([time.perf_counter() - start, vectors.tolist()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
