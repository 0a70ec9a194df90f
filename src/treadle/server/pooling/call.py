"""What the pooling routes have in common: the limits, the engine's requests, the envelope and the usage."""

import itertools
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, Generic, TypeVar

import numpy as np
from pydantic_core import to_json

from treadle.errors import ContextOverflowError, InvalidRequestError
from treadle.frontend.pooling.front_end import PoolingInput
from treadle.outputs import VectorOutput
from treadle.pooling_params import PoolingParams
from treadle.request import Request
from treadle.server.errors import ApiError
from treadle.server.fields import Json
from treadle.server.pooling.protocol import PoolingRequest
from treadle.server.report import CLIENT_LEFT, Report
from treadle.server.served_models import find_model
from treadle.server.service import Service
from treadle.server.settings import MAX_POOLING_INPUTS

RequestBody = TypeVar("RequestBody", bound=PoolingRequest)

# What these take in JSON, roughly: a float32 with all the digits of a double, and the other fields of an item.
FLOAT_BYTES = 22
_ITEM_BYTES = 80


class PoolingCall(ABC, Generic[RequestBody]):
    """One call. Run its `requests`, give their outputs to `take` in the same order, and then send its `body`."""

    id_prefix: ClassVar[str]
    # The field of the request that has an entry for each result, and that of the reply which lists the results.
    input_field: ClassVar[str]
    output_field: ClassVar[str] = "data"

    def __init__(self, service: Service, request: RequestBody, report: Report) -> None:
        self.model = find_model(service, request.model)
        self.service = service
        self.request = request
        self.report = report
        self.front_end = service.engine.front_end.pooling
        self.inputs: list[PoolingInput] = []
        self._id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._priority = service.priority(request.priority, report)
        self._num_taken = 0
        self._num_tokens = 0

    def requests(self) -> Iterator[Request]:
        """Each input is tokenised only when its request is asked for."""
        ids = (f"{self._id}-{index}" for index in itertools.count())
        requests = self.front_end.make_requests(self._prepared_inputs(), self.front_end.task, ids, self._priority)
        for index in range(len(self.inputs)):
            if self.report.abandoned.is_set():
                raise ApiError(CLIENT_LEFT, "the client has left")
            try:
                request = next(requests)
                self._check_cut(request)
            except InvalidRequestError as error:
                if error.parameter == "prompt":
                    place = self._place_of(index)
                    error.args = (f"in {place}, {error}",)
                    error.parameter = place.partition(".")[0]
                raise
            yield self.model.adapted(request)

    def take(self, outputs: list[VectorOutput]) -> None:
        for output in outputs:
            if not np.isfinite(output.outputs.data).all():
                place = self._place_of(self._num_taken)
                raise ApiError(500, f"the model's result for {place} is not finite; its weights may be damaged")
            self._add(self._num_taken, output)
            self._num_taken += 1
            self._num_tokens += len(output.prompt_token_ids)

    def body(self) -> list[bytes]:
        """The reply's JSON, in parts."""
        self.report.num_prompt_tokens = self._num_tokens
        parts = [b'%b,"%b":[' % (to_json(self._envelope())[:-1], self.output_field.encode())]
        for number, item in enumerate(self._items()):
            parts += (b",", item) if number else (item,)
        return [*parts, b"]}"]

    @abstractmethod
    def _add(self, index: int, output: VectorOutput) -> None:
        """Keeps what the reply needs of one input's output."""

    @abstractmethod
    def _items(self) -> Iterable[bytes]:
        """The JSON of each result."""

    def _prepared_inputs(self) -> Iterable[PoolingInput]:
        return self.inputs

    def _place_of(self, index: int) -> str:
        """Where the request has this one of `inputs`."""
        return f"{self.input_field}.{index}"

    def _envelope(self) -> Json:
        return {
            "id": self._id,
            "object": "list",
            "created": int(time.time()),
            "model": self.model.name,
            "usage": {"prompt_tokens": self._num_tokens, "total_tokens": self._num_tokens, "completion_tokens": 0},
        }

    def _params(self, may_cut: bool = False) -> PoolingParams:
        request = self.request
        limit = request.truncate_prompt_tokens
        return PoolingParams(
            use_activation=request.use_activation,
            truncate_prompt_tokens=-1 if limit is None and (may_cut or request.truncate) else limit,
            prompt_name=request.prompt_name,
        )

    def _check_size(self, count: int, value_bytes: int, advice: str = "") -> None:
        """`value_bytes` is for all `count` results together."""
        field, limit = self.input_field, self.service.settings.max_reply_bytes
        if count > MAX_POOLING_INPUTS:
            raise InvalidRequestError(f"{field} has {count} entries, and may have at most {MAX_POOLING_INPUTS}", field)
        if (size := count * _ITEM_BYTES + value_bytes) > limit:
            raise InvalidRequestError(
                f"the reply would take about {size} bytes, and --max-reply-bytes is {limit}. Send fewer texts{advice}",
                field,
            )

    def _check_cut(self, request: Request) -> None:
        """Some models cut a long text unasked. The client or a strict server may prefer a refusal."""
        is_unwanted = self.request.truncate is False or self.report.is_strict
        is_cut = request.pooling and request.pooling.is_truncated
        if is_cut and is_unwanted and not self.inputs[0].params.truncate_prompt_tokens:
            limit = self.front_end.max_length
            message = "the text is longer; with truncate_prompt_tokens=-1 its end would be left out"
            raise ContextOverflowError(message, "prompt", context=limit, num_tokens=limit + 1)

    def _item(self, index: int, fields: Json, is_truncated: bool) -> bytes:
        if is_truncated:
            self._report_cut()
        # A document's own fields come back, and may have a number too large for a float.
        return to_json({"index": index, **fields, "truncated": is_truncated}, inf_nan_mode="null")

    def _report_cut(self) -> None:
        self.report.note(f"{self.input_field}.truncated")
