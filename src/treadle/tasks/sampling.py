"""Draws tokens, greedily or at random, for one sample or several."""

from collections.abc import Iterable

from treadle.cache.manager import CacheManager
from treadle.decoding.rows import RowRequests, RowResult
from treadle.decoding.tokens import append_token
from treadle.outputs import FinishReason
from treadle.request import Request
from treadle.sequence import Sequence
from treadle.tasks.task import Task
from treadle.text.detokenizer import Vocabulary


class SamplingTask(Task):
    """A request for `n` samples. It computes the prompt once, and forks before the prompt's last token."""

    def __init__(self, request: Request, cache_manager: CacheManager, vocabulary: Vocabulary) -> None:
        super().__init__(request, cache_manager, vocabulary, max_sequences=request.params.n)
        self._fork_if_due()

    @property
    def takes_drafts(self) -> bool:
        # A wrong draft's attention would count towards what is evicted.
        return not self.request.evicts

    def num_schedulable(self, sequence: Sequence) -> int:
        return sequence.num_uncomputed if self._has_forked else sequence.num_uncomputed - 1

    def num_skippable(self, sequence: Sequence) -> int:
        """It forks after a step, so a step must be left something to compute."""
        num_skippable = super().num_skippable(sequence)
        return num_skippable if self._has_forked else min(num_skippable, len(sequence.token_ids) - 2)

    def accept_rows(self, sequences: list[Sequence], rows: list[RowResult]) -> int:
        num_generated = super().accept_rows(sequences, rows)
        self._fork_if_due()
        return num_generated

    def cut_short(self, reason: FinishReason, cause: str | None = None) -> None:
        # The caller gets `n` outputs however early the request ends.
        if not self._has_forked:
            self.live[0].cache.release()
            self._fork_samples()
        super().cut_short(reason, cause)

    def _request_next(self, sequence: Sequence, last_row: int, rows: RowRequests) -> None:
        self._draw(last_row, sequence, sequence.index, rows)
        if sequence.drafts:
            # Each draft's row gives the token that the model would draw if the drafts up to it were right.
            lookahead = sequence.lookahead()
            for row, token_id in enumerate(sequence.drafts, last_row + 1):
                lookahead.token_ids.append(token_id)
                self._draw(row, lookahead, sequence.index, rows)

    def _draw(self, row: int, sequence: Sequence, sample_index: int, rows: RowRequests) -> None:
        rows.draw(row, self.request, sequence, sample_index)

    def _num_draws(self, sample_index: int) -> int:
        """How many results `_draw` asks for."""
        return 1

    def _accept_next(self, ready: list[Sequence], rows: list[RowResult]) -> int:
        num_generated = 0
        first_row = 0
        for sequence in ready:
            end_row = first_row + (1 + len(sequence.drafts)) * self._num_draws(sequence.index)
            num_generated += self._accept_tokens(sequence, rows[first_row:end_row])
            first_row = end_row
            if sequence.finish_reason:
                self.live.remove(sequence)
        return num_generated

    def _accept_tokens(self, sequence: Sequence, rows: Iterable[RowResult]) -> int:
        """Only the model's own tokens are ever taken. A draft that equals one just makes the next row valid."""
        drafts = sequence.drafts
        sequence.drafts = []
        num_accepted = 0
        for num_accepted, row in enumerate(rows):
            append_token(self.request, sequence, row.chosen, row.top, self.vocabulary)
            if sequence.finish_reason or num_accepted == len(drafts) or drafts[num_accepted] != row.chosen.id:
                break
        if drafts:
            sequence.cache.keep_drafts(num_accepted)
        if sequence.finish_reason:
            sequence.cache.release()
        return num_accepted + 1

    @property
    def _has_forked(self) -> bool:
        return len(self.results) == self.max_sequences

    def _fork_if_due(self) -> None:
        if not self._has_forked and self.live[0].num_uncomputed == 1:
            self._fork_samples()

    def _fork_samples(self) -> None:
        first = self.results[0]
        samples = [first]
        for index in range(1, self.max_sequences):
            child = first.fork()
            child.fork_cache()
            child.index = index
            samples.append(child)
        # In one statement, so that Ctrl-C leaves the task either forked or not.
        self.results, self.live = samples, samples.copy()
