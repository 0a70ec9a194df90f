"""An adapter whose arithmetic overflows fails its own request, and no other."""

import pytest

from tests.lora.adapter_files import write_adapter
from tests.support import edit_json, generate_one, greedy, ids_prompt, save_tiny_model
from treadle import LLM
from treadle.lora.request import LoRARequest


@pytest.mark.parametrize("per_layer_width", [8, 32])
def test_no_nan_stays_behind_in_the_padding_of_a_row(tmp_path, per_layer_width):
    save_tiny_model(tmp_path / "base", "gemma4_text", hidden_size_per_layer_input=per_layer_width)
    adapter = write_adapter(tmp_path / "adapter", tmp_path / "base", seed=0)
    edit_json(adapter / "adapter_config.json", lora_alpha=1e37)
    llm = LLM(tmp_path / "base", enable_lora=True, enable_prefix_caching=False)
    prompt, params = ids_prompt([5, 6, 7]), greedy(2, logprobs=1)
    before = generate_one(llm, prompt, params).outputs

    (overflowed,) = llm.generate(prompt, params, lora_request=LoRARequest("huge", 1, str(adapter)), use_tqdm=False)

    assert "NaN" in overflowed.outputs[0].stop_reason
    assert generate_one(llm, prompt, params).outputs == before
