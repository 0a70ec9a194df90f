import random

import pytest
import tokenizers
from tokenizers import decoders, normalizers

from treadle.text.detokenizer import Detokenizer, Vocabulary
from treadle.text.stream import TextStream
from treadle.text.tokenizer import Tokenizer

MIXED = "Hi 😀 天気は晴れ👩‍👩‍👧 the  naïve end.\n 🎉🎉 the"


@pytest.fixture(scope="module")
def sentencepiece():
    """Built as Llama 2's tokenizer is: word marks, byte fallback, and a leading space that decoding strips."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theHind.", "▁t", "▁th", "▁the"]
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e")]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    backend.add_special_tokens(["<s>"])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return Tokenizer(backend, {}, {})


def pieces_of(tokenizer, token_ids, prompt=()):
    detokenizer = Detokenizer(Vocabulary(tokenizer), prompt, skip_special_tokens=True)
    return [*map(detokenizer.push, token_ids), detokenizer.flush()]


def test_half_a_character_is_held_back(gpt2):
    assert pieces_of(gpt2.get_tokenizer(), [30325, 222]) == [" ", "😀", ""]


def test_pieces_join_to_the_text_wherever_the_prompt_ends(gpt2, sentencepiece):
    for tokenizer in (gpt2.get_tokenizer(), sentencepiece):
        for cut in range(len(MIXED)):
            prompt, whole = tokenizer.encode(MIXED[:cut]), tokenizer.encode(MIXED)
            if whole[: len(prompt)] == prompt:
                assert "".join(pieces_of(tokenizer, whole[len(prompt) :], prompt)) == MIXED[cut:]


def test_leading_spaces_survive_sentencepiece(sentencepiece):
    (the,) = sentencepiece.encode("the")
    assert pieces_of(sentencepiece, [the, 0, the], prompt=[the, 0]) == [" the", "", " the", ""]
    assert Vocabulary(sentencepiece).text_of(the) == " the"


def test_any_bytes_join_to_one_decode(gpt2):
    tokenizer, rng = gpt2.get_tokenizer(), random.Random(0)
    fragments = [*range(94, 256), 30325, 8582, 47249, 262, 50256]
    for length in [3, 10, 60] * 100:
        token_ids = rng.choices(rng.choice([fragments, fragments[:60]]), k=length)
        assert "".join(pieces_of(tokenizer, token_ids)) == tokenizer.decode(token_ids, skip_special_tokens=True)


def test_the_window_stays_short_on_endless_broken_bytes(gpt2):
    detokenizer = Detokenizer(Vocabulary(gpt2.get_tokenizer()), [], skip_special_tokens=True)
    assert "".join(detokenizer.push(222) for _ in range(500)) + detokenizer.flush() == "\ufffd" * 500
    assert len(detokenizer._window) < 20


def test_the_stream_never_shows_what_a_stop_string_later_cuts(gpt2):
    tokenizer, rng = gpt2.get_tokenizer(), random.Random(1)
    vocabulary = Vocabulary(tokenizer)
    for _ in range(500):
        text, *stops = ("".join(rng.choices("ab 天", k=length)) for length in (30, 3, 4, 5))
        stream = TextStream(Detokenizer(vocabulary, [], True), stops, include_stop=False)
        if not any(stream.push(token, may_stop=True) for token in tokenizer.encode(text)):
            stream.finish()
        matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        assert stream.text == (text[: min(matches)[1]] if matches else text)


def test_a_prompt_may_end_in_a_real_replacement_character_or_in_half_a_character(gpt2):
    tokenizer = gpt2.get_tokenizer()
    assert "".join(pieces_of(tokenizer, [262], tokenizer.encode("abc\ufffd"))) == " the"
    assert "".join(pieces_of(tokenizer, [222, 262], [262, 30325])) == "😀 the"
