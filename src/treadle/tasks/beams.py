"""Beam search. With one group of beams it is transformers' beam search.

With several it is diverse beam search: the groups choose in turn, and a beam pays `diversity_penalty` for each beam of
an earlier group that chose the same token in this step.
"""

from bisect import insort
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.cache.manager import CacheManager
from treadle.decoding.masks import why_no_token
from treadle.decoding.rows import RowRequests, RowResult, ScoredToken
from treadle.decoding.tokens import append_token
from treadle.ops import Ints
from treadle.outputs import FinishReason
from treadle.request import Request
from treadle.sequence import Sequence
from treadle.tasks.beam_candidates import CandidateLister, concatenate_tokens
from treadle.tasks.task import Task
from treadle.text.detokenizer import Vocabulary

# The groups together try this many candidates for a token. They need more only if stop strings end nearly all.
_MOST_CANDIDATES_TRIED = 1024


@dataclass(frozen=True, slots=True, eq=False)
class _Beam:
    """A sequence, and what the search knows about it."""

    sequence: Sequence
    # The sum of its tokens' log-probabilities after the request's rules.
    logprob: float = 0.0
    # The diversity penalties that it has paid. They steer the search, but are not part of its final score.
    penalty: float = 0.0


class _Candidate(NamedTuple):
    """A beam with one more token. `logprob` and `penalty` include that token."""

    # Among the group's candidates, best first.
    place: int
    parent: _Beam
    token: ScoredToken
    top: NDArray[np.void]
    logprob: float
    penalty: float


class BeamSearchTask(Task):
    """A beam search.

    Its results appear only at the end, since any beam may be dropped until then.

    Beams are compared with each other, so one that has its candidates waits for the rest, which may take several steps.
    """

    def __init__(self, request: Request, cache_manager: CacheManager, vocabulary: Vocabulary) -> None:
        params = request.params
        super().__init__(request, cache_manager, vocabulary, max_sequences=params.num_beams)
        self.results = []
        self._group_size = params.num_beams // params.num_beam_groups
        # A group considers enough candidates to fill itself even if every stop token is among the best.
        self._num_considered = max(2, 1 + len(request.rules.stop_ids)) * self._group_size
        self._lister = CandidateLister(request, self._group_size, self._num_considered)
        self.rules_cost = self._lister.cost
        # The candidates of the beams that have them for the next token.
        self._row_of: dict[Sequence, RowResult] = {}
        # The unfinished beams of each group. At first, every group has the prompt as its only one.
        prompt = _Beam(self.live[0])
        self._groups = [[prompt] for _ in range(params.num_beam_groups)]
        # The best finished beams of each group, and all of those in the order in which they finished.
        self._finished_by_group: list[list[_Beam]] = [[] for _ in self._groups]
        self._finished: list[_Beam] = []

    def num_schedulable(self, sequence: Sequence) -> int:
        return 0 if sequence in self._row_of else sequence.num_uncomputed

    def cut_short(self, reason: FinishReason, cause: str | None = None) -> None:
        """Publishes the best `n` beams, whether they had finished or not."""
        unfinished = list(dict.fromkeys(beam for group in self._groups for beam in group))
        super().cut_short(reason, cause)
        beams = self._finished + unfinished
        for beam in beams:
            beam.sequence.score = beam.logprob / self._length_factor(max(1, beam.sequence.num_generated))
        best_first = sorted((beam.sequence for beam in beams), key=lambda sequence: -(sequence.score or 0))
        self.results = best_first[: self.request.params.n]
        for index, sequence in enumerate(self.results):
            sequence.index = index

    def _request_next(self, sequence: Sequence, last_row: int, rows: RowRequests) -> None:
        self._lister.ask(sequence, last_row, rows)

    def _accept_next(self, ready: list[Sequence], rows: list[RowResult]) -> int:
        row_of = self._row_of | dict(zip(ready, self._lister.read(rows), strict=True))
        if len(row_of) < len(self.live):
            self._row_of = row_of
            return 0
        # Before the comparison, so that after Ctrl-C the beams are computed again and do not wait for each other.
        self._row_of = {}
        self._compare_beams(row_of)
        return len(row_of)

    def _compare_beams(self, row_of: dict[Sequence, RowResult]) -> None:
        # Both arrays are indexed by the candidates' ids.
        greatest_id = max(row.candidates["id"].max() for row in row_of.values())
        chosen_by_earlier_groups = np.zeros(greatest_id + 1, np.int32)
        is_stop_id = np.zeros(greatest_id + 1, np.bool_)
        stop_ids = self.request.rules.stop_id_array
        is_stop_id[stop_ids[stop_ids <= greatest_id]] = True
        next_groups = []
        for number, group in enumerate(self._groups):
            candidates = self._candidates(group, row_of, chosen_by_earlier_groups, is_stop_id) if group else []
            survivors = self._advance(number, candidates)
            for beam in survivors:
                chosen_by_earlier_groups[beam.sequence.token_ids[-1]] += 1
            if survivors and self._cannot_improve(number, best_unfinished=survivors[0]):
                survivors = []
            next_groups.append(survivors)

        # If the rules allowed no token at all, the old beams stay, to be reported as aborted.
        if any(next_groups) or self._finished:
            self._replace_beams(next_groups)
        if not any(next_groups):
            self.cut_short("abort", why_no_token(self.request, self.live[0]) if self.live else None)

    def _replace_beams(self, groups: list[list[_Beam]]) -> None:
        children = [beam.sequence for group in groups for beam in group]
        for child in children:
            child.fork_cache()
        for parent in self.live:
            parent.cache.release()
        # In one statement, so that Ctrl-C cannot leave the two apart.
        self._groups, self.live = groups, children

    def _candidates(
        self,
        group: list[_Beam],
        row_of: dict[Sequence, RowResult],
        chosen_by_earlier_groups: Ints,
        is_stop_id: NDArray[np.bool_],
    ) -> list[_Candidate]:
        """Those that the group considers, best first, less those that are sure to end too far down to count."""
        rows = [row_of[beam.sequence] for beam in group]
        tokens = concatenate_tokens([row.candidates for row in rows])
        parents = np.repeat(np.arange(len(group)), [len(row.candidates) for row in rows])
        valid = np.flatnonzero(tokens["id"] >= 0)
        ids, parents = tokens["id"][valid], parents[valid]
        logprobs = np.array([beam.logprob for beam in group])[parents] + tokens["score"][valid]
        penalties = np.array([beam.penalty for beam in group])[parents]
        penalties += self.request.params.diversity_penalty * chosen_by_earlier_groups[ids]
        best_first = np.argsort(penalties - logprobs, kind="stable")[: self._num_considered]

        is_last_token = group[0].sequence.num_generated + 1 == self.max_tokens
        may_count = ~(is_stop_id[ids[best_first]] | is_last_token)
        may_count[: self._group_size] = True
        places = np.flatnonzero(may_count)[: _MOST_CANDIDATES_TRIED // len(self._groups)]
        kept = best_first[places]
        columns = places, parents[kept], tokens[valid[kept]], logprobs[kept], penalties[kept]
        return [
            _Candidate(place, group[parent], ScoredToken(*token), rows[parent].top, logprob, penalty)
            for place, parent, token, logprob, penalty in zip(*[column.tolist() for column in columns], strict=True)
        ]

    def _advance(self, number: int, candidates: list[_Candidate]) -> list[_Beam]:
        """Files the candidates that end as finished beams of the group, and returns those that go on, best first."""
        survivors: list[_Beam] = []
        for candidate in candidates:
            child = candidate.parent.sequence.fork()
            append_token(self.request, child, candidate.token, candidate.top, self.vocabulary)
            beam = _Beam(child, candidate.logprob, candidate.penalty)
            if child.finish_reason is None:
                survivors.append(beam)
                if len(survivors) == self._group_size:
                    break
            # As in transformers, a beam that ends counts only if it would have had a place in the group.
            elif candidate.place < self._group_size:
                self._file_as_finished(number, beam)
        return survivors

    def _file_as_finished(self, number: int, beam: _Beam) -> None:
        finished = self._finished_by_group[number]
        self._finished.append(beam)
        insort(finished, beam, key=lambda each: -self._search_score(each, each.sequence.num_generated))
        if len(finished) > self._group_size:
            self._finished.remove(finished.pop())

    def _cannot_improve(self, number: int, best_unfinished: _Beam) -> bool:
        """Whether the group is done, by the request's `stop_criteria`."""
        params = self.request.params
        finished = self._finished_by_group[number]
        if len(finished) < self._group_size:
            return False
        if params.stop_criteria == "early":
            return True
        length = best_unfinished.sequence.num_generated
        if params.stop_criteria == "never" and params.length_penalty > 0:
            # The longer a beam gets, the more its score can still rise.
            length = self.max_tokens
        worst = finished[-1]
        return self._search_score(best_unfinished, length) <= self._search_score(worst, worst.sequence.num_generated)

    def _search_score(self, beam: _Beam, length: int) -> float:
        """How a beam of this length compares with the others of its group."""
        return (beam.logprob - beam.penalty) / self._length_factor(length)

    def _length_factor(self, length: int) -> float:
        return float(length**self.request.params.length_penalty)
