"""`treadle generate --input --output`: many requests from a JSON Lines file."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from treadle.api.llm_engine import LLMEngine
from treadle.cli.checkpoint_digest import digest_as_loaded, with_adapters
from treadle.cli.file_job import MOST_CHARACTERS_IN_FLIGHT, FileJob, open_job
from treadle.cli.lora_flag import require_adapter_files
from treadle.cli.model_kind import require_generator
from treadle.cli.request_file import Line
from treadle.cli.results_file import ERROR, Stamp
from treadle.cli.streaming import chat_prompt, params_from_flags
from treadle.config import EngineArgs
from treadle.errors import InvalidRequestError
from treadle.executor.adapters import Adapter
from treadle.lora.request import LoRARequest
from treadle.outputs import CompletionOutput, PositionLogprobs, RequestOutput
from treadle.sampling_params import RequestOutputKind

_CHAT_FIELDS = (
    "tools",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "mm_processor_kwargs",
)

# What the digests of a results file call the one adapter, wherever its files are.
_ADAPTER = "lora"


class _BulkFormat:
    """A result is the answer's own fields, between `line` and `check`."""

    line_start = b'{"line": '
    outcomes: tuple[str, ...] = ("stop", "length", ERROR)

    def stamped(self, result: dict[str, Any], stamp: Stamp) -> dict[str, Any]:
        return {"line": stamp.line_number, **result, "check": stamp.check}

    def stamp_of(self, result: dict[str, Any]) -> Stamp:
        return Stamp(int(result["line"]), result["check"])

    def outcome_of(self, result: dict[str, Any]) -> str:
        return ERROR if "error" in result else str(result["finish_reason"])


def run_bulk(
    args: EngineArgs, defaults: dict[str, Any], input_path: Path, output_path: Path, lora: LoRARequest | None = None
) -> int:
    """Returns the exit status."""
    with open_job(input_path, output_path, _BulkFormat(), args, defaults, {_ADAPTER: lora.path} if lora else {}) as job:
        if job.has_pending_lines:
            request = require_generator(args)
            require_adapter_files(args, [lora])
            engine = LLMEngine(args, _request=request)
            # A wrong flag is refused once, here, and not for every line.
            params_from_flags(engine, defaults)
            # It is read once, so that files which change during the run do not reach its later lines.
            adapter, files = engine.front_end.adapters.read(lora) if lora else (None, [])
            with job.recording(with_adapters(digest_as_loaded(engine), {_ADAPTER: files} if lora else {})) as record:
                for line, result in _answer(engine, adapter, defaults, job):
                    record(line, result, result.get("error"))
        return job.finish()


def _answer(
    engine: LLMEngine, adapter: Adapter | None, defaults: dict[str, Any], job: FileJob
) -> Iterator[tuple[Line, dict[str, Any]]]:
    """Yields results as they finish."""
    lines = job.pending_lines()
    running: dict[str, tuple[Line, Any]] = {}
    num_characters = 0
    while True:
        while len(running) < job.window and num_characters < MOST_CHARACTERS_IN_FLIGHT and (line := next(lines, None)):
            custom_id = None
            try:
                fields = line.parse()
                custom_id = fields.pop("custom_id", None)
                _add_request(engine, adapter, str(line.number), {"seed": job.seed_for(line), **defaults, **fields})
                running[str(line.number)] = line, custom_id
                num_characters += len(line.text)
            except InvalidRequestError as error:
                yield line, {"custom_id": custom_id, "error": str(error)}
        if not running:
            return
        for output in engine.step():
            line, custom_id = running.pop(output.request_id)
            num_characters -= len(line.text)
            yield line, {"custom_id": custom_id, **_describe(output)}


def _add_request(engine: LLMEngine, adapter: Adapter | None, request_id: str, fields: dict[str, Any]) -> None:
    if "url" in fields and "body" in fields:
        raise InvalidRequestError("the line is in OpenAI's Batch format, which is for `treadle run-batch`")
    if ("prompt" in fields) == ("messages" in fields):
        raise InvalidRequestError("the line needs either prompt or messages")
    prompt, messages = fields.pop("prompt", None), fields.pop("messages", None)
    chat_options = {name: fields.pop(name) for name in _CHAT_FIELDS if name in fields and prompt is None}
    params = params_from_flags(engine, {**fields, "output_kind": RequestOutputKind.FINAL_ONLY})
    if prompt is None:
        prompt = chat_prompt(engine, messages, params, **chat_options)
    engine.core.submit(engine.front_end.make_request(request_id, prompt, params).with_adapter(adapter))


def _describe(output: RequestOutput) -> dict[str, Any]:
    for completion in output.outputs:
        if completion.finish_reason != "stop" and completion.stop_reason:
            return {"error": completion.stop_reason}
    result = _describe_completion(output.outputs[0])
    result["usage"] = {
        "prompt_tokens": len(output.prompt_token_ids),
        "completion_tokens": output.metrics.num_generation_tokens,
    }
    if len(output.outputs) > 1:
        result["outputs"] = [_describe_completion(completion) for completion in output.outputs]
    if output.prompt_logprobs is not None:
        result["prompt_logprobs"] = _describe_logprobs(output.prompt_logprobs)
    return result


def _describe_completion(completion: CompletionOutput) -> dict[str, Any]:
    result: dict[str, Any] = {"text": completion.text, "finish_reason": completion.finish_reason}
    if completion.logprobs is not None:
        result |= {"token_ids": completion.token_ids, "logprobs": _describe_logprobs(completion.logprobs)}
    return result


def _describe_logprobs(positions: list[PositionLogprobs | None]) -> list[Any]:
    return [
        None if position is None else {token_id: asdict(logprob) for token_id, logprob in position.items()}
        for position in positions
    ]
