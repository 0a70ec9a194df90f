import random
import tracemalloc
from array import array

import pytest

from tests.support import generate_one, greedy, ids_prompt, random_ids
from treadle.engine.speculation.history import MOST_SALTS, MOST_TOKENS, History, key_of
from treadle.engine.speculation.lookup import Lookup, as_text

NGRAM = {"method": "ngram"}


def guessed(lookup, count=4):
    return [guess.token_id for guess in lookup.guesses(count)]


def test_lookup_finds_the_longest_match_and_stays_with_it():
    lookup, tokens = Lookup(range(1, 3)), array("i", [1, 2, 3, 4, 5, 6, 9, 4, 5, 7, 8, 2, 0, 1, 2])
    lookup.advance(tokens)
    assert guessed(lookup, 2) == [3, 4]
    tokens.extend([3, 4, 5])
    lookup.advance(tokens)
    assert guessed(lookup, 2) == [6, 9]
    tokens.append(11)
    lookup.advance(tokens)
    assert guessed(lookup) == []


# Python keeps strings in one, two or four bytes a character, and 0xD800 to 0xDFFF are halves of UTF-16's pairs.
@pytest.mark.parametrize("alphabet", [(0, 1, 2), (0, 256, 1), (0xD800, 0xDC00, 0xFEFF), (5, 70_000, 262_143)])
def test_the_first_guess_follows_the_latest_of_the_longest_matches(alphabet):
    rng = random.Random(0)
    for _ in range(200):
        tokens, least = rng.choices(alphabet, k=rng.randint(1, 17)), rng.randint(1, 3)
        sizes_and_ends = [
            (size, end)
            for end in range(1, len(tokens))
            for size in range(least, end + 1)
            if tokens[end - size : end] == tokens[-size:]
        ]
        lookup = Lookup(range(least, 17))
        lookup.advance(array("i", tokens))
        assert guessed(lookup, 1) == ([tokens[max(sizes_and_ends)[1]]] if sizes_and_ends else [])


def test_a_loop_is_guessed_beyond_its_period_and_a_huge_id_does_no_harm():
    lookup = Lookup(range(1, 17))
    lookup.advance(array("i", [2_000_000, *[7, 8] * 20]))
    assert guessed(lookup, 6) == [7, 8] * 3


def test_a_long_prompt_takes_four_bytes_a_token():
    tokens, lookup = array("i", random.Random(0).choices(range(200_000), k=20_000)), Lookup(range(1, 17))
    tracemalloc.start()
    lookup.advance(tokens)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 5 * len(tokens)


def text_of(count, seed):
    return as_text(array("i", random.Random(seed).choices(range(200_000), k=count)))


def test_history_keeps_the_latest_tokens_of_a_salt_and_a_prompt_that_is_sent_again_takes_no_room():
    history, key = History(), key_of("a")
    first, conversation = text_of(1000, 0), text_of(20_000, 1)
    history.add(key, [first])
    for length in range(10_000, 20_001, 500):
        history.add(key, [conversation[:length]])
    assert first in history.text(key)
    assert history.text(key).endswith(conversation)
    huge = text_of(3 * MOST_TOKENS, 2)
    history.add(key, [huge])
    assert history.text(key) == huge[-MOST_TOKENS:]


def test_only_the_number_of_other_salts_decides_what_a_salt_keeps():
    history, key, huge = History(), key_of("\ud800"), text_of(2 * MOST_TOKENS, 0)
    history.add(key, [huge[:300]])
    for other in range(1, MOST_SALTS):
        history.add(key_of(str(other)), [huge])
    assert history.text(key) == huge[:300]
    history.add(key_of("one too many"), ["a"])
    assert history.text(key) == ""


def ask(llm, salt, seed=0):
    """Returns the answer, and the steps, the drafts and the accepted drafts that it took."""
    before = llm.llm_engine.stats
    # The penalty keeps the answer from repeating itself.
    params = greedy(60, ignore_eos=True, repetition_penalty=2, no_repeat_ngram_size=2)
    result = generate_one(llm, ids_prompt(random_ids(12, seed), cache_salt=salt), params)
    names = "num_steps", "num_draft_tokens", "num_accepted_tokens"
    return result.outputs, [getattr(llm.llm_engine.stats, name) - getattr(before, name) for name in names]


@pytest.mark.backend("native")
@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_an_earlier_answer_is_drawn_on_under_the_same_salt(tiny, enable_prefix_caching):
    llm = tiny(speculative_config=NGRAM, enable_prefix_caching=enable_prefix_caching)
    (first, (steps, _, _)), (second, (later_steps, _, _)) = ask(llm, "a"), ask(llm, "a")
    assert first == second
    assert later_steps < 12 < 50 < steps


@pytest.mark.backend("native")
@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize(("theirs", "ours"), [("a", "b"), ("a", None), (None, "a"), (None, None), ("", "")])
def test_otherwise_the_steps_are_the_same_whether_or_not_another_sent_that_text(tiny, theirs, ours):
    seen = []
    for their_seed in (0, 1):
        llm = tiny(speculative_config=NGRAM)
        # From this the engine learns that rows cost nothing.
        generate_one(llm, "a" * 40, greedy(300, logit_bias={100: 100}))
        ask(llm, theirs, their_seed)
        seen.append(ask(llm, ours))
    assert seen[0] == seen[1]


@pytest.mark.backend("native")
@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("forget", [lambda llm: llm.reset_prefix_cache(), lambda llm: llm.llm_engine.load_weights({})])
def test_earlier_requests_are_forgotten_with_the_prefix_cache(tiny, forget):
    llm = tiny(speculative_config=NGRAM)
    ask(llm, "a")
    forget(llm)
    assert ask(llm, "a")[1][0] > 50
