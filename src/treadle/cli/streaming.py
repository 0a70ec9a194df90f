"""Prints an answer as it is generated."""

import sys
import threading
from typing import Any

from treadle.api.llm_engine import LLMEngine
from treadle.api.omissions import warn_of_omissions
from treadle.errors import InvalidRequestError
from treadle.executor.adapters import Adapter
from treadle.inputs import PromptType
from treadle.outputs import GenerationStatus, RequestOutput
from treadle.sampling_params import SamplingParams
from treadle.text.tokenizer import Conversation


def params_from_flags(engine: LLMEngine, sampling: dict[str, Any]) -> SamplingParams:
    """An answer may fill the context, unless a flag says otherwise."""
    return engine.get_default_sampling_params(**{"max_tokens": None, "seed": engine.args.seed, **sampling})


def chat_prompt(engine: LLMEngine, messages: Conversation, params: SamplingParams, **options: Any) -> PromptType:
    chat = engine.front_end.chat.render(messages, **options)
    warn_of_omissions(chat)
    return engine.front_end.tokenise_chat(chat, will_truncate=bool(params.truncate_prompt_tokens))


def refuse_logprobs(sampling: dict[str, Any]) -> None:
    if "logprobs" in sampling or "prompt_logprobs" in sampling or sampling.get("max_tokens") == 0:
        raise InvalidRequestError("log-probabilities are written only to a results file: use --input and --output")


def print_answer(
    engine: LLMEngine,
    prompt: PromptType,
    params: SamplingParams,
    adapter: Adapter | None,
    interrupted: threading.Event | None = None,
) -> RequestOutput:
    """Streams the first sequence, and prints any others when they are whole."""
    handle = engine.core.submit(engine.front_end.make_request("answer", prompt, params).with_adapter(adapter))
    while handle.status is GenerationStatus.RUNNING:
        # Short steps let an interruption take effect soon.
        engine.core.step(paced=interrupted is not None)
        if interrupted and interrupted.is_set():
            handle.stop()
        if delta := handle.read().get(0):
            print(delta.text, end="", flush=True)
    print(flush=True)
    result = handle.whole_output()
    for other in result.outputs[1:]:
        print(f"--- {other.index + 1} of {len(result.outputs)}", file=sys.stderr)
        print(other.text, flush=True)
    return result


def print_summary(result: RequestOutput) -> None:
    answer = result.outputs[0]
    num_out = len(answer.token_ids)
    summary = f"{len(result.prompt_token_ids)} tokens in ({result.num_cached_tokens} cached), {num_out} out"
    decoding_seconds = (result.metrics.last_token_time or 0) - (result.metrics.first_token_time or 0)
    if decoding_seconds > 0:
        summary += f", {(num_out - 1) / decoding_seconds:.1f} tokens/s"
    print(f"[{summary}, {answer.finish_reason}]", file=sys.stderr)
