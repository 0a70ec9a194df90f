"""Embeddings and classes: a result for each text."""

import base64
import re
from abc import abstractmethod
from collections.abc import Iterable
from typing import ClassVar, TypeVar, cast

from treadle.errors import InvalidRequestError
from treadle.frontend.pooling.front_end import PoolingInput
from treadle.frontend.pooling.scores import DOCUMENT_PROMPTS, QUERY_PROMPTS
from treadle.inputs import PromptType, TokensPrompt
from treadle.ops import Floats
from treadle.outputs import VectorOutput
from treadle.pooling_params import PoolingParams, PoolingTask
from treadle.server.fields import Json
from treadle.server.pooling.call import FLOAT_BYTES, PoolingCall
from treadle.server.pooling.foreign_ids import refuse_foreign_ids
from treadle.server.pooling.protocol import ClassifyRequest, EmbeddingRequest, TextsRequest
from treadle.server.report import Report
from treadle.server.service import Service

RequestBody = TypeVar("RequestBody", bound=TextsRequest)

_BASE64_FLOAT_BYTES = 6
# What providers call their types of input, in letters only, and the names that models have for such prompts.
_INPUT_TYPES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("query", "searchquery", "retrievalquery"), QUERY_PROMPTS),
    **dict.fromkeys(
        ("document", "passage", "searchdocument", "retrievaldocument", "retrievalpassage"), DOCUMENT_PROMPTS
    ),
    **dict.fromkeys(("semanticsimilarity", "textmatching"), ("STS",)),
    **dict.fromkeys(("classification", "clustering", "separation"), ()),
}


def _letters(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())


class _TextsCall(PoolingCall[RequestBody]):
    """Each result becomes JSON as soon as it is there, while the model works on the next ones."""

    input_field = "input"
    task: ClassVar[PoolingTask]

    def __init__(self, service: Service, request: RequestBody, report: Report) -> None:
        super().__init__(service, request, report)
        self.front_end.require(self.task)
        self._serialised: list[bytes] = []

    @abstractmethod
    def _fields(self, vector: Floats) -> Json: ...

    def _read_inputs(self, params: PoolingParams, bytes_each: int, advice: str = "") -> None:
        given = self.request.input
        if given == []:
            raise InvalidRequestError("input is an empty list", "input")
        entries = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        self._check_size(len(entries), len(entries) * bytes_each, advice)
        is_bare = self.request.add_special_tokens is False
        prompts: Iterable[PromptType]
        if isinstance(entries[0], str):
            if is_bare and self.service.text_frame.size:
                raise InvalidRequestError("add_special_tokens=false needs token ids as input", "add_special_tokens")
            prompts = cast(list[str], entries)
        else:
            all_ids = cast(list[list[int]], entries)
            refuse_foreign_ids(self.service, all_ids, is_bare)
            prompts = (TokensPrompt(prompt_token_ids=token_ids) for token_ids in all_ids)
        self.inputs = [PoolingInput(prompt, params, self.request.cache_salt) for prompt in prompts]

    def _add(self, index: int, output: VectorOutput) -> None:
        self._serialised.append(self._item(index, self._fields(output.outputs.data), output.truncated))

    def _items(self) -> list[bytes]:
        return self._serialised


class EmbeddingCall(_TextsCall[EmbeddingRequest]):
    """OpenAI's embeddings."""

    id_prefix = "embd"
    task = "embed"

    def __init__(self, service: Service, request: EmbeddingRequest, report: Report) -> None:
        super().__init__(service, request, report)
        params = self._params().replace(dimensions=request.dimensions, prompt_name=self._prompt_name())
        params = self.front_end.check(params, self.task)
        width = params.dimensions or self.front_end.width
        if request.encoding_format == "base64":
            self._read_inputs(params, width * _BASE64_FLOAT_BYTES)
        else:
            self._read_inputs(params, width * FLOAT_BYTES, ', or ask for encoding_format="base64"')

    def _prompt_name(self) -> str | None:
        """A model that has no prompt for a usual type of input needs none."""
        request, prompts = self.request, self.front_end.prompts
        if not request.input_type:
            return request.prompt_name
        kind = _letters(request.input_type)
        same_names = [name for name in prompts if _letters(name) == kind]
        name = next((name for name in (*_INPUT_TYPES.get(kind, ()), *same_names) if name in prompts), None)
        if name is None and kind not in _INPUT_TYPES and any(prompts.values()):
            known = ", ".join(map(repr, dict.fromkeys(("query", "document", *prompts))))
            message = f"input_type {request.input_type!r:.99} is not supported; this model has {known}"
            raise InvalidRequestError(message, "input_type")
        if name is None or request.prompt_name not in (None, name):
            self.report.ignore("input_type")
        return request.prompt_name or name

    def _fields(self, vector: Floats) -> Json:
        if self.request.encoding_format == "base64":
            return {"object": "embedding", "embedding": base64.b64encode(vector.astype("<f4").tobytes())}
        return {"object": "embedding", "embedding": vector.tolist()}


class ClassifyCall(_TextsCall[ClassifyRequest]):
    """vLLM's classification."""

    id_prefix = "classify"
    task = "classify"

    def __init__(self, service: Service, request: ClassifyRequest, report: Report) -> None:
        super().__init__(service, request, report)
        self._read_inputs(self._params(), len(self.front_end.labels) * FLOAT_BYTES)

    def _fields(self, vector: Floats) -> Json:
        return {"label": self.front_end.labels[vector.argmax()], "probs": vector.tolist(), "num_classes": len(vector)}
