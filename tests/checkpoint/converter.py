"""Runs llama.cpp's converter. It needs a process of its own, since it brings its own version of the gguf library."""

import sys


def run_converter(source, arguments):
    if source not in sys.path:
        sys.path.insert(0, source)
    sys.dont_write_bytecode = True
    import conversion.base
    import conversion.gemma
    import conversion.qwen
    import convert_hf_to_gguf

    # Every tiny model has SmolLM2's tokenizer, which the converter does not expect of Qwen or Gemma.
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
    conversion.gemma.Gemma4Model.set_vocab = conversion.base.TextModel._set_vocab_gpt2
    # An earlier call's --no-mtp stays on the class of its model.
    for model_class in (conversion.qwen.Qwen3_5TextModel, conversion.qwen.Qwen3_5MoeTextModel):
        model_class.no_mtp = False
    sys.argv = ["convert_hf_to_gguf.py", *arguments]
    convert_hf_to_gguf.main()
