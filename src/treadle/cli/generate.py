"""`treadle generate`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.api.llm_engine import LLMEngine
from treadle.cli.bulk import run_bulk
from treadle.cli.default_speculation import with_default_speculation
from treadle.cli.image_flag import ImageFlag, check_files_exist, read_images, user_message
from treadle.cli.lora_flag import LoraFlag, require_adapter_files, with_lora
from treadle.cli.model_kind import require_generator
from treadle.cli.piped_prompt import StdinFlag, with_piped_text
from treadle.cli.streaming import chat_prompt, params_from_flags, print_answer, print_summary, refuse_logprobs
from treadle.config import EngineArgs
from treadle.errors import InvalidRequestError
from treadle.inputs import PromptType


def generate(
    args: EngineArgs,
    sampling: dict[str, Any],
    prompt: Annotated[str | None, typer.Argument(help="The text to continue. It may also come from a pipe.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    image: ImageFlag = None,
    input: Annotated[Path | None, typer.Option(help="Requests in bulk, as JSON Lines.")] = None,
    output: Annotated[Path | None, typer.Option(help="Where their results go. A rerun continues it.")] = None,
    lora: LoraFlag = None,
    stdin: StdinFlag = None,
) -> None:
    """Continue one prompt, or run a file of requests."""
    args, lora_request = with_lora(with_default_speculation(args), lora)
    if input and image:
        raise InvalidRequestError("--image cannot go with --input, whose lines have their images in their messages")
    if input and output and prompt is None and not (chat or stdin):
        raise typer.Exit(run_bulk(args, sampling, input, output, lora_request))
    if input or output or (prompt := with_piped_text(prompt, stdin)) is None:
        raise InvalidRequestError(
            "give either a PROMPT, as an argument or through a pipe (with --chat if you like),"
            " or both --input and --output"
        )
    if not prompt:
        raise InvalidRequestError("the prompt is empty")
    refuse_logprobs(sampling)
    check_files_exist(image or [])
    request = require_generator(args)
    require_adapter_files(args, [lora_request])
    engine = LLMEngine(args, _request=request)
    adapter = engine.front_end.adapters.resolve(lora_request)
    params = params_from_flags(engine, sampling)
    pictures = read_images(engine, image or [])
    given: PromptType = prompt
    if chat or (pictures and engine.front_end.images.sight.processor().placeholder not in prompt):
        given = chat_prompt(engine, [user_message(prompt, pictures)], params)
    elif pictures:
        given = {"prompt": prompt, "multi_modal_data": {"image": pictures}}
    print_summary(print_answer(engine, given, params, adapter))
