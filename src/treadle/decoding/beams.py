"""Beam search, in groups that take turns. With one group it is transformers' beam search."""

from collections import Counter

from treadle.cache.table import Cache
from treadle.decoding.rows import RowResult
from treadle.decoding.tokens import NO_TOKEN_ALLOWED, append_token
from treadle.outputs import FinishReason
from treadle.sequence import Sequence, SequenceGroup
from treadle.text.detokenizer import Vocabulary


def _beams_per_group(group: SequenceGroup) -> int:
    return group.params.num_beams // group.params.num_beam_groups


def _num_ranked(group: SequenceGroup) -> int:
    """Enough to leave a full set of live beams if every stop token is among the best."""
    return max(2, 1 + len(group.rules.stop_ids)) * _beams_per_group(group)


def num_candidates(group: SequenceGroup) -> int:
    """For each beam: those that its group ranks, and as many as earlier groups can push down."""
    return _num_ranked(group) + group.params.num_beams - _beams_per_group(group)


def _standing(group: SequenceGroup, beam: Sequence, length: int | None = None) -> float:
    """How a beam compares with the others of its group."""
    return float(
        (beam.beam_logprob - beam.beam_handicap) / (length or beam.num_generated) ** group.params.length_penalty
    )


def advance_beams(group: SequenceGroup, rows: list[RowResult], cache: Cache, vocabulary: Vocabulary) -> None:
    """Takes one row for each live beam."""
    parents, children = group.live, []
    chosen_earlier: Counter[int] = Counter()
    for beam_group in range(group.params.num_beam_groups):
        # Every group starts from the prompt.
        own = [
            pair
            for pair in zip(parents, rows, strict=True)
            if pair[0].beam_group == beam_group or not pair[0].num_generated
        ]
        survivors = _advance_group(group, beam_group, own, chosen_earlier, vocabulary)
        chosen_earlier.update(child.token_ids[-1] for _, child in survivors)
        if survivors and not _is_decided(group, survivors[0][1]):
            for parent, child in survivors:
                child.table = cache.fork(parent.table)
                children.append(child)
    for parent in parents:
        cache.truncate(parent.table, 0)
    if children or group.finished_beams:
        group.live = children
    if not children:
        conclude_beams(group, "abort", NO_TOKEN_ALLOWED)


def _advance_group(
    group: SequenceGroup,
    beam_group: int,
    beams: list[tuple[Sequence, RowResult]],
    chosen_earlier: Counter[int],
    vocabulary: Vocabulary,
) -> list[tuple[Sequence, Sequence]]:
    """Files the candidates that end, and returns those that go on as (parent, child), best first."""
    size = _beams_per_group(group)
    candidates = [
        (
            parent.beam_logprob + token[3],
            parent.beam_handicap + group.params.diversity_penalty * chosen_earlier[token[0]],
            parent,
            token,
            top,
        )
        for parent, (_, top, tokens) in beams
        for token in tokens
        if token[0] >= 0
    ]
    candidates.sort(key=lambda candidate: candidate[1] - candidate[0])
    survivors: list[tuple[Sequence, Sequence]] = []
    for place, (logprob, handicap, parent, token, top) in enumerate(candidates[: _num_ranked(group)]):
        child = parent.fork()
        child.beam_group, child.beam_logprob, child.beam_handicap = beam_group, logprob, handicap
        append_token(group, child, token, top, vocabulary)
        if child.finish_reason is None:
            survivors.append((parent, child))
            if len(survivors) == size:
                break
        elif place < size:
            group.finished_beams.append(child)
    for surplus in _finished_in(group, beam_group)[size:]:
        group.finished_beams.remove(surplus)
    return survivors


def _finished_in(group: SequenceGroup, beam_group: int) -> list[Sequence]:
    own = [beam for beam in group.finished_beams if beam.beam_group == beam_group]
    return sorted(own, key=lambda beam: -_standing(group, beam))


def _is_decided(group: SequenceGroup, best_live: Sequence) -> bool:
    finished, params = _finished_in(group, best_live.beam_group), group.params
    if len(finished) < _beams_per_group(group):
        return False
    if params.stop_criteria == "early":
        return True
    best_length = group.rules.max_tokens if params.stop_criteria == "never" and params.length_penalty > 0 else None
    return _standing(group, best_live, best_length) <= _standing(group, finished[-1])


def conclude_beams(group: SequenceGroup, reason: FinishReason, stop_reason: str | None = None) -> None:
    """Publishes the best `n` beams. Any that are still live are cut short, for the reason given."""
    for beam in group.live:
        beam.finish(reason, stop_reason)
    beams = group.finished_beams + group.live
    for beam in beams:
        beam.score = beam.beam_logprob / max(1, beam.num_generated) ** group.params.length_penalty
    group.results = sorted(beams, key=lambda beam: -(beam.score or 0))[: group.params.n]
    group.live, group.finished_beams = [], []
    for index, beam in enumerate(group.results):
        beam.index = index
