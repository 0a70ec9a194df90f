"""Random valid histories, through every template that we have."""

import re

import pytest

from tests.frontend.histories import TEMPLATES, RandomHistory, render, template
from tests.support import SMOL

NUM_HISTORIES = 120


def check_nothing_is_lost(renderer, source, history):
    prompt = render(renderer, source, history.messages, history.tools).text
    shown = re.findall(r"w\d+w", prompt)
    assert sorted(shown) == sorted(history.texts)

    def assert_in_order(texts):
        assert [text for text in shown if text in texts] == texts

    # Mistral Nemo's format puts the opening system text before the last user's turn.
    moves_opening = "user_messages" in source or source == template("tekken v3")
    turns = [text for text in history.texts if text not in history.opening or not moves_opening]
    assert_in_order([text for text in turns if text not in history.calls])
    assert_in_order([text for text in turns if text not in history.results])
    assert "\ud83c" not in prompt


def check_histories(renderer, source):
    for seed in range(NUM_HISTORIES):
        history = RandomHistory(seed)
        try:
            check_nothing_is_lost(renderer, source, history)
        except Exception as error:
            error.add_note(f"seed {seed}: {history.messages}")
            raise


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_history_is_refused_and_every_text_is_shown_once_in_order(renderer, name):
    check_histories(renderer, template(name))


def test_so_it_is_with_a_real_models_own_template(real):
    llm = real(SMOL, "native")
    check_histories(llm.llm_engine.front_end.chat, llm.get_tokenizer().chat_template)
