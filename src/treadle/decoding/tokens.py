"""Adds a chosen token to a sequence, and decides whether that ends it."""

from treadle.decoding.rows import ScoredToken
from treadle.outputs import Logprob, PositionLogprobs
from treadle.sequence import Sequence, SequenceGroup
from treadle.text.detokenizer import Vocabulary

NO_TOKEN_ALLOWED = "no token was allowed"


def position_logprobs(
    group: SequenceGroup, token: ScoredToken, top: list[ScoredToken], vocabulary: Vocabulary
) -> PositionLogprobs:
    detokenize = group.params.detokenize
    return {
        token_id: Logprob(logprob, rank, vocabulary.text_of(token_id) if detokenize else None)
        for token_id, logprob, rank, _ in (token, *top)
        if token_id >= 0
    }


def append_token(
    group: SequenceGroup, sequence: Sequence, token: ScoredToken, top: list[ScoredToken], vocabulary: Vocabulary
) -> None:
    token_id = token[0]
    if token_id < 0:
        sequence.finish("abort", NO_TOKEN_ALLOWED)
        return
    sequence.token_ids.append(token_id)
    sequence.cumulative_logprob += token[1]
    if sequence.logprobs is not None:
        sequence.logprobs.append(position_logprobs(group, token, top, vocabulary))

    rules, text, generated = group.rules, sequence.text, sequence.num_generated
    if token_id in rules.stop_ids:
        if text and group.params.include_stop_str_in_output:
            text.push(token_id, may_stop=False)
        sequence.finish("stop", rules.stop_ids[token_id])
    elif text and (stop := text.push(token_id, generated > group.params.min_tokens)):
        sequence.finish("stop", stop)
    elif generated >= rules.max_tokens:
        sequence.finish("length")
