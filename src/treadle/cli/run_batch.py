"""`treadle run-batch`"""

import asyncio
import logging
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from treadle.api.async_llm import AsyncLLM
from treadle.cli.batch_format import BatchFormat
from treadle.cli.checkpoint_digest import digest_as_loaded, with_adapters
from treadle.cli.file_job import FileJob, open_job
from treadle.cli.lora_flag import require_adapter_files
from treadle.config import EngineArgs
from treadle.errors import ConfigError
from treadle.server.settings import MAX_SEQUENCES, ServerSettings

# A rerun may raise these, to answer the lines that they refused.
_LIMITS = ("max_body_values", "max_reply_bytes")


def run_batch(
    args: EngineArgs,
    settings: ServerSettings,
    input_file: Annotated[
        str, typer.Option("--input-file", "--input", "-i", metavar="PATH", help="Requests in OpenAI's Batch format.")
    ],
    output_file: Annotated[
        str,
        typer.Option("--output-file", "--output", "-o", metavar="PATH", help="Their results. A rerun continues it."),
    ],
    # These are vLLM's, and have nothing to do here.
    enable_force_include_usage: Annotated[bool, typer.Option(hidden=True)] = False,
    enable_prompt_tokens_details: Annotated[bool, typer.Option(hidden=True)] = False,
    max_log_len: Annotated[int | None, typer.Option(hidden=True)] = None,
    output_tmp_dir: Annotated[str | None, typer.Option(hidden=True)] = None,
    response_role: Annotated[Literal["assistant"], typer.Option(hidden=True)] = "assistant",
) -> None:
    """Answer a file in OpenAI's Batch format, as the server would."""
    input_path, output_path = _local_path("--input-file", input_file), _local_path("--output-file", output_file)
    adapters = {each.name: each.path for each in settings.lora_modules}
    with open_job(input_path, output_path, BatchFormat(), args, _changed(settings), adapters) as job:
        if job.has_pending_lines:
            require_adapter_files(args, settings.lora_modules)
            _answer(job, settings.engine_args(args), settings)
        status = job.finish()
        # vLLM's results are in the order of its input, and some readers count on that.
        job.results.sort()
    raise typer.Exit(status)


def _local_path(flag: str, given: str) -> Path:
    if re.match(r"[A-Za-z][\w+.-]+://", given):
        raise ConfigError(f"{flag} is a URL, and only local files are supported")
    return Path(given)


def _changed(settings: ServerSettings) -> dict[str, Any]:
    """Those at their defaults are left out, so that a release with more settings continues an older one's files."""
    defaults = asdict(ServerSettings([]))
    changed = {name: value for name, value in asdict(settings).items() if value != defaults[name]}
    return {name: value for name, value in changed.items() if name not in (*_LIMITS, "lora_modules")}


def _answer(job: FileJob, args: EngineArgs, settings: ServerSettings) -> None:
    from treadle.cli.batch_client import BatchClient
    from treadle.server.service import Service

    # The progress display takes the place of the line for each request.
    logging.getLogger("treadle.requests").setLevel(logging.WARNING)
    # The window bounds what is in flight, so no line may be turned away for a full queue. Nor can a line know
    # the id of another's response, so none is stored.
    settings = replace(
        settings,
        max_pending_requests=job.window * MAX_SEQUENCES,
        response_store_bytes=0,
        max_held_body_bytes=sys.maxsize,
    )
    llm = AsyncLLM(args)
    try:
        # Before the service starts on its fingerprint, or both would read the weights' files.
        checkpoint = digest_as_loaded(llm.llm_engine)
        service = Service(llm, settings)
        client = BatchClient(service, job)
        adapter_files = {name: each.files for name, each in service.adapters.all().items()}
        with job.recording(with_adapters(checkpoint, adapter_files)) as record:
            asyncio.run(client.run(record))
    finally:
        llm.shutdown()
