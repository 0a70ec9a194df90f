"""What a request returns."""

import enum
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle.lora.request import LoRARequest

FinishReason = Literal["stop", "length", "abort"]


class GenerationStatus(enum.Enum):
    """Whether a request is running and, if not, what ended it."""

    RUNNING = enum.auto()
    FINISHED = enum.auto()
    IGNORED = enum.auto()  # it outgrew the whole cache
    STOP = enum.auto()  # ended by the caller, who keeps the output
    CANCEL = enum.auto()  # ended by the caller, who drops the output


@dataclass(slots=True)
class Logprob:
    """A token's log-probability. `rank` is its place among all tokens at that position, from 1 for the likeliest."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


# The token at a position, first, and then the likeliest others.
PositionLogprobs = dict[int, Logprob]


@dataclass(slots=True)
class RequestMetrics:
    """Times are seconds since the epoch, and None until the event has happened."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None
    num_preemptions: int = 0
    # Of the sequences that are returned, an echoed prompt aside. It is set when the request ends.
    num_generation_tokens: int = 0

    @property
    def time_in_queue(self) -> float | None:
        return None if self.first_scheduled_time is None else self.first_scheduled_time - self.arrival_time


@dataclass(slots=True)
class CompletionOutput:
    """One sample or beam of a request."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float
    # The only None entry is that of an echoed prompt's first token.
    logprobs: list[PositionLogprobs | None] | None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    score: float | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """A request as it stands or, with `RequestOutputKind.DELTA`, what is new since its last output."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics
    # What an adapter is called does not make an answer another.
    lora_request: LoRARequest | None = field(default=None, compare=False)


@dataclass(slots=True)
class BeamSearchSequence:
    """One result of `LLM.beam_search`. As in vLLM, `tokens` and `text` include the prompt."""

    tokens: list[int]
    logprobs: list[PositionLogprobs]
    cum_logprob: float
    text: str
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    score: float | None


@dataclass(slots=True)
class BeamSearchOutput:
    """The beams of one prompt, best first."""

    sequences: list[BeamSearchSequence]


@dataclass(slots=True, eq=False)
class PoolingOutput:
    """An embedding, or a value for each class. Where vLLM has a tensor, this has an array of float32."""

    data: NDArray[np.float32]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and np.array_equal(self.data, other.data)


@dataclass(slots=True)
class EmbeddingOutput:
    """One text's vector."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    """A probability for each class or, without the activation, a logit."""

    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    """How well a document suits a query. Higher is better."""

    score: float


Pooled = TypeVar("Pooled")
Output = TypeVar("Output", bound="PoolingRequestOutput[Any]")


@dataclass
class PoolingRequestOutput(Generic[Pooled]):
    """The result for one text, or for one pair."""

    request_id: str
    outputs: Pooled
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool
    # Whether the text was too long, so that its end was left out.
    truncated: bool = False

    def as_kind(self, kind: type[Output], outputs: object) -> Output:
        return kind(**{**vars(self), "outputs": outputs})


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """What `LLM.embed` returns."""

    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return base.as_kind(cls, EmbeddingOutput(base.outputs.data.tolist()))


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """What `LLM.classify` returns."""

    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return base.as_kind(cls, ClassificationOutput(base.outputs.data.tolist()))


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """What `LLM.score` returns."""

    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return base.as_kind(cls, ScoringOutput(base.outputs.data.item()))


# As the engine gives it, before it is told as an embedding, classes or a score.
VectorOutput = PoolingRequestOutput[PoolingOutput]
