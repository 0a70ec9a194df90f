"""Runs llama.cpp's converter. It needs a process of its own, since it brings its own version of the gguf library."""

import functools
import multiprocessing
import os
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest


@functools.cache
def _process():
    """All tests share it, as its imports are slow."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_converter(folder, *options):
    """Returns the GGUF file."""
    source = os.environ.get("TREADLE_LLAMA_CPP")
    if not source:
        pytest.skip("TREADLE_LLAMA_CPP does not name llama.cpp's source")
    path = folder / "model.gguf"
    _process().submit(_convert, source, [str(folder), "--outfile", str(path), *options]).result()
    return path


def _convert(source, arguments):
    if source not in sys.path:
        sys.path.insert(0, source)
    sys.dont_write_bytecode = True
    import conversion.base
    import conversion.bert
    import conversion.gemma
    import conversion.qwen
    import convert_hf_to_gguf

    # Every tiny decoder has SmolLM2's tokenizer, which the converter does not expect of Qwen or Gemma.
    if "get_vocab_base_pre" not in vars(conversion.bert.BertModel):
        conversion.bert.BertModel.get_vocab_base_pre = conversion.base.TextModel.get_vocab_base_pre
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
    conversion.gemma.Gemma4Model.set_vocab = conversion.base.TextModel._set_vocab_gpt2
    # An earlier call's --no-mtp stays on the class of its model.
    for model_class in (conversion.qwen.Qwen3_5TextModel, conversion.qwen.Qwen3_5MoeTextModel):
        model_class.no_mtp = False
    sys.argv = ["convert_hf_to_gguf.py", *arguments]
    # Only the converter of adapters has this option.
    if "--base" in arguments:
        runpy.run_path(f"{source}/convert_lora_to_gguf.py", run_name="__main__")
    else:
        convert_hf_to_gguf.main()
