"""Lets a model choose between calling a tool and giving an answer that has a grammar.

One mask for both would choose for it: a model that is about to answer in prose finds all prose ruled out, and the
opening of a call is then its likeliest token. So until a sample has chosen, each token is drawn twice from the same
logits and with the same noise: freely, and under a grammar. The free one counts if a call or an answer can have it.

An opening of several tokens, such as `<tool_call>`, may yet turn into `<tool_response>`. So the caller sees none of it
until it is whole, and if it goes astray, the sample goes back and answers.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, cast

from treadle.cache.manager import CacheManager
from treadle.decoding.rows import RowRequests, RowResult
from treadle.decoding.tokens import append_token
from treadle.outputs import FinishReason
from treadle.request import CallRules, Request
from treadle.sequence import Sequence
from treadle.tasks.sampling import SamplingTask
from treadle.text.detokenizer import Vocabulary

if TYPE_CHECKING:
    from treadle.text.guide import Guide


class CallOrAnswerTask(SamplingTask):
    """A request whose samples each choose between calling a tool and answering under a grammar.

    A sample is undecided at first, and may then be within the opening of a call. After that it is like any other sample
    with one grammar.
    """

    def __init__(self, request: Request, cache_manager: CacheManager, vocabulary: Vocabulary) -> None:
        super().__init__(request, cache_manager, vocabulary)
        calls = cast(CallRules, request.rules.calls)
        self._opening = calls.opening
        self.guides.append(calls.grammar.new_guide())
        # All three have samples by their indices. Those that are undecided, whose own guides are for the answer:
        self._undecided = set(range(self.max_sequences))
        # Those within an opening, with the token that an answer would have in its place. Meanwhile `results` has a
        # copy of the sample from before the opening.
        self._answering_rows: dict[int, RowResult] = {}
        # Those whose opening has just gone astray.
        self._astray: set[int] = set()

    def cut_short(self, reason: FinishReason, cause: str | None = None) -> None:
        for sequence in self.live:
            self._keep_opening(sequence)
        super().cut_short(reason, cause)

    def _guides_of(self, sequence: Sequence) -> list["Guide"]:
        return self.guides if sequence.index in self._undecided else super()._guides_of(sequence)

    def _num_draws(self, sample_index: int) -> int:
        return 2 if sample_index in self._undecided or sample_index in self._answering_rows else 1

    def _draw(self, row: int, sequence: Sequence, sample_index: int, rows: RowRequests) -> None:
        if self._num_draws(sample_index) == 2:
            unguided = sequence.lookahead()
            unguided.guide = None
            super()._draw(row, unguided, sample_index, rows)
        super()._draw(row, sequence, sample_index, rows)

    def _accept_tokens(self, sequence: Sequence, rows: Iterable[RowResult]) -> int:
        if self._num_draws(sequence.index) == 1:
            return super()._accept_tokens(sequence, rows)
        num_generated = super()._accept_tokens(sequence, self._rows_that_count(sequence, iter(rows)))
        if sequence.index in self._astray:
            self._go_back_and_answer(sequence)
        elif sequence.finish_reason:
            self._keep_opening(sequence)
        return num_generated

    def _rows_that_count(self, sequence: Sequence, rows: Iterator[RowResult]) -> Iterator[RowResult]:
        """One of each two. The caller appends its token before it asks for the next."""
        for free, guided in zip(rows, rows, strict=True):
            if sequence.index not in self._undecided:
                # Drafts would save little within an opening.
                yield self._continue_opening(sequence, free, guided)
                return
            yield self._choose(sequence, free, guided)
            # Any further rows were drawn for a sample that is undecided.
            if sequence.index not in self._undecided:
                return

    def _choose(self, sequence: Sequence, free: RowResult, answering: RowResult) -> RowResult:
        answer, call = self.guides
        generated = sequence.token_ids[sequence.num_prompt_tokens :]
        fits_answer = answer.allows(generated, free.chosen.id)
        fits_call = call.allows(generated, free.chosen.id)
        if fits_answer and fits_call:
            return free
        if not fits_answer and not fits_call:
            # Where no token would have begun a call, as within a header that both have, the model has declined none.
            could_have_called = (call.mask_after(generated) & ~answer.mask_after(generated)).any()
            if could_have_called or not call.allows(generated, answering.chosen.id):
                self._undecided.remove(sequence.index)
            return answering
        if fits_call:
            if self._may_lead_to_opening(self._latest_text(sequence, free)):
                self.results[sequence.index] = sequence.fork()
                self._answering_rows[sequence.index] = answering
            sequence.guide = call
        self._undecided.remove(sequence.index)
        return free

    def _continue_opening(self, sequence: Sequence, free: RowResult, calling: RowResult) -> RowResult:
        generated = sequence.token_ids[sequence.num_prompt_tokens :]
        fits_call = cast("Guide", sequence.guide).allows(generated, free.chosen.id)
        text = self._latest_text(sequence, free)
        if self._opening in text:
            self._keep_opening(sequence)
            return free if fits_call else calling
        if not fits_call:
            self._astray.add(sequence.index)
        return free

    def _keep_opening(self, sequence: Sequence) -> None:
        self.results[sequence.index] = sequence
        self._answering_rows.pop(sequence.index, None)

    def _go_back_and_answer(self, astray: Sequence) -> None:
        """The copy from before the opening takes over. `astray` is left as finished, and so leaves `live`."""
        self._astray.remove(astray.index)
        row = self._answering_rows.pop(astray.index)
        sequence = self.results[astray.index]
        sequence.cache = astray.cache
        sequence.cache.rewind(sequence.token_ids)
        astray.finish("abort")
        append_token(self.request, sequence, row.chosen, row.top, self.vocabulary)
        if sequence.finish_reason:
            sequence.cache.release()
        else:
            self.live.insert(self.live.index(astray), sequence)

    def _latest_text(self, sequence: Sequence, row: RowResult) -> str:
        """The end of the answer if it took this row's token, and enough of it to hold the opening."""
        start = max(sequence.num_prompt_tokens, len(sequence.token_ids) - len(self._opening) + 1)
        token_ids = [*sequence.token_ids[start:], row.chosen.id]
        return "".join(self.vocabulary.text_of(token_id) for token_id in token_ids if token_id >= 0)

    def _may_lead_to_opening(self, text: str) -> bool:
        starts = tuple(self._opening[:length] for length in range(1, len(self._opening)))
        return self._opening not in text and (text.endswith(starts) or text[-1:].isspace())
