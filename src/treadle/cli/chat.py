"""`treadle chat`"""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.api.llm_engine import LLMEngine
from treadle.cli.default_speculation import with_default_speculation
from treadle.cli.image_flag import ImageFlag, check_files_exist, read_images, user_message
from treadle.cli.lora_flag import LoraFlag, require_adapter_files, with_lora
from treadle.cli.model_kind import require_generator
from treadle.cli.streaming import chat_prompt, params_from_flags, print_answer, print_summary, refuse_logprobs
from treadle.config import EngineArgs
from treadle.errors import InvalidRequestError
from treadle.images.picture import Picture
from treadle.system import console


def chat(
    args: EngineArgs,
    sampling: dict[str, Any],
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    lora: LoraFlag = None,
    image: ImageFlag = None,
) -> None:
    """Talk with a model. Ctrl-C ends an answer, /clear forgets the conversation, and Ctrl-D leaves.

    On Windows, Ctrl-Z and Enter leave. /image PATH attaches an image to the next message, as --image does to the first.
    """
    refuse_logprobs(sampling)
    if sampling.get("echo"):
        raise InvalidRequestError("--echo cannot be used in a chat")
    check_files_exist(image or [])
    require_generator(args)
    args, lora_request = with_lora(with_default_speculation(args), lora)
    require_adapter_files(args, [lora_request])
    engine = LLMEngine(args)
    adapter = engine.front_end.adapters.resolve(lora_request)
    params = params_from_flags(engine, sampling)
    opening = [{"role": "system", "content": system}] if system else []
    # A model that cannot chat should say so before the user has typed anything.
    chat_prompt(engine, [*opening, {"role": "user", "content": "Hello"}], params)
    messages = opening
    pictures = read_images(engine, image or [])
    for line in _user_lines():
        if line == "/clear":
            messages, pictures = opening, []
            continue
        command, _, address = line.partition(" ")
        if command == "/image":
            pictures += _attached(engine, address.strip())
            continue
        asked = [*messages, user_message(line, pictures)]
        pictures = []
        try:
            with _catching_ctrl_c() as interrupted:
                result = print_answer(engine, chat_prompt(engine, asked, params), params, adapter, interrupted)
        except InvalidRequestError as error:
            print(f"error: {error} (/clear starts a new conversation)", file=sys.stderr)
            continue
        print_summary(result)
        messages = [*asked, {"role": "assistant", "content": result.outputs[0].text}]


def _attached(engine: LLMEngine, address: str) -> list[Picture]:
    # A terminal quotes or escapes the name of a file that is dropped on it.
    with contextlib.suppress(OSError, ValueError):
        if not Path(address).exists() and len(words := console.split_typed(address)) == 1:
            (address,) = words
    try:
        if not address:
            raise InvalidRequestError("/image needs a path or a URL")
        return read_images(engine, [address])
    except InvalidRequestError as error:
        print(f"error: {error}", file=sys.stderr)
        return []


def _user_lines() -> Iterator[str]:
    # Line editing writes its prompt to standard output, so it needs that to be the terminal too.
    editing = sys.stdin.isatty() and sys.stdout.isatty()
    if editing:
        console.enable_line_editing()
    with contextlib.suppress(EOFError):
        while True:
            if not editing and sys.stdin.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            if line := input("> " if editing else "").strip():
                yield line


@contextlib.contextmanager
def _catching_ctrl_c() -> Iterator[threading.Event]:
    """A KeyboardInterrupt would abandon the step, and with it the conversation's cache."""
    interrupted = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
