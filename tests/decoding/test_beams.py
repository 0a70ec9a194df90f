import numpy as np
import pytest
import torch

from tests.support import (
    SMOL,
    TINY_EOS,
    TINY_VOCAB,
    all_logits,
    generate_one,
    ids_prompt,
    random_ids,
)
from treadle import BeamSearchParams, InferEngine, InvalidRequestError, SamplingParams
from treadle.tasks import beam_candidates

QUESTION = "<|im_start|>user\nName a colour.<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("prompt", "criteria", "options"),
    [
        (QUESTION, "heuristic", {}),
        (QUESTION, "early", {"length_penalty": 2.0}),
        (QUESTION, "never", {"length_penalty": 0.5}),
        ("one two one two one", "heuristic", {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2}),
    ],
)
@pytest.mark.backend("native")
def test_one_group_equals_transformers(smol, reference, prompt, criteria, options):
    result = generate_one(
        smol, prompt, SamplingParams(num_beams=4, n=4, max_tokens=20, stop_criteria=criteria, **options)
    )
    expected = reference(SMOL).generate(
        torch.tensor([result.prompt_token_ids]),
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=20,
        early_stopping={"early": True, "heuristic": False, "never": "never"}[criteria],
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    for beam, tokens, score in zip(result.outputs, expected.sequences, expected.sequences_scores, strict=True):
        generated = tokens[len(result.prompt_token_ids) :].tolist()
        assert beam.token_ids == (generated[: generated.index(2) + 1] if 2 in generated else generated)
        assert beam.score == pytest.approx(score.item(), abs=1e-3)


def naive_beams(engine, prompt, params):
    """Whole logit rows and plain lists. A beam is (tokens, log-probability, diversity penalties paid)."""
    size, stops = params.num_beams // params.num_beam_groups, {TINY_EOS, *params.stop_token_ids}
    live = [[([], 0.0, 0.0)] for _ in range(params.num_beam_groups)]
    finished = [[] for _ in live]

    def standing(beam, length=None):
        return (beam[1] - beam[2]) / (length or len(beam[0])) ** params.length_penalty

    for length in range(1, params.max_tokens + 1):
        chosen = []
        for index, beams in enumerate(live):
            candidates = []
            for tokens, logprob, paid in beams:
                row = torch.tensor(all_logits(engine, prompt + tokens)[-1]).double().log_softmax(0).tolist()
                penalties = params.diversity_penalty * np.bincount(chosen, minlength=len(row))
                candidates += [([*tokens, t], logprob + row[t], paid + penalties[t]) for t in range(len(row))]
            ranked = sorted(candidates, key=lambda beam: beam[2] - beam[1])[: max(2, 1 + len(stops)) * size]
            ends = [beam[0][-1] in stops or length == params.max_tokens for beam in ranked]
            ended = [beam for beam, end in zip(ranked[:size], ends, strict=False) if end]
            finished[index] = done = sorted(finished[index] + ended, key=standing, reverse=True)[:size]
            live[index] = going = [beam for beam, end in zip(ranked, ends, strict=True) if not end][:size]
            chosen += [beam[0][-1] for beam in going]
            horizon = params.max_tokens if params.stop_criteria == "never" and params.length_penalty > 0 else None
            if (
                going
                and len(done) == size
                and (params.stop_criteria == "early" or standing(going[0], horizon) <= standing(done[-1]))
            ):
                live[index] = []
    scored = [
        (logprob / len(tokens) ** params.length_penalty, tokens) for done in finished for tokens, logprob, _ in done
    ]
    return sorted(scored, reverse=True)


@pytest.mark.parametrize("criteria", ["early", "heuristic", "never"])
@pytest.mark.parametrize(
    ("beams", "groups", "diversity", "length"), [(6, 3, 1.5, 1.0), (4, 2, 0.3, 0.3), (3, 3, 5.0, 2.0)]
)
def test_groups_equal_a_naive_search(tiny, tiny_folder, engine_options, criteria, beams, groups, diversity, length):
    llm, engine, reasons = tiny(), InferEngine.from_pretrained(tiny_folder, **engine_options), set()
    params = SamplingParams(
        num_beams=beams,
        n=beams,
        num_beam_groups=groups,
        diversity_penalty=diversity,
        length_penalty=length,
        stop_criteria=criteria,
        max_tokens=9,
        stop_token_ids=list(range(10, 250, 12)),
    )
    for seed in range(4):
        result, expected = (
            generate_one(llm, ids_prompt(random_ids(18, seed)), params),
            naive_beams(engine, random_ids(18, seed), params),
        )
        assert [beam.token_ids for beam in result.outputs] == [tokens for _, tokens in expected]
        assert [beam.score for beam in result.outputs] == pytest.approx([score for score, _ in expected], abs=1e-4)
        reasons |= {beam.finish_reason for beam in result.outputs}
    assert "stop" in reasons


@pytest.mark.parametrize("groups", [{}, {"num_beam_groups": 2, "diversity_penalty": 1.0}], ids=["one", "two"])
def test_many_stop_ids_and_few_slots_equal_a_naive_search(tiny, tiny_folder, engine_options, monkeypatch, groups):
    monkeypatch.setattr(beam_candidates, "_FEW_STOP_IDS", 2)
    llm, engine = tiny(max_num_batched_tokens=3), InferEngine.from_pretrained(tiny_folder, **engine_options)
    stop_ids = [each for each in range(TINY_VOCAB) if each % 5]
    params = SamplingParams(
        num_beams=4, n=4, max_tokens=5, length_penalty=2, stop_criteria="never", stop_token_ids=stop_ids, **groups
    )
    beams = generate_one(llm, ids_prompt(random_ids(18)), params).outputs
    assert [beam.token_ids for beam in beams] == [tokens for _, tokens in naive_beams(engine, random_ids(18), params)]
    assert len(beams[0].token_ids) > 1


@pytest.mark.parametrize("rules", [{}, {"allowed_token_ids": range(40, 90)}, {"logit_bias": {5: 50, 200: 40}}])
def test_a_beams_tokens_have_their_ranks_among_all_tokens(tiny, rules):
    def ranks(logprobs):
        params = SamplingParams(num_beams=30, n=30, max_tokens=2, logprobs=logprobs, **rules)
        beams = generate_one(tiny(max_logprobs=-1), "ab", params).outputs
        return [[each[token].rank for token, each in zip(beam.token_ids, beam.logprobs, strict=True)] for beam in beams]

    # When all tokens are listed, a rank is a place in that list.
    assert ranks(0) == ranks(-1)


def test_stop_strings_end_beams(smol):
    beams = generate_one(smol, "1, 2, 3, 4, 5,", SamplingParams(num_beams=3, n=3, stop="8,")).outputs
    assert (beams[0].text, beams[0].stop_reason) == (" 6, 7, ", "8,")


def test_beam_search_has_vllms_result_shape(smol):
    (result,) = smol.beam_search([{"prompt": "The sky is"}], BeamSearchParams(beam_width=3, max_tokens=4))
    assert len(result.sequences) == 3
    for beam in result.sequences:
        assert beam.text == smol.get_tokenizer().decode(beam.tokens)
        assert beam.cum_logprob == sum(
            entry[token].logprob for entry, token in zip(beam.logprobs, beam.tokens[3:], strict=True)
        )


def test_sampling_fields_are_refused_beside_beams():
    with pytest.raises(InvalidRequestError, match="top_p cannot be used with beam search"):
        SamplingParams(num_beams=2, top_p=0.5)
