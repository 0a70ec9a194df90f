"""The two ends of a step for one request: the logit rows that it asks for, and what it makes of the answers."""

from treadle.cache.table import Cache
from treadle.decoding import beams
from treadle.decoding.rows import RowRequests, RowResult
from treadle.decoding.tokens import append_token, position_logprobs
from treadle.outputs import FinishReason
from treadle.sequence import Sequence, SequenceGroup
from treadle.text.detokenizer import Vocabulary


def request_rows(
    group: SequenceGroup, sequence: Sequence, start: int, end: int, first_row: int, rows: RowRequests
) -> None:
    """Positions [start, end) of the sequence are the batch's rows from `first_row` on, and its drafts follow."""
    if group.prompt_logprobs is not None:
        # A position that is recomputed after a preemption is not scored again.
        for position in range(max(start, len(group.prompt_logprobs) - 1), min(end, sequence.num_prompt_tokens - 1)):
            next_id = sequence.token_ids[position + 1]
            rows.score(first_row + position - start, next_id, group.rules.num_prompt_logprobs or 0)
    if end < len(sequence.token_ids) or group.rules.max_tokens == 0:
        return
    last_row = first_row + end - start - 1
    if group.params.num_beams > 1:
        rows.draw(last_row, group, sequence, 0, beams.num_candidates(group))
    elif end > sequence.num_prompt_tokens:
        rows.draw(last_row, group, sequence, sequence.index)
        sketch = sequence.sketch() if sequence.drafts else sequence
        for row, token_id in enumerate(sequence.drafts, last_row + 1):
            sketch.token_ids.append(token_id)
            rows.draw(row, group, sketch, sequence.index)
    else:
        for index in range(group.params.n):
            rows.draw(last_row, group, sequence, index)


def accept_rows(
    group: SequenceGroup, sequences: list[Sequence], rows: list[RowResult], cache: Cache, vocabulary: Vocabulary
) -> int:
    """Takes the rows that `request_rows` asked for. Returns how many tokens that generated."""
    for sequence in sequences:
        cache.settle(sequence.table)
    if group.prompt_logprobs is not None:
        unscored = len(group.prompt_token_ids) - len(group.prompt_logprobs)
        group.prompt_logprobs += [position_logprobs(group, token, top, vocabulary) for token, top, _ in rows[:unscored]]
        rows = rows[unscored:]
    ready = [sequence for sequence in sequences if sequence.table.num_tokens == len(sequence.token_ids)]
    if not ready:
        return 0
    if group.rules.max_tokens == 0:
        cut_short(group, cache, "length")
        return 0
    if group.params.num_beams > 1:
        beams.advance_beams(group, rows, cache, vocabulary)
        return len(ready)
    if len(group.results) < group.params.n:
        ready = _fork_samples(group, cache)
    generated = first_row = 0
    for sequence in ready:
        own = rows[first_row : first_row + 1 + len(sequence.drafts)]
        generated, first_row = generated + _accept_tokens(group, sequence, own, cache, vocabulary), first_row + len(own)
        if sequence.finish_reason:
            cache.truncate(sequence.table, 0)
            group.live.remove(sequence)
    return generated


def _accept_tokens(
    group: SequenceGroup, sequence: Sequence, rows: list[RowResult], cache: Cache, vocabulary: Vocabulary
) -> int:
    """Only the model's own tokens are ever taken. A draft that equals one just makes the next row valid."""
    drafts, sequence.drafts, num_right = sequence.drafts, [], 0
    for token, top, _ in rows:
        append_token(group, sequence, token, top, vocabulary)
        if sequence.finish_reason or drafts[num_right : num_right + 1] != [token[0]]:
            break
        num_right += 1
    if drafts:
        cache.keep_drafts(sequence.table, sequence.token_ids, num_right, group.cache_scope)
    return num_right + 1


def _fork_samples(group: SequenceGroup, cache: Cache) -> list[Sequence]:
    first = group.results[0]
    for index in range(1, group.params.n):
        child = first.fork()
        child.index, child.table = index, cache.fork(first.table)
        child.guide = first.guide and first.guide.fork()
        group.results.append(child)
    group.live = group.results.copy()
    return group.results


def cut_short(group: SequenceGroup, cache: Cache, reason: FinishReason, cause: str | None = None) -> None:
    """Ends all of a request's sequences where they stand."""
    if group.params.num_beams == 1 and len(group.results) < group.params.n:
        _fork_samples(group, cache)
    for sequence in group.live:
        cache.truncate(sequence.table, 0)
    if group.params.num_beams > 1:
        beams.conclude_beams(group, reason, cause)
    for sequence in group.live:
        sequence.finish(reason, cause)
    group.live = []
