"""What the engine asks of every kind of request."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING

from treadle.cache.manager import CacheManager
from treadle.cache.token_ids import ForkableIds
from treadle.decoding.masks import MaskNeed
from treadle.decoding.rows import RowRequests, RowResult
from treadle.decoding.rules import rules_cost
from treadle.decoding.tokens import position_logprobs
from treadle.images.spans import EncodedImages
from treadle.outputs import FinishReason, GenerationStatus, PositionLogprobs, RequestMetrics
from treadle.request import Request
from treadle.sampling_params import RequestOutputKind
from treadle.sequence import PriorityKey, Sequence, SequenceGroup
from treadle.tasks.output import OutputReader
from treadle.text.detokenizer import Detokenizer, Vocabulary
from treadle.text.stream import TextStream

if TYPE_CHECKING:
    from treadle.text.guide import Guide


class Task(SequenceGroup, ABC):
    """A request while it is being served: its sequences, its results, and what it does at the two ends of a step.

    Before a step it says which rows need logits, and afterwards it takes the results. This class scores the prompt,
    which any request may ask for. A subclass says what happens once the prompt is computed.
    """

    reader_type: type[OutputReader] = OutputReader

    def __init__(
        self, request: Request, cache_manager: CacheManager, vocabulary: Vocabulary, max_sequences: int = 1
    ) -> None:
        first = _first_sequence(request, cache_manager, vocabulary, will_fork=max_sequences > 1)
        priority_key = PriorityKey(request.priority, 0, request.arrival_number)
        super().__init__(first, priority_key, max_sequences, request.rules.max_tokens)
        if request.client is not None:
            self.client = request.client
        self.rules_cost = rules_cost(request)
        self.request = request
        # One for each of its grammars. Its sequences share them.
        self.guides = [first.guide] if first.guide else []
        self.vocabulary = vocabulary
        self.status = GenerationStatus.RUNNING
        self.metrics = RequestMetrics(request.arrival_time)
        # The sequences that the caller sees, finished or not.
        self.results = [first]
        # An entry for each token of the prompt that has been scored. The first token has no log-probability.
        self.prompt_logprobs: list[PositionLogprobs | None] | None = None
        if request.rules.num_prompt_logprobs is not None:
            self.prompt_logprobs = [None]
        # A caller can read in two ways, and each keeps its own place.
        self.delta_reader = self.reader_type(RequestOutputKind.DELTA)
        self.output_reader = self.reader_type(request.params.output_kind)

    @property
    def takes_drafts(self) -> bool:
        return False

    def num_skippable(self, sequence: Sequence) -> int:
        """A token whose logits score the next token of the prompt has to be computed too."""
        if self.prompt_logprobs is not None and len(self.prompt_logprobs) < sequence.num_prompt_tokens:
            return len(self.prompt_logprobs) - 1
        return super().num_skippable(sequence)

    def mask_needs(self, sequence: Sequence, drafts: Iterable[int]) -> list[MaskNeed]:
        """The masks that a step needs for the token after the sequence and these drafts."""
        generated = sequence.token_ids[sequence.num_prompt_tokens :]
        generated.extend(drafts)
        return [MaskNeed(guide, generated, sequence.index) for guide in self._guides_of(sequence)]

    def _guides_of(self, sequence: Sequence) -> list["Guide"]:
        return [sequence.guide] if sequence.guide else []

    def request_rows(self, sequence: Sequence, start: int, first_row: int, rows: RowRequests) -> None:
        """The step computes the sequence from the position `start`, in the batch's rows from `first_row` on."""
        end = sequence.cache.num_tokens
        if self.prompt_logprobs is not None:
            # A position that is computed again after a preemption is not scored again.
            first_unscored = len(self.prompt_logprobs) - 1
            num_top = self.request.rules.num_prompt_logprobs or 0
            for position in range(max(start, first_unscored), min(end, sequence.num_prompt_tokens - 1)):
                rows.score(first_row + position - start, sequence.token_ids[position + 1], num_top)
        if not sequence.num_uncomputed:
            self._request_next(sequence, first_row + end - start - 1, rows)

    def accept_rows(self, sequences: list[Sequence], rows: list[RowResult]) -> int:
        """Takes the results of the rows that it requested for these sequences. Returns the tokens generated."""
        if self.prompt_logprobs is not None:
            num_unscored = len(self.request.prompt_token_ids) - len(self.prompt_logprobs)
            for row in rows[:num_unscored]:
                self.prompt_logprobs.append(position_logprobs(self.request, row.chosen, row.top, self.vocabulary))
            rows = rows[num_unscored:]
        ready = [sequence for sequence in sequences if not sequence.num_uncomputed]
        return self._accept_next(ready, rows) if ready else 0

    def cut_short(self, reason: FinishReason, cause: str | None = None) -> None:
        """Ends all its sequences where they stand."""
        for sequence in self.live:
            sequence.cache.release()
            sequence.finish(reason, cause)
        self.live = []

    @abstractmethod
    def _request_next(self, sequence: Sequence, last_row: int, rows: RowRequests) -> None:
        """The step computes the sequence's last token in `last_row`, and its drafts in the rows after that."""

    @abstractmethod
    def _accept_next(self, ready: list[Sequence], rows: list[RowResult]) -> int:
        """Takes what `_request_next` asked for on behalf of these sequences. Returns the tokens generated."""


def _first_sequence(request: Request, cache_manager: CacheManager, vocabulary: Vocabulary, will_fork: bool) -> Sequence:
    params = request.params
    rules = request.rules
    prompt = array("i", request.prompt_token_ids)
    token_ids = ForkableIds(prompt) if will_fork else prompt
    cache = cache_manager.new_sequence(token_ids, request.cache_scope, request.evicts, request.images)
    sequence = Sequence(token_ids, len(token_ids), cache)
    if request.images:
        sequence.images = EncodedImages(request.images)
    if params.detokenize:
        detokenizer = Detokenizer(vocabulary, request.prompt_token_ids, params.skip_special_tokens, rules.marker_ids)
        sequence.text = TextStream(detokenizer, params.stop or (), params.include_stop_str_in_output)
    if rules.num_logprobs is not None:
        sequence.logprobs = []
    if rules.grammar:
        sequence.guide = rules.grammar.new_guide()
    return sequence
