"""Fields of other servers that ask for a different answer, and so must not be ignored."""

from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
# Gives our fields for the value of a foreign one, or None if that value has no counterpart.
Synonym = Callable[[Any], Json | None]


def renamed(name: str) -> Synonym:
    return lambda value: {name: value}


def _structured(kind: str) -> Synonym:
    return lambda value: {"structured_outputs": {kind: value}} if value != "" else {}


def _ollama_format(value: Any) -> Json | None:
    return {"structured_outputs": {"json_object": True}} if value == "json" else _structured("json")(value)


def _do_sample(value: Any) -> Json | None:
    return {} if value else {"temperature": 0}


def _output_format(value: Any) -> Json | None:
    """Anthropic's earlier name for `output_config.format`."""
    return {} if value == "text" else {"response_format": value}


def _thinking_budget(value: Any) -> Json | None:
    return {} if value == -1 else {"thinking_token_budget": value}


def _reasoning(value: Any) -> Json | None:
    """A switch or an effort, or an object in the form of OpenRouter or of Anthropic."""
    match value:
        case False | {"enabled": False} | {"type": "disabled"}:
            return {"reasoning_effort": "none"}
        case str(effort) | {"effort": str(effort)}:
            return {"reasoning_effort": effort}
        case {"max_tokens": budget} | {"budget_tokens": budget}:
            return {"reasoning_effort": "medium", "thinking_token_budget": budget}
        case True | {"enabled": True} | {"type": "enabled" | "adaptive"}:
            return {"reasoning_effort": "medium"}
        case dict():
            return {}
    return None


_OTHER_NAMES = {
    "max_tokens": (
        "max_gen_len",
        "max_new_tokens",
        "max_output_tokens",
        "max_tokens_to_sample",
        "n_predict",
        "num_predict",
    ),
    "min_tokens": ("min_new_tokens",),
    "repetition_penalty": ("rep_pen", "repeat_penalty"),
    "seed": ("random_seed", "sampler_seed"),
    "stop": ("stop_sequence", "stop_sequences", "stop_strings", "stop_words", "stopping_strings"),
    "temperature": ("temp",),
    "return_token_ids": ("return_tokens",),
}
_OTHER_NAMES_OF_SHAPES = {
    "choice": ("guided_choice",),
    "grammar": ("ebnf", "grammar", "guided_grammar"),
    "json": ("guided_json", "json_schema"),
    "regex": ("guided_regex", "regex"),
}

SYNONYMS: dict[str, Synonym] = {
    **{other: renamed(ours) for ours, others in _OTHER_NAMES.items() for other in others},
    **{other: _structured(kind) for kind, others in _OTHER_NAMES_OF_SHAPES.items() for other in others},
    **dict.fromkeys(("enable_thinking", "reasoning", "think", "thinking"), _reasoning),
    **dict.fromkeys(("max_thinking_tokens", "reasoning_budget", "thinking_budget"), _thinking_budget),
    "do_sample": _do_sample,
    "format": _ollama_format,
    "output_format": _output_format,
}

# Objects in which some clients wrap the fields of sampling.
WRAPPERS = frozenset({"extra_body", "generation_config", "options", "parameters", "sampling_params"})

# A template is a program, so the server runs only its own.
TEMPLATES: dict[str, tuple[Any, ...]] = dict.fromkeys(("chat_template", "jinja_template", "template"), ("",))

# What cannot be done, each with the values at which it asks for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **TEMPLATES,
    # Ways of sampling.
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "guidance_scale": (1,),
    "logits_processors": ([],),
    "max_length": (),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "penalty_alpha": (0,),
    "smoothing_factor": (0,),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "tfs": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "typical": (1,),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
    # Other weights, and input that would be lost.
    "adapter_id": (),
    "documents": ([],),
    "image_data": ([],),
    "images": ([],),
    "lora": ([],),
    "lora_path": (),
    "lora_request": (),
    "multi_modal_data": ({},),
    "prompt_embeds": (),
    "system_prompt": ("",),
    # Ours, on a route that does not have them.
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "best_of": (1,),
    "continue_final_message": (False,),
    "echo": (False,),
    "input": (),
    "instructions": ("",),
    "messages": ([],),
    "n": (1,),
    "num_beams": (1,),
    "prompt": ("",),
    "suffix": ("",),
    "system": ("", []),
    "tools": ([],),
}
