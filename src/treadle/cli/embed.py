"""`treadle embed`"""

import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from treadle.api.llm_engine import LLMEngine
from treadle.cli.embedder import Embedder, Result
from treadle.cli.embedding_file import JsonLinesWriter, Writer, check_output, writing
from treadle.cli.job_progress import job_progress
from treadle.cli.kept_vectors import KeptVectors, keeping_vectors, kept_vectors_path
from treadle.cli.lora_flag import LoraFlag, require_adapter_files, with_lora
from treadle.cli.model_kind import require_embedder
from treadle.cli.results_lock import locked
from treadle.cli.sigterm import exit_on_sigterm
from treadle.cli.text_file import PIPE, InputFormat, Texts, given_texts, open_texts
from treadle.config import EngineArgs
from treadle.errors import InvalidRequestError
from treadle.pooling_params import PoolingParams


def embed(
    args: EngineArgs,
    texts: Annotated[list[str] | None, typer.Argument(help="The texts to embed.")] = None,
    input: Annotated[
        Path | None, typer.Option(help="A file with a text on each line, or JSON Lines; - is standard input.")
    ] = None,
    input_format: Annotated[
        InputFormat | None, typer.Option(help="By default the input's suffix and first line tell.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="A .npy or .jsonl file. A rerun continues a run that did not end.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")] = False,
    dimensions: Annotated[int | None, typer.Option(help="Keep only so many values of each vector.")] = None,
    prompt_name: Annotated[
        str | None, typer.Option(help="Put this prompt of the model's, such as query, before each text.")
    ] = None,
    truncate_prompt_tokens: Annotated[
        int | None, typer.Option(help="Cut longer texts to so many tokens; -1 is the model's length.")
    ] = None,
    normalize: Annotated[
        bool | None,
        typer.Option("--normalize/--no-normalize", help="Give vectors a length of 1. By default the model decides."),
    ] = None,
    lora: LoraFlag = None,
) -> None:
    """Turn texts, or a file of them, into vectors."""
    if bool(texts) == bool(input):
        raise InvalidRequestError("give either TEXTS or --input")
    args, lora_request = with_lora(args, lora)
    params = PoolingParams(
        dimensions=dimensions,
        prompt_name=prompt_name,
        truncate_prompt_tokens=truncate_prompt_tokens,
        use_activation=normalize,
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(exit_on_sigterm())
        path = None if output == PIPE else output
        if path:
            check_output(path, input, overwrite)
            stack.enter_context(locked(path))
        request = require_embedder(args)
        require_adapter_files(args, [lora_request])
        source = stack.enter_context(open_texts(input, input_format)) if input else given_texts(texts or [])
        embedder = Embedder(LLMEngine(args, _request=request), params, lora_request)
        tally = _to_file(embedder, source, path, overwrite) if path else _to_standard_output(embedder, source)
    raise typer.Exit(1 if tally.num_bad else 0)


@dataclass
class _Tally:
    """What became of the texts so far."""

    num_texts: int = 0
    num_earlier: int = 0
    num_bad: int = 0
    num_cut: int = 0
    first_cut: str | None = None

    def count(self, result: Result) -> None:
        self.num_texts += 1
        self.num_earlier += result.is_from_earlier_run
        if result.embedding is None:
            self.num_bad += 1
        elif result.embedding.is_truncated:
            self.num_cut += 1
            self.first_cut = self.first_cut or result.text.place

    def summary(self, max_tokens: int) -> str:
        earlier = f" ({self.num_earlier} from an earlier run)" if self.num_earlier else ""
        cut = f"{self.num_cut} cut"
        if self.num_cut:
            cut += f" to {max_tokens} tokens (the first is {self.first_cut})"
        return f"{self.num_texts} texts{earlier}: {cut}, {self.num_bad} bad"


def _to_standard_output(embedder: Embedder, texts: Texts) -> _Tally:
    writer = JsonLinesWriter(sys.stdout.buffer)
    # On one screen, a bar would garble the vectors.
    tally = _embed_all(embedder, texts, writer, None, shows_bar=not sys.stdout.isatty())
    writer.finish()
    return tally


def _to_file(embedder: Embedder, texts: Texts, path: Path, may_overwrite: bool) -> _Tally:
    kept_path = kept_vectors_path(path.resolve())
    with (
        keeping_vectors(kept_path, embedder.fingerprint()) as kept,
        writing(path, embedder.width, may_overwrite) as writer,
    ):
        tally = _embed_all(embedder, texts, writer, kept, shows_bar=True)
        if tally.num_bad == tally.num_texts > 0:
            raise InvalidRequestError(f"no text could be embedded, so {path} was not written")
        # An empty input is more likely a pipe whose source failed than a reason to drop hours of work.
        if not tally.num_texts and path.exists():
            raise InvalidRequestError(f"the input is empty, so {path} was not replaced")
    if tally.num_bad:
        print(
            f"{path} has no vector for the bad texts. Mend or remove them, and run again with --overwrite;"
            f" the others' vectors wait in {kept_path.name}",
            file=sys.stderr,
        )
    elif tally.num_texts:
        kept_path.unlink(missing_ok=True)
    return tally


def _embed_all(embedder: Embedder, texts: Texts, writer: Writer, kept: KeptVectors | None, shows_bar: bool) -> _Tally:
    tally = _Tally()
    with (
        job_progress("Embedding", "texts", texts.total, shows_bar) as report,
        contextlib.closing(embedder.run(texts.items, kept)) as results,
    ):
        for result in results:
            writer.write(result.text, result.embedding.vector if result.embedding else None)
            if result.text.problem:
                print(f"{result.text.place}: {result.text.problem}", file=sys.stderr)
            tally.count(result)
            report(tally.num_texts)
    print(tally.summary(embedder.max_tokens), file=sys.stderr)
    return tally
