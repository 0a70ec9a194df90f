"""Embeds any number of texts in bounded memory. A bad one fails alone."""

import contextlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treadle.api.in_order import run_in_order
from treadle.api.llm_engine import LLMEngine
from treadle.cli.kept_vectors import Embedding, KeptVectors
from treadle.cli.text_file import Text
from treadle.errors import InvalidRequestError
from treadle.lora.request import LoRARequest
from treadle.pooling_params import PoolingParams
from treadle.request import Request

# The input is read in groups of this size, at whose ends the engine runs dry for a moment. Reading it on the
# tokeniser's thread would avoid that, but a silent pipe would then hold up Ctrl-C.
_GROUP_TEXTS = 2048
_GROUP_CHARACTERS = 1 << 22
_NOT_FINITE = "the model's vector for it is not finite; its weights may be damaged"


class Result(NamedTuple):
    """Without an embedding, the text has a `problem`."""

    text: Text
    embedding: Embedding | None
    is_from_earlier_run: bool = False


class Embedder:
    """A loaded model, and what is asked of it for every text."""

    def __init__(self, engine: LLMEngine, params: PoolingParams, lora_request: LoRARequest | None = None) -> None:
        self._engine = engine
        self._adapter = engine.front_end.adapters.resolve(lora_request)
        self._front_end = front_end = engine.front_end.pooling
        # A wrong flag is refused once, here, and not for every line.
        self._params = params = front_end.check(params, "embed")
        self.width = params.dimensions or front_end.width
        self.max_tokens = front_end.token_limit(params)

    def fingerprint(self) -> str:
        """Of all that a vector depends on. A rerun may newly let texts be cut to the model's length."""
        params = self._params
        adapters = [self._adapter.digest.hex()] if self._adapter else []
        return self._engine.fingerprint(
            self.width, self.max_tokens, params.prompt_name, params.use_activation, *adapters
        )

    def run(self, texts: Iterable[Text], kept: KeptVectors | None) -> Generator[Result]:
        """The results are in the order of the texts."""
        for group in _groups(texts):
            yield from self._run_group(group, kept)

    def _run_group(self, texts: list[Text], kept: KeptVectors | None) -> Iterator[Result]:
        found = [kept.find(text.content) if kept and not text.problem else None for text in texts]
        # Until a text has its embedding, or its request is refused, it has no result.
        results = [
            Result(text, own, own is not None) if own or text.problem else None
            for text, own in zip(texts, found, strict=True)
        ]
        num_given = 0
        with contextlib.closing(run_in_order(self._engine.core, self._requests(texts, results))) as outputs:
            for output in outputs:
                index = int(output.request_id)
                text, embedding = texts[index], Embedding(output.outputs.data, output.truncated)
                if np.isfinite(embedding.vector).all():
                    results[index] = Result(text, embedding)
                    if kept:
                        kept.add(text.content, embedding)
                else:
                    results[index] = Result(text._replace(problem=_NOT_FINITE), None)
                yield from filter(None, results[num_given : index + 1])
                num_given = index + 1
        yield from filter(None, results[num_given:])

    def _requests(self, texts: list[Text], results: list[Result | None]) -> Iterator[Request]:
        """For the texts that have no result. Each one's id is its index."""
        client = object()
        for index, text in enumerate(texts):
            if results[index] is None:
                try:
                    request = self._front_end.make_request(str(index), text.content, self._params)
                    yield replace(request.with_adapter(self._adapter), client=client)
                except InvalidRequestError as error:
                    results[index] = Result(text._replace(problem=str(error)), None)


def _groups(texts: Iterable[Text]) -> Iterator[list[Text]]:
    group = []
    num_characters = 0
    for text in texts:
        group.append(text)
        num_characters += len(text.content)
        if len(group) == _GROUP_TEXTS or num_characters >= _GROUP_CHARACTERS:
            yield group
            group, num_characters = [], 0
    yield group
