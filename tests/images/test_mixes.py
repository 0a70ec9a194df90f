"""Requests with images give the same bits in any company."""

import functools
import json
import threading

import pytest

from tests.engine.mixes import Variation, check_mixes
from tests.images.asking import PARAMS, ask, prompt_with, spans_of
from tests.images.tiny import FAMILIES, VOCAB_SIZE, picture
from tests.predictors import save_with_predictor
from tests.support import copy_model, edit_json, edit_tensors, greedy, ids_prompt
from treadle import LLM
from treadle.engine.image_feed import ImageFeed
from treadle.engine.image_rows import ImageRows
from treadle.frontend.prompts import ChatPrompt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:a structured output was cut off")]


def _after(opening, asked):
    token_ids = opening["prompt_token_ids"] + asked.prompt["prompt_token_ids"][-30:]
    return asked._replace(prompt=opening | {"prompt_token_ids": token_ids})


class WithImages(Variation):
    """Most prompts open with one image. Some have its ids with another or with none, or have it after other text."""

    longest_chunk = 30

    def __init__(self, folder, model_type):
        self.llm, self.model_type = LLM(folder), model_type

    def vary(self, rng, requests):
        text = "".join(rng.choices("abc", k=rng.randint(0, 33)))
        usual = self._opening(text, 0)
        openings = [
            *[usual] * 6,
            ids_prompt(usual["prompt_token_ids"]),
            self._opening(text, 1),
            self._opening("Other text", 0),
            self._opening(text, 0, picture(50, 130)),
        ]
        return [
            asked
            if isinstance(asked.prompt, ChatPrompt) or rng.random() < 0.15
            else _after(rng.choice(openings), asked)
            for asked in requests
        ]

    def _opening(self, text, *images):
        prompt = prompt_with(*images, model_type=self.model_type, before=text, question=":")
        token_ids = self.llm.llm_engine.front_end.make_request("", prompt, PARAMS).prompt_token_ids
        return ids_prompt(token_ids, multi_modal_data=prompt["multi_modal_data"])

    def events(self, asked, result):
        if "multi_modal_data" not in asked.prompt:
            return {}
        return {
            "hits on images": result.num_cached_tokens > spans_of(self.llm, asked.prompt)[0].start,
            "preempted with images": result.metrics.num_preemptions > 0,
            "groups with images": len(result.outputs) > 1,
            "scored with images": result.prompt_logprobs is not None,
        }


@pytest.fixture
def a_tile_for_each_step(monkeypatch):
    """Takes the place of the encoder's thread, so that a few mixes always have the same events."""

    def encode_one(feed):
        feed._thread = threading.current_thread()
        key, *work = feed._take_next()
        feed._deliver(key, feed._encode(*work))
        feed._thread = None

    monkeypatch.setattr(ImageFeed, "_start_thread", encode_one)


@pytest.fixture
def cuts(monkeypatch):
    """Lists the chunks that end within a tile."""
    chunks, add = [], ImageRows.add

    def noting_add(self, images, positions, first_row):
        chunks.extend(positions for span in images.prompt.spans if span.start < positions.stop < span.end)
        add(self, images, positions, first_row)

    monkeypatch.setattr(ImageRows, "add", noting_add)
    return chunks


@pytest.fixture(scope="module")
def with_predictor(vlm_folder, tmp_path_factory):
    """Qwen3.5 with a text half whose layer for multi-token prediction is mostly right."""
    from safetensors.torch import load_file

    text, folder = tmp_path_factory.mktemp("text"), copy_model(vlm_folder("qwen3_5"), tmp_path_factory.mktemp("mtp"))
    save_with_predictor(text, vocab_size=VOCAB_SIZE, **FAMILIES["qwen3_5"].text)
    tensors = {
        name.replace("model.", "model.language_model.", 1): each
        for name, each in load_file(text / "model.safetensors").items()
    }
    edit_tensors(folder / "model.safetensors", lambda others: others | tensors)
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text_config | {"mtp_num_hidden_layers": 1})
    return folder


@pytest.mark.parametrize(
    ("model_type", "method", "num_mixes"),
    # The tenth mix has a static cache.
    [("idefics3", "draft_model", 10), ("gemma3", "ngram", 6), ("gemma4", None, 5), ("qwen3_5", "mtp", 8)],
)
@pytest.mark.usefixtures("eager_drafts")
def test_any_mix_of_requests_with_images_gives_what_each_gives_alone(
    request, vlm_folder, cuts, model_type, method, num_mixes
):
    folder = request.getfixturevalue("with_predictor") if method == "mtp" else vlm_folder(model_type)
    # Gemma 3's mixes have each event so often that they can have the real thread.
    if model_type != "gemma3":
        request.getfixturevalue("a_tile_for_each_step")
    drafter = {"model": str(folder), "quantization": "q8"} if method == "draft_model" else {}
    options = {"speculative_config": {"method": method, **drafter}} if method else {}
    make = functools.partial(LLM, folder, quantization="q8")
    check_mixes(make, model_type, num_mixes, variation=WithImages(folder, model_type), **options)
    # Gemma computes an image to its end.
    assert not cuts if model_type.startswith("gemma") else len(cuts) >= num_mixes


@pytest.mark.usefixtures("eager_drafts")
def test_a_predictor_guesses_well_after_an_image_that_shifts_the_positions(with_predictor):
    llm = LLM(with_predictor, dtype="float32", speculative_config={"method": "mtp", "num_speculative_tokens": 1})
    ask(llm, prompt_with(picture(200, 200), model_type="qwen3_5"), greedy(80, ignore_eos=True))
    stats = llm.llm_engine.stats
    assert stats.num_accepted_tokens >= 0.9 * stats.num_draft_tokens > 20, stats
