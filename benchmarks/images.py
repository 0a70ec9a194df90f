"""The time to the first token of an answer about an image, beside llama.cpp and transformers. See docs/performance.md.

    python -m benchmarks.images --llama-server PATH --gguf MODEL-Q8_0.gguf --mmproj mmproj-Q8_0.gguf mmproj-F16.gguf

Each turn has a new screenshot, which every contender is asked two questions about.
"""

import argparse
import base64
import contextlib
import io
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx
from PIL import Image, ImageDraw, ImageFont

from benchmarks.servers import TREADLE, running
from treadle.executor.machine import usable_cores

QUESTIONS = ("What does this page say?", "What colour is its text?")
WORDS = ("loom", "thread", "shuttle", "warp", "weft", "cloth", "treadle", "reed", "beam", "heddle")
LINE_PIXELS = 32


class Answer(NamedTuple):
    seconds: float
    num_prompt_tokens: int


# It takes a PNG file and a question.
Contender = Callable[[bytes, str], Answer]


def screenshot(size: tuple[int, int], seed: int) -> bytes:
    rng = random.Random(seed)
    image = Image.new("RGB", size, "white")
    font = ImageFont.load_default(LINE_PIXELS * 3 // 4)
    for top in range(0, image.height, LINE_PIXELS):
        ImageDraw.Draw(image).text((8, top), " ".join(rng.choices(WORDS, k=20)), "black", font)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


@contextlib.contextmanager
def over_http(command: list[object], detail: str = "auto") -> Iterator[Contender]:
    with running(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server, httpx.Client() as client:

        def ask(png: bytes, question: str) -> Answer:
            image_url = {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}", "detail": detail}
            content = [{"type": "image_url", "image_url": image_url}, {"type": "text", "text": question}]
            body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
            start = time.perf_counter()
            response = client.post(f"{server.url}/v1/chat/completions", json=body, timeout=None).raise_for_status()
            return Answer(time.perf_counter() - start, response.json()["usage"]["prompt_tokens"])

        yield ask


@contextlib.contextmanager
def with_transformers(model_name: str, dtype: str) -> Iterator[Contender]:
    import torch
    import transformers

    torch.set_num_threads(usable_cores())
    processor = transformers.AutoProcessor.from_pretrained(model_name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_name, dtype=dtype)

    def ask(png: bytes, question: str) -> Answer:
        start = time.perf_counter()
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=prompt, images=[Image.open(io.BytesIO(png))], return_tensors="pt")
        model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return Answer(time.perf_counter() - start, inputs["input_ids"].shape[1])

    yield ask


def starters(options: argparse.Namespace) -> dict[str, contextlib.AbstractContextManager[Contender]]:
    """The ratios are of the first."""
    ours = [TREADLE, "serve", options.model, "-q", "q8"]
    chosen = {"Treadle, q8": over_http(ours), "Treadle, q8, low detail": over_http(ours, "low")}
    for path in options.mmproj:
        command = [options.llama_server, "-m", options.gguf, "--mmproj", path, "-t", usable_cores()]
        chosen[f"llama.cpp, {path.name}"] = over_http([*command, *options.llama_flags.split()])
    for dtype in options.dtypes:
        chosen[f"transformers, {dtype}"] = with_transformers(options.model, dtype)
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 640), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--llama-flags", default="-np 1 -c 4096")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--mmproj", type=Path, nargs="+", default=[])
    parser.add_argument("--dtypes", nargs="*", default=["float32"], help="those in which transformers runs")
    options = parser.parse_args()

    with contextlib.ExitStack() as stack:
        contenders = {label: stack.enter_context(each) for label, each in starters(options).items()}
        # A strip takes few tiles. It has the encoders loaded before they are timed.
        for ask in contenders.values():
            ask(screenshot((512, 64), seed=-1), QUESTIONS[0])
        firsts: dict[str, list[Answer]] = {label: [] for label in contenders}
        seconds: dict[str, list[Answer]] = {label: [] for label in contenders}
        for turn in range(options.repeat):
            png = screenshot(tuple(options.size), turn)
            for label, ask in contenders.items():
                firsts[label].append(ask(png, QUESTIONS[0]))
                # transformers keeps nothing from one call to the next.
                if not label.startswith("transformers"):
                    seconds[label].append(ask(png, QUESTIONS[1]))

    print("| | Prompt tokens | First token, s | Over Treadle's | Second question, s | Sooner by |")
    print("|---|---|---|---|---|---|")
    ours = next(iter(firsts.values()))
    for label, own in firsts.items():
        ratios = [theirs.seconds / first.seconds for theirs, first in zip(own, ours, strict=True)]
        cells = [label, own[0].num_prompt_tokens, f"{median(each.seconds for each in own):.2f}"]
        cells.append(f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")
        if again := seconds[label]:
            gains = [first.seconds / second.seconds for first, second in zip(own, again, strict=True)]
            cells += [f"{median(each.seconds for each in again):.3f}", f"{median(gains):.0f}"]
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
