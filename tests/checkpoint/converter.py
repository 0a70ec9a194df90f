"""Runs llama.cpp's converter. It needs a process of its own, since it brings its own version of the gguf library."""

import multiprocessing
import os
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest


@contextmanager
def converting():
    """Gives a function from a folder to a GGUF file. All calls share one process, as its imports are slow."""
    source = os.environ.get("TREADLE_LLAMA_CPP")
    if not source:
        pytest.skip("TREADLE_LLAMA_CPP does not name llama.cpp's source")

    def convert(folder, *options):
        path = folder / "model.gguf"
        process.submit(_run_converter, source, [str(folder), "--outfile", str(path), *options]).result()
        return path

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield convert


def _run_converter(source, arguments):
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
