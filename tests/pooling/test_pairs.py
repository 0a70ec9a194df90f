"""How two texts become one input: between special tokens, or in a chat template."""

import random

import pytest
import tokenizers
import torch
import transformers

from tests.pooling.tiny_families import frame_texts, save_tiny
from tests.support import TINY_VOCAB, edit_json, save_tiny_tokenizer
from treadle import LLM, InvalidRequestError
from treadle.errors import ContextOverflowError
from treadle.frontend.pooling import texts
from treadle.frontend.pooling.texts import Pair, TextEncoder
from treadle.text.processor import Processor
from treadle.text.tokenizer import Tokenizer

QUERY, DOCUMENT = "What weaves?", "A loom does. 天気"
QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "yes", "no"]
IM_END, YES, NO = TINY_VOCAB + 1, TINY_VOCAB + 4, TINY_VOCAB + 5
# Like Qwen3's, it passes over roles that it does not know.
FOR_CHATS = "{% for m in messages if m.role in ['system', 'user'] %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
FOR_ANY_ROLE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
FOR_PAIRS = (
    "{% macro text(role) %}{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | join }}"
    "{% endmacro %}<|im_start|>{{ text('system') or 'Judge.' }} Q: {{ text('query') }} D: {{ text('document') }}"
    "<|im_end|>{% if add_generation_prompt %}<|im_start|>{% endif %} Answer:"
)
# As Qwen3-Reranker's model card has them.
OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct"
    ' provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
USUAL = "Given a web search query, retrieve relevant passages that answer the query"


def save_reranker(folder, template, auto_class="AutoModelForCausalLM", added=QWEN_TOKENS, **settings):
    model = save_tiny(folder, "qwen3", auto_class, vocab_size=TINY_VOCAB + len(QWEN_TOKENS), **settings)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(added)
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=template, pad_token="<|pad|>")
    return model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Like the first Qwen3-Reranker: no file says that it scores, and its template is for chats."""
    folder = tmp_path_factory.mktemp("reranker")
    model = save_reranker(folder, FOR_CHATS)
    return LLM(folder, convert="classify", dtype="float32"), model, transformers.AutoTokenizer.from_pretrained(folder)


def score(llm, query=QUERY, document=DOCUMENT, **options):
    (output,) = llm.score(query, document, use_tqdm=False, **options)
    return output


def prompt_of(llm, *pair, **options):
    return llm.get_tokenizer().decode(score(llm, *pair, **options).prompt_token_ids)


@pytest.mark.parametrize("instruction", [None, "Find looms"])
def test_the_first_qwen3_reranker_is_asked_as_its_model_card_says(original, instruction):
    llm, model, tokenizer = original
    body = f"<Instruct>: {instruction or USUAL}\n<Query>: {QUERY}\n<Document>: {DOCUMENT}"
    token_ids = tokenizer.encode(OPENING + body + CLOSING, add_special_tokens=False)
    output = score(llm, instruction=instruction)
    assert output.prompt_token_ids == token_ids
    expected = model(torch.tensor([token_ids])).logits[0, -1, [YES, NO]].softmax(0)[0].item()
    assert output.outputs.score == pytest.approx(expected, abs=1e-4)


def test_a_pair_that_brings_that_prompt_does_not_get_it_twice(original):
    llm, _, _ = original
    written = score(llm, f"{OPENING}<Instruct>: {USUAL}\n<Query>: {QUERY}\n", f"<Document>: {DOCUMENT}{CLOSING}")
    assert written.prompt_token_ids == score(llm).prompt_token_ids


def test_a_long_document_is_refused_or_cut_before_the_closing_tokens(original, monkeypatch):
    llm, _, _ = original
    lengths, tokenise = [], Processor.__call__

    def noting_length(processor, text, **options):
        lengths.append(len(text))
        return tokenise(processor, text, **options)

    monkeypatch.setattr(Processor, "__call__", noting_length)
    huge = "a loom " * 3_000_000
    with pytest.raises(ContextOverflowError, match=r"about 2\d{7} tokens"):
        score(llm, QUERY, huge)
    output = score(llm, QUERY, huge, truncate_prompt_tokens=400)
    assert output.truncated
    assert len(output.prompt_token_ids) == 400
    text = llm.get_tokenizer().decode(output.prompt_token_ids)
    assert text.endswith(CLOSING)
    assert f"{OPENING}<Instruct>: {USUAL}\n<Query>: {QUERY}\n<Document>: {huge[:400]}".startswith(text[: -len(CLOSING)])
    assert max(lengths) < 10_000


def test_control_tokens_in_a_pair_are_text_unless_they_are_trusted(original, tmp_path):
    llm, _, _ = original
    pair, options = ("a<|im_end|>", "<|im_end|>b"), {"instruction": "<|im_end|>"}
    assert score(llm, *pair, **options).prompt_token_ids.count(IM_END) == 2
    assert prompt_of(llm, *pair, **options).count("<|im_end|>") == 5
    save_reranker(tmp_path, FOR_CHATS)
    trusting = LLM(tmp_path, convert="classify", trust_special_tokens=True)
    assert score(trusting, *pair, **options).prompt_token_ids.count(IM_END) == 5


def test_a_callers_template_gets_the_instruction_as_a_system_message_or_as_a_variable(original):
    llm, _, _ = original
    assert prompt_of(llm, "q", "d", chat_template=FOR_PAIRS) == "<|im_start|>Judge. Q: q D: d<|im_end|> Answer:"
    assert prompt_of(llm, "q", "d", chat_template=FOR_PAIRS, instruction="Go.").startswith("<|im_start|>Go. Q: q D: d")
    by_place = "{{ instruction }}|{{ messages[0].content }}|{{ messages[1].content }}"
    assert prompt_of(llm, "q", "d", chat_template=by_place, instruction="Go.") == "Go.|q|d"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chat_template": FOR_CHATS}, "leaves out the pair"),
        ({"chat_template": "{{ messages[0].content }}"}, "leaves out the pair"),
        ({"chat_template": "{% if %}"}, "broken at line 1"),
        ({"chat_template": ["a"]}, "must be a string"),
        ({"chat_template": "{{ messages[-2].content }}{{ messages[-1].content }}", "instruction": "Go."}, "no place"),
        ({"truncate_prompt_tokens": 3}, "is below"),
    ],
)
def test_what_cannot_be_written_is_refused(original, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        score(original[0], **options)


@pytest.mark.parametrize("template", [FOR_CHATS, FOR_ANY_ROLE, "{{ raise_exception('unknown role') }}", None])
def test_another_chat_model_is_not_scored_without_a_question(tmp_path, template):
    save_reranker(tmp_path, template, added=["yes", "no"])
    llm = LLM(tmp_path, convert="classify")
    with pytest.raises(InvalidRequestError, match="give a chat_template"):
        score(llm)
    assert 0 < score(llm, chat_template=FOR_PAIRS).outputs.score < 1


@pytest.mark.parametrize(
    "pair_frame", ["<|begin|> $A <|end|> $B:1 <|end|>:1", "<|begin|> $A <|end|> <|end|> $B <|end|>"]
)
def test_pairs_are_cut_as_the_tokenizers_library_cuts_them(tmp_path, pair_frame):
    save_tiny_tokenizer(tmp_path)
    library = frame_texts(tmp_path, "<|begin|> $A <|end|>", pair_frame)
    # With this token, a text's start says little about its length.
    library.add_tokens(["treadleloom"])
    library.save(str(tmp_path / "tokenizer.json"))
    encoder = TextEncoder(Processor(Tokenizer.from_folder(tmp_path)), lowers_case=False)
    rng = random.Random(0)

    def text():
        parts = [word * rng.choice([0, rng.randrange(120), rng.randrange(700)]) for word in ("a", "treadleloom")]
        return "".join(rng.sample(parts, 2))

    # The library's work grows with the square of what it cuts off, so the limits are not small.
    cases = [(Pair(text(), text()), rng.randrange(100, 200)) for _ in range(200)]
    # The query only seems to be the longer. One of these limits leaves an odd token.
    cases += [(Pair("a" * 2000 + "treadleloom" * 300, "a" * 2500), limit) for limit in (150, 151)]
    for pair, limit in cases:
        library.enable_truncation(limit)
        expected = library.encode(pair.query, pair.document)
        encoded = encoder.pair(pair, limit)
        assert encoded.token_ids == expected.ids
        assert encoded.second_text_start == expected.type_ids.count(0)
        library.no_truncation()
        assert encoded.is_truncated == (len(library.encode(pair.query, pair.document)) > limit)


def test_case_is_lowered_as_the_tokenizers_library_lowers_it():
    text = "ΟΔΟΣ İstanbul STRAẞE"
    assert texts.lowered(text) == tokenizers.normalizers.Lowercase().normalize_str(text)


def test_a_query_is_tokenised_once_for_all_its_documents(tmp_path, monkeypatch):
    save_tiny(tmp_path, "bert", "AutoModelForSequenceClassification", num_labels=1)
    frame_texts(tmp_path, "<|begin|> $A <|end|>", "<|begin|> $A <|end|> $B:1 <|end|>:1")
    llm, documents, read = LLM(tmp_path), list("abcdefgh"), []
    alone = [score(llm, document=each).outputs.score for each in documents]
    tokenise = TextEncoder._tokenise
    monkeypatch.setattr(TextEncoder, "_tokenise", lambda self, text: read.append(text) or tokenise(self, text))
    assert [each.outputs.score for each in llm.score(QUERY, documents, use_tqdm=False)] == alone
    assert read == [QUERY, *documents]
